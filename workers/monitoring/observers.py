"""The observers that turn a worker's doings into metrics, logs and traces."""

import logging
import os
from collections.abc import Mapping

from prometheus_client import REGISTRY

from busload.errors import install_hint
from busload.wire.models import ModelInfo
from busload.workers.engines.protocol import EngineInfo
from busload.workers.monitoring.logs import Logs
from busload.workers.monitoring.metrics import Metrics
from busload.workers.runtime.observer import Observer

log = logging.getLogger(__name__)


def monitors(models: Mapping[str, ModelInfo], engine: EngineInfo) -> list[Observer]:
    """The observers of a loaded engine, with its models by adapter. They are on /metrics from now on."""
    metrics = Metrics(models[""], engine, [model for adapter, model in models.items() if adapter])
    REGISTRY.register(metrics)
    if engine.device.startswith("cuda"):
        from busload.workers.monitoring.gpu import GpuMetrics

        REGISTRY.register(GpuMetrics.of_device(models[""], engine.device))
    return [metrics, Logs(), *_traces(models)]


def _traces(models: Mapping[str, ModelInfo]) -> list[Observer]:
    """Nothing is imported unless the OTEL_* variables ask for traces.

    A cluster often sets them for every pod, so a worker that cannot follow them warns and serves on.
    """
    exporters = _otel("TRACES_EXPORTER") or ("otlp" if _otlp("ENDPOINT") else "")
    if "otlp" not in exporters or _otel("SDK_DISABLED") == "true":
        return []
    if _otlp("PROTOCOL") == "grpc":
        log.warning("traces are off: busload exports them as http/protobuf (port 4318), not over gRPC")
        return []
    try:
        from busload.workers.monitoring.traces import Traces

        return [Traces(models)]
    except ImportError:
        log.warning("traces are off: %s", install_hint("otel"))
    except ValueError as error:
        log.warning("traces are off: an OTEL_* variable is wrong (%s)", error)
    return []


def _otel(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def _otlp(name: str) -> str:
    return _otel(f"EXPORTER_OTLP_TRACES_{name}") or _otel(f"EXPORTER_OTLP_{name}")
