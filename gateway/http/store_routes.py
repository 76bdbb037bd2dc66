"""Routes over the store. They read bodies as the generating routes do, and describe themselves for OpenAPI."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from gateway.http.body import parse_object, read_body, validate
from gateway.http.responding import caller_of
from gateway.json_encoding import Json, to_json
from gateway.request import Caller
from gateway.store.database import Store, Tables
from gateway.threads import off_loop

Transaction = Callable[..., object]
# A route as "METHOD /path", the transaction that answers it, and the schema of its body or, for GET, of its query
Row = tuple[str, Transaction, type[BaseModel] | None]


def json_response(text: str) -> Response:
    # A client that polls a run waits this long between looks.
    return Response(text, media_type="application/json", headers={"openai-poll-after-ms": "250"})


class Routes:
    """A handler is given the caller, the body or query if the route has a schema, and the path's ids by name."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.router = APIRouter()
        self.bodies: dict[str, list[type[BaseModel]]] = {}

    def add_transactions(self, rows: list[Row]) -> None:
        """Each is first given the tables, and returns the JSON of the reply."""
        for route, transaction, schema in rows:
            self.add(route, self._handler(transaction), schema)

    def add(self, route: str, handler: Callable[..., Awaitable[Response]], schema: type[BaseModel] | None) -> None:
        method, path = route.split()

        async def endpoint(request: Request) -> Response:
            try:
                given = [await _read(request, schema)] if schema else []
            except ClientDisconnect:
                return Response(status_code=400)
            return await handler(caller_of(request), *given, **request.path_params)

        parameters = [_parameter(name, "path", {"type": "string"}) for name in re.findall(r"{(\w+)}", path)]
        if schema and method == "GET":
            fields = schema.model_json_schema()["properties"]
            parameters += [_parameter(name, "query", field) for name, field in fields.items()]
        elif schema:
            self.bodies[path] = [schema]
        described: dict[str, Any] = {"name": route, "openapi_extra": {"parameters": parameters}}
        self.router.add_api_route(path, endpoint, methods=[method], **described)
        # KTransformers' paths end in a slash, and curl does not follow a redirect.
        self.router.add_api_route(f"{path}/", endpoint, methods=[method], include_in_schema=False)

    def _handler(self, transaction: Transaction) -> Callable[..., Awaitable[Response]]:
        async def handle(caller: Caller, *given: BaseModel, **ids: str) -> Response:
            def answer(tables: Tables) -> str:
                return to_json(transaction(tables, *given, **ids))

            return json_response(await self.store.run(answer, caller.key_name))

        return handle


async def _read(request: Request, schema: type[BaseModel]) -> BaseModel:
    if request.method == "GET":
        return validate(schema, dict(request.query_params))
    body = await read_body(request)
    return await off_loop(len(body), lambda: validate(schema, parse_object(body or b"{}")))


def _parameter(name: str, place: str, schema: Json) -> Json:
    return {"name": name, "in": place, "required": place == "path", "schema": schema}
