"""The account of a storm: recent requests in full, and only totals of the earlier ones.

A request is kept until it has lived through one more round of every fault. It is then read again, checked,
and deleted here and in Redis. So neither grows with the run, and Redis restarts as fast at the end.
"""

import asyncio
import base64
import json
import re
from collections import Counter, defaultdict
from contextlib import closing

from busload.errors import ResultTimeout, UnknownRequest
from busload.store import dead_letters, keys
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.records import read_record
from tests.chaos.entries import outcome_of
from tests.chaos.tenants import OUTSIDER, TENANTS, check_usage, clients_of, is_reached, usage_of

FINAL = ("succeeded", "failed", "cancelled", "expired")
CALLBACK_QUEUE = "callbacks"
PER_REQUEST_KEYS = (keys.RECORD, keys.STREAM, keys.RESULT, keys.blob_key("", 1), keys.blob_key("", 2))
# A line, a lease, the outbox or a blob: no request in the storm retains its message.
_LINES = r"busload\.(embed|generate)\.|busload:\{.*\}:line:"
TRANSIT_KEY = re.compile("|".join([_LINES, keys.LEASE, keys.OUTBOX, keys.BLOB]))
CRASH = re.compile(r"\w+ in the .* thread\n(?: .*\n)*")  # which a worker may outlive

# Which of some keys would never expire. In Lua, since a pipeline costs more than the requests did.
_WITHOUT_TTL = """
local found = {}
for _, key in ipairs(cjson.decode(ARGV[1])) do
  if redis.call('PTTL', key) == -1 then found[#found + 1] = key end
  if ARGV[2] == 'delete' then redis.call('UNLINK', key) end
end
return found
"""
_BATCH = 1000


