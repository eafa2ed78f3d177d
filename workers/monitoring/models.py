"""What is counted of a listed model. The counts outlast its loads."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from busload.store.claims import Verdict
from busload.wire.models import ModelInfo
from busload.workers.engines.protocol import EngineInfo
from busload.workers.monitoring.metrics import Metrics, family
from busload.workers.monitoring.recent_counts import RecentCounts
from busload.workers.runtime.observer import Call, Observer
from busload.workers.runtime.request import Request

# Its rate is that of about its last so many seconds of work.
_RATE_SECONDS = 10.0


class ModelMonitors(Observer):
    def __init__(self, model: ModelInfo) -> None:
        self.is_loaded = False
        self.loads = 0  # tries, good or bad
        self.load_seconds: float | None = None  # of the last good one
        self.last_used = -math.inf
        self.last_lane = 0
        self.recent: dict[str, RecentCounts] = {}  # by queue
        self._model = model
        self._metrics: Metrics | None = None
        self._earlier_audits = Counter(passed=0, failed=0)
        self._tokens = self._seconds = 0.0

    @property
    def observers(self) -> list[Observer]:
        return [self, *self.recent.values(), *([self._metrics] if self._metrics else [])]

    @property
    def tokens_per_second(self) -> float | None:
        return self._tokens / self._seconds if self._tokens and self._seconds else None

    def audits(self) -> Counter[str]:
        audits = self._earlier_audits.copy()
        if self._metrics and (ladder := self._metrics.engine.ladder):
            audits.update(ladder.audits)
        return audits

    def note_loaded(self, models: Mapping[str, ModelInfo], engine: EngineInfo, seconds: float) -> None:
        """`models` are by adapter."""
        if self._metrics:
            self._earlier_audits, self._metrics.engine = self.audits(), engine
            self.recent[self._model.queue].note_reload(seconds)
        else:
            self._metrics = Metrics(self._model, engine, [model for model in models.values() if model.base])
            self.recent = {model.queue: RecentCounts(engine, adapter) for adapter, model in models.items()}
        self.is_loaded, self.load_seconds = True, seconds
        self.loads += 1

    def called(self, call: Call) -> None:
        kept = math.exp(-call.seconds / _RATE_SECONDS)
        self._tokens, self._seconds = kept * self._tokens + call.tokens, kept * self._seconds + call.seconds

    def settled(self, outcomes: Sequence[tuple[Request, Verdict]]) -> None:
        self.last_used, self.last_lane = time.monotonic(), outcomes[-1][0].claim.lane

    def collect(self) -> Iterator[Metric]:
        gauge, counter = (
            partial(family, each, self._model) for each in (GaugeMetricFamily, CounterMetricFamily)
        )
        engine = self._metrics.engine if self._metrics and self.is_loaded else None
        yield gauge("model_loaded", "1 while the model is loaded.", int(self.is_loaded))
        yield gauge("model_memory_bytes", "Its weights and KV cache.", engine.memory_bytes if engine else 0)
        yield counter("model_loads", "Tries to load it.", self.loads)
        yield counter("audits", "Probes with a known answer in live batches.", self.audits(), "result")
        if self._metrics:
            yield gauge("model_load_seconds", "How long its last load took.", self.load_seconds)
            yield from self._metrics.collect()
        if engine and engine.device.startswith("cuda"):
            from busload.workers.monitoring.gpu import GpuMetrics

            yield from GpuMetrics.of_device(self._model, engine.device).collect()


class AllModels(Collector):
    """Prometheus wants each metric's samples together."""

    def __init__(self, monitors: Callable[[], Iterable[ModelMonitors]]) -> None:
        self._monitors = monitors

    def collect(self) -> list[Metric]:
        families: dict[str, Metric] = {}
        for metric in (metric for model in self._monitors() for metric in model.collect()):
            if (first := families.setdefault(metric.name, metric)) is not metric:
                first.samples += metric.samples
        return list(families.values())
