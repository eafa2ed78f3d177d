"""Callers of every sort. What each one asks follows from the seed and its number."""

import asyncio
import math
import random
import time
from contextlib import suppress

from celery import Celery
from kombu.exceptions import OperationalError
from redis import RedisError

from busload import AsyncClient
from busload.errors import (
    Conflict,
    Overloaded,
    RedisUnavailable,
    RequestCancelled,
    RequestExpired,
    RequestFailed,
    UnknownRequest,
)
from tests.chaos.ledger import CALLBACK_QUEUE, Entry, judge, judge_stream, outcome_of

CALLERS = 600
# Longer than any run of faults: a request that takes this long is stuck.
PATIENCE = 120


class Traffic:
    def __init__(self, url, ledger, seed, requests):
        self.sent = 0  # refused requests are taken off again
        self.allowed = 0  # the faults raise this, so that each one meets requests in flight
        self._requests, self._ledger, self._seed = requests, ledger, seed
        self._client, self._stranger = AsyncClient(url), AsyncClient(url)
        self._celery = Celery(broker=url, set_as_current=False)

    async def run(self):
        callers = set()
        async with self._client, self._stranger:
            while self.sent < self._requests or callers:
                while self.sent < min(self.allowed, self._requests) and len(callers) < CALLERS:
                    self.sent += 1
                    callers.add(caller := asyncio.create_task(self._call(*self._draw())))
                    caller.add_done_callback(callers.discard)
                await asyncio.sleep(0.005)
        self._celery.close()

    def _draw(self):
        number = len(self._ledger.entries)
        rng = random.Random(f"{self._seed}/{number}")
        kind = "generate" if rng.random() < 0.08 else "embed"
        sizes = [1] * 8 + ([2, 3] if kind == "generate" else [5, 90 if rng.random() < 0.1 else 3])
        bad = ["", "!raise "] if kind == "generate" else ["", "!raise ", "!nan "]
        texts = []
        for index in range(rng.choice(sizes)):
            prefix = rng.choice(bad) if rng.random() < 0.01 else "text "
            texts.append(prefix and f"{prefix}{number} {index}")
        entry = Entry(f"r{number}", kind, texts, tokens=rng.randint(4, 24), stock=rng.random() < 0.03)
        if rng.random() < 0.06:
            entry.expires = rng.choice([0.005, 0.05, 0.5, 2])
        self._ledger.entries.append(entry)
        return entry, rng

    async def _call(self, entry, rng):
        try:
            async with asyncio.timeout(PATIENCE):
                began = time.monotonic()
                if await (self._push if entry.stock else self._submit)(entry, rng):
                    await self._see_through(entry, rng, began)
        except Exception as error:
            self._ledger.note(entry.id, f"reached no final state: {error!r}")

    async def _submit(self, entry, rng):
        options = {"request_id": entry.id, "priority": rng.randrange(10), "expires": entry.expires}
        if entry.kind == "generate":
            options["max_tokens"] = entry.tokens
        send, again = getattr(self._client, entry.kind), getattr(self._stranger, entry.kind)
        try:
            await _insist(send, entry.texts, block=rng.random() < 0.9, **options)
        except Overloaded as refusal:
            self._ledger.note(entry.id, not 0 < refusal.retry_after < math.inf and "has no retry_after")
            self.sent -= 1
            return False
        entry.accepted = True
        if rng.random() < 0.04:
            self._ledger.figures["repeated ids"] += 1
            await _insist(again, entry.texts, **options)
            with suppress(Conflict):
                await _insist(again, ["another body"], **options)
                self._ledger.note(entry.id, "took another body")
        return True

    async def _push(self, entry, rng):
        """As a service that has only Celery: a bare push, with callbacks that nobody consumes."""
        body = {"input": entry.texts}
        if entry.kind == "generate":
            body = {"prompt": entry.texts, "max_tokens": entry.tokens}
        on_success, on_failure = (
            self._celery.signature(name, kwargs={"parent": entry.id}, queue=CALLBACK_QUEUE)
            for name in ("on_success", "on_failure")
        )
        options = {"task_id": entry.id, "queue": f"busload.{entry.kind}.cheap", "priority": rng.randrange(10)}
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
                return await _insist(self._client.handle(entry.id).status)
            except UnknownRequest:  # until a worker claims it
                await asyncio.sleep(0.1)

    async def _see_through(self, entry, rng, began):
        async def cancel(after):
            await asyncio.sleep(after)
            entry.cancel_answer = await _insist(self._stranger.handle(entry.id).cancel)

        async def read_stream():
            with suppress(RequestCancelled, RequestExpired, RequestFailed):
                async for chunk in self._stranger.handle(entry.id).stream():
                    chunks.append(chunk)

        chunks = []
        async with asyncio.TaskGroup() as others:
            if rng.random() < 0.04:
                others.create_task(cancel(after=rng.choice([0, 0.01, 0.1])))
            if entry.kind == "generate":
                others.create_task(read_stream())
            entry.first = await outcome_of(self._client.handle(entry.id), None)
            entry.seconds = time.monotonic() - began
        self._ledger.note(entry.id, judge(entry))
        if entry.kind == "generate":
            self._ledger.figures["streams"] += 1
            self._ledger.note(entry.id, judge_stream(entry, chunks))


async def _insist(call, *arguments, **options):
    """A call gives up on a long outage, and its caller makes it again."""
    while True:
        with suppress(RedisUnavailable):
            return await call(*arguments, **options)
