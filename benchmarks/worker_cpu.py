"""The queue alone: what a request costs a worker when the engine costs nothing."""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import orjson

from benchmarks import texts
from benchmarks.callers import Queue, paused
from benchmarks.checks import check_cheap
from benchmarks.figures import Table
from benchmarks.machine import cpu_seconds
from benchmarks.peers.plain_celery import create_app
from benchmarks.plan import Plan, sweep
from benchmarks.versions import RELEASE, TODAY, Version, both_versions
from tests.support.processes import Process, Stack

DIMENSIONS = 8
POOLS = ("solo", "threads", "prefork")
LEAN = (
    "--concurrency=1",
    "--prefetch-multiplier=64",
    "--without-gossip",
    "--without-mingle",
    "--without-heartbeat",
)

OURS, OURS_DEFAULTS = "busload, events off", "busload, defaults"
OURS_WATCHED = "busload, defaults, with a monitor"
RELEASE_DEFAULTS = f"{RELEASE}, defaults"
CELERY, CELERY_DEFAULTS = "Celery task, tuned, events off", "Celery task, defaults"


def run(plan: Plan) -> list[Table]:
    many, few = plan.size((10_000, 1000), (2000, 100))
    with both_versions(plan.folder) as versions:
        stack = versions[TODAY]
        pools = {pool: PlainWorker(stack, pool, f"--pool={pool}", *LEAN) for pool in POOLS}
        stock = PlainWorker(stack, "defaults")
        for worker in (*pools.values(), stock):
            worker.microseconds(10)
        trials = {
            pool: lambda worker=worker: 1e6 / worker.microseconds(few // 2) for pool, worker in pools.items()
        }
        best, note = sweep("Celery pool, in requests a CPU second", trials)
        for pool in pools.keys() - {best}:
            pools[pool].process.kill()
        today, release = (_ours(versions[name], "defaults", many) for name in (TODAY, RELEASE))
        samples = plan.alternate(
            {
                OURS: _ours(stack, "quiet", many, events="off"),
                CELERY: partial(pools[best].microseconds, few),
                OURS_DEFAULTS: today,
                RELEASE_DEFAULTS: release,
                OURS_WATCHED: partial(_beside_a_monitor, stack, today),
                CELERY_DEFAULTS: partial(stock.microseconds, few),
            }
        )
    how = (
        "Each worker drains a backlog of one-text requests; its CPU time counts all its threads and children."
    )
    table = Table.of("Worker CPU per request", "µs", samples, how, note)
    table[CELERY].note, table[CELERY_DEFAULTS].note = f"{best} pool", "prefork pool, events off"
    table[OURS_DEFAULTS].note = "no monitor listens, so few events are sent"
    table[OURS_WATCHED].note = table[RELEASE_DEFAULTS].note = "every event sent"
    table.compare(OURS, CELERY, 0.1, at_most=True)
    table.compare(RELEASE_DEFAULTS, OURS_DEFAULTS, 1.5)
    return [table]


def _ours(stack: Version, name: str, count: int, **settings: str) -> Callable[[], float]:
    worker, queue, stream = stack.cheap(name=name, **settings), Queue(stack.url, name), texts.numbered()

    def microseconds(count: int) -> float:
        before = cpu_seconds(worker.pid)
        measured = stack.as_client(queue.drain, [worker.pid], texts.take(stream, count))
        spent = cpu_seconds(worker.pid) - before
        check_cheap("busload", measured.answers, DIMENSIONS)
        return 1e6 * spent / count

    microseconds(100)
    return partial(microseconds, count)


def _beside_a_monitor(stack: Stack, measure: Callable[[], float]) -> float:
    """It subscribes as Flower does, and reads nothing."""
    stack.redis.client.config_set("client-output-buffer-limit", "pubsub 0 0 0")
    with stack.redis.client.pubsub() as monitor:
        monitor.psubscribe("*.celeryev/*")
        return measure()


class PlainWorker:
    def __init__(self, stack: Stack, name: str, *flags: str) -> None:
        # A database of its own keeps it from gossiping with the other workers.
        database = 1 + len(stack.processes)
        url = f"{stack.url.removesuffix('/0')}/{database}"
        self._app, self._texts = create_app(url), texts.numbered()
        command = [
            sys.executable,
            "-m",
            "celery",
            "-A",
            "benchmarks.peers.plain_celery",
            "worker",
            "-n",
            name,
        ]
        self.process: Process = stack.spawn([*command, *flags], {"BUSLOAD_REDIS_URL": url})

    def microseconds(self, count: int) -> float:
        batch, backend = texts.take(self._texts, count), self._app.backend
        before = cpu_seconds(self.process.pid)
        with paused(self.process.pid):
            sent = [self._app.send_task("embed", (text,)) for text in batch]
        keys = [backend.get_key_for_task(result.id) for result in sent]
        self.process.wait_for(
            lambda: backend.client.exists(keys[-1]) and backend.client.exists(*keys) == count
        )
        spent = cpu_seconds(self.process.pid) - before
        vectors = [
            np.array(orjson.loads(stored)["result"], np.float32) for stored in backend.client.mget(keys)
        ]
        check_cheap("Celery", zip(batch, vectors, strict=True), DIMENSIONS)
        return 1e6 * spent / count
