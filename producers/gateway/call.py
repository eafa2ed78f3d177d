"""A call of a route that runs a model, with no I/O: the body that it sent, and the reply that it wants."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pydantic import BaseModel

from busload.errors import BusloadError, InvalidRequest, ItemError, RequestFailed
from busload.producers.gateway.http.options import QueueOptions
from busload.producers.submission import Submission
from busload.wire.bodies import Body
from busload.wire.results import Json, Snapshot, decode_item_error

# Clients search an error for OpenAI's words, and then shorten the prompt. LangChain looks for the first
# phrase in a 400 and for the second in a stream, and LiteLLM for the third.
_TOO_LONG_HINT = (
    " (context_length_exceeded: it exceeds the context window;"
    " this model's maximum context length is too short for it)"
)
# The gateway cancels its own request at the timeout. The expiry, a little later, is for when it has died.
_EXPIRY_SLACK_SECONDS = 1.0


class Call:
    """Each route has a subclass, which is made from the fields of the HTTP body."""

    items_field = "input"  # which an error about an item names
    stream = False
    priority = 0  # if the body names one; the less urgent of this and the header's counts

    def __init__(self, body: Body, fields: Json) -> None:
        self.body = body
        self.model = model_of(fields)

    def reply(self, result: Json) -> Any:
        """The JSON that answers the call, given its `result`."""
        raise NotImplementedError

    def frames(self, snapshot: Snapshot) -> Iterator[bytes]:
        """What a snapshot adds to the stream, if the call asks for one. Raises the request's failure."""
        raise NotImplementedError

    def renaming_fields(self) -> AbstractContextManager[None]:
        """An error about the body leaves this block naming the field as its caller spelled it."""
        return nullcontext()

    def item_name(self, index: int) -> str:
        return f"{self.items_field}[{index}]"

    def submission(self, options: QueueOptions, timeout: float | None, note: str = "") -> Submission:
        """A request under an id that we make lives only as long as its call, unless it has a `note`.

        One under an Idempotency-Key outlives a hang-up, and keeps its result: its caller may be back.
        """
        is_ours = options.request_id is None
        return Submission(
            self.body,
            model=self.model,
            request_id=options.request_id,
            priority=max(options.priority, self.priority),
            expires=timeout + _EXPIRY_SLACK_SECONDS if timeout and is_ours else timeout,
            headers=options.trace,
            transient=is_ours and not note,
            note=note,
        )

    def result(self, snapshot: Snapshot, *, with_items: bool = True) -> Json:
        """A final request's result as it is stored, and its id. One failed item fails the whole call."""
        try:
            result = snapshot.result() if with_items else snapshot.result_with_raw_items() | {"items": ()}
        except RequestFailed as failure:
            raise (self.item_failure(0, failure.items[0]) if failure.items else failure) from None
        for index, item in enumerate(result["items"]):
            if "error" in item:
                raise self.item_failure(index, decode_item_error(item["error"]))
        result["id"] = snapshot.id
        return result

    def item_failure(self, index: int, error: ItemError) -> BusloadError:
        param = self.item_name(index)
        hint = _TOO_LONG_HINT if error.code in ("prompt_too_long", "input_too_long") else ""
        return BusloadError(f"{param}: {error.message}{hint}", code=error.code, param=param)


class InputUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


def input_usage(result: Json) -> Json:
    return {
        "prompt_tokens": result["usage"]["prompt_tokens"],
        "total_tokens": result["usage"]["total_tokens"],
    }


def truncation(item: Json) -> Json:
    """An absent flag means false, and null that a remote backend does not say."""
    return {} if item["truncated"] is False else {"truncated": item["truncated"]}


def model_of(fields: Json) -> str | None:
    if not ((model := fields.get("model")) is None or isinstance(model, str)):
        raise InvalidRequest("model must be a string; GET /v1/models lists the names", param="model")
    return model or None


def flag_of(fields: Json, name: str) -> bool:
    if not isinstance(value := fields.get(name), bool | None):
        raise InvalidRequest(f"{name} must be true or false", param=name)
    return bool(value)
