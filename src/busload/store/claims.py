"""What a worker and the store tell each other of the requests under a lease."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from busload.store.history import Work
from busload.wire.results import Status
from busload.wire.tenants import DEFAULT_TENANT

# "lost": the request is open, but this worker's claim on it no longer counts.
Verdict = Status | Literal["lost"]


@dataclass(slots=True)
class Claim:
    """A request under this worker's lease. Its times are on this machine's monotonic clock."""

    id: str
    serial: int  # with the owner, the token without which the request cannot be settled
    lane: int
    arrived: float
    deadline: float
    alone: bool  # it was in hand when two workers died
    streamed: bool  # an earlier worker stored events for it
    message: bytes | None  # None for a large one, which is left for `Lease.fetch`
    items: int = 1  # for a stock message, a guess from its size
    size: int = 0  # of the message
    tenant: str = DEFAULT_TENANT
    weight: float = 1.0  # its tenant's
    generation: int = 0  # its tenant's
    backlog: bool = False  # its tenant has more waiting in this lane
    in_pinned_queue: bool = False

    @property
    def cache_salt(self) -> str:
        """Unlike its tenant's name, this is never given out again."""
        return f"{self.tenant}~{self.generation}" if self.generation else self.tenant


@dataclass(slots=True)
class Fetched:
    """A claim's message, and what earlier workers stored if it is a generation."""

    message: bytes
    fingerprint: str = ""  # of their model
    events: Sequence[bytes] = ()


@dataclass(frozen=True, slots=True)
class Reservation:
    """A request that must run alone, and waits out of line until this worker holds nothing else."""

    id: str
    lane: int


@dataclass(slots=True)
class Claimed:
    """What one claim took, and what it left."""

    claims: list[Claim]
    left: list[int]  # about how many messages in each lane this worker could still take; 0 only if none
    reserved: Reservation | None
    shared: bool = False  # tenants exist

    def room_left(self, room: Sequence[int]) -> list[int]:
        left = list(room)
        for claim in self.claims:
            left[claim.lane] = max(0, left[claim.lane] - claim.items)
        return left

    def joined(self, later: "Claimed") -> "Claimed":
        left = [mine + theirs for mine, theirs in zip(self.left, later.left, strict=True)]
        return Claimed(self.claims + later.claims, left, later.reserved, self.shared or later.shared)


@dataclass(slots=True)
class Update:
    """News of a held request: events, a final state, or both; or else an `eta` to set it aside until.

    `work` comes with events or a final state; or alone, for a request ended over the worker's head.
    """

    claim: Claim
    events: list[bytes] = field(default_factory=list)
    offset: int = 0  # how many events come before these
    state: Status | None = None
    result: bytes = b""
    canvas: bool = False
    dead: str | None = None  # why the message belongs with the dead letters
    eta: float | None = None
    pinned: str | None = None  # the version to pass it on to; the `state` is for when there is no such one
    begin_again: bool = False  # rather than either of those, if nobody has seen its events
    work: Work | None = None
    uploaded: int = 0  # how much of a large result Redis has


@dataclass(frozen=True)
class Poisoned:
    """A request, of any queue, that has just failed because three workers died with it."""

    id: str
    queue: str
    arrived: float  # Unix time


@dataclass(frozen=True)
class Renewal:
    """What a renewal found and did."""

    registered: bool
    callbacks_due: bool
    redone: int
    poisoned: list[Poisoned]
    current: str | None = None  # the fingerprint of its model's current version, once it has one of its own


@dataclass(frozen=True)
class Callback:
    id: str
    message: bytes
    result: bytes
    queue: str
