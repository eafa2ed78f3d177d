"""A route that runs a model, as two pure functions: one reads its body, and one shapes its reply."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from busload.errors import BusloadError, InvalidRequest, ItemError, RequestFailed
from busload.kinds import KINDS
from busload.wire.bodies import Body
from busload.wire.kind import decode_usage
from busload.wire.results import Json, Result, Snapshot, Usage

# Clients search an error for OpenAI's words, and then shorten the prompt. LangChain looks for the first
# phrase in a 400 and for the second in a stream, and LiteLLM for the third.
_TOO_LONG_HINT = (
    " (context_length_exceeded: it exceeds the context window;"
    " this model's maximum context length is too short for it)"
)


@dataclass(slots=True)
class ApiCall:
    """A request's body and model, and how its caller wants the reply."""

    body: Body
    model: str | None
    items: str  # the field that errors name for a failed item
    answers_per_item: int = 1
    as_stored: bool = False  # its reply is made from the items as they are stored, which saves decoding them
    as_floats: bool = False
    stream: bool = False
    include_usage: bool = False
    as_function_call: bool = False  # it spelled its tools as `functions`
    return_documents: bool = False
    priority: int = 0  # if its body names one; the less urgent of this and the header's counts

    def callers_names(self) -> AbstractContextManager[None]:
        """An error about the body leaves this block naming the field as its caller spelled it."""
        return nullcontext()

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

    def item_name(self, index: int) -> str:
        return self.items if self.items == "messages" else f"{self.items}[{index // self.answers_per_item}]"

    def _first(self, failure: RequestFailed) -> BusloadError:
        return self.item_failure(0, failure.items[0]) if failure.items else failure


@dataclass(frozen=True)
class Endpoint:
    path: str
    kind: str
    name: str  # of the operation, in OpenAPI
    summary: str
    parse: Callable[[Json], ApiCall]
    reply: Callable[[ApiCall, Any], Any]  # takes `ApiCall.result`
    body_schema: Callable[[], Json]
    reply_schema: type[BaseModel]


def model_of(fields: Json) -> str | None:
    if not isinstance(model := fields.get("model"), str | None):
        raise InvalidRequest("model must be a string; GET /v1/models lists the names", param="model")
    return model or None


def flag_of(fields: Json, name: str) -> bool:
    if not isinstance(value := fields.get(name), bool | None):
        raise InvalidRequest(f"{name} must be true or false", param=name)
    return bool(value)


def input_usage(result: Result[Any]) -> Json:
    return {"prompt_tokens": result.usage.prompt_tokens, "total_tokens": result.usage.total_tokens}


def truncation(truncated: bool | None) -> Json:
    """An absent flag means false, and null that a remote backend does not say."""
    return {} if truncated is False else {"truncated": truncated}
