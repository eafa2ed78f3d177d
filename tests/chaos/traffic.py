"""Callers of every sort. What each one asks follows from the seed and its number."""

import asyncio
import itertools
import math
import random
import time
from collections import deque
from contextlib import asynccontextmanager, suppress

from celery import Celery
from kombu.exceptions import OperationalError
from redis import RedisError

from busload.errors import (
    Conflict,
    Overloaded,
    RedisUnavailable,
    RequestCancelled,
    RequestExpired,
    RequestFailed,
    UnknownRequest,
)
from busload.wire.limits import MAX_ITEMS, MAX_TEXT_CHARS
from tests.chaos.entries import Entry, judge, judge_stream, outcome_of
from tests.chaos.hosts import MAX_DIMENSIONS, MODELS
from tests.chaos.ledger import CALLBACK_QUEUE
from tests.chaos.tenants import OUTSIDER, TENANTS, clients_of, is_reached

CALLERS = 600
CROWD = 600  # requests in a mass cancel
# Longer than any run of faults: a request that takes this long is stuck.
PATIENCE = 120
_UNLIMITED = [name for name, settings in TENANTS.items() if "max_queued_items" not in settings]


class Traffic:
    def __init__(self, url, ledger, seed, requests, open_gate):
        self.sent = 0  # refused requests are taken off again
        self.allowed = 0  # the faults raise this, so that each one meets requests in flight
        self._requests, self._ledger, self._seed = requests, ledger, seed
        self._open_gate = open_gate
        self._url = url
        self._celery = Celery(broker=url, set_as_current=False)
        self._numbers, self._order_numbers = itertools.count(), itertools.count()
        self._orders = deque()  # from the faults' thread: (a coroutine function, its name)

    async def run(self, faults):
        """Until enough requests were accepted and have ended, and the future `faults` is done."""
        callers = set()

        def start(caller):
            callers.add(task := asyncio.create_task(caller))
            task.add_done_callback(callers.discard)

        async with (
            clients_of(self._url, TENANTS) as self._clients,
            clients_of(self._url, [*TENANTS, OUTSIDER]) as self._strangers,
        ):
            # A client waits out an outage only once Redis has answered it. Until then it suspects its URL.
            for client in (*self._clients.values(), *self._strangers.values()):
                await is_reached(_insist(client.handle("nobody").status))
            while self.sent < self._requests or callers or self._orders or not faults.done():
                while self._orders:
                    action, name = self._orders.popleft()
                    start(action(name, random.Random(f"{self._seed}/{name}")))
                while self.sent < self.allowed and len(callers) < CALLERS:
                    entry, rng = self._draw()
                    start(self._call(entry, rng, block=rng.random() < 0.9))
                    self.sent += 1
                await asyncio.sleep(0.01)
        self._celery.close()

    def order(self, action):
        """Have one of the next methods run beside the ordinary callers, and name it. For any thread."""
        self._orders.append((action, name := f"x{next(self._order_numbers)}"))
        return name

    async def stream_through_a_gate(self, name, rng):
        """The name is its id and its gate's. Nobody cancels it."""
        entry = Entry(name, _draw_model(rng, "generate"), [f"!gate {name}"], tokens=24)
        self.sent += 1
        async with self._accounting_for(entry):
            began = time.monotonic()
            await self._submit(entry, rng, block=True)
            await asyncio.gather(self._wait(entry, began), self._read_stream(entry, chunks := []))
            self._ledger.note(name, judge(entry) or judge_stream(entry, chunks))

    async def send_huge(self, name, rng):
        """A message of 5 MB, and a result of 11 MB."""
        tenant, model = rng.choice(_UNLIMITED), _draw_model(rng, "embed")
        long_texts = [f"{name}-{n} ".ljust(MAX_TEXT_CHARS, "x") for n in range(4)]
        many_texts = [f"text {name} {n}" for n in range(MAX_ITEMS)]
        long = Entry(f"{name}-long", model, long_texts, tenant, priority=rng.randrange(10))
        wide = Entry(
            f"{name}-wide", model, many_texts, tenant, dimensions=MAX_DIMENSIONS, priority=rng.randrange(10)
        )
        self.sent += 2
        self._ledger.figures["huge requests"] += 2
        await asyncio.gather(*(self._call(entry, rng, block=True) for entry in (long, wide)))

    async def cancel_many(self, name, rng):
        """Hold the workers up until a crowd is in one lane, and cancel nine in ten at once, in no order."""
        priority, all_there = rng.randrange(10), asyncio.Barrier(CROWD)
        tenant, model = rng.choice(_UNLIMITED), _draw_model(rng, "embed")
        self.sent += CROWD

        async def one_of_them(entry, cancel_after):
            async with self._accounting_for(entry):
                began = time.monotonic()
                await self._submit(entry, rng, block=False)
                await all_there.wait()
                if entry.accepted and cancel_after is not None:
                    await self._cancel(entry, cancel_after)
                    self._ledger.figures["cancelled in a mass"] += entry.cancel_answer
                if await all_there.wait() == 0:
                    self._open_gate(name)
                if entry.accepted:
                    await self._wait(entry, began)
                    self._ledger.note(entry.stored_id, judge(entry))

        async with asyncio.TaskGroup() as crowd:
            for n in range(CROWD):
                entry = Entry(f"{name}-{n}", model, [f"!gate {name} {n}"], tenant, priority=priority)
                crowd.create_task(one_of_them(entry, rng.uniform(0, 0.01) if n % 10 else None))

    def _draw(self):
        number = next(self._numbers)
        rng = random.Random((self._seed << 40) + number)
        model = _draw_model(rng, "embed", "generate")
        kind = MODELS[model].kind
        sizes = [1] * 8 + ([2, 3] if kind == "generate" else [5, 90 if rng.random() < 0.1 else 3])
        bad = ["", "!raise "] if kind == "generate" else ["", "!raise ", "!nan "]
        texts = []
        for index in range(rng.choice(sizes)):
            prefix = rng.choice(bad) if rng.random() < 0.01 else "text "
            texts.append(prefix and f"{prefix}{number} {index}")
        # Every tenant uses every id, at about the same moment, so whatever crosses is a wrong value.
        own_number, turn = divmod(number, len(TENANTS))
        entry = Entry(f"r{own_number}", model, texts, list(TENANTS)[turn])
        entry.tokens, entry.priority = rng.randint(4, 24), rng.randrange(10)
        entry.stock = rng.random() < 0.02
        if rng.random() < 0.06:
            entry.expires = rng.choice([0.005, 0.05, 0.5, 2])
        return entry, rng

    @asynccontextmanager
    async def _accounting_for(self, entry):
        try:
            async with asyncio.timeout(PATIENCE):
                yield
        except Exception as error:
            self._ledger.note(entry.stored_id, f"reached no final state: {error!r}")
        self._ledger.enter(entry)

    async def _call(self, entry, rng, block):
        async with self._accounting_for(entry):
            began = time.monotonic()
            if entry.stock:
                await self._push(entry, rng)
            else:
                await self._submit(entry, rng, block)
            if entry.accepted:
                await self._see_through(entry, rng, began)

    async def _submit(self, entry, rng, block):
        options = {"request_id": entry.id, "priority": entry.priority, "expires": entry.expires}
        options |= {"model": entry.model, **_parameters(entry)}
        send, again = (getattr(each[entry.tenant], entry.kind) for each in (self._clients, self._strangers))
        try:
            await _insist(send, entry.texts, block=block, **options)
        except Overloaded as refusal:
            self._ledger.note(
                entry.stored_id, not 0 < refusal.retry_after < math.inf and "has no retry_after"
            )
            self.sent -= 1
            return
        entry.accepted = True
        if rng.random() < 0.04:
            self._ledger.figures["repeated ids"] += 1
            await _insist(again, entry.texts, **options)
            with suppress(Conflict):
                await _insist(again, ["another body"], **options)
                self._ledger.note(entry.stored_id, "took another body")

    async def _push(self, entry, rng):
        """As a service that has only Celery: a bare push, with callbacks that nobody consumes."""
        body = {"prompt" if entry.kind == "generate" else "input": entry.texts, **_parameters(entry)}
        on_success, on_failure = (
            self._celery.signature(name, kwargs={"parent": entry.stored_id}, queue=CALLBACK_QUEUE)
            for name in ("on_success", "on_failure")
        )
        options = {"task_id": entry.stored_id, "headers": {"busload_tenant": entry.tenant}}
        options |= {"queue": MODELS[entry.model].queue, "priority": entry.priority}
        options |= {"link": on_success, "link_error": on_failure, "expires": entry.expires}
        options["countdown"] = rng.choice([None, None, None, 0.3])
        while not entry.accepted:
            try:
                await asyncio.to_thread(self._celery.send_task, f"busload.{entry.kind}", (), body, **options)
                entry.accepted = True
            # AttributeError is kombu's word for a second cut while it reconnects.
            except (OperationalError, RedisError, OSError, AttributeError):
                await asyncio.sleep(0.1)
        while True:
            try:
                return await _insist(self._clients[entry.tenant].handle(entry.id).status)
            except UnknownRequest:  # until a worker claims it
                await asyncio.sleep(0.1)

    async def _see_through(self, entry, rng, began):
        beside = []
        if rng.random() < 0.04:
            beside.append(self._cancel(entry, after=rng.choice([0, 0.01, 0.1])))
        if rng.random() < 0.02:
            beside.append(self._meddle(entry))
        if entry.kind == "generate":
            beside.append(self._read_stream(entry, chunks := []))
        waiting = self._wait(entry, began)
        await (asyncio.gather(waiting, *beside) if beside else waiting)
        self._ledger.note(entry.stored_id, judge(entry))
        if entry.kind == "generate":
            self._ledger.figures["streams"] += 1
            self._ledger.note(entry.stored_id, judge_stream(entry, chunks))

    async def _wait(self, entry, began):
        entry.first = await outcome_of(self._clients[entry.tenant].handle(entry.id), None)
        entry.seconds = time.monotonic() - began

    async def _cancel(self, entry, after=0):
        await asyncio.sleep(after)
        entry.cancel_answer = await _insist(self._strangers[entry.tenant].handle(entry.id).cancel)

    async def _meddle(self, entry):
        self._ledger.figures["cancels by another tenant"] += 1
        reached = await is_reached(_insist(self._strangers[OUTSIDER].handle(entry.id).cancel))
        self._ledger.note(entry.stored_id, reached and "was reached by another tenant's cancel")

    async def _read_stream(self, entry, chunks):
        with suppress(RequestCancelled, RequestExpired, RequestFailed):
            async for chunk in self._strangers[entry.tenant].handle(entry.id).stream():
                chunks.append(chunk)


def _draw_model(rng, *kinds):
    models = [model for model in MODELS.values() if model.kind in kinds]
    return rng.choices(models, [model.traffic for model in models])[0].name


def _parameters(entry):
    return {"max_tokens": entry.tokens} if entry.kind == "generate" else {"dimensions": entry.dimensions}


async def _insist(call, *arguments, **options):
    """A call gives up on a long outage, and its caller makes it again."""
    while True:
        with suppress(RedisUnavailable):
            return await call(*arguments, **options)
