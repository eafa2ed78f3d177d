"""Every kind, by every way in, against the stock library, on models that the engines were not tuned on."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.bandwidth import lone_step
from benchmarks.figures import Table
from benchmarks.machine import float_dtypes
from benchmarks.ours import start_gateway, start_worker
from benchmarks.plan import Plan, progress, sweep
from benchmarks.stock.cases import CASES, LARGE, SMALL, Case, Workload
from benchmarks.stock.kinds import KINDS, Kind
from benchmarks.stock.routes import HTTP, JOB, Route, routes
from benchmarks.stock.seeded import SEEDED, write_decoder
from busload.errors import BusloadError
from tests.support.processes import Stack

STOCK = "the stock library"


def run(plan: Plan) -> list[Table]:
    if unknown := set(plan.models) - CASES.keys():
        raise BusloadError(f"no model is named {min(unknown)}; choose from {', '.join(CASES)}")
    return [table for name in plan.models or CASES for table in _measure(plan, name, CASES[name])]


def _measure(plan: Plan, name: str, case: Case) -> list[Table]:
    progress(name)
    model = write_decoder(layers=plan.size(28, 2)) if case.model == SEEDED else case.model
    with Stack(plan.folder / name) as stack:
        worker = start_worker(stack, **{case.kind: model})
        _, url = start_gateway(stack)
        stack.ready(worker)
        kind = KINDS[case.kind](model, case.max_tokens)
        ours = routes(stack, url, kind)
        tables = [
            _compare(plan, name, case, workload, kind, ours, case.inputs(plan, workload))
            for workload in case.counts
        ]
        if case.model == SEEDED:
            tables.append(lone_step(plan, name, model, stack.url, {"busload": (model, 2)}))
        (serving,) = stack.survey().workers.values()
    tables[0].notes.append(f"busload's engine: {serving.engine}.")
    return tables


def _compare(
    plan: Plan,
    name: str,
    case: Case,
    workload: Workload,
    kind: Kind,
    ours: dict[str, Route],
    rounds: Iterator[list[str]],
) -> Table:
    sides = {
        side: partial(route, alone=workload.alone)
        for side, route in ours.items()
        if not (workload.alone and side == JOB)
    }
    trial = next(rounds)
    for side in sides.values():  # to warm it up
        side([trial[0][:20]])
    best, notes = _tune(kind, trial, workload)
    sides[STOCK] = partial(_timed, best)
    inputs = [next(rounds) for _ in range(plan.rounds)]
    played = plan.alternate({side: partial(_play, call, iter(inputs)) for side, call in sides.items()})

    rates = {side: [kind.work(answers) / seconds for seconds, answers in played[side]] for side in sides}
    table = Table.of(f"{name}, {workload.title}", kind.unit, rates, *notes)
    table.chart = "none"
    texts = [text for each in inputs for text in each]
    for side in sides:
        if side != STOCK:
            answers = [answer for _, each in played[side] for answer in each]
            table[side].note = kind.check(side, texts, answers)
            table.compare(side, STOCK, case.target if side == HTTP and workload in (SMALL, LARGE) else 1)
    table[STOCK].note = "{}, batches of {}".format(*best.args)
    return table


def _tune(kind: Kind, texts: list[str], workload: Workload) -> tuple[partial[list], list[str]]:
    """The stock call in its better dtype, and then at its best batch size in that."""

    def trial(dtype: str, batch_size: int) -> float:
        if (dtype, batch_size) not in rates:
            kind.stock(dtype, 1, [texts[0][:20]])  # to load it and warm it up
            seconds, answers = _timed(partial(kind.stock, dtype, batch_size), texts)
            rates[dtype, batch_size] = kind.work(answers) / seconds
        return rates[dtype, batch_size]

    rates: dict[tuple[str, int], float] = {}
    sizes = [1] if workload.alone else sorted({min(size, len(texts)) for size in kind.batch_sizes})
    usual = sizes[len(sizes) // 2]
    dtype, dtypes_note = sweep("dtype", {each: partial(trial, each, usual) for each in float_dtypes()})
    size, sizes_note = sweep("batch size", {each: partial(trial, dtype, each) for each in sizes})
    return partial(kind.stock, dtype, size), [dtypes_note, sizes_note]


def _play(side: Callable[[list[str]], tuple[float, list]], rounds: Iterator[list[str]]) -> tuple[float, list]:
    return side(next(rounds))


def _timed(call: Callable[[list[str]], list], texts: list[str]) -> tuple[float, list]:
    start = time.perf_counter()
    answers = call(texts)
    return time.perf_counter() - start, answers
