"""A worker's Prometheus metrics: counted in plain numbers, and shaped only when scraped."""

import re
import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, cast, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from busload.batching.window.window import Reason
from busload.errors import ItemError
from busload.kinds import KINDS
from busload.store.claims import Verdict
from busload.wire.lanes import LANES, first_priority
from busload.wire.models import ModelInfo
from busload.workers.engines.protocol import EngineInfo
from busload.workers.runtime.observer import Call, Observer
from busload.workers.runtime.request import Request

_SECONDS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    120,
    300,
    900,
    3600,
)
_SIZES = tuple(2**power for power in range(12))
_TOKENS = tuple(2**power for power in range(18))

# A batched task can make up its own error codes, so only so many, and only tame ones, become labels.
_MAX_CAUSES = 32
_TAME_CAUSE = re.compile(r"[a-z_]{1,40}")
# Exported from the start, because Prometheus sees no increase in a series' first sample.
_USUAL_CAUSES = ("model_error", "out_of_memory", "transient")


class Histogram:
    """Cheap to fill: the client library's takes a lock for every value, and `Metrics` one for many."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def add(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def buckets_and_sum(self) -> tuple[list[tuple[str, int]], float]:
        bounds = [*map(floatToGoString, self._bounds), "+Inf"]
        return list(zip(bounds, accumulate(self._counts), strict=True)), self._sum


def family(
    of_type: type[Any], model: ModelInfo, name: str, description: str, values: Any, by: str | None = None
) -> Metric:
    """One of a model's metrics. `values` is a number or a `Histogram`, or with `by`, one for each label."""
    metric = of_type(f"busload_{name}", description, labels=["kind", "model", *([by] if by else [])])
    for label, value in values.items() if by else [(None, values)]:
        labels = [model.kind, model.name, *([label] if by else [])]
        metric.add_metric(labels, *(value.buckets_and_sum() if isinstance(value, Histogram) else [value]))
    return cast(Metric, metric)


