"""The workers, and what is done to them and to Redis."""

import json
import random
import signal
import time
from contextlib import suppress

from busload.errors import RedisUnavailable
from busload.store import keys, scripts
from tests.chaos.traffic import MAX_DIMENSIONS
from tests.support.waiting import wait_until

# In items a lane. Ordinary callers meet the second, and a tenant's part of the first fits a huge request.
LIMITS = {"embed": 3200, "generate": 8}
# Long enough for batches to fill, which spares the cores that the callers need.
CALL_MS = {"embed": "15", "generate": "6"}
WORKERS_PER_MODEL = 2
LEASE_SECONDS = 2
_SCRIPTS = (
    *("ADMIT", "UPLOAD_MESSAGE", "READ", "CANCEL"),
    *("CLAIM", "UPLOAD_RESULT", "SETTLE", "HEARTBEAT", "RECONCILE", "OUTBOX", "TICK"),
)


class Faults:
    def __init__(self, stack, proxy, traffic, ledger, seed):
        self._stack, self._proxy, self._traffic, self._ledger = stack, proxy, traffic, ledger
        self._rng = random.Random(seed)
        self._workers = {self._start(kind): kind for kind in LIMITS for _ in range(WORKERS_PER_MODEL)}
        self.called_off = False
        self._served = set()
        self._traps = {}
        for kind in LIMITS:
            self._muster(kind)

    def round(self):
        faults = [self.kill, self.terminate, self.freeze, self.restart_redis, self.cut_replies, self.cut_all]
        return [*faults, self.huge_requests, self.mass_cancel, self.slow_link]

    def run(self, requests, count, report):
        """Strike in rounds of every fault, in a new order each time. `report(struck)` follows each round."""
        faults = self.round()
        for first in range(0, count, len(faults)):
            self._rng.shuffle(faults)
            for n, fault in zip(range(first, count), faults, strict=False):
                self._strike(fault, requests * n // count, requests * (n + 1) // count)
                if self.called_off:
                    return
            self._ledger.end_round(self._stack)
            report(n + 1)
        self._traffic.allowed = requests
        for kind in LIMITS:
            self._muster(kind)

    def _strike(self, fault, start, end):
        """Each fault has a stretch of the traffic. It strikes early in that, and the rest flows meanwhile."""
        traffic, kind = self._traffic, self._rng.choice(list(LIMITS))
        if fault in (self.kill, self.terminate, self.freeze):
            self._muster(kind)
        # A mass cancel may have used up this stretch, and still the fault must meet ordinary requests.
        start = max(start, traffic.sent)
        traffic.allowed = end = max(end, start + 100)
        mark = start + (end - start) // 4
        wait_until(
            lambda: self._replace_the_dead() or self.called_off or traffic.sent >= mark, 180, "traffic"
        )
        if not self.called_off:
            self._check_limits()
            fault(kind)
            self._ledger.figures[f"fault: {fault.__name__.replace('_', ' ')}"] += 1

    def kill(self, kind):
        _, worker = self._busiest(kind)
        worker.kill()
        self._replace(worker)

    def terminate(self, kind):
        _, worker = self._busiest(kind)
        status = worker.stop()
        self._ledger.note("a worker", status and f"exited with {status} on SIGTERM:\n{worker.log[-2000:]}")
        self._replace(worker)

    def freeze(self, kind):
        """Until another worker has taken its requests away."""
        owner, worker = self._busiest(kind)
        worker.signal(signal.SIGSTOP)
        wait_until(lambda: self._stack.redis.client.zscore(keys.LEASES, owner) is None, what="a lapse")
        time.sleep(self._rng.uniform(0, 0.3))
        worker.signal(signal.SIGCONT)

    def restart_redis(self, _):
        self._stack.redis.kill()
        time.sleep(self._rng.choice([0, 0.3, 1.2 * LEASE_SECONDS]))
        self._stack.redis.start()

    def cut_replies(self, _):
        """Lose one reply to each script, to the read of a blob, and to one of Celery's pushes."""
        shas = [getattr(scripts, name).sha.encode() for name in _SCRIPTS]
        for marker in (*shas, keys.BLOB.encode(), b"LPUSH\r\n"):
            traps = self._traps.setdefault(marker, [])
            if all(trap.is_set() for trap in traps):
                traps.append(self._proxy.cut_reply_to(marker))
        wait_until(self._traps[scripts.CLAIM.sha.encode()][-1].is_set, what="a claim")

    def cut_all(self, _):
        for _ in range(3):
            self._proxy.cut()
            time.sleep(self._rng.uniform(0, 0.1))

    def huge_requests(self, _):
        """They are still on their way when the next fault strikes."""
        self._traffic.order(self._traffic.send_huge)

    def mass_cancel(self, _):
        self._traffic.order(self._traffic.cancel_many)

    def slow_link(self, _):
        """For longer than a lease, and half the time with huge requests to carry."""
        self._proxy.throttle(self._rng.choice([10e6, 30e6, 100e6]))
        if self._rng.random() < 0.5:
            self._traffic.order(self._traffic.send_huge)
        time.sleep(1.1 * LEASE_SECONDS)
        self._proxy.throttle(None)

    @property
    def replies_lost(self):
        return sum(trap.is_set() for traps in self._traps.values() for trap in traps)

    def _start(self, kind):
        env = {
            "BUSLOAD_REDIS_URL": self._proxy.url,
            "CHEAP_CALL_MS": CALL_MS[kind],
            "CHEAP_DIMENSIONS": str(MAX_DIMENSIONS),
        }
        return self._stack.cheap(
            kind, wait=False, env=env, lease=LEASE_SECONDS, max_queued_items=LIMITS[kind]
        )

    def _replace(self, worker):
        kind = self._workers.pop(worker)
        self._workers[self._start(kind)] = kind

    def _ready(self, kind):
        """The ready workers of a kind, busiest first, as (owner, process)."""
        by_pid = {worker.pid: worker for worker, own in self._workers.items() if own == kind}
        with suppress(RedisUnavailable):
            workers = sorted(self._stack.survey().workers, key=lambda worker: -worker.held)
            return [(w.owner, by_pid[w.pid]) for w in workers if w.pid in by_pid and w.state == "ready"]
        return []

    def _busiest(self, kind):
        return wait_until(lambda: self._ready(kind), what="a ready worker")[0]

    def _replace_the_dead(self):
        for worker in [worker for worker in self._workers if not worker.alive]:
            # One that finds no Redis as it starts says so and exits. No other may.
            if worker in self._served or "cannot reach Redis" not in worker.log:
                self._ledger.note("a worker", f"exited by itself:\n{worker.log[-2000:]}")
            self._replace(worker)

    def _muster(self, kind):
        def all_ready():
            self._replace_the_dead()
            ready = self._ready(kind)
            self._served.update(worker for _, worker in ready)
            return len(ready) == WORKERS_PER_MODEL

        wait_until(lambda: all_ready() or time.sleep(0.1), 120, f"the {kind} workers")

    def _check_limits(self):
        for kind, limit in LIMITS.items():
            accounts = self._stack.redis.client.hgetall(keys.queue_key(f"busload.{kind}.cheap", "accounts"))
            of_lines = [json.loads(account) for field, account in accounts.items() if b":" in field]
            most = max((account.get("items", 0) for account in of_lines), default=0)
            self._ledger.note(f"a line of {kind}", most > limit and f"holds {most} items, past its {limit}")
