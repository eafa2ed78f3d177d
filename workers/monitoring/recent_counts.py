"""A worker's share of its queue's recent counts, which go to Redis with each renewal of the lease."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from busload.batching.window.pace import CostModel
from busload.store.claims import Verdict
from busload.wire import recent
from busload.workers.engines.protocol import EngineInfo
from busload.workers.runtime.observer import Call, Observer
from busload.workers.runtime.request import Request


class RecentCounts(Observer):
    """For one queue. Where adapters share a call, each gets a part of its time, by their requests in it."""

    def __init__(self, engine: EngineInfo, adapter: str = "") -> None:
        self._adapter = adapter
        self._engine = engine
        self._lock = threading.Lock()
        self._counts: defaultdict[str, float] = defaultdict(float)
        self._latencies: list[float] = []
        self._cost = CostModel()
        self._fill = 0.0

    def called(self, call: Call) -> None:
        engine = self._engine
        if not (part := self._part_of(call)):
            return
        with self._lock:
            counts = self._counts
            # A step without items waited on a remote server, whose load is as it was last seen.
            if call.size:
                by_size, by_tokens = call.size / engine.max_batch_size, call.tokens / engine.max_batch_tokens
                self._fill = min(1.0, max(by_size, by_tokens, call.kv_usage or 0.0))
                self._cost.observe(call.tokens, call.seconds)
                counts[recent.BATCHES] += 1
                counts[recent.BATCH_ITEMS] += call.size
                counts[recent.FILL_PPM] += self._fill * 1e6
            busy = part * call.seconds * 1e6 / engine.concurrency
            counts[recent.BUSY_US] += busy
            counts[recent.WORK_US] += busy * (1 - self._slack(call))

    def _part_of(self, call: Call) -> float:
        if not (self._engine.adapters and call.requests):
            return 0.0 if self._adapter else 1.0
        return sum(request.adapter == self._adapter for request in call.requests) / len(call.requests)

    def _slack(self, call: Call) -> float:
        """The part of a call's time that a full batch would have saved its items.

        A GPU that runs one item after another is always busy, and yet has room for many times as many.
        """
        if call.closed_by in ("size", "tokens"):
            return 0.0
        fixed, variable = self._cost.per_batch, self._cost.per_token * call.tokens
        return (1 - self._fill) * fixed / (fixed + variable) if fixed else 0.0

    def settled(self, outcomes: Sequence[tuple[Request, Verdict]]) -> None:
        now = time.monotonic()
        latencies, failed, items, stock_items = [], 0, 0, 0
        for request, verdict in outcomes:
            if request.adapter != self._adapter:
                continue
            if verdict == "failed":
                failed += 1
            elif verdict != "succeeded":
                continue
            latencies.append(now - request.claim.arrived)
            if request.spent.started is not None:
                items += len(request.items)
            if not (request.message and request.message.admitted):
                stock_items += len(request.items)
        with self._lock:
            self._latencies += latencies
            self._counts[recent.FAILED] += failed
            self._counts[recent.ITEMS] += items
            # Redis cannot tell how many items a stock message holds.
            self._counts[recent.ARRIVED] += stock_items

    def note_reload(self, seconds: float) -> None:
        with self._lock:
            self._counts[recent.LOAD_US] += seconds * 1e6

    def take(self) -> dict[str, int]:
        """The counts since the last call."""
        with self._lock:
            counts, self._counts = self._counts, defaultdict(float)
            latencies, self._latencies = self._latencies, []
        counts[recent.REQUESTS] = len(latencies)
        for bucket, requests in Counter(map(recent.latency_bucket, latencies)).items():
            counts[recent.latency_name(bucket)] = requests
        return {name: round(amount) for name, amount in counts.items() if amount}
