"""What a worker serves: its name, known at once, and how its settings become an engine and a runner."""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pydantic import SecretStr

from busload.batching.window.pace import AdaptivePace, Limits, Pace, TargetPace
from busload.errors import ConfigurationError, install_hint
from busload.kinds import MODEL_KINDS, AnyKind
from busload.settings import WorkerSettings
from busload.workers.engines.protocol import Engine, EngineInfo, EngineOptions, StepEngine
from busload.workers.engines.task import find_task
from busload.workers.runtime.observer import Observer
from busload.workers.runtime.runners.base import Runner
from busload.workers.runtime.runners.batch import BatchRunner
from busload.workers.runtime.runners.step import StepRunner

# Control characters are out because kombu marks a lane with two of them.
_NAME = re.compile(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,256}")


@dataclass(frozen=True)
class EngineLoader:
    name: str
    load: Callable[[EngineOptions], Engine]
    max_wait_ms: float | None = None  # its own window, unless a flag gives another


def find_loader(settings: WorkerSettings) -> EngineLoader:
    load = partial(load_engine, settings.kind)
    if settings.kind.name in MODEL_KINDS:
        loader = EngineLoader(settings.name or settings.source, load)
    else:
        task = find_task(settings.source)
        loader = EngineLoader(settings.name or task.name, load, task.max_wait_ms)
        # A task may have had a later kind's name before that kind came, and keeps it.
        if loader.name == "task" or (loader.name in MODEL_KINDS and MODEL_KINDS[loader.name].since == 1):
            raise ConfigurationError(f"a task cannot be named {loader.name!r}, which is a kind of request")
    for name in (loader.name, *settings.adapter):
        if not _NAME.fullmatch(name):
            raise ConfigurationError(f"{name!r} cannot be served: a name is 1 to 256 printable characters")
    if loader.name in settings.adapter:
        raise ConfigurationError(f"the adapter {loader.name!r} has the name of its base; give it another")
    return loader


def load_engine(kind: AnyKind, options: EngineOptions) -> Engine:
    """The engine is imported this late because torch takes seconds, and the name is registered first."""
    reference = kind.remote_engine if options.backend_url and kind.remote_engine else kind.engine
    try:
        engine: Engine = pkgutil.resolve_name(reference)(options)
    except ModuleNotFoundError as error:
        raise ConfigurationError(f"{error.name} is not installed; {install_hint('worker')}") from None
    return engine


def engine_options(settings: WorkerSettings) -> EngineOptions:
    """The settings that have the name of an option."""
    others = {"model", "memory_bytes", "lower_rank_share", "adapters", "prompts"}
    names = EngineOptions.__dataclass_fields__.keys() - others
    values = {name: getattr(settings, name) for name in names}
    values |= {"lower_rank_share": settings.lower_lane_share, "prompts": settings.prompt}
    plain = {name: v.get_secret_value() if isinstance(v, SecretStr) else v for name, v in values.items()}
    return EngineOptions(model=settings.source, adapters=settings.adapter, **plain)  # type: ignore[arg-type]


def make_runner(
    engine: Engine,
    loader: EngineLoader,
    settings: WorkerSettings,
    observer: Observer,
    wake: Callable[[], None],
) -> Runner:
    wait_ms = loader.max_wait_ms if settings.max_wait_ms is None else settings.max_wait_ms
    wait = None if wait_ms is None else wait_ms / 1000
    if isinstance(engine, StepEngine):
        return StepRunner(engine, wait or 0.0, settings.lower_lane_share, observer, wake)
    pace = _pace(engine.info, wait, settings.target_p99_ms)
    return BatchRunner(engine, pace, settings.lower_lane_share, observer, wake)


def _pace(info: EngineInfo, wait: float | None, target_p99_ms: float | None) -> Pace:
    size, tokens = info.max_batch_size, info.max_batch_tokens
    if target_p99_ms is not None:
        target = target_p99_ms / 1000
        return TargetPace(Limits(size, tokens, target if wait is None else wait), target)
    return AdaptivePace(size, tokens) if wait is None else Pace(Limits(size, tokens, wait))
