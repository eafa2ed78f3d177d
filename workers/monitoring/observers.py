"""The observers that turn a worker's doings into logs and traces."""

import logging
import os

from busload.errors import install_hint
from busload.workers.monitoring.logs import Logs
from busload.workers.runtime.observer import Observer

log = logging.getLogger(__name__)


def logs_and_traces() -> list[Observer]:
    return [Logs(), *_traces()]


def _traces() -> list[Observer]:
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

        return [Traces()]
    except ImportError:
        log.warning("traces are off: %s", install_hint("otel"))
    except ValueError as error:
        log.warning("traces are off: an OTEL_* variable is wrong (%s)", error)
    return []


def _otel(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def _otlp(name: str) -> str:
    return _otel(f"EXPORTER_OTLP_TRACES_{name}") or _otel(f"EXPORTER_OTLP_{name}")
