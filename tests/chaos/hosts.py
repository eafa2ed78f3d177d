"""The storm's workers. Each lists every model, and all of them together have no room for all."""

import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from busload.errors import RedisUnavailable
from busload.wire.models import queue_name
from tests.support.waiting import wait_until

HOSTS = 2
MEMORY, ROOM = 250, 2  # of each, in bytes and in models
LEASE_SECONDS = 2
MAX_DIMENSIONS = 1024
LOADS = "loads"  # a gate, which is open unless a fault has shut it


class Model(NamedTuple):
    """Its name is also its fingerprint, and salts its answers."""

    name: str
    kind: str
    bytes: int
    traffic: int  # its share of the requests

    @property
    def queue(self):
        return queue_name(self.kind, self.name)

    @property
    def limit(self):
        """In items a lane. Ordinary callers meet the second. A tenant's part of the first fits a huge one."""
        return 3200 if self.kind == "embed" else 8

    def table(self, batch_size):
        traits = (
            f"bytes={self.bytes}&load=0.03&gate={LOADS}&device=1&fingerprint={self.name}&salt={self.name}"
        )
        lines = [f"[models.{self.name}]", f'{self.kind} = "cheap?{traits}"']
        return "\n".join([*lines, f"max_queued_items = {self.limit}", f"max_batch_size = {batch_size}", ""])


MODELS = {
    model.name: model
    for model in (
        Model("search", "embed", 100, 65),
        Model("tags", "embed", 100, 25),
        Model("large", "embed", 200, 5),  # it displaces two
        Model("writer", "generate", 100, 3),
        Model("poet", "generate", 100, 2),
    )
}


def models_file(names, batch_size=64):
    return "\n".join(MODELS[name].table(batch_size) for name in names)


class Hosts:
    def __init__(self, stack, url, ledger):
        self._stack, self._url, self._ledger = stack, url, ledger
        stack.open_gate(LOADS)
        self._processes = [self._start() for _ in range(HOSTS)]
        self._served = set()
        self._loads = Counter()  # by worker
        self.muster()

    @property
    def swaps(self):
        """A lower bound: the loads that heartbeats told of, beyond those that fill a worker's room."""
        return sum(max(0, loads - ROOM) for loads in self._loads.values())

    def listings(self):
        """A `WorkerSurvey` for each model of each ready worker, the busiest first."""
        time.sleep(0.05)  # it is polled, and a survey is not cheap
        self.replace_the_dead()
        pids = {process.pid for process in self._processes}
        with suppress(RedisUnavailable):
            listings = [each for each in self._stack.survey().workers if each.pid in pids and each.is_ready]
            self._served.update(each.pid for each in listings)
            self._loads |= Counter(each.owner for each in listings for _ in range(each.loads))
            return sorted(listings, key=lambda each: -each.held)
        return []

    def busiest(self, model):
        """The worker that holds the most of a model's requests: its listing of that, and its process."""
        own = wait_until(lambda: [each for each in self.listings() if each.queue == model.queue], 120)
        return own[0], next(process for process in self._processes if process.pid == own[0].pid)

    def muster(self):
        wait_until(lambda: len({each.pid for each in self.listings()}) == HOSTS, 120, "the workers")

    def is_running(self, listing):
        return any(process.pid == listing.pid for process in self._processes)

    def replace(self, process):
        self._processes.remove(process)
        self._processes.append(self._start())

    def replace_the_dead(self):
        for process in [process for process in self._processes if not process.alive]:
            # One that finds no Redis as it starts says so and exits. No other may.
            if process.pid in self._served or "cannot reach Redis" not in process.log:
                self._ledger.note("a worker", f"exited by itself:\n{process.log[-2000:]}")
            self.replace(process)

    def _start(self):
        file = self._stack.folder / f"models-{len(self._stack.processes)}.toml"
        file.write_text(models_file(MODELS))
        # A call is long enough for batches to fill, which spares the cores that the callers need.
        env = {"BUSLOAD_REDIS_URL": self._url, "CHEAP_CALL_MS": "8", "CHEAP_DIMENSIONS": str(MAX_DIMENSIONS)}
        room = {"model_memory": MEMORY, "max_loaded_models": ROOM}
        process = self._stack.cheap(models=file, wait=False, env=env, lease=LEASE_SECONDS, **room)
        process.models_file = file
        return process
