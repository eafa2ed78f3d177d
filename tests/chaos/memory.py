"""Fails unless the memory of workers and of a client stays flat from 10,000 requests to 100,000."""

import gc
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from busload import Client
from busload.errors import RequestCancelled, RequestExpired, RequestFailed
from tests.support.processes import Stack

WARM, TOTAL, WAVE = 10_000, 100_000, 500
# Room for the allocator's drift. It comes to 35 bytes a request, less than keeping its id would take.
ALLOWED_BYTES = 3 * 2**20


def send_wave(client, first):
    """Every way in which a request can end, since each has its own tidying to forget."""
    handles, streams = [], []
    for n in range(first, first + WAVE):
        options = {"priority": n % 10, "expires": {1: 0.001, 2: 600}.get(n % 23), "block": True}
        if n % 3:
            handle = client.embed([f"text {n}"] * (1 + n % 2) if n % 97 else "", **options)
        else:
            handle = client.generate(f"text {n}", max_tokens=4, **options)
            streams += [handle.stream(timeout=120)] * (n % 4 == 0)
        if n % 29 == 0:
            handle.cancel()
        handles.append(handle)
    for stream in streams:
        with suppress(RequestCancelled, RequestExpired):
            list(stream)
    for handle in client.as_completed(handles, timeout=120):
        with suppress(RequestCancelled, RequestExpired, RequestFailed):
            handle.result()


def resident_bytes(pids):
    gc.collect()
    return {name: psutil.Process(pid).memory_info().rss for name, pid in pids.items()}


def main():
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack, Client(stack.url) as client:
        pids = {f"{kind} worker": stack.cheap(kind).pid for kind in ("embed", "generate")} | {"client": None}
        for first in range(0, TOTAL, WAVE):
            if first == WARM:
                before = resident_bytes(pids)
            send_wave(client, first)
        after = resident_bytes(pids)
    print(f"{'resident MiB after':20}{WARM:>10,}{TOTAL:>10,}")
    grown = [name for name in pids if after[name] - before[name] > ALLOWED_BYTES]
    for name in pids:
        verdict = "GREW" if name in grown else "flat"
        print(f"{name:20}{before[name] / 2**20:10.1f}{after[name] / 2**20:10.1f}  {verdict}")
    return 1 if grown else 0


if __name__ == "__main__":
    sys.exit(main())
