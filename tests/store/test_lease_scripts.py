"""The scripts against a model, on a real Redis. Nothing sleeps: time passes by edits to what is stored."""

import hashlib
import json
import math
import re
import time
from collections import Counter
from datetime import date, timedelta

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from busload.batching import fairness
from busload.store import registry, scripts, tenants
from busload.store.claims import Reservation, Update
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.history import Work
from busload.store.leases import Lease
from busload.store.usage import read_usage
from busload.wire.messages import encode_message
from busload.wire.models import ModelInfo
from busload.wire.results import FINAL_STATES, Usage
from tests.store.model import DEFAULT, OPEN, Model, Record

HOUR = 3600
INFO = ModelInfo(
    kind="generate", name="m", max_queued_items=11, max_queued_bytes=10**9, result_ttl=HOUR, fingerprint="f"
)
QUEUE = INFO.queue
# Powers of two, so that every count is exact. "z" has no settings.
WEIGHTS = {DEFAULT: 2, "x": 4, "y": 0.5, "z": 1}
# By lane and tenant, the number of its list.
LISTS = {(lane, name): lane + (n and 4 + 64 * n) for lane in range(4) for n, name in enumerate(WEIGHTS)}
LIST_KEYS = {place: f"{QUEUE}\x06\x16{3 * number}" if number else QUEUE for place, number in LISTS.items()}
CONTENDERS, HEAD_START_TOKENS = 2, 100
OWNERS = ("a", "b")
BYTES_PER_ITEM = 100

owners, lanes, picks = st.sampled_from(OWNERS), st.sampled_from([0, 0, 1, 2, 3]), st.integers(0, 99)
names, token_counts = st.sampled_from(list(WEIGHTS)), st.sampled_from([8, 64, 300])
# Twice: the reply was lost, and the caller made the same call again.
times = st.sampled_from([1, 1, 2])


def pick(values, number):
    """The newest are the likeliest."""
    return list(values)[-1 - number % len(values)]


