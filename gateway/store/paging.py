"""OpenAI's lists: a page is named by the id of the entry before or after it."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from gateway.errors import bad_field
from gateway.json_encoding import Json


class Paging(BaseModel):
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
    after: str = ""
    before: str = ""

    @property
    def walks_backwards(self) -> bool:
        """With only `before`, the page is the one that ends there."""
        return bool(self.before) and not self.after


def page_of(walked: Sequence[Json], paging: Paging) -> Json:
    """`walked` has the entries from the cursor outwards, and one beyond the page if there is one."""
    data = list(walked[: paging.limit])[:: -1 if paging.walks_backwards else 1]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(walked) > len(data)}


def page_from_all(oldest_first: Sequence[Json], paging: Paging) -> Json:
    entries = oldest_first[:: 1 if paging.order == "asc" else -1]
    # A client may have given two entries one id. The last of them counts, so that paging ends.
    places = {entry["id"]: place for place, entry in enumerate(entries)}
    for name, cursor in (("after", paging.after), ("before", paging.before)):
        if cursor and cursor not in places:
            raise bad_field(name, "the list has no entry with this id")
    between = entries[
        places[paging.after] + 1 if paging.after else 0 : places[paging.before] if paging.before else None
    ]
    return page_of(between[:: -1 if paging.walks_backwards else 1], paging)
