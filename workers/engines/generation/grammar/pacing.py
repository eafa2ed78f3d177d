"""Keeping a slow constraint out of the step: its work goes to another thread, and only its answer waits."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

from busload.workers.engines.generation.grammar.matcher import Grammar, Matcher

T = TypeVar("T")

_FREE_SECONDS = 0.001  # of each piece of work; nearly all take far less
_SLOW_SECONDS = 0.01
_BURST_SECONDS = 0.05
_SHARE = 0.25


class TimeBudget:
    """A token bucket of the engine's time, for constraints that take longer than usual."""

    def __init__(self) -> None:
        self._seconds = _BURST_SECONDS
        self._as_of = time.monotonic()

    @property
    def seconds(self) -> float:
        return min(self._seconds + _SHARE * (time.monotonic() - self._as_of), _BURST_SECONDS)

    def charge(self, seconds: float) -> None:
        if seconds > _FREE_SECONDS:
            self._seconds, self._as_of = self.seconds - (seconds - _FREE_SECONDS), time.monotonic()


class PacedGrammar:
    """A grammar that has once been slow works on a thread of its own from then on."""

    def __init__(self, grammar: Grammar, budget: TimeBudget, trial_seconds: float) -> None:
        self.grammar = grammar
        self._budget = budget
        self._is_slow = trial_seconds > _SLOW_SECONDS
        self._thread = ThreadPoolExecutor(1, "slow-grammar")  # it starts on first use

    @property
    def is_quick(self) -> bool:
        """While the budget is deep in debt, none is: many grammars may turn slow in one step."""
        return not self._is_slow and self._budget.seconds > -_BURST_SECONDS

    def run_inline(self, work: Callable[[], T]) -> T:
        began = time.thread_time()
        result = work()
        seconds = time.thread_time() - began
        self._budget.charge(seconds)
        self._is_slow |= seconds > _SLOW_SECONDS
        return result

    def run_in_thread(self, work: Callable[[], T]) -> Future[T]:
        """It waits for as long as the budget allows."""
        began = time.monotonic()
        future = self._thread.submit(work)
        timeout = _FREE_SECONDS + max(self._budget.seconds, 0)
        wait([future], timeout)
        self._budget.charge(min(time.monotonic() - began, timeout))
        return future


class PacedMatcher:
    """A `Matcher` for the engine's thread. Pacing decides when an answer gains a token, but never which."""

    def __init__(self, grammar: PacedGrammar, matcher: Matcher) -> None:
        self.is_stalled = False  # whether its answer had no mask in this step, so that its sample is void
        self._grammar = grammar
        self._matcher = matcher
        self._length = len(matcher.tokens)  # as the answer knows it
        self._work: Future[Any] | None = None

    def append(self, token: int) -> None:
        self._matcher.tokens.append(token)
        self._advance()

    def poll(self) -> tuple[list[int], bool, bool] | None:
        """The answer's new tokens, whether it is complete, and whether it has failed. None until known."""
        matcher = self._matcher
        if self._is_busy or matcher.is_behind:
            return None
        tokens, self._length = matcher.tokens[self._length :], len(matcher.tokens)
        return tokens, matcher.is_complete, matcher.has_failed

    def allowed_along(self, draft: Sequence[int]) -> list[bytes] | None:
        """As a `Matcher`'s. None if the answer sits this step out."""
        # A draft's masks may be why it sat out the last.
        masks = self._masks(() if self.is_stalled else draft)
        self.is_stalled = masks is None
        return masks

    def pause(self) -> None:
        """Wait a moment for its work, in a step that has nothing else to do."""
        if self._work:
            wait([self._work], _SLOW_SECONDS)

    @property
    def _is_busy(self) -> bool:
        if self._work and self._work.done():
            self._work.result()
            self._work = None
        return self._work is not None

    def _advance(self) -> None:
        if self._grammar.is_quick and not self._matcher.must_replay:
            self._grammar.run_inline(self._matcher.advance)
        else:
            self._work = self._grammar.run_in_thread(partial(self._matcher.advance, mask_first=True))

    def _masks(self, draft: Sequence[int]) -> list[bytes] | None:
        matcher = self._matcher
        if not self._is_busy and matcher.is_behind:
            self._advance()
        if self._is_busy or matcher.is_behind:
            return None
        if len(matcher.tokens) > self._length or matcher.is_complete or matcher.has_failed:
            return None
        work = partial(matcher.allowed_along, draft)
        if self._grammar.is_quick or (matcher.knows_mask and not draft):
            return self._grammar.run_inline(work)
        self._work = future = self._grammar.run_in_thread(work)
        return None if self._is_busy else future.result()
