"""The load generator, which is the same for every side. Replies are decoded after the clock has stopped."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
import uvloop

Q = TypeVar("Q")
A = TypeVar("A")

Send = Callable[[Q], Awaitable[A]]
Connect = Callable[[], AbstractAsyncContextManager[Send[Q, A]]]

_HANG_SECONDS = 600


@dataclass(repr=False)  # Python 3.11 takes the repr of a main task's result, and a long one takes seconds
class Round(Generic[Q, A]):
    answers: list[tuple[Q, A]] = field(default_factory=list)
    starts: list[float] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def rate(self) -> float:
        return len(self.answers) / self.seconds

    async def record(self, send: Send[Q, A], request: Q, since: float) -> None:
        self.answers.append((request, await send(request)))
        self.starts.append(since)
        self.latencies.append(time.perf_counter() - since)


def percentile_ms(seconds: Iterable[float], percent: float) -> float:
    return 1000 * float(np.percentile(list(seconds), percent))


def closed_loop(
    connect: Connect[Q, A], requests: Iterator[Q], clients: int, seconds: float = np.inf, pause: float = 0.0
) -> Round[Q, A]:
    """Each client sends its next request once it has an answer, until the time or the requests run out."""

    async def drive(send: Send[Q, A], measured: Round[Q, A], start: float) -> None:
        async def client() -> None:
            for request in requests:
                await measured.record(send, request, time.perf_counter())
                if pause:
                    await asyncio.sleep(pause)
                if time.perf_counter() - start >= seconds:
                    return

        await asyncio.gather(*(client() for _ in range(clients)))

    return _measure(connect, drive)


def open_loop(
    connect: Connect[Q, A],
    requests: Iterator[Q],
    rate: float,
    until: Callable[[float], bool] = lambda _: False,
) -> Round[Q, A]:
    """Poisson arrivals, `until(seconds since the start)` or the requests run out."""
    rng = random.Random(4)
    times = itertools.accumulate((rng.expovariate(rate) for _ in itertools.count()), initial=0.0)
    return on_schedule(connect, zip(times, requests, strict=False), until)


def on_schedule(
    connect: Connect[Q, A],
    schedule: Iterable[tuple[float, Q]],
    until: Callable[[float], bool] = lambda _: False,
) -> Round[Q, A]:
    """Each request is sent so many seconds after the start, and waits for no earlier answer.

    Latency runs from when a request was due, so a stall counts against every request that it held up.
    """

    async def drive(send: Send[Q, A], measured: Round[Q, A], start: float) -> None:
        sent = []
        for due, request in schedule:
            # The loop's timers are rounded to a millisecond, and may fire early.
            while (wait := start + due - time.perf_counter()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(max(wait, 0.001))
            sent.append(asyncio.create_task(measured.record(send, request, start + due)))
            if until(due):
                break
        await asyncio.gather(*sent)

    return _measure(connect, drive)


def _measure(
    connect: Connect[Q, A], drive: Callable[[Send[Q, A], Round[Q, A], float], Awaitable[None]]
) -> Round[Q, A]:
    measured: Round[Q, A] = Round()

    async def main() -> None:
        async with asyncio.timeout(_HANG_SECONDS), connect() as send:
            start = time.perf_counter()
            await drive(send, measured, start)
            measured.seconds = time.perf_counter() - start

    uvloop.run(main())
    return measured
