"""Every kind, by every way in, against the stock library, on models that the engines were not tuned on."""

from functools import partial

from benchmarks.callers import Queue
from benchmarks.ceilings import THROUGH_THE_QUEUE, lone_step
from benchmarks.figures import Table
from benchmarks.kinds import KINDS, Kind
from benchmarks.ours import start_gateway, start_worker
from benchmarks.plan import Plan, progress
from benchmarks.shapes import SHAPES, write_shape
from benchmarks.side_by_side import STOCK, compare
from benchmarks.stock.cases import CASES, LARGE, SMALL, Case, Workload
from benchmarks.stock.routes import HTTP, JOB, Route, routes
from busload.errors import BusloadError
from tests.support.processes import Stack


def run(plan: Plan) -> list[Table]:
    if unknown := set(plan.models) - CASES.keys():
        raise BusloadError(f"no model is named {min(unknown)}; choose from {', '.join(CASES)}")
    return [table for name in plan.models or CASES for table in _measure(plan, name, CASES[name])]


def _measure(plan: Plan, name: str, case: Case) -> list[Table]:
    progress(name)
    model = write_shape(case.model, plan.quick) if case.model in SHAPES else case.model
    with Stack(plan.folder / name) as stack:
        worker = start_worker(stack, **{case.kind: model})
        _, url = start_gateway(stack)
        stack.ready(worker)
        kind = KINDS[case.kind](model, case.max_tokens)
        ours = routes(stack, url, kind)
        tables = [_compare(plan, name, case, workload, kind, ours) for workload in case.counts]
        if case.model in SHAPES:
            lone = {"busload": (Queue(stack.url, model).token_times, 2)}
            tables.append(lone_step(plan, model, lone, THROUGH_THE_QUEUE))
        (serving,) = stack.survey().workers
    tables[0].notes.append(f"busload's engine: {serving.engine}.")
    return tables


def _compare(
    plan: Plan, name: str, case: Case, workload: Workload, kind: Kind, ours: dict[str, Route]
) -> Table:
    sides = {
        side: partial(route, alone=workload.alone)
        for side, route in ours.items()
        if not (workload.alone and side == JOB)
    }
    rounds = case.inputs(plan, workload)
    table = compare(plan, f"{name}, {workload.title}", kind, sides, rounds, alone=workload.alone)
    for side in sides:
        table.compare(side, STOCK, case.target if side == HTTP and workload in (SMALL, LARGE) else 1)
    return table
