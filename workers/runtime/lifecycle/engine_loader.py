"""What a worker serves: its name, known at once, and how its settings become an engine and a runner."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pydantic import SecretStr

from busload.batching.window.pace import AdaptivePace, Limits, Pace, TargetPace
from busload.errors import ConfigurationError, ModelLoadError, install_hint
from busload.kinds import MODEL_KINDS, AnyKind
from busload.settings import ModelSettings, WorkerSettings, check_name
from busload.workers.engines.hardware.footprint import device_budget, weights_bytes
from busload.workers.engines.protocol import Engine, EngineInfo, EngineOptions, StepEngine
from busload.workers.engines.task import find_task
from busload.workers.runtime.device import Seat
from busload.workers.runtime.observer import Observer
from busload.workers.runtime.runners.base import Runner
from busload.workers.runtime.runners.batch import BatchRunner
from busload.workers.runtime.runners.step import StepRunner


@dataclass(frozen=True)
class EngineLoader:
    name: str
    load: Callable[[EngineOptions], Engine]
    max_wait_ms: float | None = None  # its own window, unless a flag gives another
    weigh: Callable[[EngineOptions], int] | None = None  # if it takes memory: how much, before it has loaded
    budget: Callable[[EngineOptions], int] | None = None  # if it runs on the device: what that has
    imports: Callable[[], object] = lambda: None  # the slow ones

    @property
    def runs_on_the_device(self) -> bool:
        return self.budget is not None


def find_loader(model: ModelSettings) -> EngineLoader:
    load = partial(load_engine, model.kind)
    if model.backend_url:
        return EngineLoader(model.names[0], load)
    if model.kind.name in MODEL_KINDS:
        imports = partial(pkgutil.resolve_name, model.kind.engine)
        return EngineLoader(model.names[0], load, weigh=weights_bytes, budget=device_budget, imports=imports)
    try:
        task = find_task(model.source)
    except ModelLoadError:
        if not model.name:
            raise
        return EngineLoader(_checked(model.name), load, weigh=_unknown)  # its load fails, and harms no other
    name = _checked(model.name or task.name)
    return EngineLoader(name, load, task.max_wait_ms, weigh=_unknown if task.setup else None)


def _checked(task: str) -> str:
    check_name(task)
    # A task may have had a later kind's name before that kind came, and keeps it.
    if task == "task" or (task in MODEL_KINDS and MODEL_KINDS[task].since == 1):
        raise ConfigurationError(f"a task cannot be named {task!r}, which is a kind of request")
    return task


def _unknown(options: EngineOptions) -> int:
    """What a task's setup takes is known only once it has run."""
    return 0


def load_engine(kind: AnyKind, options: EngineOptions) -> Engine:
    """The engine is imported this late because torch takes seconds, and the name is registered first."""
    reference = kind.remote_engine if options.backend_url and kind.remote_engine else kind.engine
    try:
        engine: Engine = pkgutil.resolve_name(reference)(options)
    except ModuleNotFoundError as error:
        raise ConfigurationError(f"{error.name} is not installed; {install_hint('worker')}") from None
    return engine


def engine_options(worker: WorkerSettings, model: ModelSettings) -> EngineOptions:
    """The settings that have the name of an option."""
    given = dict(worker) | dict(model)
    values = {name: given[name] for name in given.keys() & EngineOptions.__dataclass_fields__}
    values |= {"lower_rank_share": model.lower_lane_share, "prompts": model.prompt, "adapters": model.adapter}
    plain = {name: v.get_secret_value() if isinstance(v, SecretStr) else v for name, v in values.items()}
    return EngineOptions(model=model.source, **plain)  # type: ignore[arg-type]


def make_runner(
    engine: Engine,
    loader: EngineLoader,
    model: ModelSettings,
    observer: Observer,
    wake: Callable[[], None],
    seat: Seat,
) -> Runner:
    wait_ms = loader.max_wait_ms if model.max_wait_ms is None else model.max_wait_ms
    wait = None if wait_ms is None else wait_ms / 1000
    if isinstance(engine, StepEngine):
        return StepRunner(engine, wait or 0.0, model.lower_lane_share, observer, wake, seat)
    pace = _pace(engine.info, wait, model.target_p99_ms)
    return BatchRunner(engine, pace, model.lower_lane_share, observer, wake, seat)


def _pace(info: EngineInfo, wait: float | None, target_p99_ms: float | None) -> Pace:
    size, tokens = info.max_batch_size, info.max_batch_tokens
    if target_p99_ms is not None:
        target = target_p99_ms / 1000
        return TargetPace(Limits(size, tokens, target if wait is None else wait), target)
    return AdaptivePace(size, tokens) if wait is None else Pace(Limits(size, tokens, wait))
