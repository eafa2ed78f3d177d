"""Every metric's name, labels and help, from the gateway's table and an idle worker's collector."""

from collections.abc import Iterable

from prometheus_client.core import Metric

from busload.producers.gateway.metrics import METRICS
from busload.wire.models import ModelInfo
from busload.workers.engines.protocol import EngineInfo
from busload.workers.monitoring.models import ModelMonitors
from scripts.reference.markdown import names


def of_gateway() -> str:
    return "\n".join(_item(f"busload_{name}", "", *METRICS[name]) for name in sorted(METRICS))


def of_worker() -> str:
    model = ModelInfo(kind="generate", name="any", max_queued_items=1, max_queued_bytes=1, result_ttl=1)
    monitors = ModelMonitors(model)
    monitors.note_loaded({"": model}, EngineInfo("any", max_batch_size=1, max_batch_tokens=1), 1.0)
    monitors._metrics._kv_usage = 0.0  # exported only after a first step
    return _list(monitors.collect())


def _list(families: Iterable[Metric]) -> str:
    ours = (family for family in families if family.name.startswith("busload_"))
    return "\n".join(map(_family_item, sorted(ours, key=lambda family: family.name)))


def _family_item(family: Metric) -> str:
    name = f"{family.name}_total" if family.type == "counter" else family.name
    note = " (histogram)" if family.type == "histogram" else ""
    return _item(name, note, family._labelnames, family.documentation)


def _item(name: str, note: str, label_names: Iterable[str], description: str) -> str:
    labels = [label for label in label_names if label not in ("kind", "model")]
    by = f", by {names(labels)}" if labels else ""
    return f"- `{name}`{note}{by}: {description}"
