"""`item_reference`: an input item that stands for an output item of a stored response."""

import re
from contextlib import suppress
from typing import Any

from busload.errors import RequestTooLarge, UnknownRequest
from busload.producers.gateway.http.payloads import encode, wait_for_room
from busload.producers.gateway.responses.items import MAX_INPUT_ITEMS, is_reference
from busload.producers.gateway.responses.output import ResponseWriter
from busload.producers.gateway.responses.stored import WHY_GONE, stored_size
from busload.producers.session import Session
from busload.producers.submission import REQUEST_ID
from busload.wire.limits import MAX_REQUEST_BYTES
from busload.wire.results import Json

_FEW_BYTES = 64 * 2**10
_ITEM_ID = re.compile(rf"[a-z]+_({REQUEST_ID.pattern})_[0-9]+")


async def resolve_references(session: Session, items: Any, size: int) -> int:
    """Put each item in its reference's place. Returns `size`, the bytes recalled so far, plus theirs."""
    if not isinstance(items, list) or len(items) > MAX_INPUT_ITEMS:
        return size
    for request_id, places in _places(items).items():
        output = await _output(session, request_id)
        for place in places:
            item = output.get(items[place]["id"])
            if item and item["status"] != "in_progress":
                items[place] = item
                size += len(encode(item))
            if size > MAX_REQUEST_BYTES:
                message = f"the items referred to take over {MAX_REQUEST_BYTES:,} bytes; send fewer"
                raise RequestTooLarge(message, param="input")
        if size > _FEW_BYTES:
            await wait_for_room(size)
    for place, item in enumerate(items):
        if is_reference(item):
            raise UnknownRequest(
                f"input[{place}]: no finished item has the id {str(item.get('id'))[:256]!r}: {WHY_GONE}. "
                "With store: false, clients send whole items",
                param=f"input[{place}]",
            )
    return size


def _places(items: list[Any]) -> dict[str, list[int]]:
    """Where the references to each request's items stand."""
    places: dict[str, list[int]] = {}
    for place, item in enumerate(items):
        if is_reference(item) or _is_bare_reasoning(item):
            item_id = item.get("id")
            if isinstance(item_id, str) and (found := _ITEM_ID.fullmatch(item_id)):
                places.setdefault(found[1], []).append(place)
    return places


def _is_bare_reasoning(item: Any) -> bool:
    """OpenAI hides reasoning, so LiteLLM keeps only its id. A chat can go on without it, if it has gone."""
    return isinstance(item, dict) and item.get("type") == "reasoning" and not item.get("content")


async def _output(session: Session, request_id: str) -> dict[str, Json]:
    """A stored response's items by id. They come from its events, so its conversation stays unread."""
    if await stored_size(session, request_id):
        with suppress(UnknownRequest):
            writer = ResponseWriter(request_id, echo={})
            await writer.catch_up(session)
            return {item["id"]: _without_logprobs(item) for item in writer.response()["output"]}
    return {}


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
