"""Results in Celery's format, and the events of a stream."""

from binascii import a2b_base64, b2a_base64
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict

import orjson

from busload.errors import (
    BusloadError,
    InvalidRequest,
    ItemError,
    RequestCancelled,
    RequestExpired,
    RequestFailed,
    UnknownRequest,
)
from busload.wire.models import Kind
from busload.wire.text import mend_all

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Status = Literal["queued", "running", "succeeded", "failed", "cancelled", "expired"]
OPEN = ("queued", "running")

VERSION = 1


class Event(TypedDict):
    """One step's addition to one answer. An answer's last has `finish_reason` and `usage`, or `error`."""

    index: int
    text: str
    token_ids: Sequence[int]
    logprobs: NotRequired[list[dict[str, Any]]]
    finish_reason: NotRequired[str]
    usage: NotRequired[dict[str, int]]
    error: NotRequired[dict[str, str]]


def encode_success(request_id: str, result: dict[str, Any]) -> bytes:
    return _encode(request_id, "SUCCESS", result)


def encode_failure(request_id: str, error: BusloadError) -> bytes:
    """Celery rebuilds the exception by its name, so it is one that every service has."""
    if isinstance(error, RequestCancelled | RequestExpired):
        status, module, name = "REVOKED", "celery.exceptions", "TaskRevokedError"
    else:
        status, module = "FAILURE", "builtins"
        name = "ValueError" if isinstance(error, InvalidRequest) else "RuntimeError"
    detail = error.as_dict()
    if isinstance(error, RequestFailed) and error.items:
        detail["items"] = [item.as_dict() for item in error.items]
    text = f"{error.code}: {error.message}"
    exception = {"exc_module": module, "exc_type": name, "exc_message": [text], "error": detail}
    return _encode(request_id, status, mend_all(exception))


def _encode(request_id: str, status: str, result: dict[str, Any]) -> bytes:
    stored = {
        "status": status,
        "result": result,
        "traceback": None,
        "children": (),
        "date_done": datetime.now(UTC),
        "task_id": request_id,
        "busload": VERSION,
    }
    return orjson.dumps(stored, option=orjson.OPT_SERIALIZE_NUMPY)


def encode_vector(vector: "NDArray[np.float32]") -> str:
    """Base64 of little-endian float32, as in OpenAI's API."""
    return b2a_base64(vector.astype("<f4", copy=False).tobytes(), newline=False).decode()


def decode_vector(embedding: str | list[float]) -> "NDArray[np.float32]":
    import numpy as np

    if isinstance(embedding, str):
        return np.frombuffer(bytearray(a2b_base64(embedding)), dtype="<f4")
    return np.array(embedding, dtype=np.float32)


def decode_item_error(error: dict[str, Any]) -> ItemError:
    return ItemError(error["message"], code=error["code"])


@dataclass(slots=True)
class Snapshot:
    """A request at one moment."""

    id: str
    status: Status
    kind: Kind | None  # None for a stock request that was revoked before it was claimed
    stored: bytes | None  # the value of its Celery result key
    events: list[bytes]  # each an `Event` in JSON
    look_again_in: float | None  # it may change by then without a notice, as when it expires

    @property
    def final(self) -> bool:
        return self.status not in OPEN

    def result(self) -> dict[str, Any]:
        """The result of a final request; or raises what became of it."""
        if self.status == "cancelled":
            raise RequestCancelled(f"request {self.id} was cancelled")
        if self.status == "expired":
            raise RequestExpired(f"request {self.id} was not done by its deadline")
        if self.stored is None:
            gone = f"request {self.id} {self.status}, but its result was delivered and dropped"
            raise UnknownRequest(gone, code="result_released")
        result: dict[str, Any] = orjson.loads(self.stored)["result"]
        if self.status == "succeeded":
            return result
        # An older stock worker that hears a revoke overwrites a failure, and its details with it.
        error = result.get("error") or {"code": "failed", "message": "the request failed"}
        items = [decode_item_error(item) for item in error.get("items", ())]
        raise RequestFailed(error["message"], code=error["code"], param=error.get("param"), items=items)
