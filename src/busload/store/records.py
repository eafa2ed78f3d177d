"""A request's record: one string, which decides its state. Only the scripts write it.

It holds none of the caller's text, and no copy of the message. A message whose record is not `queued`, in
that line and with that digest, is dead.

The string is JSON. But JSON would take a quarter of Redis's time, so a record that has only the usual fields
is packed instead: a zero byte, the numbers as doubles, and the texts, each ended by a zero byte.
"""

import struct
from functools import lru_cache
from typing import Literal, NamedTuple, NotRequired, TypedDict, cast

import orjson

from busload.store import keys
from busload.wire.models import kind_of_queue, name_of_queue
from busload.wire.results import Status

# How long a record outlives a result that was dropped, to catch late repeats.
BARE_RECORD_MS = 60_000
# A request that was in hand when so many workers died must run alone.
DEATHS_OF_A_SUSPECT = 2

# kept       its result waits to be collected, and counts towards the limit on those
# transient  its caller drops the result on delivery
# call       the same, and its caller gives up by its deadline; it is forgotten a minute after it ends
# stock      stock Celery sent it, so it was never admitted, and may have callbacks
Life = Literal["kept", "transient", "call", "stock"]


class Record(TypedDict):
    """Times are Redis's, in milliseconds. An id that was revoked unseen has only `state` and `expires`."""

    id: str
    state: Status | Literal["delayed"]
    line: str
    life: Life
    digest: str  # tells a repeat from another request under its id
    items: int  # for a stock message, a guess from its size
    size: int  # of its message
    arrived: int
    ttl: int  # of its result
    blobs: NotRequired[int]  # how many it has. The first is its message, for which a stub stands in line
    retains: NotRequired[bool]  # those last as long as its result

    # While it is open.
    bytes: NotRequired[int]  # what admission charged
    tokens: NotRequired[int]  # an estimate
    deadline: NotRequired[int]
    watchers: NotRequired[str]

    # Once it has been claimed. Only the last claim, by its owner and serial, may settle it.
    owner: NotRequired[str]
    serial: NotRequired[int]
    deaths: NotRequired[int]
    alone: NotRequired[bool]  # it is a suspect, and its worker runs nothing else
    prompt: NotRequired[int]  # the tokens that it has used so far
    completion: NotRequired[int]
    cached: NotRequired[int]

    # Of a generation.
    fingerprint: NotRequired[str]  # of the version that wrote its events
    shown: NotRequired[bool]  # a client has read one of them
    replid: NotRequired[str]  # of the Redis on which it began
    seam: NotRequired[int]  # how many events it had when Redis may first have lost some

    # Once it is final.
    ended: NotRequired[int]
    expires: NotRequired[int]  # unset while its callbacks are yet to be sent
    error: NotRequired[str]  # its code
    work: NotRequired[str]  # its worker's words, as in history.py
    kept: NotRequired[int]  # the bytes that it is charged,
    period: NotRequired[int]  # and until when


# In the order of lua/lib/packing.lua. An unset number is -1, and an unset text is empty.
_NUMBERS = (
    *("items", "size", "arrived", "ttl"),
    *("bytes", "tokens", "deadline", "serial", "prompt"),
    *("ended", "expires", "kept", "period"),
)
_TEXTS = ("id", "state", "line", "life", "digest", "watchers", "owner", "work")
_HEAD = struct.Struct(f"<x{len(_NUMBERS)}d")
PACKED_RECORD = "<B" + "d" * len(_NUMBERS) + "s" * len(_TEXTS)  # for Lua's `struct`


def read_record(stored: bytes) -> Record:
    if stored[0]:
        return cast(Record, orjson.loads(stored))
    numbers = zip(_NUMBERS, _HEAD.unpack_from(stored), strict=True)
    texts = zip(_TEXTS, stored[_HEAD.size :].decode().split("\0"), strict=False)
    fields = {name: int(number) for name, number in numbers if number >= 0}
    return cast(Record, fields | {name: text for name, text in texts if text or name == "digest"})


def status_of(record: Record) -> Status:
    return "queued" if record["state"] == "delayed" else record["state"]


class Line(NamedTuple):
    """One tenant's list in one lane of a queue."""

    lane: int
    tenant: str
    queue: str

    def __str__(self) -> str:
        return f"{self.lane} {self.tenant} {self.queue}"

    @property
    def kind(self) -> str:
        return kind_of_queue(self.queue)

    @property
    def model(self) -> str:
        return name_of_queue(keys.name_queue(self.queue))


@lru_cache(maxsize=4096)
def parse_line(name: str) -> Line:
    lane, tenant, queue = name.split(" ", 2)
    return Line(int(lane), tenant, queue)
