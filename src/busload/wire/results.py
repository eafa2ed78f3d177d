"""Results, as callers see them and as Redis keeps them in Celery's format; and the events of a stream."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Generic, Literal, NotRequired, Self, TypedDict, TypeVar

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
from busload.wire.json_writer import Written, pieces, write_json
from busload.wire.text import mend_all

V = TypeVar("V")
Json = dict[str, Any]

Status = Literal["queued", "running", "succeeded", "failed", "cancelled", "expired"]
OPEN = ("queued", "running")
FINAL_STATES = ("succeeded", "failed", "cancelled", "expired")

VERSION = 1

# What `encode_success` writes on either side of the items.
_BEFORE_ITEMS = b'{"status":"SUCCESS","result":{"items":['
_AFTER_ITEMS = b'],"model":'


# These two have no slots, with which orjson would take several times as long to write them.
@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Timing:
    queue_ms: float
    compute_ms: float
    batch_size: int  # the items in the largest batch that the request was part of


@dataclass(frozen=True)
class Result(Generic[V]):
    id: str
    items: list[V | ItemError]  # in the order given
    model: str
    fingerprint: str
    usage: Usage
    timing: Timing
    retry_of: str | None  # the dead letter that this request retried

    def _values(self) -> list[V]:
        values = []
        for index, item in enumerate(self.items):
            if isinstance(item, ItemError):
                raise ItemError(
                    f"item {index} failed: {item.message} (see .items for the rest)", code=item.code
                )
            values.append(item)
        return values


class Event(TypedDict):
    """One step's addition to one answer. An answer's last has `finish_reason` and `usage`, or `error`."""

    index: int
    text: str
    token_ids: Sequence[int]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[Json]]
    logprobs: NotRequired[list[Json]]
    finish_reason: NotRequired[str]
    usage: NotRequired[dict[str, int]]
    error: NotRequired[dict[str, str]]
    timing: NotRequired[Timing]  # so far; only in a request's first event, for the headers of its stream


class Offset(int):
    """A number of events, with their checksum."""

    checksum: int

    def __new__(cls, count: int = 0, checksum: int = 0) -> Self:
        offset = super().__new__(cls, count)
        offset.checksum = checksum
        return offset

    def after(self, event: bytes) -> "Offset":
        # These come last in an event, and differ between two runs that give the same answer.
        answer = event.partition(b',"usage":{')[0].partition(b',"timing":{')[0]
        return Offset(self + 1, zlib.crc32(answer, self.checksum))


def decode_timing(stored: Json) -> Timing:
    return Timing(stored["queue_ms"], stored["compute_ms"], stored["batch_size"])


def without_timing(event: bytes) -> bytes:
    return orjson.dumps({name: value for name, value in orjson.loads(event).items() if name != "timing"})


def encode_success(
    request_id: str, items: list[Json] | Written, model: str, rest: Json, *, large: bool = False
) -> bytes:
    """A `large` one is written in pieces, which lets other threads run meanwhile."""
    stored = _stored(request_id, "SUCCESS", {"items": items, "model": model, **rest})
    return b"".join(pieces(stored)) if large else write_json(stored)


def is_success(stored: bytes) -> bool:
    """Whether `encode_success` wrote this."""
    return stored.startswith(_BEFORE_ITEMS)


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
    text = f"{error.code}: {detail['message']}"
    exception = {"exc_module": module, "exc_type": name, "exc_message": [text], "error": detail}
    return write_json(_stored(request_id, status, mend_all(exception)))


def _stored(request_id: str, status: str, result: Json) -> Json:
    return {
        "status": status,
        "result": result,
        "traceback": None,
        "children": (),
        "date_done": datetime.now(UTC),
        "task_id": request_id,
        "busload": VERSION,
    }


def not_finite() -> ItemError:
    return ItemError("the model gave NaN or infinity for this item", code="not_finite")


def decode_item_error(error: Json) -> ItemError:
    return ItemError(error["message"], code=error["code"])


@dataclass(slots=True)
class Snapshot:
    """A request at one moment."""

    id: str
    status: Status
    kind: str | None  # None for a stock request that was revoked before it was claimed
    stored: bytes | None  # the value of its Celery result key
    events: list[bytes]  # each an `Event` in JSON
    look_again_in: float | None  # it may change by then without a notice, as when it expires
    fingerprint: str | None = None  # of the version that wrote its events
    model: str = ""  # the name of the one that it was queued for
    writer: tuple[str, int] | None = None  # its last claim. Under one claim, events are only ever added
    seam: int | None = None  # the events after this many may stand in the place of some that Redis lost
    offsets: Sequence[int] = ()  # of its events, set by a `Cursor`; past the seam, each is an `Offset`

    def is_before_seam(self, count: int) -> bool:
        """Whether its first `count` events are the only ones that ever had those numbers."""
        return self.seam is None or count <= self.seam

    @property
    def final(self) -> bool:
        return self.status not in OPEN

    def result(self) -> Json:
        """The result of a final request; or raises what became of it."""
        if self.status == "cancelled":
            raise RequestCancelled(f"request {self.id} was cancelled")
        if self.status == "expired":
            raise RequestExpired(f"request {self.id} was not done by its deadline")
        if self.stored is None:
            gone = f"request {self.id} {self.status}, but its result was delivered and dropped"
            raise UnknownRequest(gone, code="result_released")
        result: Json = orjson.loads(self.stored)["result"]
        if self.status == "succeeded":
            return result
        # An older stock worker that hears a revoke overwrites a failure, and its details with it.
        error = result.get("error") or {"code": "failed", "message": "the request failed"}
        items = [decode_item_error(item) for item in error.get("items", ())]
        raise RequestFailed(error["message"], code=error["code"], param=error.get("param"), items=items)

    def result_with_raw_items(self) -> Json:
        """`result`, with the items left as JSON to be passed on: a million floats are slow to parse."""
        stored = self.stored or b""
        end = stored.rfind(_AFTER_ITEMS) if stored.startswith(_BEFORE_ITEMS) else -1
        if end < 0:
            return self.result()
        rest = replace(self, stored=_BEFORE_ITEMS + stored[end:]).result()
        return rest | {"items": orjson.Fragment(stored[len(_BEFORE_ITEMS) - 1 : end + 1])}
