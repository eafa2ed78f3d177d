"""A request must cost the same among any number of models, tenants and queued requests.

The model "bulk" has half of the backlog, from every tenant. Each tenant has as much again for a model of its
own, which has no worker. The model "live" has no backlog, and answers a gateway's calls.
"""

import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from hashlib import sha256
from signal import SIGCONT, SIGSTOP
from typing import NamedTuple

from benchmarks import texts
from benchmarks.callers import Queue, fill_models
from benchmarks.checks import WrongAnswer, check_cheap
from benchmarks.endpoint import embeddings, vectors_in
from benchmarks.figures import Table, Target
from benchmarks.load import closed_loop
from benchmarks.machine import cpu_seconds
from benchmarks.ours import redis_busy_seconds, start_gateway
from benchmarks.plan import Plan, progress
from benchmarks.versions import RELEASE, TODAY, Version, running
from busload.errors import BusloadError
from tests.support.processes import ROOT
from tests.support.scrapes import Scrape

CLIENTS = 64
CANCELS = 100
DIMENSIONS = 8
TOLERANCE = 1.25
LONGEST_SCRIPT_MS = 10
OPERATOR_KEY = "the-benchmarks-operator-key"
# The worker of "bulk" is stopped between its turns, and its lane must have room for the whole backlog.
FLAGS = {"lease": 3600, "batch_timeout": 3600, "max_queued_items": 10**7, "max_queued_bytes": "16GiB"}


class Scale(NamedTuple):
    tenants: int  # and models
    queued: int

    def __str__(self) -> str:
        return f"{self.tenants:,} of each" if self.tenants > 1 else "one of each"


