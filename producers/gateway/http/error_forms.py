"""The status and body of an error in each API that the gateway follows."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from pydantic import BaseModel

from busload.errors import BusloadError, InvalidRequest
from busload.wire.results import Json

# An error goes by its code, since that is all that survives the trip from a worker.
_CODES = {
    400: (
        "invalid_request",
        "unsupported_parameter",
        "tokenizer_unavailable",
        "empty_input",
        "input_too_long",
        "prompt_too_long",
        "content_filter",
        "backend_refused",
    ),
    401: ("invalid_api_key",),
    403: ("cross_site_request",),
    404: ("not_found", "model_not_found", "request_not_found", "result_released"),
    405: ("method_not_allowed",),
    408: ("request_stalled",),
    409: ("conflict", "fingerprint_mismatch", "cancelled"),
    413: ("request_too_large", "result_too_large"),
    429: ("rate_limit_exceeded",),
    431: ("headers_too_large",),
    499: ("hung_up",),
    502: ("backend_bad_reply", "backend_misconfigured", "backend_unavailable", "stream_interrupted"),
    503: ("overloaded", "redis_unavailable", "shutting_down", "model_loading", "configuration", "old_store"),
    504: ("timeout", "expired"),
}
STATUS_OF_CODE = {code: status for status, codes in _CODES.items() for code in codes}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}

_TEI_BY_CODE = {
    "empty_input": (400, "Empty"),
    "input_too_long": (422, "Validation"),
    "tokenizer_unavailable": (422, "Tokenizer"),
    "model_not_found": (424, "Backend"),
    "overloaded": (429, "Overloaded"),
    "internal_error": (500, "Backend"),
}
_TEI_BY_STATUS = {
    400: (422, "Validation"),
    429: (429, "Overloaded"),
    500: (424, "Backend"),
    502: (424, "Backend"),
    503: (503, "Unhealthy"),
    504: (504, "Backend"),
}
_COHERE_BY_STATUS = {409: 400, 413: 400, 502: 500}


class Error(BaseModel):
    message: str
    type: Literal["invalid_request_error", "authentication_error", "rate_limit_error", "server_error"]
    param: str | None
    code: str


class ErrorReply(BaseModel):
    error: Error


class TeiError(BaseModel):
    error: str
    error_type: Literal["Unhealthy", "Backend", "Overloaded", "Validation", "Tokenizer", "Empty"]


class CohereError(BaseModel):
    message: str


class ErrorForm(NamedTuple):
    schema: type[BaseModel]
    render: Callable[[BusloadError], tuple[int, Json]]
    meanings: dict[int, str]  # by status

    def responses(self, statuses: Iterable[int]) -> dict[int, Json]:
        """For FastAPI to document."""
        return {status: {"model": self.schema, "description": self.meanings[status]} for status in statuses}


def status_of(error: BusloadError) -> int:
    return STATUS_OF_CODE.get(error.code, 400 if isinstance(error, InvalidRequest) else 500)


def describe(error: BusloadError) -> Json:
    """An `Error`."""
    status = status_of(error)
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"message": error.message, "type": kind, "param": error.param, "code": error.code}


def _as_openai(error: BusloadError) -> tuple[int, Json]:
    return status_of(error), {"error": describe(error)}


def _as_tei(error: BusloadError) -> tuple[int, Json]:
    status = status_of(error)
    status, error_type = _TEI_BY_CODE.get(error.code) or _TEI_BY_STATUS.get(status, (status, "Validation"))
    return status, {"error": error.message, "error_type": error_type}


def _as_cohere(error: BusloadError) -> tuple[int, Json]:
    status = status_of(error)
    return _COHERE_BY_STATUS.get(status, status), {"message": error.message}


_MEANINGS = {
    400: "The request, or one of its items, is invalid.",
    404: "There is nothing of that name or id.",
    409: "The id belongs to another body, the fingerprint is not the model's, or the request was cancelled.",
    413: "The body, a text, the number of items or the result is over its limit.",
    429: "The caller's tenant is past a limit. See `Retry-After` and the `x-ratelimit-*` headers.",
    500: "The model failed.",
    502: "The server behind a remote engine failed.",
    503: "The queue is full, Redis is unreachable, or the gateway is stopping. See `Retry-After`.",
    504: "The call outlived the gateway's timeout, and was cancelled.",
}
_TEI_MEANINGS = {status: _MEANINGS[status] for status in (409, 413, 504)} | {
    400: "A text, or the list of them, is empty.",
    422: "The request is invalid, a text has too many tokens, or the model's tokenizer is not available.",
    424: "There is no such model, or it failed.",
    429: "The queue is full, or the caller's tenant is past a limit. See `Retry-After`.",
    503: "Redis is unreachable, or the gateway is stopping. See `Retry-After`.",
}
_COHERE_MEANINGS = {status: _MEANINGS[status] for status in _MEANINGS if status not in _COHERE_BY_STATUS}

OPENAI_ERRORS = ErrorForm(ErrorReply, _as_openai, _MEANINGS)
TEI_ERRORS = ErrorForm(TeiError, _as_tei, _TEI_MEANINGS)
COHERE_ERRORS = ErrorForm(CohereError, _as_cohere, _COHERE_MEANINGS)

# Filled in as routes are declared. A call can be refused before it is routed, when only its path is known.
FORM_OF_PATH: dict[str, ErrorForm] = {}
