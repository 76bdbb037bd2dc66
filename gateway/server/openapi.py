"""The OpenAPI description. Routes read their own bodies, so FastAPI has to be told the schemas."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

_FAILURE = {"description": "An error, in the shape of the route's dialect"}


def describe(app: FastAPI, bodies: Mapping[str, Sequence[type[BaseModel]]]) -> dict[str, Any]:
    """`bodies` has, for each POST or PATCH route, the forms that its body may take."""
    document = get_openapi(title="ktserve", version=version("ktserve"), routes=app.routes)
    references, schemas = models_json_schema(
        [(form, "validation") for forms in bodies.values() for form in forms],
        ref_template="#/components/schemas/{model}",
    )
    document["components"] = {"schemas": schemas["$defs"]}
    for path, forms in bodies.items():
        options = [references[form, "validation"] for form in forms]
        schema = options[0] if len(options) == 1 else {"anyOf": options}
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        operations = document["paths"][path]
        operations["post" if "post" in operations else "patch"]["requestBody"] = body
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"] = {"200": operation["responses"]["200"], "default": _FAILURE}
    return document
