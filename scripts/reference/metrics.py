"""Every metric's name, labels and help, from the collectors of an idle gateway and an idle worker."""

from collections.abc import Iterable

from prometheus_client.core import Metric

from busload.producers.gateway.metrics import _Scrape
from busload.store.status import FleetStatus
from busload.wire.models import ModelInfo
from busload.workers.engines.protocol import EngineInfo
from busload.workers.monitoring.metrics import Metrics
from scripts.reference.markdown import names


def of_gateway() -> str:
    counts = dict.fromkeys(("delayed", "callbacks", "dead_letters", "stranded"), 0)
    status = FleetStatus(recent_seconds=60, models=[], stranded_lists=[], **counts)
    return _list(_Scrape(status, {}, {}).collect())


def of_worker() -> str:
    model = ModelInfo(kind="generate", name="any", max_queued_items=1, max_queued_bytes=1, result_ttl=1)
    collector = Metrics(model, EngineInfo("any", max_batch_size=1, max_batch_tokens=1))
    collector._kv_usage = 0.0  # exported only after a first step
    return _list(collector.collect())


def _list(families: Iterable[Metric]) -> str:
    ours = (family for family in families if family.name.startswith("busload_"))
    return "\n".join(map(_item, sorted(ours, key=lambda family: family.name)))


def _item(family: Metric) -> str:
    name = f"{family.name}_total" if family.type == "counter" else family.name
    labels = [label for label in family._labelnames if label not in ("kind", "model")]
    by = f", by {names(labels)}" if labels else ""
    return f"- `{name}`{' (histogram)' if family.type == 'histogram' else ''}{by}: {family.documentation}"
