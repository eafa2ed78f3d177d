"""What is done to the workers, to their models and to Redis."""

import json
import random
import signal
import time

from busload.store import keys, scripts
from busload.store.records import parse_line
from tests.chaos.hosts import LEASE_SECONDS, LOADS, MODELS, Hosts, models_file
from tests.support.stored import record_of
from tests.support.waiting import wait_until

_SCRIPTS = (
    *("ADMIT", "UPLOAD_MESSAGE", "READ", "CANCEL"),
    *("CLAIM", "UPLOAD_RESULT", "SETTLE", "HEARTBEAT", "RECONCILE", "OUTBOX", "TICK"),
)


class Faults:
    def __init__(self, stack, proxy, traffic, ledger, seed):
        self._stack, self._proxy, self._traffic, self._ledger = stack, proxy, traffic, ledger
        self._rng = random.Random(seed)
        self.hosts = Hosts(stack, proxy.url, ledger)
        self.called_off = False
        self._traps = {}
        self._kept = None  # the listing that was last ordered to stay loaded

    def round(self):
        return [
            *(self.kill, self.terminate, self.freeze, self.restart_redis, self.cut_replies, self.cut_all),
            *(self.huge_requests, self.mass_cancel, self.slow_link),
            *(self.order_load, self.evict_a_stream, self.rewrite_file, self.break_file, self.kill_in_a_load),
        ]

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
        self.hosts.muster()

    def _strike(self, fault, start, end):
        """Each fault has a stretch of the traffic. It strikes early in that, and the rest flows meanwhile."""
        traffic, model = self._traffic, self._rng.choice(list(MODELS.values()))
        # A mass cancel may have used up this stretch, and still the fault must meet ordinary requests.
        start = max(start, traffic.sent)
        traffic.allowed = end = max(end, start + 100)
        mark = start + (end - start) // 4
        self._wait(lambda: self.called_off or traffic.sent >= mark, "traffic")
        if not self.called_off:
            self._check_limits()
            fault(model)
            self._ledger.figures[f"fault: {fault.__name__.replace('_', ' ')}"] += 1

    def kill(self, model):
        _, worker = self.hosts.busiest(model)
        worker.kill()
        self.hosts.replace(worker)

    def terminate(self, model):
        _, worker = self.hosts.busiest(model)
        status = worker.stop()
        self._ledger.note("a worker", status and f"exited with {status} on SIGTERM:\n{worker.log[-2000:]}")
        self.hosts.replace(worker)

    def freeze(self, model):
        """Until another worker has taken its requests away."""
        listing, worker = self.hosts.busiest(model)
        worker.signal(signal.SIGSTOP)
        self._wait(lambda: self._stack.redis.client.zscore(keys.LEASES, listing.owner) is None, "a lapse")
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
        self._wait(self._traps[scripts.CLAIM.sha.encode()][-1].is_set, "a claim")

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

    def order_load(self, model):
        """A worker keeps the model until the next such order, and has less room for the others."""
        if self._kept:
            self._order(self._kept, "unload", until=lambda now: not now.keep_loaded)
        self._kept, _ = self.hosts.busiest(model)
        self._order(self._kept, "load", until=lambda now: now.keep_loaded)

    def evict_a_stream(self, _):
        """An answer stalls after its first tokens, until its model has been unloaded from under it."""
        name = self._traffic.order(self._traffic.stream_through_a_gate)

        def claim():
            record = record_of(self._stack, name)
            has_begun = record.get("state") == "running" and "fingerprint" in record
            return has_begun and (record["owner"], record["serial"], parse_line(record["line"]).queue)

        def is_evicted():
            self._stack.redis.client.publish(keys.ORDERS + owner, f"unload {queue}")
            return claim() != first

        owner, _, queue = first = self._wait(claim, "a stream")
        self._wait(is_evicted, "an eviction")
        self._stack.open_gate(name)

    def rewrite_file(self, model):
        """A worker drops the model and reloads the others with a new batch size, and then changes back."""
        listing, worker = self.hosts.busiest(model)
        others = [name for name in MODELS if name != model.name]
        worker.models_file.write_text(models_file(others, batch_size=32))
        self._wait(lambda: len(self._own(listing)) == len(MODELS) - 1 and not self._latest(listing), "a drop")
        worker.models_file.write_text(models_file(MODELS))

    def break_file(self, model):
        listing, worker = self.hosts.busiest(model)
        worker.models_file.write_text(models_file(MODELS).replace('"', "", 1))
        self._wait(lambda: any(each.models_file_error for each in self._own(listing)), "the file's refusal")
        worker.models_file.write_text(models_file(MODELS))

    def kill_in_a_load(self, model):
        """The load never ends, and whatever else is loaded goes on answering meanwhile."""
        listing, worker = self.hosts.busiest(model)

        def is_loading():
            for each in (own := self._own(listing)):
                if each.keep_loaded or each.queue == model.queue:
                    self._send(each, "unload")
            self._send(listing, "load")
            return any(each.state == "loading" for each in own)

        (self._stack.folder / f"gate-{LOADS}").unlink()
        self._wait(is_loading, "a load")
        worker.kill()
        self._stack.open_gate(LOADS)
        self.hosts.replace(worker)

    @property
    def replies_lost(self):
        return sum(trap.is_set() for traps in self._traps.values() for trap in traps)

    def _wait(self, condition, what):
        return wait_until(lambda: self.hosts.replace_the_dead() or condition(), 180, what)

    def _own(self, listing):
        """All of that worker's listings, as they are now."""
        return [each for each in self.hosts.listings() if each.owner == listing.owner]

    def _latest(self, listing):
        return next((each for each in self._own(listing) if each.queue == listing.queue), None)

    def _send(self, listing, verb):
        self._stack.redis.client.execute_command(*listing.order(verb))

    def _order(self, listing, verb, until):
        """Again and again, since a cut connection loses orders. A worker that has gone need not obey."""

        def is_obeyed():
            self._send(listing, verb)
            latest = self._latest(listing)
            return until(latest) if latest else not self.hosts.is_running(listing)

        self._wait(is_obeyed, f"the order to {verb}")

    def _check_limits(self):
        for model in MODELS.values():
            accounts = self._stack.redis.client.hgetall(keys.queue_key(model.queue, "accounts"))
            of_lines = [json.loads(account) for field, account in accounts.items() if b":" in field]
            most = max((account.get("items", 0) for account in of_lines), default=0)
            self._ledger.note(f"a line of {model.name}", most > model.limit and f"holds {most} items")
