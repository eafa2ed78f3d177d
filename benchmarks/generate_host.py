"""The host's time for one decode step of a GPU-sized model, with kernels that cost nothing."""

import time
from functools import partial
from typing import Any, NamedTuple

from benchmarks.figures import Row, Table, Target
from benchmarks.plan import Plan
from benchmarks.texts import GENERATOR
from busload.workers.engines.generation.checkpoint import open_checkpoint
from busload.workers.engines.loading import loading
from busload.workers.engines.protocol import EngineOptions
from tests.support.free_kernels import FreeEngine

SEQUENCES = (1, 32, 256)
SHORT, USUAL, LONG = 200, 2000, 4000  # tokens of context
SAMPLED = {"temperature": 0.7, "top_p": 0.9}
PENALISED = {**SAMPLED, "repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}

METHOD = (
    "Qwen3-4B's shape (36 layers) on torch's meta device, by the code that a GPU runs. A Python hook answers "
    "each operator from a table, and its cost stands in for a launch. A round gives the thread's CPU time "
    "for the fastest of 15 steps, detokenising included."
)


class HostTime(NamedTuple):
    whole: float  # ms
    outside: float  # of the model call


def run(plan: Plan) -> list[Table]:
    options = EngineOptions(GENERATOR, device="cpu")
    with loading(options):
        small, _ = open_checkpoint(options)
    eager, replayed = FreeEngine(small), FreeEngine(small, graphs=True)
    tables = [_operators(eager, replayed)]
    for sequences in plan.size(SEQUENCES, SEQUENCES[:1]):
        tables += _times(plan, sequences, eager, replayed)
    return tables


def _operators(eager: FreeEngine, replayed: FreeEngine) -> Table:
    sides = {
        "eager, greedy": (eager, {"temperature": 0}),
        "eager, sampled": (eager, SAMPLED),
        "eager, with penalties": (eager, PENALISED),
        "beside a graph, greedy": (replayed, {"temperature": 0}),
        "beside a graph, with penalties": (replayed, PENALISED),
    }
    table = Table(title="Operators in a decode step", unit="operators", rows=[], chart="none")
    for side, (engine, fields) in sides.items():
        engine.begin(32, SHORT, **fields)
        engine.step()
        counts = engine.kernels.counts
        note = f"and {counts['views']} views, which launch nothing; read-backs: {counts['reads']}"
        table.rows.append(Row(side=side, samples=[counts["operators"]], note=note))
    most = table["eager, with penalties"].median
    table.targets.append(Target(claim="an eager step", value=most, bound=700, at_most=True, style="plain"))
    return table


def _times(plan: Plan, sequences: int, eager: FreeEngine, replayed: FreeEngine) -> list[Table]:
    def side(engine: FreeEngine, context: int, fields: dict[str, Any]) -> partial[HostTime]:
        measure = partial(_time, engine, sequences, context, fields, plan.size(15, 2))
        measure()  # fills the table of operators
        return measure

    wholes = {
        "eager": side(eager, USUAL, SAMPLED),
        "eager, with penalties": side(eager, USUAL, PENALISED),
        "graph": side(replayed, USUAL, SAMPLED),
        "graph, with penalties": side(replayed, USUAL, PENALISED),
    }
    short, long = (f"{context:,} tokens" for context in (SHORT, LONG))
    outsides = {short: side(eager, SHORT, PENALISED), long: side(eager, LONG, PENALISED)}
    times = plan.alternate(wholes | outsides)

    samples = {name: [each.whole for each in times[name]] for name in wholes}
    whole = Table.of(f"Host time of a step, batch of {sequences}", "ms", samples, METHOD)
    for mode in ("eager", "graph"):
        whole.compare(f"{mode}, with penalties", mode, 1.2, at_most=True)
    samples = {name: [each.outside for each in times[name]] for name in outsides}
    outside = Table.of(f"Outside the model call, with penalties, batch of {sequences}", "ms", samples)
    outside.compare(long, short, 1.2, at_most=True)
    whole.chart = outside.chart = "none"
    return [whole, outside]


def _time(engine: FreeEngine, sequences: int, context: int, fields: dict[str, Any], steps: int) -> HostTime:
    engine.begin(sequences, context, **fields)
    wholes, outsides = [], []
    for _ in range(steps):
        engine.model_seconds, start = 0.0, time.thread_time()
        engine.step()
        wholes.append(time.thread_time() - start)
        outsides.append(wholes[-1] - engine.model_seconds)
    return HostTime(1000 * min(wholes), 1000 * min(outsides))  # other work on the host can only slow a step
