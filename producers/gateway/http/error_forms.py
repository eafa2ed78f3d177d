"""Whose API each path follows, and so which status and body its errors have."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from pydantic import BaseModel

from busload.wire.results import Json

TEI_PATHS = frozenset({"/", "/embed", "/similarity", "/rerank", "/predict", "/tokenize", "/info"})
COHERE_PATH = "/v2/rerank"


class TeiError(BaseModel):
    error: str
    error_type: Literal["Unhealthy", "Backend", "Overloaded", "Validation", "Tokenizer", "Empty"]


class CohereError(BaseModel):
    message: str


class ErrorForm(NamedTuple):
    """Another API's errors."""

    schema: type[BaseModel]
    statuses: dict[int, str]  # those of its own choosing, and what each means
    translate: Callable[[int, str, str], tuple[int, Json]]  # takes OpenAI's status, the code and the message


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


def _as_tei(status: int, code: str, message: str) -> tuple[int, Json]:
    status, error_type = _TEI_BY_CODE.get(code) or _TEI_BY_STATUS.get(status, (status, "Validation"))
    return status, {"error": message, "error_type": error_type}


def _as_cohere(status: int, code: str, message: str) -> tuple[int, Json]:
    return _COHERE_BY_STATUS.get(status, status), {"message": message}


_TEI = ErrorForm(
    TeiError,
    {
        400: "A text, or the list of them, is empty.",
        409: "The id belongs to another body, the fingerprint is not the model's, or the call was cancelled.",
        413: "The body, a text's bytes or the number of texts is over its limit.",
        422: "The request is invalid, a text has too many tokens, or the model's tokenizer is not available.",
        424: "There is no such model, or it failed.",
        429: "The queue is full, or the caller's tenant is past a limit. See `Retry-After`.",
        503: "Redis is unreachable, or the gateway is stopping. See `Retry-After`.",
        504: "The call outlived the gateway's timeout, and was cancelled.",
    },
    _as_tei,
)
_COHERE = ErrorForm(
    CohereError,
    {
        400: "The request is invalid or too large.",
        404: "There is no such model.",
        429: "The caller's tenant is past a limit. See `Retry-After`.",
        500: "The model failed.",
        503: "The queue is full, Redis is unreachable, or the gateway is stopping. See `Retry-After`.",
        504: "The call outlived the gateway's timeout, and was cancelled.",
    },
    _as_cohere,
)

# Every other path has OpenAI's errors.
ERROR_FORMS = {**dict.fromkeys(TEI_PATHS, _TEI), COHERE_PATH: _COHERE}