class Ledger:
    def __init__(self):
        self.complaints = []
        self.figures = Counter()
        self._fresh, self._aging = [], []  # entries that ended in this round, and in the one before
        self._totals = defaultdict(Counter)  # by model, what Redis's counters must come to
        self._past_usage = defaultdict(Counter)  # of the entries that were deleted
        self._past_deaths = 0
        self._poisoned = []
        self._fired = defaultdict(list)  # by parent, callbacks as (task, argument)

    @property
    def entries(self):
        return self._aging + self._fresh

    def note(self, subject, complaint):
        if complaint:
            self.complaints.append(f"{subject} {complaint}"[:2500])

    def enter(self, entry):
        """Take in an entry whose caller is done with it."""
        self._fresh.append(entry)
        self.figures["accepted" if entry.accepted else "refused for good"] += 1
        self.figures["from stock Celery"] += entry.stock
        self.figures[f"tenant: {entry.tenant}"] += entry.accepted
        self.figures[f"model: {entry.model}"] += entry.accepted
        self._totals[entry.model]["accepted"] += entry.accepted and not entry.stock
        if entry.first:
            self.figures[f"state: {entry.first.state}"] += 1
            self._totals[entry.model][entry.first.state] += 1
            if entry.first.detail == "poison":
                self.figures["failed as poison"] += 1
                self._poisoned.append(entry.stored_id)

    def end_round(self, stack):
        """Check and delete the entries of the round before. Traffic may go on meanwhile, but no fault."""
        older, self._aging, self._fresh = self._aging, self._fresh, []
        unsent = {key.decode() for key in stack.redis.client.zrange(keys.OUTBOX, 0, -1)}
        self._aging += [entry for entry in older if entry.stored_id in unsent]
        ripe = [entry for entry in older if entry.stored_id not in unsent]
        for whose, counts in usage_of(stack, ripe).items():
            self._past_usage[whose].update(counts)
        self._past_deaths += _deaths_of(stack.redis.client, ripe)
        self.complaints += self._check_entries(stack, ripe, "delete")
        for entry in ripe:
            self._fired.pop(entry.stored_id, None)
        self.figures["checked and deleted on the way"] += len(ripe)

    def audit(self, stack):
        """Everything that is wrong, once the stack has drained."""
        return [
            *self.complaints,
            *self._check_entries(stack, self.entries, "keep"),
            *self._check_counters(stack),
            *check_usage(stack, self._past_usage, usage_of(stack, self.entries)),
            *self._check_poison(stack),
            *self._check_blame(stack),
            *(f"a worker logged {crash}" for each in stack.processes for crash in CRASH.findall(each.log)),
            *self._check_leftovers(stack.redis.client),
            *self._check_kept(stack.redis.client),
        ]

    def _check_entries(self, stack, entries, then):
        yield from asyncio.run(_read_again(stack.url, entries))
        yield from self._check_callbacks(stack.redis.client, entries)
        for batch in _batches(entries):
            own = [prefix + entry.stored_id for entry in batch for prefix in PER_REQUEST_KEYS]
            for key in stack.redis.client.eval(_WITHOUT_TTL, 0, json.dumps(own), then):
                yield f"{key.decode()} has no TTL"

    def _check_callbacks(self, redis, entries):
        while messages := redis.rpop(CALLBACK_QUEUE, _BATCH):
            for message in map(json.loads, messages):
                args, kwargs, _ = json.loads(base64.b64decode(message["body"]))
                self._fired[kwargs["parent"]].append((message["headers"]["task"], args[0]))
        for batch in _batches([entry for entry in entries if entry.stock and entry.first]):
            results = redis.mget(keys.RESULT + entry.stored_id for entry in batch)
            for entry, stored in zip(batch, results, strict=True):
                state, callbacks = entry.first.state, self._fired[entry.stored_id]
                due = {"succeeded": {"on_success"}, "failed": {"on_failure"}}.get(state, set())
                result = json.loads(stored or "{}").get("result")
                if (names := {name for name, _ in callbacks}) != due:
                    yield f"{entry.stored_id} is {state}, and fired the callbacks {sorted(names)}"
                elif state == "succeeded" and any(given != result for _, given in callbacks):
                    yield f"{entry.stored_id} gave its callback another result than the stored one"

    def _check_counters(self, stack):
        """Redis counts each final state as it stores it, so a second one for any request shows here."""
        for queue in stack.survey().queues.values():
            seen = self._totals[queue.model.name]
            for name in ("accepted", *FINAL):
                if (counted := queue.totals.get(name, 0)) != seen[name]:
                    yield f"{queue.model.queue} counts {counted} {name}, and callers saw {seen[name]}"

    def _check_poison(self, stack):
        """Three faults can hit one request. It then fails, and that must be on record."""
        with closing(Connection(Address.parse(stack.url))) as connection:
            dead = sorted(letter.id for letter in dead_letters.read(connection))
        if dead != (poisoned := sorted(self._poisoned)):
            yield f"the dead letters are {dead}, and the requests that failed as poison are {poisoned}"

    def _check_blame(self, stack):
        """Every request is innocent, so only a lapsed lease may count against one. An eviction may not."""
        deaths = self._past_deaths + _deaths_of(stack.redis.client, self.entries)
        redone = sum(queue.totals.get("redone", 0) for queue in stack.survey().queues.values())
        if deaths > (in_lapses := redone + len(self._poisoned)):
            yield f"requests are blamed for {deaths} deaths, and lapsed leases held {in_lapses}"

    def _check_leftovers(self, redis):
        known = {prefix + entry.stored_id for entry in self.entries for prefix in PER_REQUEST_KEYS}
        for key in map(bytes.decode, redis.scan_iter(count=10_000)):
            if TRANSIT_KEY.match(key):
                yield f"{key!r} is not empty"
            elif key.startswith(PER_REQUEST_KEYS) and key not in known:
                yield f"{key} came back after its request was deleted"
            elif key.startswith(keys.UPLOAD) and redis.ttl(key) == -1:
                yield f"{key} has no TTL"
            elif key.endswith(":accounts") and (charged := _charges(redis.hgetall(key))):
                yield f"{key} is still charged: {charged}"
            elif key.endswith(":timers") and (timers := _of_requests(redis.zrange(key, 0, -1))):
                yield f"{key} still has {timers[:10]}"

    def _check_kept(self, redis):
        """The fleet's account, which limits admission, must be what the timers will take off it."""
        due = sum(int(count) for key in redis.keys(keys.queue_key("*", "kept")) for count in redis.hvals(key))
        counted = json.loads(redis.hget(keys.ACCOUNTS, keys.FLEET_ACCOUNT) or "{}").get("kept", 0)
        if counted != due:
            yield f"the fleet counts {counted} kept bytes, and its queues {due}"


def _deaths_of(redis, entries):
    records = (redis.mget(keys.RECORD + entry.stored_id for entry in batch) for batch in _batches(entries))
    return sum(read_record(record).get("deaths", 0) for batch in records for record in batch if record)


def _charges(accounts):
    return {field: account for field, account in accounts.items() if json.loads(account).keys() - {"kept"}}


def _of_requests(timers):
    return [timer for timer in timers if not timer.startswith(b"unkeep ")]


async def _read_again(url, entries):
    async def check(entry):
        try:
            now = await outcome_of(clients[entry.tenant].handle(entry.id), 60)
        except UnknownRequest:
            return f"{entry.stored_id} was accepted and is lost" if entry.accepted else None
        except ResultTimeout:
            return f"{entry.stored_id} is open, and its caller saw {entry.first}"
        if not entry.accepted:
            return f"{entry.stored_id} was refused, and is {now.state}"
        return None if now == entry.first else f"{entry.stored_id} changed from {entry.first} to {now}"

    async def pry(request_id):
        reached = await is_reached(clients[OUTSIDER].handle(request_id).status())
        return f"{request_id} is known to a tenant that never sent it" if reached else None

    complaints = []
    async with clients_of(url, [*TENANTS, OUTSIDER]) as clients:
        for batch in _batches(entries):
            complaints += await asyncio.gather(*map(check, batch), *map(pry, {entry.id for entry in batch}))
    return [complaint[:2500] for complaint in complaints if complaint]


def _batches(entries):
    return (entries[start : start + _BATCH] for start in range(0, len(entries), _BATCH))
