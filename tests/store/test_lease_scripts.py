"""The scripts against a model, on a real Redis. Nothing sleeps: the scripts read the time from a key."""

import hashlib
import json
import math
import re
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from datetime import date, timedelta

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from busload.store import keys, scripts, tenants
from busload.store.admission import Admission
from busload.store.blobs import Upload
from busload.store.catalog.storage import read_catalog
from busload.store.claims import Fetched, Update
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.history import Work
from busload.store.leases import Lease
from busload.store.records import Line, read_record
from busload.store.scripts import as_dict
from busload.store.usage import read_usage
from busload.wire import tenants as wire_tenants
from busload.wire.lanes import LANES
from busload.wire.messages import encode_message
from busload.wire.models import ModelInfo
from busload.wire.results import FINAL_STATES, Usage
from tests.store.model import DEFAULT, OPEN, REVOKE_MS, Model, Record, Stock
from tests.store.stored import Stored
from tests.support.line import register

TTL_SECONDS, LEASE_MS = 100, 10 * 3600 * 1000
INFO = ModelInfo(
    kind="generate",
    name="m",
    max_queued_items=11,
    max_queued_bytes=10**9,
    result_ttl=TTL_SECONDS,
    fingerprint="f",
)
QUEUES = QUEUE, PINNED = INFO.queue, keys.version_queue(INFO.queue, "f")
GONE = keys.version_queue(QUEUE, "gone")
# Powers of two, so that every count is exact. "z" has no settings.
WEIGHTS = {DEFAULT: 2, "x": 4, "y": 0.5, "z": 1}
HEAD_START_TOKENS = 100
OWNERS = ("a", "b")
CLOCK = "clock"
PER_REQUEST = (keys.RECORD, keys.RESULT, keys.STREAM, keys.BLOB)
# What is no request's, and stays when all of them have gone.
LASTING = {
    *(CLOCK, keys.FORMAT, keys.CATALOG, keys.QUEUES, keys.DEAD, keys.DEAD_BYTES),
    *(keys.TENANTS, keys.TENANTS_SEEN, keys.ROSTER_STAMP, keys.FLEET),
    *(keys.WORKERS, keys.LEASES, keys.ATTENDED, keys.MAXMEMORY),
}
COUNTS = re.compile(rf"{keys.USAGE}.*|.*:(totals|usage|recent:\d+)")

owners, lanes, picks = st.sampled_from(OWNERS), st.sampled_from([0, 0, 1, 2, 3]), st.integers(0, 99)
names, token_counts = st.sampled_from(list(WEIGHTS)), st.sampled_from([8, 64, 300])
queues, callers = st.sampled_from([QUEUE, QUEUE, QUEUE, PINNED]), st.sampled_from([None, None, DEFAULT, "x"])
waits = st.sampled_from([None, 4000, 50_000])
shapes = st.sampled_from(
    [{}, {}, {"life": "transient"}, {"life": "call"}, {"retains": True}, {"attachments": (b"one", b"two")}]
)
# Twice: the reply was lost, and the caller made the same call again.
times = st.sampled_from([1, 1, 2])


def pick(values, number):
    """The newest are the likeliest."""
    return list(values)[-1 - number % len(values)]