class Scripts(RuleBasedStateMachine):
    def __init__(self, redis, connection):
        super().__init__()
        redis.flushdb()
        registry.register(connection, INFO)
        for name in (DEFAULT, "x", "y"):
            tenants.set_tenant(connection, name, weight=WEIGHTS[name])
        redis.zadd("busload:tenant-numbers", {"x": 1, "y": 2, "z": 3})
        self.redis, self.connection = redis, connection
        self.reserved = {}
        self.leases = {owner: Lease(connection, QUEUE, owner, HOUR, HOUR) for owner in (*OWNERS, "reaper")}
        self.model = Model(INFO.max_queued_items, WEIGHTS)
        self.ids, self.claims, self.lapsed = [], [], []
        self.serials, self.first_results = Counter(), {}
        self.pushes = 0

    @initialize(lane=lanes)
    def begin(self, lane):
        self.admit(lane, 1, True, 1)
        self.push(lane, None)
        self.claim("a", [1, 1, 1, 1], False)

    @rule(
        lane=lanes,
        items=st.sampled_from([1, 1, 2, 7]),
        dated=st.booleans(),
        times=times,
        tenant=names,
        tokens=token_counts,
    )
    def admit(self, lane, items, dated, times, tenant=DEFAULT, tokens=8):
        id = self._new_id()
        record = Record(
            id, lane, self._message(id), items, True, tenant, tokens, deadline="ahead" if dated else None
        )
        verdict = self.model.admit(record)
        assert self._admit(record, "body") == verdict
        if times == 2:
            again = "duplicate" if verdict == "accepted" else self.model.admit(record)
            assert self._admit(record, "body") == again
        self._date_arrivals()

    @rule(
        lane=lanes,
        senders=st.lists(st.tuples(names, token_counts), min_size=2, max_size=6),
        owner=owners,
        room=st.integers(1, 4),
        passing=st.sets(names, max_size=2),
    )
    def compete(self, lane, senders, owner, room, passing):
        for tenant, tokens in senders:
            self.admit(lane, 1, False, 1, tenant, tokens)
        self.claim(owner, [room] * 4, False)
        self.claim(owner, [room] * 4, False, passing)

    @rule(number=picks, body=st.sampled_from(["body", "another"]))
    def admit_a_known_id(self, number, body):
        record = pick(self.model.records.values(), number)
        self.model.expire_overdue()
        verdict = self._admit(Record(record.id, message=self._message(record.id)), body)
        assert verdict == ("duplicate" if record.admitted and body == "body" else "conflict")

    @rule(lane=lanes, repeat=st.none() | picks)
    def push(self, lane, repeat):
        """As stock Celery does, perhaps under an id that is already in use."""
        id = self._new_id() if repeat is None else pick(self.ids, repeat)
        self.pushes += 1
        message = json.dumps({"body": "", "headers": {"id": id}, "tag": "x" * self.pushes}).encode()
        self.redis.lpush(LIST_KEYS[lane, DEFAULT], message)
        self.model.lanes[lane][DEFAULT].append((id, message))

    @rule(lane=lanes)
    def push_and_revoke(self, lane):
        self.push(lane, None)
        self.revoke(0)

    @rule(lane=lanes)
    def push_rubbish(self, lane):
        self.redis.lpush(LIST_KEYS[lane, DEFAULT], b"\xff")
        self.model.lanes[lane][DEFAULT].append((None, b"\xff"))

    @rule(owner=owners, room=st.lists(st.sampled_from([3, 1, 0]), min_size=4, max_size=4), lost=st.booleans())
    def claim(self, owner, room, lost, passing=()):
        self.model.flush()
        self.serials[owner] += 1
        reserved_id = self.reserved.pop(owner, None)
        light = [
            {t for t in WEIGHTS if passing and self.redis.llen(LIST_KEYS[lane, t]) <= 1} for lane in range(4)
        ]
        taken, reserved, blocked = self.model.claim(
            owner, self.serials[owner], room, reserved_id, passing, light
        )
        claimed = self.leases[owner].claim(room, reserved_id, dict.fromkeys(range(4), passing))
        assert [
            (c.id, c.lane, c.message, c.alone, c.streamed, c.tenant, c.weight) for c in claimed.claims
        ] == [
            (r.id, r.lane, r.message, r.deaths >= 2, bool(r.events), r.tenant, WEIGHTS[r.tenant])
            for r in taken
        ]
        assert claimed.reserved == (reserved and Reservation(reserved.id, reserved.lane))
        for lane, left in enumerate(claimed.left):
            assert left == 0 if lane in blocked else left > 0 or not self.model.length(lane)
        self.model.flush()
        if reserved and not lost:
            self.reserved[owner] = reserved.id
        if taken and owner in self.lapsed:
            self.lapsed.remove(owner)
        if not lost:
            self.claims += [(owner, claim) for claim in claimed.claims]
        self._date_arrivals()

    @rule(owner=owners, number=picks, events=st.integers(1, 3), finish=st.booleans(), times=times)
    def work(self, owner, number, events, finish, times):
        """The ordinary turn, which chance alone would seldom put together."""
        self.claim(owner, [1, 1, 1, 1], False)
        self.settle(number, True, "succeeded" if finish else None, events, 0, False, times)

    @rule(lane=lanes, owner=owners, dated=st.booleans(), due=st.booleans())
    def push_with_an_eta(self, lane, owner, dated, due):
        self.push(lane, None)
        self.claim(owner, [9 * (other == lane) for other in range(4)], False)
        self.set_aside(0, dated, 1)
        if due and any(record.eta for record in self.model.records.values()):
            self.eta_passes(0)

    @rule(
        number=picks,
        live=st.sampled_from([True, True, False]),
        state=st.sampled_from([None, None, "succeeded", "failed"]),
        events=st.integers(0, 3),
        skew=st.sampled_from([0, 0, -1, 1]),
        canvas=st.booleans(),
        tokens=token_counts,
        times=times,
    )
    def settle(self, number, live, state, events, skew, canvas, times, tokens=8):
        """With any claim that a worker ever had, and events that may overlap or leave a gap."""
        owner, claim = pick((live and self._live_claims()) or self.claims, number)
        record = self.model.records[claim.id]
        offset, by = max(0, len(record.events) + skew), f"{owner}{claim.serial}"
        update = Update(claim, [f"{by}:{offset + n}".encode() for n in range(events)], offset, state)
        update.result, update.canvas = f"{state} by {by}".encode(), canvas and not record.admitted
        update.dead = "unreadable" if state == "failed" and canvas else None
        update.work = Work(Usage(tokens, events, tokens + events, 0)) if state or canvas else None
        self._settle(owner, update, times)

    @rule(number=picks, dated=st.booleans(), times=times)
    def set_aside(self, number, dated, times):
        owner, claim = pick(self._live_claims() or self.claims, number)
        record = self.model.records[claim.id]
        if not record.admitted:
            claim.deadline = time.monotonic() + HOUR if dated else math.inf
            if self._settle(owner, Update(claim, eta=time.monotonic() + HOUR), times) == "queued" and dated:
                record.deadline = "ahead"
            self._date_arrivals()

    @rule(owner=owners, keep=st.integers(0, 4), leaving=st.booleans(), times=times)
    def reconcile(self, owner, keep, leaving, times):
        in_hand = list({claim.id: claim for own, claim in self.claims if own == owner}.values())[::-1][:keep]
        self._reconcile(owner, in_hand, leaving, times)

    @rule(number=picks, times=times)
    def cancel(self, number, times):
        id = pick(self.ids, number)
        for _ in range(times):
            [state] = self.connection.run(scripts.CANCEL, [{"id": id}])
            assert (state and state.decode()) == self.model.cancel(id, remember=False)

    @rule(number=picks)
    def revoke(self, number):
        self.leases["a"].revoke([id := pick(self.ids, number)])
        self.model.cancel(id, remember=True)

    @rule(number=picks, offset=st.integers(0, 2))
    def read(self, number, offset):
        record = self.model.current(id := pick(self.ids, number))
        [reply] = self.connection.run(scripts.READ, [{"id": id, "offset": offset, "watcher": "inbox"}])
        assert (reply and (reply[0].decode(), reply[4])) == (
            (record.state, record.events[offset:]) if record else []
        )

    @rule(number=picks)
    def release(self, number):
        record = pick(self.model.records.values(), number)
        record.released = record.message is not None and record.state not in OPEN
        assert self.connection.run(scripts.RELEASE, [record.id]) == [record.released]
        if record.released:
            record.events = []

    @rule(lane=lanes, number=picks)
    def cancel_from_the_middle(self, lane, number):
        self.admit(lane, 1, False, 1)
        self.admit(lane, 1, True, 1)
        self.push(lane, None)
        self.cancel(1 + number % 2, 1)

    @rule()
    def survey(self):
        self.model.expire_overdue()
        seen = json.loads(self.connection.run(scripts.SURVEY, {"buckets": 1}))["queues"][QUEUE]["lanes"]
        assert [lane["length"] for lane in seen] == list(map(self.model.length, range(4)))
        assert [lane["kept_bytes"] > 0 for lane in seen] == [self.model.keeps(lane) for lane in range(4)]

    @precondition(lambda self: any(record.callbacks for record in self.model.records.values()))
    @rule(sent=st.booleans())
    def send_callbacks(self, sent):
        waiting = {record.id: record for record in self.model.records.values() if record.callbacks}
        self.redis.zadd("busload:outbox", dict.fromkeys(waiting, 0), xx=True)
        due = self.leases["a"].callbacks([], 100)
        assert {c.id: (c.message, c.result) for c in due} == {
            id: (record.message, self.first_results[id]) for id, record in waiting.items()
        }
        assert self.leases["b"].callbacks(list(waiting) if sent else [], 100) == []
        for record in waiting.values():
            record.callbacks = not sent

    @precondition(lambda self: any(record.deadline for record in self.model.records.values()))
    @rule(number=picks)
    def deadline_passes(self, number):
        record = pick([record for record in self.model.records.values() if record.deadline], number)
        record.deadline = "passed"
        self.redis.hset(f"busload:request:{record.id}", "deadline", 1)
        self.redis.zadd("busload:deadlines", {record.id: 1}, xx=True)

    @precondition(lambda self: any(record.eta for record in self.model.records.values()))
    @rule(number=picks)
    def eta_passes(self, number):
        record = pick([record for record in self.model.records.values() if record.eta], number)
        record.eta = "passed"
        self.redis.zadd("busload:delayed", {record.id: record.arrived}, xx=True)

    @rule(owner=owners)
    def lapse(self, owner):
        self.lapsed = [*(other for other in self.lapsed if other != owner), owner]
        self.redis.zadd("busload:leases", {other: n for n, other in enumerate(self.lapsed)}, xx=True)

    @rule(outage=st.sampled_from(["none", "just ended", "ended a lease ago"]))
    def reap(self, outage):
        """A third worker renews. The lapsed were last heard from before the outage, if there was one."""
        heard = {"renewed": time.time() * 1000 if outage == "none" else 1, "lease": HOUR * 1000}
        self.redis.hset("busload:workers", mapping=dict.fromkeys(OWNERS, json.dumps(heard)))
        self.redis.hdel("busload:workers", "reaper")
        self.redis.set("busload:attended", 2)
        redone = self.model.counters["redone"]
        if outage != "just ended":
            while self.lapsed:
                self.model.recover(self.lapsed.pop(0), blame=outage == "none")
        self.model.expire_overdue()
        self.model.queue_the_due()
        renewal = self.leases["reaper"].renew({}, 0 if outage == "just ended" else HOUR, {})
        assert renewal.redone == self.model.counters["redone"] - redone

    @rule(owner=owners, deaths=st.integers(1, 2), heir=owners, room=st.sampled_from([1, 3]))
    def die_and_be_replaced(self, owner, deaths, heir, room):
        """A short cut to the states that take several steps in a row."""
        for _ in range(deaths):
            self.claim(owner, [room] * 4, False)
            self.lapse(owner)
            self.reap("none")
        self.claim(heir, [room] * 4, False)

    @rule(owner=owners, heir=owners, events=st.integers(0, 1))
    def wake_after_losing_the_lease(self, owner, heir, events):
        """Its requests are running again, perhaps on the very same worker, when its results arrive."""
        self.admit(0, 1, False, 1)
        self.claim(owner, [1, 0, 0, 0], False)
        stale = [claim for own, claim in self._live_claims() if own == owner]
        self.lapse(owner)
        self.reap("ended a lease ago")
        self.claim(heir, [9, 0, 0, 0], False)
        for claim in stale:
            self._settle(owner, Update(claim, [b"stale"] * events, 0, "succeeded", b"stale"), 1)
        self._reconcile(owner, stale, False, 1)

    @invariant()
    def the_queue_is_as_the_model_says(self):
        model, records, ask = self.model, self.model.records.values(), self.redis.pipeline(transaction=False)
        for key in LIST_KEYS.values():
            ask.lrange(key, 0, -1)
        for owner in OWNERS:
            ask.smembers(f"busload:held:{owner}")
        for name in ("deadlines", "delayed", "outbox", "leases"):
            ask.zrange(f"busload:{name}", 0, -1)
        ask.hgetall(f"busload:quota:{QUEUE}").hgetall(f"busload:counters:{QUEUE}").xrange("busload:dead")
        *lists, held_a, held_b, deadlines, delayed, outbox, leases, quota, counters, dead = ask.execute()

        withdrawn = self._withdrawn()
        for messages, ((lane, tenant), gone) in zip(lists, withdrawn.items(), strict=True):
            assert [m for m in reversed(messages) if m not in gone.values()] == [
                m for _, m in model.lanes[lane][tenant]
            ]
            assert set(gone.values()) <= set(messages)
        for owner, held in zip(OWNERS, (held_a, held_b), strict=True):
            assert held == _ids(model.held_by(owner))
            assert not held or owner.encode() in leases, "nothing would ever recover them"
        assert set(deadlines) == _ids(record for record in records if record.deadline)
        assert set(delayed) == _ids(record for record in records if record.eta)
        assert set(outbox) == _ids(record for record in records if record.callbacks)
        charges = Counter()
        for (lane, tenant), number in LISTS.items():
            items = model.charged(lane, tenant)
            charges += {f"items:{number}": items, f"bytes:{number}": items * BYTES_PER_ITEM}
            charges[f"listed:{number}"] = model.listed(lane, tenant)
            charges[f"withdrawn:{number}"] = sum(map(len, withdrawn[lane, tenant].values()))
            if tenant != DEFAULT:
                charges += {f"named-items:{lane}": items, f"named-bytes:{lane}": items * BYTES_PER_ITEM}
        assert (
            _counts(
                {name: n for name, n in quota.items() if re.search(rb"(items|bytes|listed|drawn):", name)}
            )
            == charges
        )
        assert _counts(counters) == model.counters
        assert [fields[b"id"].decode() for _, fields in dead] == model.dead

    @invariant()
    def the_shares_are_as_the_policy_says(self):
        self.model.flush()
        ask = self.redis.pipeline(transaction=False)
        for lane in range(4):
            ask.zrange(f"busload:shares:{QUEUE}:{lane}", 0, -1, withscores=True)
        for counts, shares in zip(ask.execute(), self.model.shares, strict=True):
            assert {name.decode(): count for name, count in counts} == shares.counts

    def teardown(self):
        counted = Counter()
        for row in read_usage(self.connection, since=date.today() - timedelta(2)):
            for what in (*FINAL_STATES, "prompt_tokens", "completion_tokens"):
                counted[row.tenant, what] += getattr(row, what)
        assert counted == self.model.usage

    @invariant()
    def each_request_is_as_the_model_says(self):
        ask = self.redis.pipeline(transaction=False)
        for id in self.model.records:
            keys = f"busload:request:{id}", f"celery-task-meta-{id}", f"busload:stream:{id}"
            ask.hget(keys[0], "state").get(keys[1]).lrange(keys[2], 0, -1)
            for key in keys:
                ask.pttl(key)
        replies = ask.execute()
        in_a_list = {id for gone in self._withdrawn().values() for id in gone}
        for n, record in enumerate(self.model.records.values()):
            state, result, events, record_ttl, result_ttl, stream_ttl = replies[6 * n : 6 * n + 6]
            assert (state.decode(), events) == (record.state, record.events)
            if record.state in OPEN:
                assert result is None and record_ttl == -1 and stream_ttl < 0
                continue
            assert (record_ttl == -1) == (record.callbacks or record.id in in_a_list)
            if record.released:
                assert result is None and (record_ttl <= 60_000 or not record.admitted)
            else:
                assert result == self.first_results.setdefault(record.id, record.result or result)
                assert result_ttl > 0 and stream_ttl != -1
                assert record.result or json.loads(result)["result"]["error"]["code"] in (
                    record.state,
                    "poison",
                )

    def _withdrawn(self):
        """By list and id, the messages that are still there though their requests have ended."""
        withdrawn = {place: {} for place in LIST_KEYS}
        noted = self.redis.keys("busload:withdrawn:*")
        for place, key in LIST_KEYS.items():
            if (name := f"busload:withdrawn:{key}".encode()) in noted:
                ids = [entry.decode().partition(":")[2] for entry in self.redis.zrange(name, 0, -1)]
                withdrawn[place] = {id: self.model.records[id].message for id in ids}
        return withdrawn

    def _live_claims(self):
        live = {(record.id, *record.claim) for owner in OWNERS for record in self.model.held_by(owner)}
        return [(owner, claim) for owner, claim in self.claims if (claim.id, owner, claim.serial) in live]

    def _new_id(self):
        self.ids.append(f"r{len(self.ids)}")
        return self.ids[-1]

    def _message(self, id):
        return encode_message(id, "busload.generate", QUEUE, 0, b"{}", {})

    def _admit(self, record, digest):
        entry = {"id": record.id, "queue": QUEUE, "lane": record.lane, "digest": digest, "fingerprint": "f"}
        entry |= {"items": record.items, "bytes": record.items * BYTES_PER_ITEM}
        entry |= {"tenant": record.tenant, "tokens": record.tokens}
        entry |= {"expires": HOUR * 1000} if record.deadline else {}
        [verdict] = self.connection.run(scripts.ADMIT, [entry], [record.message])
        return (verdict[0] if isinstance(verdict, list) else verdict).decode()

    def _settle(self, owner, update, times):
        verdicts = [self.model.settle(owner, update) for _ in range(times)]
        self.model.flush()
        assert [self.leases[owner].settle([update], "f")[0] for _ in range(times)] == verdicts
        return verdicts[0]

    def _reconcile(self, owner, in_hand, leaving, times):
        for _ in range(times):
            gone = self.model.reconcile(owner, {claim.id: claim.serial for claim in in_hand})
            self.model.flush()
            assert self.leases[owner].reconcile(in_hand, leaving=leaving) == gone
        if leaving and self.model.held_by(owner):
            assert self.redis.zscore("busload:leases", owner) <= time.time() * 1000
            self.lapse(owner)
        elif leaving:
            assert self.redis.zscore("busload:leases", owner) is None
            self.lapsed = [other for other in self.lapsed if other != owner]

    def _date_arrivals(self):
        """Steps take less than a millisecond, and the order of two arrivals within one is not defined."""
        tell = self.redis.pipeline(transaction=False)
        for record in self.model.records.values():
            if record.state in OPEN:
                tell.hset(f"busload:request:{record.id}", "arrived", record.arrived)
        tell.execute()


