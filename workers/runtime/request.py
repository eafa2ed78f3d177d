"""A request while a worker holds it."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from busload.errors import BusloadError, ItemError
from busload.kinds.generate import Completion, ToolCallDelta
from busload.kinds.generate.answers import join_tool_calls
from busload.store.claims import Claim
from busload.wire.bodies import Body
from busload.wire.messages import Message
from busload.wire.models import ModelInfo
from busload.wire.results import Timing
from busload.workers.engines.protocol import Item, Outage

# A claimed request is fetched, decoded and tokenised, and is then "prepared". If its body needs a slow check,
# it is "checking" and "checked" on the way. It is "lost" if its claim ended before its message was fetched.
Phase = Literal["claimed", "checking", "checked", "prepared", "lost"]


@dataclass(slots=True)
class Spent:
    """What the model has spent on a request. Its times are on the monotonic clock."""

    started: float | None = None
    first_token: float | None = None
    compute: float = 0.0  # seconds in the model calls that the request was part of
    batch_size: int = 0  # of the largest of them
    tokens: int = 0  # of the items that had left for the model, if the request was dropped before it was done

    def note_call(self, started: float, seconds: float, batch_size: int) -> None:
        self.compute += seconds
        self.batch_size = max(self.batch_size, batch_size)
        if self.started is None:
            self.started = started


@dataclass(slots=True)
class Stream:
    """A generation's events."""

    stored: int = 0  # how many Redis has
    unsent: list[bytes] = field(default_factory=list)
    size: int = 0  # of them all, in bytes
    begun: dict[int, "PartialAnswer"] = field(default_factory=dict)  # by index, even if they then failed


@dataclass(slots=True, eq=False, weakref_slot=True)
class Request:
    """A claimed request, from its message to its result."""

    claim: Claim
    model: ModelInfo  # the version whose queue it came from
    phase: Phase = "claimed"
    dropped: bool = False  # in any phase: it is no longer this worker's to run

    # What it asks. Until it is prepared, these may be changing on another thread.
    message: Message | None = None  # None if it could not be read
    body: Body | None = None
    was_slow: bool = False  # to prepare
    check: Future[None] | None = None
    items: Sequence[Item | ItemError] = ()
    expected_bytes: int = 0  # of its result

    # What it has so far. Each item's value is None, and then the engine's answer or an ItemError.
    values: list[Any] = field(default_factory=list)
    unanswered: int = 0
    stream: Stream = field(default_factory=Stream)
    spent: Spent = field(default_factory=Spent)

    # Why it leaves without a result, if it does.
    error: BusloadError | None = None  # it fails as a whole
    eta: float | None = None  # it was claimed too early, and is set aside until this monotonic time
    pinned: str | None = None  # it needs this other version; its `error` is for when there is none
    outage: Outage | None = None  # it goes back in line

    @property
    def id(self) -> str:
        return self.claim.id

    @property
    def adapter(self) -> str:
        return self.model.name if self.model.base else ""

    @property
    def done(self) -> bool:
        return self.error is not None or self.unanswered == 0

    def wanted(self, now: float) -> bool:
        """Whether model time may still be spent on it."""
        return not (self.dropped or self.outage) and now < self.claim.deadline

    def postpone(self, outage: Outage) -> None:
        if self.outage is None or outage.suspect:
            self.outage = outage

    @property
    def timing(self) -> Timing:
        """So far."""
        spent = self.spent
        waited = 0.0 if spent.started is None else max(0.0, spent.started - self.claim.arrived)
        return Timing(_milliseconds(waited), _milliseconds(spent.compute), spent.batch_size)


@dataclass(slots=True)
class PartialAnswer:
    """A generated item, as far as it has come."""

    pieces: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[str, Any]] | None = None
    finish_reason: str | None = None
    usage: dict[str, int] = field(default_factory=dict)

    def completion(self) -> Completion:
        text, reasoning = "".join(self.pieces), "".join(self.reasoning)
        calls = join_tool_calls(self.tool_calls)
        return Completion(text, self.finish_reason or "", self.logprobs, reasoning, calls)


def _milliseconds(seconds: float) -> float:
    """To two places. `round` with places takes five times as long."""
    return round(seconds * 100_000) / 100


def detached(error: BusloadError) -> BusloadError:
    """An error that is safe to keep: a traceback holds the drain loop's frames, and so a whole batch."""
    error.__context__ = None
    return error.with_traceback(None)