class Scripts(RuleBasedStateMachine):
    """After each script, `_check` holds all of Redis to the model."""

    def __init__(self, redis, connection):
        super().__init__()
        self.redis, self.connection = redis, connection
        redis.flushdb()
        # Ahead of Redis's own clock, so that no key expires unasked.
        now = (int(time.time()) + 600) // 100 * 100_000
        self.model = Model(now, INFO.max_queued_items, TTL_SECONDS * 1000, WEIGHTS, HEAD_START_TOKENS)
        redis.set(CLOCK, now)
        register(connection, INFO)
        for name in (DEFAULT, "x", "y"):
            tenants.set_tenant(connection, name, weight=WEIGHTS[name])
        self.generation = read_catalog(connection).generation
        self.leases = {
            own: Lease(connection, own, LEASE_MS / 1000, TTL_SECONDS) for own in (*OWNERS, "reaper")
        }
        self.ids, self.claims, self.lapsed = [], [], []
        self.serials, self.first_results = Counter(), {}
        self.stored, self.is_sound = Stored(redis), True

    @initialize(lane=lanes)
    def begin(self, lane):
        self.admit(lane, 1, 50_000, 1)
        self.push(lane, None)
        self.claim("a", [1, 1, 1, 1], False)

    @rule(
        lane=lanes,
        items=st.sampled_from([1, 1, 2, 7]),
        expires=waits,
        times=times,
        tenant=names,
        tokens=token_counts,
        shape=shapes,
        queue=queues,
    )
    def admit(self, lane, items, expires, times, tenant=DEFAULT, tokens=8, shape=None, queue=QUEUE):
        record = self._record(self._new_id(), Line(lane, tenant, queue), items=items, tokens=tokens)
        for _ in range(times):
            self._admit(replace(record, **shape or {}), expires)

    @rule(
        lane=lanes,
        senders=st.lists(st.tuples(names, token_counts), min_size=2, max_size=6),
        owner=owners,
        room=st.integers(1, 4),
        passing=st.sets(names, max_size=2),
    )
    def compete(self, lane, senders, owner, room, passing):
        for tenant, tokens in senders:
            self.admit(lane, 1, None, 1, tenant, tokens)
        self.claim(owner, [room] * 4, False)
        self.claim(owner, [room] * 4, False, passing)

    @rule(number=picks, lane=lanes, digest=st.sampled_from(["d", "e"]), expires=waits)
    def admit_a_used_id(self, number, lane, digest, expires):
        """Its record may have expired by now, with its dead message still in line."""
        self._admit(self._record(pick(self.ids, number), Line(lane, DEFAULT, QUEUE), digest), expires)

    @rule(lane=lanes, repeat=st.none() | picks, tenant=names)
    def push(self, lane, repeat, tenant=DEFAULT):
        """As stock Celery does, perhaps under an id that is already in use."""
        id = self._new_id() if repeat is None else pick(self.ids, repeat)
        envelope = {"body": "", "headers": {"id": id, "busload_tenant": tenant}, "n": len(self.model.stock)}
        self._push(lane, json.dumps(envelope).encode(), Stock(id, tenant))

    @rule(lane=lanes, tenant=names)
    def push_and_revoke(self, lane, tenant):
        self.push(lane, None, tenant)
        self.revoke(0)

    @rule(lane=lanes)
    def push_rubbish(self, lane):
        self._push(lane, b"\xff", Stock(None))

    @rule(
        owner=owners,
        room=st.lists(st.sampled_from([3, 1, 0]), min_size=4, max_size=4),
        lost=st.booleans(),
        queue=queues,
    )
    def claim(self, owner, room, lost, passing=(), queue=QUEUE):
        self.serials[owner] += 1
        taken = self.model.claim(queue, (owner, self.serials[owner]), room, passing)
        claimed = self.leases[owner].claim(queue, self.generation, room, dict.fromkeys(LANES, passing))
        assert [
            (c.id, c.lane, c.message, c.is_suspect, c.streamed_by, c.tenant, c.weight) for c in claimed.claims
        ] == [
            (
                r.id,
                r.line.lane,
                r.message,
                r.deaths >= 2,
                r.fingerprint,
                r.line.tenant,
                WEIGHTS[r.line.tenant],
            )
            for r in taken
        ]
        self._check()
        assert all(claimed.left[lane] >= self.model.length(queue, lane) for lane in LANES)
        if taken and owner in self.lapsed:
            self.lapsed.remove(owner)
        if not lost:
            self.claims += [(owner, claim) for claim in claimed.claims]

    @rule(number=picks)
    def fetch(self, number):
        owner, claim = pick(self.claims, number)
        expected = None
        if (owner, claim) in self._live_claims():
            record = self.model.records[claim.id]
            expected = Fetched(
                record.message, list(record.attachments), record.events if claim.streamed_by else []
            )
        assert self.leases[owner].fetch(claim) == expected

    @rule(owner=owners, number=picks, events=st.integers(1, 3), finish=st.booleans(), times=times)
    def work(self, owner, number, events, finish, times):
        """The ordinary turn, which chance alone would seldom put together."""
        self.claim(owner, [1, 1, 1, 1], False)
        self.settle(number, True, "succeeded" if finish else None, events, 0, False, times)

    @rule(
        number=picks,
        live=st.sampled_from([True, True, False]),
        state=st.sampled_from([None, None, "succeeded", "failed"]),
        events=st.integers(0, 3),
        skew=st.sampled_from([0, 0, -1, 1]),
        callbacks=st.booleans(),
        times=times,
        tokens=token_counts,
        is_large=st.booleans(),
    )
    def settle(self, number, live, state, events, skew, callbacks, times, tokens=8, is_large=False):
        """With any claim that a worker ever had, and events that may overlap or leave a gap."""
        owner, claim = pick((live and self._live_claims()) or self.claims, number)
        record, by = self.model.records.get(claim.id, Record("")), f"{owner}{claim.serial}"
        offset = max(0, len(record.events) + skew)
        update = Update(
            claim, [f"{by}:{offset + n}".encode() for n in range(events)], offset, "f", state=state
        )
        update.result, update.callbacks = f"{state} by {by}".encode(), callbacks
        update.unreadable = "why" if state == "failed" and callbacks else None
        update.work = Work(Usage(tokens, events, tokens + events, 0))
        if state and is_large:
            upload = Upload(update.result, 60)
            assert self.leases[owner].upload(upload)
            update.upload = upload.key
        self._settle(owner, update, times)

    @rule(number=picks, to=st.sampled_from([PINNED, PINNED, GONE]), begin_again=st.booleans(), times=times)
    def pass_on(self, number, to, begin_again, times):
        """As a worker of the wrong version does."""
        owner, claim = pick(self._live_claims() or self.claims, number)
        record = self.model.records.get(claim.id)
        if record and record.line and record.line.queue != to:
            update = Update(claim, state="failed", result=b"mismatch", pass_to=to, begin_again=begin_again)
            self._settle(owner, update, times)

    @rule(lane=lanes, owner=owners, expires=waits, due=st.booleans())
    def push_with_an_eta(self, lane, owner, expires, due):
        self.push(lane, None)
        self.claim(owner, [9 * (other == lane) for other in LANES], False)
        self.set_aside(0, expires, 1)
        if due:
            self.time_passes(30_000)

    @rule(number=picks, expires=waits, times=times)
    def set_aside(self, number, expires, times):
        owner, claim = pick(self._live_claims() or self.claims, number)
        record = self.model.records.get(claim.id)
        if not (record and record.life == "stock"):
            return
        # Between two ticks of the clock, since a worker's own may round either way.
        eta = self.model.now + 20_005
        deadline = (
            record.deadline if record.deadline < math.inf else self.model.now + 5 + (expires or math.inf)
        )
        local_time = self.leases[owner].local_time
        claim.deadline = local_time((deadline - 0.5) / 1000)
        self._settle(owner, Update(claim, eta=local_time((eta - 0.5) / 1000)), times, eta, deadline)

    @rule(owner=owners, keep=st.integers(0, 4), leaving=st.booleans(), blame=st.booleans(), times=times)
    def reconcile(self, owner, keep, leaving, blame, times):
        own = list({claim.id: claim for holder, claim in self.claims if holder == owner}.values())[::-1]
        self._reconcile(owner, own[:keep], leaving, times, [claim.id for claim in own[keep:] if blame])

    @rule(number=picks, times=times, tenant=callers)
    def cancel(self, number, times, tenant=None):
        id = pick(self.ids, number)
        for _ in range(times):
            [state] = self.connection.run(scripts.CANCEL, [_query(id, tenant)])
            assert (state and state.decode()) == self.model.cancel(id, tenant)
            self._check()

    @rule(lane=lanes, tenant=names, number=picks, shape=shapes)
    def cancel_from_the_middle(self, lane, tenant, number, shape):
        self.admit(lane, 1, None, 1, tenant)
        self.admit(lane, 1, 4000, 1, tenant, shape=shape)
        self.admit(lane, 1, None, 1, tenant)
        self.push(lane, None)
        for back in {1 + number % 2, 1 + number % 3}:
            self.cancel(back, 1)

    @rule(number=picks)
    def revoke(self, number):
        self.leases["a"].revoke([id := pick(self.ids, number)])
        self.model.cancel(id, None, remember=True)
        self._check()

    @rule(number=picks, offset=st.integers(0, 2), tenant=callers)
    def read(self, number, offset, tenant):
        record = self.model.read(id := pick(self.ids, number), tenant, offset)
        [reply] = self.connection.run(scripts.READ, [_query(id, tenant, offset=offset, watcher="inbox")])
        seen = reply and (read_record(reply[0])["state"], reply[3])
        assert seen == ((record.state, record.events[offset:]) if record else [])
        self._check()

    @rule(number=picks, tenant=callers)
    def release(self, number, tenant):
        id = pick(self.ids, number)
        assert self.connection.run(scripts.RELEASE, [_query(id, tenant)]) == [self.model.release(id, tenant)]
        self._check()

    @rule()
    def survey(self):
        surveys = json.loads(self.connection.run(scripts.SURVEY, {"queues": QUEUES, "periods": 1}))
        self._check()
        for queue, seen in zip(QUEUES, surveys, strict=True):
            assert [lane["length"] for lane in seen["lanes"]] == [self.model.length(queue, n) for n in LANES]

    @rule()
    def sort(self):
        assert self.connection.run(scripts.SORT, {"queue": QUEUE, "ttl": TTL_SECONDS * 1000}) == 1
        for lane in LANES:
            self.model.sort(QUEUE, lane)
        self._check()

    @rule()
    def sweep(self):
        assert self.connection.run(scripts.SWEEP, {"queue": QUEUE, "is_first": True}) == 1
        self._check()

    @precondition(lambda self: any(record.callbacks for record in self.model.records.values()))
    @rule(sent=st.booleans())
    def send_callbacks(self, sent):
        waiting = {record.id: record for record in self.model.records.values() if record.callbacks}
        self.redis.zadd(keys.OUTBOX, dict.fromkeys(waiting, 0), xx=True)
        due = self.leases["a"].callbacks([], 1000)
        assert {c.id: (c.message, c.result, c.queue) for c in due} == {
            id: (record.message, self.first_results[record], QUEUE) for id, record in waiting.items()
        }
        assert self.leases["b"].callbacks(list(waiting) if sent else [], 1000) == []
        for record in waiting.values() if sent else ():
            self.model.close_callbacks(record)
        self._check()

    @rule(milliseconds=st.sampled_from([5000, 5000, 30_000, 65_000, 110_000]))
    def time_passes(self, milliseconds):
        self.model.pass_time(milliseconds)
        self.redis.set(CLOCK, self.model.now)
        expired = [key for key, at in self.stored.expiries.items() if at <= self.model.now]
        # A revoke gives its result so long from Redis's own time, so here that goes with its record.
        revoked = {keys.RESULT + id for id, record in self.model.records.items() if not record.line}
        if gone := {key for key in expired if key.startswith(PER_REQUEST)} - revoked:
            self.redis.delete(*gone)
            self.stored = Stored(self.redis)

    @rule()
    def tick(self):
        [report] = self.connection.run(scripts.TICK, [{}])
        assert not json.loads(report)["more"]
        self.model.run_timers()
        self._check()

    @rule(owner=owners)
    def lapse(self, owner):
        self.lapsed = [*(other for other in self.lapsed if other != owner), owner]
        self.redis.zadd(keys.LEASES, {other: n for n, other in enumerate(self.lapsed)}, xx=True)

    @rule(outage=st.sampled_from(["none", "just ended", "ended a lease ago"]))
    def reap(self, outage):
        """A third worker renews. The lapsed were last heard from before the outage, if there was one."""
        heard = {"renewed": self.model.now if outage == "none" else 1, "lease": LEASE_MS}
        self.redis.hset(keys.WORKERS, mapping=dict.fromkeys(OWNERS, json.dumps(heard)))
        self.redis.hdel(keys.WORKERS, "reaper")
        self.redis.set(keys.ATTENDED, 2)
        redone = self.model.totals["redone"]
        while self.lapsed and outage != "just ended":
            self.model.recover(self.lapsed.pop(0), blame=outage == "none")
        uptime = 0 if outage == "just ended" else LEASE_MS
        renewal = self.leases["reaper"].renew(
            uptime=uptime, worker={}, maxmemory=0, recent={}, wanted={}, generation="", aliases={}
        )
        assert renewal.redone == self.model.totals["redone"] - redone
        self._check()

    @rule(owner=owners, deaths=st.integers(1, 4), room=st.sampled_from([1, 3]), alone=st.booleans())
    def die_and_be_replaced(self, owner, deaths, room, alone):
        """A short cut to the states that take several steps in a row."""
        for _ in range(deaths):
            self.claim(owner, [room] * 4, False)
            if alone:
                self.run_a_suspect_alone(0)
            self.lapse(owner)
            self.reap("none")
        self.claim(owner, [room] * 4, False)

    @rule(number=picks)
    def run_a_suspect_alone(self, number):
        if suspects := [(owner, claim) for owner, claim in self._live_claims() if claim.is_suspect]:
            owner, claim = pick(suspects, number)
            self._settle(owner, Update(claim, alone=True), 1)

    @rule(owner=owners, heir=owners, events=st.integers(0, 1))
    def wake_after_losing_the_lease(self, owner, heir, events):
        """Its requests are running again, perhaps on the very same worker, when its results arrive."""
        self.admit(0, 1, None, 1)
        self.claim(owner, [1, 0, 0, 0], False)
        stale = [claim for own, claim in self._live_claims() if own == owner]
        self.lapse(owner)
        self.reap("ended a lease ago")
        self.claim(heir, [9, 0, 0, 0], False)
        for claim in stale:
            self._settle(owner, Update(claim, [b"stale"] * events, state="succeeded", result=b"stale"), 1)
        self._reconcile(owner, stale, False, 1)

    def teardown(self):
        """Once every request has ended and expired, its usage is all that is left."""
        if not self.is_sound:
            return
        for queue in QUEUES:
            self.claim("a", [999] * 4, True, queue=queue)
        self.connection.run(scripts.CANCEL, [{"id": id} for id in self.ids])
        for id in self.ids:
            self.model.cancel(id, None)
        self._check()
        if any(record.callbacks for record in self.model.records.values()):
            self.send_callbacks(True)
        self.time_passes(REVOKE_MS)
        self.tick()
        for queue in QUEUES:
            self.claim("a", [1] * 4, True, queue=queue)
        assert [key for key in self.stored.values.keys() - LASTING if not COUNTS.fullmatch(key)] == []

        counted = Counter()
        for row in read_usage(self.connection, since=date.today() - timedelta(2)):
            for what in (*FINAL_STATES, "prompt_tokens", "completion_tokens"):
                counted[row.tenant, what] += getattr(row, what)
        assert counted == self.model.usage

    def _check(self):
        """What follows each script. The clock then moves on, so that no two scripts share a moment."""
        self.is_sound, self.stored = False, Stored(self.redis)
        # A script that tidies a list may come upon overdue requests, which nothing obliges it to.
        for id, record in self.stored.records.items():
            if record["state"] == "expired":
                self.model.current(id)
        self.model.end_script()
        self._check_requests()
        self._check_lists()
        self._check_holders()
        self._check_counts()
        self.stored.check_accounts(QUEUES)
        self.stored.check_timers(QUEUES)
        self.stored.check_kept(QUEUES, self.model.now)
        self.time_passes(10)
        self.is_sound = True

    def _check_requests(self):
        """Each has the keys that it should, which expire when they should, and there are no others."""
        stored, due = self.stored, {}
        assert {id: record["state"] for id, record in stored.records.items()} == {
            id: record.state for id, record in self.model.records.items()
        }
        for id, record in self.model.records.items():
            assert stored.expiries.get(keys.RECORD + id, math.inf) == record.expires
            assert stored.records[id].get("deaths", 0) == record.deaths
            assert ("kept" in stored.records[id]) == (record.life == "kept" and bool(record.result_expires))
            due |= self._keys_of(record)
        parts = (keys.RESULT, keys.STREAM, keys.BLOB, keys.UPLOAD)
        found = {
            key: (each, stored.expiries.get(key))
            for key, each in stored.values.items()
            if key.startswith(parts)
        }
        assert found == due

    def _keys_of(self, record):
        """By key, the value and when it expires."""
        own, result_key, ends = {}, keys.RESULT + record.id, record.result_expires
        if ends or record.callbacks:
            # An overdue request may end and have its result dropped in one script.
            found = self.stored.values[result_key if ends else keys.blob_key(record.id, 2)]
            result = self.first_results.setdefault(record, record.result or found)
            assert record.result or json.loads(result)["result"]["error"]["code"] == record.error
        if ends:
            own[result_key] = result, ends if record.line else self.stored.expiries[result_key]
        if record.events:
            own[keys.STREAM + record.id] = record.events, ends
        blobs = ()
        if record.callbacks:
            blobs, ends = (record.message, result), None
        elif record.is_in_a_blob and (record.state in OPEN or (record.retains and ends)):
            blobs = record.message, *record.attachments
        return own | {keys.blob_key(record.id, n): (blob, ends) for n, blob in enumerate(blobs, 1)}

    def _check_lists(self):
        """The live messages are in order. The dead ones may go at any time, so the model follows those."""
        lists = self.stored.lists(QUEUES)
        for line in lists.keys() | self.model.lists.keys():
            messages = lists.get(line, [])
            assert self._live(line, messages) == self._live(line, self.model.lists[line])
            assert Counter(messages) <= Counter(self.model.lists[line])
            self.model.lists[line] = messages

    def _live(self, line, messages):
        """Those that arrived in the same moment may be put back in either order."""
        waiting = [(message, self.model.waiting(line, message)) for message in messages]
        live = [(message, record) for message, record in waiting if record or message in self.model.stock]
        order = [record.arrived if record and record.was_put_back else message for message, record in live]
        return order, sorted(message for message, _ in live)

    def _check_holders(self):
        stored, model = self.stored, self.model
        for owner in OWNERS:
            held = stored.fields(keys.LEASE + owner)
            assert held.keys() == {record.id for record in model.held_by(owner)}
            assert not held or owner in stored.fields(keys.LEASES), "nothing would ever recover them"
        assert stored.fields(keys.OUTBOX).keys() == {id for id, r in model.records.items() if r.callbacks}

    def _check_counts(self):
        stored, model = self.stored, self.model
        totals = stored.fields(keys.queue_key(QUEUE, "totals"))
        assert Counter({name: int(count) for name, count in totals.items()}) == model.totals
        letters = [as_dict(fields) for _, fields in stored.values.get(keys.DEAD, [])]
        found = [(letter[b"id"].decode(), letter[b"message"]) for letter in letters]
        assert sorted(found) == sorted(model.dead_letters)
        assert int(stored.values.get(keys.DEAD_BYTES, 0)) == sum(len(message) for _, message in found)
        for queue in QUEUES:
            for lane in LANES:
                assert stored.fields(keys.shares_key(queue, lane)) == model.shares[queue, lane].counts

    def _live_claims(self):
        live = {(record.id, *record.claim) for owner in OWNERS for record in self.model.held_by(owner)}
        return [(owner, claim) for owner, claim in self.claims if (claim.id, owner, claim.serial) in live]

    def _new_id(self):
        self.ids.append(f"r{len(self.ids)}")
        return self.ids[-1]

    def _record(self, id, line, digest="d", **more):
        message = encode_message(id, digest, "busload.generate", QUEUE, 0, b"{}", {})
        return Record(id, line, message, "kept", digest, **more)

    def _push(self, lane, message, stock):
        self.redis.lpush(keys.line_key(QUEUE, lane), message)
        self.model.push(Line(lane, DEFAULT, QUEUE), message, stock)

    def _admit(self, record, expires):
        admission = Admission(record.id, record.digest, INFO, record.line, self.generation, record.message)
        for name in ("items", "tokens", "life", "retains", "attachments"):
            setattr(admission, name, getattr(record, name))
        if expires:
            admission.expires, record.deadline = expires / 1000, self.model.now + expires
        uploads = [Upload(blob, 60) for blob in admission.blobs]
        assert all(map(self.leases["a"].upload, uploads))
        entry = admission.entry(uploads=[upload.key for upload in uploads])
        [verdict] = self.connection.run(scripts.ADMIT, [entry], [b"" if uploads else record.message])
        assert (verdict[0] if isinstance(verdict, list) else verdict).decode() == self.model.admit(record)
        self._check()

    def _settle(self, owner, update, times, eta=None, deadline=None):
        for _ in range(times):
            verdict = self.model.settle(owner, update, update.result, eta, deadline, [PINNED])
            assert self.leases[owner].settle([update]) == [verdict]
            self._check()

    def _reconcile(self, owner, in_hand, leaving, times, blamed=()):
        for _ in range(times):
            gone = self.model.reconcile(owner, {claim.id: claim.serial for claim in in_hand}, blamed)
            assert self.leases[owner].reconcile(in_hand, leaving=leaving, blamed=blamed) == gone
            self._check()
        if leaving and self.model.held_by(owner):
            assert self.stored.fields(keys.LEASES)[owner] < self.model.now
            self.lapse(owner)
        elif leaving:
            assert owner not in self.stored.fields(keys.LEASES)
            self.lapsed = [other for other in self.lapsed if other != owner]