def _ids(records):
    return {record.id.encode() for record in records}


def _counts(fields):
    return Counter({name.decode(): int(count) for name, count in fields.items()})


@pytest.fixture
def small_constants(monkeypatch):
    """So that a few requests make a long list, and a few tenants more than can contend at once."""
    small = {
        "SHORT_LIST": 2,
        "FEW_MESSAGES": 1,
        "CONTENDERS": CONTENDERS,
        "HEAD_START_TOKENS": HEAD_START_TOKENS,
    }
    monkeypatch.setattr(fairness, "CONTENDERS", CONTENDERS)
    monkeypatch.setattr(fairness, "HEAD_START_TOKENS", HEAD_START_TOKENS)
    for script in vars(scripts).values():
        if isinstance(script, scripts.Script):
            source = script.source
            for name, value in small.items():
                source, changes = re.subn(rf"local {name} = \d+", f"local {name} = {value}", source)
                assert changes == (name in source)
            monkeypatch.setattr(script, "source", source)
            monkeypatch.setattr(script, "sha", hashlib.sha1(source.encode()).hexdigest())


def test_the_scripts_agree_with_a_model_in_any_order(stack, small_constants):
    connection = Connection(Address.parse(stack.url), timeout=60)
    run_state_machine_as_test(
        lambda: Scripts(stack.redis.client, connection),
        settings=settings(max_examples=60, stateful_step_count=40),
    )
    connection.close()
