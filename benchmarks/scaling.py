"""Throughput as workers are added, on an engine that sleeps, so that the cores are not the limit."""

from collections.abc import Callable

from benchmarks import texts
from benchmarks.callers import Queue
from benchmarks.checks import check_cheap
from benchmarks.figures import Table, Target
from benchmarks.ours import FULL_SIZE_VECTORS
from benchmarks.plan import Plan
from tests.support.processes import Stack

WORKERS = (1, 2, 4, 8)
BATCH_SIZE = 32
CALL_MS = 50


def run(plan: Plan) -> list[Table]:
    counts = {f"{count} worker{'s' * (count > 1)}": count for count in plan.size(WORKERS, (1, 2))}
    with Stack(plan.folder) as stack:
        sides = {name: _side(stack, count, plan.size(40, 4)) for name, count in counts.items()}
        note = (
            f"The engine sleeps {CALL_MS} ms for {BATCH_SIZE} items, so a worker can do at most "
            f"{1000 * BATCH_SIZE // CALL_MS} a second. They drain a backlog of one-text requests."
        )
        table = Table.of("Throughput by workers", "requests/s", plan.alternate(sides), note)
    alone, *others = table.rows
    for row in others:
        share = row.median / (counts[row.side] * alone.median)
        table.targets.append(
            Target(claim=f"{row.side} against linear", value=share, bound=0.9, style="percent")
        )
    return [table]


def _side(stack: Stack, count: int, batches_each: int) -> Callable[[], float]:
    queue, stream = Queue(stack.url, f"shared-by-{count}"), texts.numbered()
    env = FULL_SIZE_VECTORS | {"CHEAP_CALL_MS": str(CALL_MS)}
    workers = [
        stack.cheap(name=queue.model, max_batch_size=BATCH_SIZE, env=env, wait=False) for _ in range(count)
    ]
    for worker in workers:
        stack.ready(worker)

    def side() -> float:
        backlog = texts.take(stream, count * batches_each * BATCH_SIZE)
        measured = queue.drain([worker.pid for worker in workers], backlog)
        check_cheap("busload", measured.answers)
        return measured.rate

    return side
