"""A call of a route that runs a model, with no I/O: the body that it sent, and the reply that it wants."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from pydantic import BaseModel

from busload.errors import BusloadError, InvalidRequest, ItemError, RequestFailed
from busload.kinds import KINDS
from busload.producers.gateway.http.options import QueueOptions
from busload.producers.submission import Submission
from busload.wire.bodies import Body
from busload.wire.kind import decode_usage
from busload.wire.results import Json, Result, Snapshot, Usage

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
    as_stored: ClassVar[bool] = False  # `reply` takes the items as they are stored, to save decoding them
    stream = False
    priority = 0  # if the body names one; the less urgent of this and the header's counts

    def __init__(self, body: Body, fields: Json) -> None:
        self.body = body
        self.model = model_of(fields)

    def reply(self, result: Any) -> Any:
        """The JSON that answers the call, given its `result`."""
        raise NotImplementedError

    def frames(self, snapshot: Snapshot) -> Iterator[bytes]:
        """What a snapshot adds to the stream, if the call asks for one. Raises the request's failure."""
        raise NotImplementedError

    def callers_names(self) -> AbstractContextManager[None]:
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

    def result(self, snapshot: Snapshot) -> Result[Any]:
        """The result of a final request. A reply has no slot for a failed item, so one fails them all."""
        try:
            result: Result[Any] = KINDS[self.body.kind].decode(snapshot, as_stored=self.as_stored)
        except RequestFailed as failure:
            raise self._first(failure) from None
        for index, item in enumerate(result.items):
            if isinstance(item, ItemError):
                raise self.item_failure(index, item)
        return result

    def usage(self, snapshot: Snapshot) -> Usage:
        """What a stream still needs of its result. The items stay unread, as events have told of them."""
        try:
            return decode_usage(snapshot.result_with_raw_items()["usage"])
        except RequestFailed as failure:
            raise self._first(failure) from None

    def item_failure(self, index: int, error: ItemError) -> BusloadError:
        param = self.item_name(index)
        hint = _TOO_LONG_HINT if error.code in ("prompt_too_long", "input_too_long") else ""
        return BusloadError(f"{param}: {error.message}{hint}", code=error.code, param=param)

    def _first(self, failure: RequestFailed) -> BusloadError:
        return self.item_failure(0, failure.items[0]) if failure.items else failure


class InputUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


def input_usage(usage: Usage) -> Json:
    return {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.total_tokens}


def truncation(truncated: bool | None) -> Json:
    """An absent flag means false, and null that a remote backend does not say."""
    return {} if truncated is False else {"truncated": truncated}


def model_of(fields: Json) -> str | None:
    if not ((model := fields.get("model")) is None or isinstance(model, str)):
        raise InvalidRequest("model must be a string; GET /v1/models lists the names", param="model")
    return model or None


def flag_of(fields: Json, name: str) -> bool:
    if not isinstance(value := fields.get(name), bool | None):
        raise InvalidRequest(f"{name} must be true or false", param=name)
    return bool(value)
