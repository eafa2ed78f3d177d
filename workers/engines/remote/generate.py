"""Generation by a backend: one streamed call for each answer, and a bounded number at once."""

import asyncio
import time
from collections import defaultdict
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from operator import itemgetter
from queue import Empty, SimpleQueue
from typing import NamedTuple

from busload.batching.fairness import FairShare, Rank
from busload.batching.retry import RetryBudget
from busload.errors import ItemError, TransientError
from busload.kinds.generate import GenerateBody
from busload.workers.engines.protocol import (
    Delta,
    EngineInfo,
    EngineOptions,
    Item,
    Outage,
    SavedProgress,
    Step,
    fingerprint,
)
from busload.workers.engines.remote import faults
from busload.workers.engines.remote.answer import RemoteAnswer, join
from busload.workers.engines.remote.backend import Backend
from busload.workers.engines.remote.calls import calls_for
from busload.workers.engines.remote.dialect import Dialect
from busload.workers.engines.remote.health import BackendHealth

CONCURRENCY = 32
BATCH_TOKENS = 2**20  # the backend forms the real batches
STEP_SECONDS = 0.02


class Postponed(NamedTuple):
    sequence: int
    outage: Outage


class RemoteGenerator:
    """A step engine whose answers come from a backend. The backend's thread only fills the inbox."""

    def __init__(self, options: EngineOptions, budget: RetryBudget | None = None) -> None:
        slots = options.backend_concurrency or options.max_batch_size or CONCURRENCY
        self._backend = Backend(options, slots)
        self._budget = budget or RetryBudget()
        self._share: FairShare[Rank] = FairShare(options.lower_rank_share)
        self._lines: defaultdict[Rank, dict[int, tuple[float, RemoteAnswer]]] = defaultdict(dict)
        self._running: dict[int, Future[None]] = {}
        self._inbox: SimpleQueue[Delta | Postponed] = SimpleQueue()
        self._paused_until = 0.0
        self._retries = self._retries_reported = 0
        self._dialect = dialect = Dialect(self._backend)
        self._health = BackendHealth(self._backend, partial(dialect.try_call, dialect.probe))
        resuming = ", resumes streams" if dialect.resumes else ""
        self.info = EngineInfo(
            fingerprint=fingerprint(remote=options.model),
            max_batch_size=slots,
            max_batch_tokens=options.max_batch_tokens or BATCH_TOKENS,
            description=f"remote, {self._backend.address}, {slots} calls at once{resuming}",
            device="remote",
        )

    @property
    def outage(self) -> str | None:
        return self._health.outage

    def prepare(self, body: GenerateBody) -> list[Item | ItemError]:
        return [
            ItemError("the prompt is empty", code="empty_input")
            if call.fields.get("prompt") == ""
            else Item(call, call.prompt_tokens)
            for call in calls_for(body, self._dialect.limit_field)
        ]

    def add(self, sequence: int, item: Item, rank: Rank, progress: SavedProgress) -> Delta | None:
        call = self._dialect.translate(item.payload, item.tenant)
        answer = RemoteAnswer(sequence, call, progress, self._inbox.put)
        if not answer.can_go_on:
            return Delta(sequence, error=faults.interrupted("a worker stopped"))
        self._lines[rank][sequence] = item.virtual_time, answer
        return None

    def abort(self, sequence: int) -> None:
        for line in self._lines.values():
            line.pop(sequence, None)
        if call := self._running.pop(sequence, None):
            call.cancel()

    def kv_usage(self) -> None:
        return None

    def waiting(self, rank: Rank) -> int:
        return len(self._lines[rank])

    def step(self) -> Step:
        step = Step([])
        if outage := self.outage:
            for line in self._lines.values():
                step.postponed |= dict.fromkeys(line, Outage(outage))
                line.clear()
        self._fill_slots()
        joined: dict[int, Delta] = {}
        for update in self._received():
            if (sequence := update.sequence) not in self._running:
                continue
            if isinstance(update, Postponed):
                del self._running[sequence]
                step.postponed[sequence] = update.outage
                continue
            if update.finish_reason or update.error:
                del self._running[sequence]
                step.tokens += update.prompt_tokens + update.completion_tokens
            joined[sequence] = join(joined[sequence], update) if sequence in joined else update
        step.deltas += joined.values()
        step.sequences = list(joined.keys() | self._running.keys()) if joined else ()
        step.retries = self._retries - self._retries_reported
        self._retries_reported += step.retries
        return step

    def close(self) -> None:
        self._backend.close()

    def _fill_slots(self) -> None:
        while len(self._running) < self.info.max_batch_size and any(self._lines.values()):
            firsts = {
                rank: min(line.values(), key=itemgetter(0))[1] for rank, line in self._lines.items() if line
            }
            rank = self._share.choose({rank: answer.call.cost for rank, answer in firsts.items()})
            _, answer = self._lines[rank].pop(firsts[rank].sequence)
            self._share.record({rank: answer.call.cost}, firsts)
            self._running[answer.sequence] = self._backend.start(self._serve(answer))

    def _received(self) -> list[Delta | Postponed]:
        first = []
        with suppress(Empty):
            first.append(self._inbox.get(block=bool(self._running), timeout=STEP_SECONDS))
        return first + [self._inbox.get() for _ in range(self._inbox.qsize())]

    async def _serve(self, answer: RemoteAnswer) -> None:
        try:
            self._inbox.put(await self._attempt_with_retries(answer))
        except Outage as outage:
            self._inbox.put(Postponed(answer.sequence, outage.with_traceback(None)))
        except Exception as error:
            # Whatever went wrong, an answer without a last delta would hold its slot and its caller for ever.
            message = f"the call to the backend failed ({type(error).__name__})"
            self._inbox.put(Delta(answer.sequence, error=ItemError(message)))

    async def _attempt_with_retries(self, answer: RemoteAnswer) -> Delta:
        failures = 0
        while True:
            # A Retry-After speaks for the whole backend, so it also holds back calls that have not failed.
            await asyncio.sleep(self._paused_until - time.monotonic())
            self._health.require_up()
            sent_before = answer.deltas_sent
            try:
                last = await answer.attempt(self._backend)
            except TransientError as error:
                # An answer that gets further each time will end, so its failures do not add up.
                advanced = answer.deltas_sent > sent_before
                failures = 1 if advanced else failures + 1
                self._paused_until = max(self._paused_until, time.monotonic() + (error.retry_after or 0))
                await self._health.diagnose(error, blameless=advanced)
                delay = self._budget.delay(failures, time.monotonic(), error.retry_after)
                if delay is None:
                    message = f"{error.message}, on the last of {failures} attempts"
                    return Delta(answer.sequence, error=ItemError(message, code="backend_unavailable"))
                self._retries += 1
                await asyncio.sleep(delay)
            else:
                if last.error is None:
                    self._budget.succeeded()
                return last
