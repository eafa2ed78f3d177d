"""Fails unless the memory of workers and of a client stays flat from 10,000 requests to 100,000."""

import asyncio
import gc
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from busload import AsyncClient, Client
from busload.errors import RequestCancelled, RequestExpired, RequestFailed
from tests.support.processes import Stack

WARM, TOTAL, WAVE = 10_000, 100_000, 500
# Room for the allocator's drift. It comes to 35 bytes a request, less than keeping its id would take.
ALLOWED_BYTES = 3 * 2**20


async def call(client, blocking, n):
    """Every way in which a request can end, since each has its own tidying to forget."""
    if n % 100 == 50:
        await asyncio.to_thread(lambda: blocking.embed(f"text {n}").result(120))
        return
    options = {"priority": n % 10, "expires": {1: 0.001, 2: 600}.get(n % 23)}
    if n % 3:
        handle = await client.embed([f"text {n}"] * (1 + n % 2) if n % 97 else "", **options)
    else:
        handle = await client.generate(f"text {n}", max_tokens=2, **options)
    if n % 29 == 0:
        await handle.cancel()
    with suppress(RequestCancelled, RequestExpired, RequestFailed):
        if n % 12 == 0:
            assert [chunk async for chunk in handle.stream(timeout=120)]
        await handle.result(120)


async def measure(stack):
    """Each process's resident bytes when warm, and at the end."""
    pids = {f"{kind} worker": stack.cheap(kind).pid for kind in ("embed", "generate")} | {"client": None}
    with Client(stack.url) as blocking:
        async with AsyncClient(stack.url) as client:
            for first in range(0, TOTAL, WAVE):
                if first == WARM:
                    before = resident_bytes(pids)
                await asyncio.gather(*(call(client, blocking, n) for n in range(first, first + WAVE)))
            return before, resident_bytes(pids)


def resident_bytes(pids):
    gc.collect()
    return {name: psutil.Process(pid).memory_info().rss for name, pid in pids.items()}


def main():
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        before, after = asyncio.run(measure(stack))
    print(f"{'resident MiB after':20}{WARM:>10,}{TOTAL:>10,}")
    grown = [name for name in before if after[name] - before[name] > ALLOWED_BYTES]
    for name in before:
        verdict = "GREW" if name in grown else "flat"
        print(f"{name:20}{before[name] / 2**20:10.1f}{after[name] / 2**20:10.1f}  {verdict}")
    return 1 if grown else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stack is stopped too
    sys.exit(main())
