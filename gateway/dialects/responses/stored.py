"""Responses with a memory: `store`, `previous_response_id`, item references, and the routes that read and delete."""

import contextlib
import re
from collections.abc import AsyncIterator

from pydantic import BaseModel, ValidationInfo, model_validator

from gateway.dialects.common.media import with_parts_noted
from gateway.dialects.responses.items import InputItem
from gateway.dialects.responses.reply import ResponsesExchange
from gateway.errors import ApiError, bad_field, unsupported
from gateway.events import Choice, Event, Reply, Usage
from gateway.http.body import validate
from gateway.http.store_routes import Routes
from gateway.json_encoding import Json, to_json
from gateway.limits import MAX_BODY_BYTES, MAX_MESSAGES, MAX_NAME_LENGTH
from gateway.request import Caller, images_of
from gateway.store.database import Store, StoreDisabled, Tables
from gateway.store.paging import Paging, page_from_all
from gateway.store.responses import link
from gateway.threads import BYTES_PER_TOKEN, off_loop
from ktcore.settings import Settings

_OUTPUT_ID = re.compile(r"[a-z]+_([0-9a-f]{32})([0-9]{1,9})")  # its response's key, and its place in the output


class StoredResponsesExchange(ResponsesExchange):
    def __init__(self, fields: Json, model_name: str, store: Store, reads_images: bool = False) -> None:
        super().__init__(fields, model_name, reads_images)
        self._reads_images = reads_images
        self._store = store
        self._key_name = ""

    def adapt(self, caller: Caller, settings: Settings) -> None:
        super().adapt(caller, settings)
        self._key_name = caller.key_name

    async def recall(self) -> None:
        options = self._options
        if options.refers_to_the_store():
            recalled, self.num_recalled_bytes = await self._recalled_input()
            num_recalled = len(recalled) - len(options.input)
            options.input = await off_loop(self.num_recalled_bytes, lambda: list(map(self._as_input, recalled)))
            self.request = await off_loop(self.num_recalled_bytes, lambda: options.to_request(num_recalled))
        self._constant["store"] = options.store and await self._store.is_usable()

    def recording(self, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        return self._saving_before_the_end(events) if self._constant["store"] else events

    async def _saving_before_the_end(self, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        choice = Choice()
        async for event in events:
            if isinstance(event, Usage):
                await self._save(self.whole(Reply([choice], event)))
            else:
                choice.add(event)
            yield event

    async def _save(self, response: Json) -> None:
        # A call that was cut off will get no output, so it is no part of the history.
        outputs = [item for item in response["output"] if "call_id" not in item or item["status"] == "completed"]
        inputs = self._options.input
        num_image_bytes = sum(len(image.source) for image in images_of(self.request.prompts))
        history = await off_loop(
            BYTES_PER_TOKEN * response["usage"]["total_tokens"] + num_image_bytes,
            lambda: link(item.to_stored() for item in [*inputs, *map(self._as_input, outputs)]),
        )
        try:
            await self._store.run(lambda tables: tables.responses.add(response, history, len(inputs)), self._key_name)
        except ApiError:
            self._constant["store"] = False  # a full disk need not cost the client its reply

    async def _recalled_input(self) -> tuple[list[Json], int]:
        try:
            return await self._store.run(self._whole_input, self._key_name)
        except StoreDisabled as refusal:
            param = "previous_response_id" if self._options.previous_response_id else "input"
            raise bad_field(param, f"send the whole history as input. {refusal.message}", refusal.code) from None

    def _whole_input(self, tables: Tables) -> tuple[list[Json], int]:
        """The items, and their size in bytes."""
        items = self._earlier_items(tables)
        references = _References(tables)
        for index, item in enumerate(self._options.input):
            is_reference = item.type == "item_reference"
            items.append(references.resolve(item.id, f"input[{index}].id") if is_reference else item.to_stored())
        if len(items) > MAX_MESSAGES:
            raise bad_field("input", f"with the earlier responses, there are more than {MAX_MESSAGES} items")
        return items, sum(len(to_json(item)) for item in items)

    def _earlier_items(self, tables: Tables) -> list[Json]:
        previous = self._options.previous_response_id
        try:
            return tables.responses.history(previous) if previous else []
        except ApiError:
            message = f"Previous response with id {previous!r} not found. It has expired, or was deleted or not stored."
            raise ApiError(400, message, param="previous_response_id", code="previous_response_not_found") from None

    def _as_input(self, item: Json) -> InputItem:
        """Nothing bounds the name that a model writes in a call."""
        return validate(_StoredItem, item | {"name": item.get("name", "")[:MAX_NAME_LENGTH]}, self._reads_images)


class _StoredItem(InputItem):
    @model_validator(mode="before")
    @classmethod
    def _with_media_noted(cls, item: Json, info: ValidationInfo) -> Json:
        """A conversation with images may be continued on a model that reads only text."""
        return with_parts_noted(item, info)


class _References:
    """One request's. A short id stands for any amount of text, so their items together have a body's limit."""

    def __init__(self, tables: Tables) -> None:
        self._responses = tables.responses
        self._outputs: dict[str, list[Json]] = {}  # those that have been read, by their response's key
        self._num_bytes = 0

    def resolve(self, item_id: str, param: str) -> Json:
        if (item := self._find(item_id)) is None:
            raise bad_field(param, "no stored response has an output item with this id", "not_found")
        self._num_bytes += len(to_json(item))
        if self._num_bytes > MAX_BODY_BYTES:
            message = f"The items that the input refers to are larger than {MAX_BODY_BYTES} bytes"
            raise ApiError(413, message, param="input", code="request_too_large")
        return item

    def _find(self, item_id: str) -> Json | None:
        if not (match := _OUTPUT_ID.fullmatch(item_id)):
            return None
        key, index = match[1], int(match[2])
        with contextlib.suppress(ApiError, IndexError):
            if key not in self._outputs:
                self._outputs[key] = self._responses.get(f"resp_{key}")["output"]
            if self._outputs[key][index]["id"] == item_id:
                return self._outputs[key][index]
        return None


class Retrieval(BaseModel):
    stream: bool = False


def add_response_routes(routes: Routes) -> None:
    routes.add_transactions(
        [
            ("GET /v1/responses/{response_id}", _retrieve, Retrieval),
            ("DELETE /v1/responses/{response_id}", _delete, None),
            ("GET /v1/responses/{response_id}/input_items", _list_inputs, Paging),
        ]
    )


def _retrieve(tables: Tables, options: Retrieval, response_id: str) -> Json:
    if options.stream:
        raise unsupported("stream", "replaying a stored response as a stream")
    return tables.responses.get(response_id)


def _delete(tables: Tables, response_id: str) -> Json:
    tables.responses.delete(response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}


def _list_inputs(tables: Tables, paging: Paging, response_id: str) -> Json:
    return page_from_all(tables.responses.inputs(response_id), paging)