def _query(id, tenant, **more):
    return {"id": id, **more} | ({"tenant": tenant} if tenant else {})


@pytest.fixture
def scripts_with_our_clock(monkeypatch):
    """And with a head start that a few requests use up, and a sweep that a short list outlasts."""
    swaps = {
        "call('TIME')": f"{{ 0, call('GET', '{CLOCK}') * 1000 }}",
        f"passed_at and {wire_tenants.HEAD_START_TOKENS}": f"passed_at and {HEAD_START_TOKENS}",
        "16 or 128": "1 or 2",
    }
    assert all(old in scripts.CLAIM.source for old in swaps)
    for script in vars(scripts).values():
        if isinstance(script, scripts.Script):
            source = script.source
            for old, new in swaps.items():
                source = source.replace(old, new)
            monkeypatch.setattr(script, "source", source)
            monkeypatch.setattr(script, "sha", hashlib.sha1(source.encode()).hexdigest())


def run_the_machine(stack, **options):
    with closing(Connection(Address.parse(stack.url), timeout=60)) as connection:
        run_state_machine_as_test(
            lambda: Scripts(stack.redis.client, connection), settings=settings(**options)
        )


def test_the_scripts_agree_with_a_model_in_any_order(stack, scripts_with_our_clock):
    run_the_machine(stack, max_examples=40, stateful_step_count=40)
