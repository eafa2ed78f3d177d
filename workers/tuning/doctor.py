"""`busload doctor`'s examination: walk down a model's whole ladder, time each path, and reach a verdict."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Literal

from pydantic import BaseModel

from busload.errors import BusloadError
from busload.kinds import AnyKind
from busload.kinds.generate import GenerateBody
from busload.store.connection.fitness import RedisCheck
from busload.workers.engines.failures import first_line
from busload.workers.engines.ladder import Finding, NoSafePath, Outcome
from busload.workers.engines.protocol import BatchEngine, EngineOptions, Item, SavedProgress, StepEngine
from busload.workers.runtime.lifecycle.engine_loader import load_engine
from busload.workers.tuning import samples
from busload.workers.tuning.machine import Machine

Verdict = Literal["healthy", "degraded", "broken"]
EXIT_STATUS: dict[Verdict, int] = {"healthy": 0, "broken": 1, "degraded": 3}  # 2 is for a wrong command line

_TEXTS = 32
_ANSWERS = {"prompt": [f"{stop} stops" for stop in range(8)], "max_tokens": 16, "ignore_eos": True}


class PathReport(BaseModel):
    name: str
    outcome: Outcome
    reason: str | None = None
    distance: float | None = None  # from the stock model's answers, as a part of their size
    per_second: float | None = None
    applies: bool = True  # to this model on this device


class ModelReport(BaseModel):
    kind: str
    name: str
    unit: Literal["items", "tokens"]  # what `per_second` counts
    engine: str | None = None  # how a worker would run it
    fingerprint: str | None = None
    error: str | None = None  # why no worker would
    paths: list[PathReport] = []
    warnings: list[str] = []  # of kernels that failed, and gave way to slower ones within a path


class Diagnosis(BaseModel):
    """Its JSON is the public format of `busload doctor --json`."""

    version: int = 1
    verdict: Verdict
    problems: list[str]
    machine: Machine
    model: ModelReport | None
    redis: list[RedisCheck] | None


def diagnose(machine: Machine, model: ModelReport | None, redis: list[RedisCheck] | None) -> Diagnosis:
    fatal = [check.detail for check in redis or () if check.outcome == "failed"]
    lesser = [check.detail for check in redis or () if check.outcome == "unsafe"]
    if model:
        fatal += filter(None, [model.error])
        if wrong := [path.name for path in model.paths if path.outcome == "wrong"]:
            lesser.append(f"wrong answers came from: {'; '.join(wrong)}")
        lesser += _passed_over(model) + model.warnings
        if machine.driver and model.engine and not any(name.startswith("cuda") for name in machine.devices):
            lesser.append("there is an NVIDIA driver, but torch sees no GPU; compare their CUDA versions")
    verdict: Verdict = "broken" if fatal else "degraded" if lesser else "healthy"
    return Diagnosis(verdict=verdict, problems=fatal + lesser, machine=machine, model=model, redis=redis)


def _passed_over(model: ModelReport) -> list[str]:
    """The faults that keep a worker off faster paths. One fault often rules out several."""
    faster = takewhile(lambda path: path.outcome != "passed", model.paths if model.engine else [])
    by_reason: dict[str | None, list[str]] = {}
    for path in faster:
        if path.outcome == "unavailable" and path.applies:
            by_reason.setdefault(path.reason, []).append(path.name)
    return [f"a faster path failed ({'; '.join(names)}): {reason}" for reason, names in by_reason.items()]


def examine(kind: AnyKind, options: EngineOptions) -> ModelReport:
    with _kernel_warnings() as warnings:
        report = _walk_ladder(kind, options)
    report.warnings = list(dict.fromkeys(warnings))
    return report


@contextlib.contextmanager
def _kernel_warnings() -> Iterator[list[str]]:
    """What the backends warn of meanwhile, in place of logging it."""
    warnings: list[str] = []

    class Keeper(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            warnings.append(record.getMessage())

    backends = logging.getLogger("busload.workers.engines.ops")
    backends.setLevel(logging.WARNING)
    backends.handlers, backends.propagate = [Keeper()], False
    try:
        yield warnings
    finally:
        backends.setLevel(logging.NOTSET)
        backends.handlers, backends.propagate = [], True


def _walk_ladder(kind: AnyKind, options: EngineOptions) -> ModelReport:
    report = ModelReport(kind=kind.name, name=options.model, unit="tokens" if kind.streams else "items")
    try:
        engine = load_engine(kind, options)
    except BusloadError as error:
        report.error = error.message
        if isinstance(error.__cause__, NoSafePath):
            report.paths = [_path_report(finding, None) for finding in error.__cause__.findings]
        return report
    ladder = engine.info.ladder
    assert ladder, "every local engine has one"
    report.engine = engine.info.description
    report.fingerprint = engine.info.fingerprint
    work = partial(_generate, engine) if isinstance(engine, StepEngine) else _batch_work(engine, kind)
    rates = {}
    try:
        with contextlib.closing(engine), contextlib.suppress(NoSafePath):  # the foot of the ladder
            while True:
                rate = _rate(work)
                rates[ladder.rung] = rate
                ladder.descend()
    except Exception as error:  # a device that has faulted is just what the report is for
        report.error = f"at or after {ladder.findings[-1].name}: {type(error).__name__}: {first_line(error)}"
    report.paths = [_path_report(finding, rates.get(finding.name)) for finding in ladder.findings]
    return report


def _path_report(finding: Finding, rate: float | None) -> PathReport:
    return PathReport(**vars(finding), per_second=rate)


def _rate(work: Callable[[], int]) -> float:
    """The better of two runs, since the first also warms the path up for these shapes."""
    rates = []
    for _ in range(2):
        began = time.perf_counter()
        rates.append(work() / (time.perf_counter() - began))
    return round(max(rates), 2)


def _batch_work(engine: BatchEngine, kind: AnyKind) -> Callable[[], int]:
    items = samples.prepare(engine, kind, samples.stock_texts()[:_TEXTS])
    return lambda: len(engine.run(items).values)


def _generate(engine: StepEngine) -> int:
    """Answer a few short prompts together, and count the tokens."""
    items = [slot for slot in engine.prepare(GenerateBody.parse(_ANSWERS)) if isinstance(slot, Item)]
    unfinished = {at for at, item in enumerate(items) if not engine.add(at, item, 0, SavedProgress())}
    tokens = 0
    while unfinished:
        for delta in engine.step().deltas:
            if delta.error:
                raise delta.error
            tokens += len(delta.token_ids)
            if delta.finish_reason:
                unfinished.remove(delta.sequence)
    return tokens
