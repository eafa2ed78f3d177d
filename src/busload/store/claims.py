"""What a worker and the store tell each other of the requests under a lease."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from busload.store.history import Work
from busload.wire.results import Status
from busload.wire.tenants import DEFAULT_TENANT

# "lost": the request is open, but this worker's claim on it no longer counts.
Verdict = Status | Literal["lost"]
Topic = Literal["work", "ended", "order"]


class Notice(NamedTuple):
    topic: Topic
    queue: str  # that has work
    text: str  # the tenant whose work it is, the id of a held request that was ended, or an operator's order


@dataclass(slots=True)
class Claim:
    """A request under this worker's lease. Its times are on this machine's monotonic clock."""

    id: str
    serial: int  # with the owner, the token without which the request cannot be settled
    lane: int
    arrived: float
    deadline: float
    message: bytes | None  # None for a large one, which is left for `Lease.fetch`
    size: int = 0  # of the message
    items: int = 1  # for a stock message, a guess from its size
    tenant: str = DEFAULT_TENANT
    weight: float = 1.0  # its tenant's
    generation: int = 0  # its tenant's
    backlog: bool = False  # its tenant has more waiting in this lane
    is_suspect: bool = False  # it was in hand when two workers died, and must run alone
    streamed_by: str | None = None  # the fingerprint of an earlier worker that stored events for it
    attachments: int = 0

    @property
    def cache_salt(self) -> str:
        """Unlike its tenant's name, this is never given out again."""
        return f"{self.tenant}~{self.generation}" if self.generation else self.tenant

    @property
    def is_whole(self) -> bool:
        """Whether there is nothing to fetch."""
        return not (self.message is None or self.streamed_by or self.attachments)


@dataclass(slots=True)
class Fetched:
    message: bytes
    attachments: Sequence[bytes] = ()
    events: Sequence[bytes] = ()  # what earlier workers stored of a generation


@dataclass(slots=True)
class Claimed:
    """What one claim took, and what it left."""

    claims: list[Claim]
    left: list[int]  # about how many messages are in each lane; 0 only if none
    shared: bool = False  # tenants exist


@dataclass(slots=True)
class Update:
    """News of a held request: events, a final state, or both; or else an `eta` to set it aside until.

    `work` comes with events or a final state; or by itself, for a request ended over the worker's head.
    """

    claim: Claim
    events: list[bytes] = field(default_factory=list)
    offset: int = 0  # how many events come before these
    fingerprint: str = ""  # of the version that wrote them
    work: Work | None = None
    state: Status | None = None
    result: bytes = b""
    upload: str | None = None  # the key of a large result, in place of `result`
    callbacks: bool = False  # it has some to be sent
    unreadable: str | None = None  # why the message belongs with the dead letters
    pass_to: str | None = None  # the queue of the version that it needs; `state` is for when there is none
    begin_again: bool = False  # rather than either of those, if nobody has seen its events
    eta: float | None = None
    alone: bool = False  # it is a suspect, and is about to run with nothing else


@dataclass(frozen=True)
class Poisoned:
    """A request, of any queue, that has just failed because three workers died with it."""

    id: str
    queue: str
    arrived: float  # Unix time


@dataclass(frozen=True)
class Renewal:
    """What a heartbeat found and did."""

    generation: str  # the catalog's
    callbacks_due: bool
    redone: int
    poisoned: list[Poisoned]


@dataclass(frozen=True)
class Callback:
    id: str
    message: bytes
    result: bytes
    queue: str