class Metrics(Observer, Collector):
    """A request counts under its adapter's name. A model call, which they share, counts under the base's."""

    def __init__(self, model: ModelInfo, engine: EngineInfo, adapters: Sequence[ModelInfo] = ()) -> None:
        self._adapters = {adapter.name: Metrics(adapter, engine) for adapter in adapters}
        self.engine = engine  # of its last load
        self._gauge = partial(family, GaugeMetricFamily, model)
        self._counter = partial(family, CounterMetricFamily, model)
        self._histogram = partial(family, HistogramMetricFamily, model)
        self._generates = KINDS[model.kind].streams
        self._lock = threading.Lock()

        self._batch_size, self._batch_tokens = Histogram(_SIZES), Histogram(_TOKENS)
        self._batch_seconds = Histogram(_SECONDS)
        self._closed_by = Counter[str](dict.fromkeys(get_args(Reason), 0))
        self._busy_seconds = 0.0
        self._padding = self._retries = self._preemptions = 0
        self._kv_usage: float | None = None

        self._queue_seconds = [Histogram(_SECONDS) for _ in LANES]
        self._total_seconds = [Histogram(_SECONDS) for _ in LANES]
        self._compute_seconds, self._first_token_seconds = Histogram(_SECONDS), Histogram(_SECONDS)
        self._items = self._generated_tokens = 0
        self._drafted = self._accepted = 0
        self._batch_errors, self._request_errors, self._item_errors = (
            Counter(dict.fromkeys(_USUAL_CAUSES, 0)) for _ in range(3)
        )

    def called(self, call: Call) -> None:
        with self._lock:
            self._busy_seconds += call.seconds / self.engine.concurrency
            self._padding += call.padding
            self._generated_tokens += call.generated
            self._drafted += call.drafted
            self._accepted += call.accepted
            self._retries += call.retries
            self._preemptions += call.preemptions
            if call.kv_usage is not None:
                self._kv_usage = call.kv_usage
            if call.closed_by:
                self._closed_by[call.closed_by] += 1
            if call.error:
                _count_cause(self._batch_errors, call.error)
            if call.size:
                self._batch_size.add(call.size)
                self._batch_tokens.add(call.tokens)
                self._batch_seconds.add(call.seconds)

    def settled(self, outcomes: Sequence[tuple[Request, Verdict]]) -> None:
        now = time.monotonic()
        with self._lock:
            for request, verdict in outcomes:
                if verdict == "succeeded" or verdict == "failed":
                    own = self._adapters.get(request.adapter, self)
                    own._time(request, now)
                    own._count(request, verdict)

    def _time(self, request: Request, now: float) -> None:
        # `arrived` comes from Redis's clock, in whole milliseconds, so a difference can fall just below zero.
        arrived, lane = request.claim.arrived, request.claim.lane
        self._total_seconds[lane].add(now - arrived if now > arrived else 0.0)
        if (started := request.spent.started) is not None:
            self._queue_seconds[lane].add(started - arrived if started > arrived else 0.0)
            self._compute_seconds.add(request.spent.compute)
        # A resumed stream's caller had its first token from an earlier worker.
        if request.spent.first_token is not None and not request.claim.streamed_by:
            self._first_token_seconds.add(max(0.0, request.spent.first_token - arrived))

    def _count(self, request: Request, verdict: Verdict) -> None:
        if verdict == "failed":
            _count_cause(self._request_errors, request.error.code if request.error else "other")
        for value in request.values:
            if isinstance(value, ItemError):
                _count_cause(self._item_errors, value.code)
            elif value is not None:
                self._items += 1

    def collect(self) -> list[Metric]:
        with self._lock:
            requests = list(self._requests())
            for adapter in self._adapters.values():
                for ours, theirs in zip(requests, adapter._requests(), strict=True):
                    ours.samples += theirs.samples
            return [*self._batches(), *requests, *(self._generation() if self._generates else ())]

    def _batches(self) -> Iterator[Metric]:
        yield self._histogram("batch_size", "Items in a model call.", self._batch_size)
        yield self._histogram("batch_tokens", "Tokens in a model call, without padding.", self._batch_tokens)
        yield self._histogram("batch_seconds", "How long a model call took.", self._batch_seconds)
        yield self._gauge("batch_size_limit", "Items in a batch, at most.", self.engine.max_batch_size)
        yield self._gauge("batch_tokens_limit", "Tokens in a batch, at most.", self.engine.max_batch_tokens)
        yield self._counter(
            "windows_closed", "Batches, by what closed the window.", self._closed_by, "reason"
        )
        yield self._counter("padding_tokens", "Tokens computed that belong to no item.", self._padding)
        yield self._counter("engine_busy_seconds", "Time in model calls.", self._busy_seconds)
        yield self._counter("batch_errors", "Model calls that raised.", self._batch_errors, "cause")
        yield self._counter("retries", "Model calls repeated after a transient error.", self._retries)

    def _requests(self) -> Iterator[Metric]:
        yield self._by_lane("request_seconds", "From arrival to the stored result.", self._total_seconds)
        yield self._by_lane("request_queue_seconds", "From arrival to the model.", self._queue_seconds)
        yield self._histogram("request_compute_seconds", "A request's model calls.", self._compute_seconds)
        yield self._counter("items", "Items answered without an error.", self._items)
        yield self._counter("request_errors", "Requests that failed.", self._request_errors, "cause")
        yield self._counter("item_errors", "Items that failed.", self._item_errors, "cause")
        if self._generates:
            yield self._histogram(
                "first_token_seconds", "From arrival to a token.", self._first_token_seconds
            )

    def _generation(self) -> Iterator[Metric]:
        yield self._counter("generated_tokens", "Tokens generated.", self._generated_tokens)
        yield self._counter("draft_tokens", "Tokens guessed from the context, and checked.", self._drafted)
        yield self._counter("accepted_draft_tokens", "Guessed tokens that were right.", self._accepted)
        yield self._counter("preemptions", "Sequences paused to free KV blocks.", self._preemptions)
        if self._kv_usage is not None:
            yield self._gauge("kv_cache_usage_ratio", "The part of the KV cache in use.", self._kv_usage)

    def _by_lane(self, name: str, description: str, histograms: Sequence[Histogram]) -> Metric:
        by_priority = {str(first_priority(lane)): histograms[lane] for lane in LANES}
        return self._histogram(name, description, by_priority, "lane")


def _count_cause(causes: Counter[str], code: object) -> None:
    if isinstance(code, str) and (
        code in causes or (len(causes) < _MAX_CAUSES and _TAME_CAUSE.fullmatch(code))
    ):
        causes[code] += 1
    else:
        causes["other"] += 1
