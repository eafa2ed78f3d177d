"""A request while a worker holds it."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from busload.errors import BusloadError, ItemError
from busload.kinds.generate import Completion, ToolCallDelta
from busload.kinds.generate.answers import join_tool_calls
from busload.store.claims import Claim
from busload.wire.bodies import Body
from busload.wire.messages import Message
from busload.wire.results import Timing
from busload.workers.engines.protocol import Item, Outage


@dataclass(slots=True, eq=False, weakref_slot=True)
class Request:
    """A claimed request, from its decoded body to its result. Its times are on the monotonic clock."""

    claim: Claim
    adapter: str = ""  # whose queue it came from, unless that is the model's own
    prepared: bool = False  # until then, the fields below may be changing on another thread
    lost: bool = False  # its claim had ended by the time that its message was fetched
    message: Message | None = None  # None if it could not be read
    body: Body | None = None
    check: Future[None] | None = None  # of its body, which must pass before the rest is prepared
    is_checked: bool = False
    items: Sequence[Item | ItemError] = ()
    # One for each item: the engine's answer or an ItemError. None until then.
    values: list[Any] = field(default_factory=list)
    unanswered: int = 0
    expected_bytes: int = 0  # of its result
    error: BusloadError | None = None  # why the request as a whole ends without a result
    eta: float | None = None  # it was claimed too early, and must be set aside until then
    pinned: str | None = None  # the other version that it needs; its `error` is for when there is none
    outage: Outage | None = None  # why it must go back in line unfinished
    dropped: bool = False  # it is no longer this worker's to run

    # A generation's events: how many Redis has, and those that it has not yet.
    stored_events: int = 0
    new_events: list[bytes] = field(default_factory=list)
    event_bytes: int = 0  # of them all
    begun: dict[int, "PartialAnswer"] = field(default_factory=dict)  # by index, even if they then failed

    started: float | None = None
    first_token: float | None = None
    compute: float = 0.0  # seconds in the model calls that it was part of
    batch_size: int = 0  # of the largest of them
    tokens_run: int = 0  # of the items that had left for the model, if it was dropped before it was done

    @property
    def id(self) -> str:
        return self.claim.id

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
        waited = 0.0 if self.started is None else max(0.0, self.started - self.claim.arrived)
        return Timing(_milliseconds(waited), _milliseconds(self.compute), self.batch_size)

    def note_call(self, started: float, seconds: float, batch_size: int) -> None:
        self.compute += seconds
        self.batch_size = max(self.batch_size, batch_size)
        if self.started is None:
            self.started = started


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