class Fleet:
    """One version at one scale. Each measure is in microseconds of CPU time for a request."""

    def __init__(self, version: Version, scale: Scale, plan: Plan) -> None:
        self._version, self._plan = version, plan
        self._texts = texts.numbered()
        self._tenants = [f"team-{number}" for number in range(scale.tenants)]
        self._bulk = Queue(version.url, "bulk", self._tenants[0])
        self._drained = plan.size(5000, 100)  # in a turn
        self._answered = 0  # by the worker of "bulk", as its last turn ended
        self._is_crowded = scale.queued > 0
        self._worker = version.cheap(name="bulk", **FLAGS)
        version.cheap(name="live")
        self._start_gateway()
        self._worker.signal(SIGSTOP)
        if self._is_crowded:
            self._crowd(scale.queued // scale.tenants // 2)

    def call_in_redis(self) -> float:
        return self._cost(self._call, self._redis_seconds)

    def call_in_the_gateway(self) -> float:
        return self._cost(self._call, lambda: cpu_seconds(self._gateway.pid))

    def admit(self) -> float:
        return self._cost(lambda: len(self._queue(self._drained)), self._redis_seconds)

    def cancel(self) -> float:
        ids = random.Random(1).sample(self._queue(10 * CANCELS), CANCELS)
        return self._cost(lambda: sum(self._version.as_client(self._bulk.cancel, ids)), self._redis_seconds)

    def drain(self) -> float:
        if not self._is_crowded:
            self._queue(self._drained)
        return self._cost(self._drain, self._redis_seconds)

    def longest_ms(self, work: Callable[["Fleet"], object]) -> float:
        """The longest command or script in Redis's SLOWLOG, while `work` is done."""
        redis = self._version.redis.client
        redis.config_set("slowlog-log-slower-than", 100, "slowlog-max-len", 10**6)
        redis.slowlog_reset()
        try:
            work(self)
        except BusloadError as error:
            if self._version.release.root == ROOT.resolve():
                raise
            progress(f"the release gave up, and its longest script still counts: {error}")
        entries = redis.execute_command("SLOWLOG", "GET", -1)
        return float(max((microseconds for _, _, microseconds, *_ in entries), default=0)) / 1000

    def scrape(self) -> None:
        """With the operator's key, which shows every tenant."""
        if not Scrape(self._url.removesuffix("/v1"), OPERATOR_KEY)("tenant_requests_total"):
            raise WrongAnswer("/metrics shows no tenant's requests")

    def status(self) -> None:
        if len(self._version.status()["models"]) < len(self._tenants):
            raise WrongAnswer("`busload status` leaves models out")

    def _start_gateway(self) -> None:
        """A tenant's key is its name."""
        entries = [{"name": name, "keys": [{"sha256": _hash(name)}]} for name in self._tenants]
        entries.append({"name": "default", "keys": [{"sha256": _hash(OPERATOR_KEY)}]})
        path = self._version.folder / "tenants.json"
        path.write_text(json.dumps(entries))
        self._gateway, self._url = start_gateway(self._version, tenants_file=path)

    def _crowd(self, each: int) -> None:
        self._version.call(_register, self._version.url, self._tenants)
        for tenant in self._tenants:
            backlog = texts.take(self._texts, each)
            self._version.as_client(fill_models, self._version.url, tenant, ("bulk", tenant), backlog)

    def _queue(self, count: int) -> list[str]:
        return self._version.as_client(self._bulk.fill, texts.take(self._texts, count))

    def _call(self) -> int:
        connect = embeddings(self._url, "live", key=self._tenants[0]).connect
        measured = closed_loop(connect, self._texts, CLIENTS, self._plan.seconds(0.7))
        check_cheap("the gateway", vectors_in(measured), DIMENSIONS)
        return len(measured.answers)

    def _drain(self) -> int:
        def answered() -> int:
            return int(Scrape(self._worker.metrics_url)("items_total") or 0)

        self._worker.signal(SIGCONT)
        while (total := answered()) < self._answered + self._drained:
            time.sleep(0.1)
        self._worker.signal(SIGSTOP)
        count, self._answered = total - self._answered, total
        return count

    def _redis_seconds(self) -> float:
        return redis_busy_seconds(self._version)

    @staticmethod
    def _cost(work: Callable[[], int], clock: Callable[[], float]) -> float:
        before, requests = clock(), work()
        return 1e6 * (clock() - before) / requests


def _hash(key: str) -> str:
    return sha256(key.encode()).hexdigest()


def _register(url: str, names: list[str]) -> None:
    """Runs on either version. No command registers a model without loading it, so this uses the store."""
    from types import SimpleNamespace

    from tests.support.line import line_on

    for name in names:
        with line_on(SimpleNamespace(url=url), name):
            pass


COSTS = {
    "Redis's CPU for a gateway's call": Fleet.call_in_redis,
    "The gateway's CPU for a call": Fleet.call_in_the_gateway,
    "Redis's CPU to take a request through a worker": Fleet.drain,
    "Redis's CPU to queue a kept request": Fleet.admit,
    "Redis's CPU for a cancel": Fleet.cancel,
}


def run(plan: Plan) -> list[Table]:
    one, many = Scale(1, 0), plan.size(Scale(1000, 1_000_000), Scale(20, 20_000))
    with ExitStack() as stacks, ThreadPoolExecutor(4) as threads:
        progress(f"queueing {many.queued:,} requests in each version")
        starting = {}
        for name in (TODAY, RELEASE):
            for scale in (one, many):
                version = stacks.enter_context(running(name, plan.folder / f"{name}-{scale.tenants}"))
                starting[f"{name}, {scale}"] = threads.submit(Fleet, version, scale, plan)
        fleets = {side: fleet.result() for side, fleet in starting.items()}
        tables = []
        for title, cost in COSTS.items():
            samples = plan.alternate({side: partial(cost, fleet) for side, fleet in fleets.items()})
            tables.append(Table.of(title, "µs", samples))
            tables[-1].compare(f"{TODAY}, {many}", f"{TODAY}, {one}", TOLERANCE, at_most=True)
        tables[0].notes.append(f"With {many.tenants:,} models and tenants, {many.queued:,} requests wait.")
        crowded = {name: fleets[f"{name}, {many}"] for name in (TODAY, RELEASE)}
        return [*tables, _longest_scripts(plan, crowded)]


def _longest_scripts(plan: Plan, fleets: dict[str, Fleet]) -> Table:
    def requests(fleet: Fleet) -> None:
        for work in (Fleet.call_in_redis, Fleet.drain, Fleet.cancel):
            work(fleet)

    duties = {"requests": requests, "a scrape of /metrics": Fleet.scrape, "`busload status`": Fleet.status}
    sides = {
        f"{name}, {duty}": partial(fleet.longest_ms, work)
        for duty, work in duties.items()
        for name, fleet in fleets.items()
    }
    note = "From SLOWLOG, which counts wall time: another process on Redis's core lengthens a script."
    table = Table.of("The longest script, among many of each", "ms", plan.alternate(sides), note)
    table.targets += [
        Target(claim=row.side, value=row.median, bound=LONGEST_SCRIPT_MS, at_most=True, style="plain")
        for row in table.rows
        if row.side.startswith(TODAY)
    ]
    return table
