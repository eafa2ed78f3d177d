"""What the Lua scripts should do to a model's queues, in plain Python. Times are in milliseconds."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from busload.batching.fairness import TenantShares
from busload.store.records import Line

OPEN = ("queued", "delayed", "running")
DEFAULT = "default"
BARE_MS, REVOKE_MS = 60_000, 3 * 3600 * 1000


@dataclass(eq=False)
class Record:
    id: str
    line: Line | None = None  # None for an id that was revoked before anyone saw it
    message: bytes = b""
    life: str = "stock"
    digest: str = ""
    items: int = 1
    tokens: int = 64  # the estimate
    deadline: float = math.inf
    attachments: tuple[bytes, ...] = ()
    retains: bool = False

    state: str = "queued"
    arrived: int = 0  # or its eta
    was_put_back: bool = False
    claim: tuple[str, int] | None = None  # owner and serial
    deaths: int = 0
    alone: bool = False
    events: list[bytes] = field(default_factory=list)
    fingerprint: str | None = None
    shown: bool = False
    used: tuple[int, int] = (0, 0)  # tokens of its prompt and of its completion
    reported: bool = False  # a worker has had its last word on those

    result: bytes | None = None  # if a worker gave it
    error: str | None = None  # if none did
    result_expires: int | None = None  # None when it has no result
    expires: float = math.inf
    callbacks: bool = False  # it waits in the outbox

    @property
    def is_in_a_blob(self):
        return self.life == "stock" or self.retains or bool(self.attachments)

    @property
    def entry(self):
        """What stands in line for it."""
        return f"stub {self.digest} {self.id}".encode() if self.is_in_a_blob else self.message


@dataclass(frozen=True)
class Stock:
    id: str | None  # None for rubbish
    tenant: str = DEFAULT


class Model:
    def __init__(self, now, max_items, ttl, weights, head_start):
        self.now, self._max_items, self._ttl = now, max_items, ttl
        self._weights, self._head_start = weights, head_start
        self.records = {}
        self.lists = defaultdict(list)  # by line, front first, with the dead messages that are left
        self.shares = defaultdict(lambda: TenantShares(weights.__getitem__))  # by queue and lane
        self.stock = {}  # by message
        self.usage = Counter()  # by tenant, and state or kind of token
        self.totals = Counter()
        self.dead_letters = []
        self._meanings = {}  # by entry: its id and digest
        # Until a script ends: by line, the entries to push and the corrections to its share.
        self._pushes, self._corrections = [], Counter()

    def held_by(self, owner):
        return [r for r in self.records.values() if r.state == "running" and r.claim[0] == owner]

    def waiting(self, line, entry):
        """The record that an entry stands in line for, or None."""
        id, digest = self._meanings.get(entry, (None, None))
        record = self.records.get(id)
        is_its = record and (record.state, record.line, record.digest) == ("queued", line, digest)
        return record if is_its else None

    def open_in(self, queue, lane):
        own = (r for r in self.records.values() if r.state in OPEN)
        return [record for record in own if (record.line.queue, record.line.lane) == (queue, lane)]

    def stock_in(self, line):
        return sum(entry in self.stock for entry in self.lists[line])

    def length(self, queue, lane):
        queued = sum(record.state == "queued" for record in self.open_in(queue, lane))
        return queued + self.stock_in(Line(lane, DEFAULT, queue))

    def push(self, line, message, stock):
        self.stock[message] = stock
        self.lists[line].append(message)

    def admit(self, record):
        self.run_timers()
        if known := self.records.get(record.id):
            return "duplicate" if known.life != "stock" and known.digest == record.digest else "conflict"
        line = record.line
        charged = [other for other in self.open_in(line.queue, line.lane) if other.life != "stock"]
        others = sum(other.items for other in charged if other.line != line)
        own = sum(other.items for other in charged) - others + self.stock_in(line)
        if line.tenant != DEFAULT:  # whose excess counts against nobody else
            of_default = sum(other.items for other in charged if other.line.tenant == DEFAULT)
            others -= max(0, of_default - 0.8 * self._max_items)
        if own and own + record.items > 0.8 * (self._max_items - others):
            self.totals["refused"] += 1
            return "items"
        self._pushes.append((line, self._enter(record).entry))
        self.totals["accepted"] += 1
        return "accepted"

    def claim(self, queue, claim, room, passing):
        taken = []
        for lane, wanted in enumerate(room):
            self.sort(queue, lane)
            default, shares = Line(lane, DEFAULT, queue), self.shares[queue, lane]
            if shares.counts.keys() == {DEFAULT}:  # with the lane to itself, it is not counted
                shares.counts.clear()
            if wanted and shares.counts:
                if self.lists[default]:
                    shares.join(DEFAULT)
                taken += self._take_turns(queue, lane, claim, wanted, passing)
            elif wanted and DEFAULT not in passing:
                taken += self._take(default, claim, wanted)
        return taken

    def sort(self, queue, lane):
        """Move the stock messages that name a tenant to its line."""
        default = self.lists[Line(lane, DEFAULT, queue)]
        for message in list(default):
            if message in self.stock and (tenant := self.stock[message].tenant) != DEFAULT:
                default.remove(message)
                if record := self._adopt(Line(lane, tenant, queue), message):
                    self._pushes.append((record.line, record.entry))
        self._write_pushes()

    def settle(self, owner, update, result, eta, deadline, known_queues):
        if not (record := self.current(update.claim.id)):
            return "lost"
        is_its_claim = record.claim == (owner, update.claim.serial)
        if record.state not in OPEN:
            if is_its_claim and not record.reported and _is_last_word(update):
                before = record.used
                self._note_work(record, update)
                self._count_tokens(record, *(max(0, a - b) for a, b in zip(record.used, before, strict=True)))
            return record.state
        if record.state != "running" or not is_its_claim:
            return "lost"
        if update.begin_again and not record.shown:
            record.events, record.fingerprint, record.used = [], None, (0, 0)
            self._put_back([record])
            return "queued"
        if update.events or (update.state and update.offset):
            if update.offset > len(record.events):
                return "lost"
            record.events += update.events[len(record.events) - update.offset :]
            record.fingerprint = update.fingerprint
        if update.pass_to in known_queues:
            self._let_go(record)
            record.line, record.state = record.line._replace(queue=update.pass_to), "queued"
            self._pushes.append((record.line, record.entry))
            return "queued"
        if eta:
            self._let_go(record)
            record.state, record.arrived, record.deadline = "delayed", eta, deadline
            return "queued"
        self._note_work(record, update)
        record.alone |= update.alone
        if update.state:
            if update.unreadable:
                self._dead_letter(record.id, record.message)
            record.result = result
            self._finish(record, update.state, update.callbacks and record.life == "stock")
        return record.state

    def reconcile(self, owner, holding, blamed):
        confirmed = [r for r in self.held_by(owner) if holding.get(r.id) == r.claim[1]]
        rest = [record for record in self.held_by(owner) if record not in confirmed]
        self._put_back(rest, blamed)
        gone = {id: self.records.get(id) for id in holding if self.records.get(id) not in confirmed}
        return {
            id: record.state if record and record.state not in OPEN else "lost" for id, record in gone.items()
        }

    def recover(self, owner, blame):
        held = self.held_by(owner)
        self._put_back(held, [record.id for record in held if blame])
        self.totals["redone"] += sum(record.state == "queued" for record in held)

    def cancel(self, id, tenant, remember=False):
        if remember and id not in self.records:
            ends = self.now + REVOKE_MS
            self.records[id] = Record(
                id, state="cancelled", error="cancelled", expires=ends, result_expires=ends
            )
        record = self.current(id, tenant)
        if record and record.state in OPEN:
            self._abort(record, "cancelled", "cancelled")
        return record and record.state

    def read(self, id, tenant, offset):
        record = self.current(id, tenant)
        if record and record.state in OPEN and (offset or record.events):
            record.shown = True
        return record

    def release(self, id, tenant):
        record = self.current(id, tenant)
        if not (record and record.line) or record.state in OPEN:
            return False
        record.result_expires, record.events = None, []
        if record.life != "stock":
            record.expires = min(record.expires, self.now + BARE_MS)
        return True

    def close_callbacks(self, record):
        record.callbacks, record.expires = False, self.now + self._ttl

    def current(self, id, tenant=None):
        record = self.records.get(id)
        if record and record.state in OPEN and record.deadline <= self.now:
            self._abort(record, "expired", "expired")
        is_foreign = record and record.line and tenant not in (None, record.line.tenant)
        return None if is_foreign else record

    def run_timers(self):
        for record in self.records.values():
            if record.life != "call":  # whose caller gives up by itself
                self.current(record.id)
        self._put_back([r for r in self.records.values() if r.state == "delayed" and r.arrived <= self.now])

    def pass_time(self, milliseconds):
        self.now += milliseconds
        self.records = {id: record for id, record in self.records.items() if record.expires > self.now}
        for record in self.records.values():
            if record.result_expires and record.result_expires <= self.now:
                record.result_expires, record.events = None, []

    def end_script(self):
        self._write_pushes()
        for line, tokens in self._corrections.items():
            shares = self.shares[line.queue, line.lane]
            if shares.counts and tokens > 0:  # unless nobody competes any more
                shares.join(line.tenant)
            if line.tenant in shares.counts:
                shares.charge(line.tenant, tokens)
        self._corrections.clear()

    def _take_turns(self, queue, lane, claim, room, passing):
        """The tenant with the lowest count goes next, for a quarter of the claim."""
        shares, taken = self.shares[queue, lane], []
        counts, skipped, floor = shares.counts, set(), None
        turn = math.ceil(room / min(len(counts), 4))
        while room > 0 and counts.keys() - skipped:
            tenant = min(counts.keys() - skipped, key=lambda name: (counts[name], name))
            line = Line(lane, tenant, queue)
            ahead = -math.inf if floor is None else (counts[tenant] - floor) * self._weights[tenant]
            if ahead > self._head_start:
                break
            if self.lists[line] and tenant not in passing:
                taken += (records := self._take(line, claim, min(room, turn), self._head_start - ahead))
                shares.charge(tenant, sum(record.tokens for record in records))
                room -= sum(record.items for record in records)
            elif self.lists[line] or floor is not None:
                skipped.add(tenant)
                floor = counts[tenant] if floor is None else floor
            else:
                del counts[tenant]
        return taken

    def _take(self, line, claim, room, most_tokens=math.inf):
        taken = []
        while self.lists[line] and room > 0 and most_tokens >= 0:
            entry = self.lists[line].pop(0)
            record = self._adopt(line, entry) if entry in self.stock else self.waiting(line, entry)
            if record and self.current(record.id).state == "queued":
                record.state, record.claim = "running", claim
                room, most_tokens = room - record.items, most_tokens - record.tokens
                taken.append(record)
        return taken

    def _adopt(self, line, message):
        id = self.stock[message].id
        if id is None:
            return self._dead_letter("", message)
        if (known := self.records.get(id)) and known.line:
            return None
        record = self._enter(Record(id, line, message))
        if known:
            self._abort(record, "cancelled", "cancelled")
        return record

    def _enter(self, record):
        record.arrived, self.records[record.id] = self.now, record
        self._meanings[record.entry] = record.id, record.digest
        return record

    def _write_pushes(self):
        for line, entry in self._pushes:
            self._join(line).append(entry)
        self._pushes.clear()

    def _put_back(self, records, blamed=()):
        for record in sorted(records, key=lambda record: -record.arrived):
            if record.id in blamed and not self._survives(record):
                continue
            self._let_go(record)
            record.state, record.was_put_back = "queued", True
            self._join(record.line).insert(0, record.entry)

    def _join(self, line):
        """Its list. The default tenant joins the shares at a claim instead."""
        if line.tenant != DEFAULT:
            self.shares[line.queue, line.lane].join(line.tenant)
        return self.lists[line]

    def _let_go(self, record):
        if record.state == "running":
            self._corrections[record.line] -= record.tokens
            record.alone = False

    def _survives(self, record):
        """A death counts as the third only if the request ran alone."""
        if not record.alone:
            record.deaths = min(record.deaths + 1, 2)
            return True
        record.deaths += 1
        self._dead_letter(record.id, record.message)
        self._abort(record, "failed", "poison")
        return False

    def _note_work(self, record, update):
        if update.work:
            record.used = update.work.usage.prompt_tokens, update.work.usage.completion_tokens
        record.reported = _is_last_word(update)

    def _count_tokens(self, record, prompt, completion):
        tenant = record.line.tenant
        self.usage += {(tenant, "prompt_tokens"): prompt, (tenant, "completion_tokens"): completion}
        self._corrections[record.line] += prompt + 2 * completion

    def _abort(self, record, state, code):
        record.error = code
        self._finish(record, state, callbacks=record.life == "stock")

    def _finish(self, record, state, callbacks):
        self._let_go(record)
        self._count_tokens(record, *record.used)
        self.usage[record.line.tenant, state] += 1
        self.totals[state] += 1
        record.state, record.callbacks = state, callbacks
        record.result_expires = self.now + (BARE_MS if record.life == "call" else self._ttl)
        record.expires = math.inf if callbacks else record.result_expires

    def _dead_letter(self, id, message):
        self.dead_letters.append((id, message))
        self.totals["dead_lettered"] += 1


def _is_last_word(update):
    return bool(update.work and (update.state or not update.events))
