"""Somebody's own Celery app, and batched tasks for busload to run beside it."""

import asyncio
import os
import time
from pathlib import Path

from celery import Celery

import busload

URL = os.environ.get("BUSLOAD_REDIS_URL")
app = Celery("service", broker=URL, backend=URL)


@app.task(name="service.echo")
def echo(value):
    return {"echo": value}


@busload.batched(name="double", max_batch_size=4, max_wait_ms=3_600_000, key=lambda number: number % 2)
def double(numbers):
    return [KeyError("thirteen") if n == 13 else {"twice": 2 * n, "with": numbers} for n in numbers]


@busload.batched()
async def odd_jobs(inputs):
    await asyncio.sleep(0)
    outputs = {"a set": {1}, "loop": id(asyncio.get_running_loop()), "error": {"error": "just data"}}
    if "a flood" in inputs:
        outputs["a flood"] = ["x" * 2**20] * 129
    if "a long complaint" in inputs:
        outputs["a long complaint"] = ValueError("x" * 2**20)
    return None if "nothing" in inputs else [outputs.get(each, each) for each in inputs if each != "skip"]


class _Gated(list):
    """A list that cannot be cut into pieces, and so encoded, until its gate is open."""

    def __getitem__(self, where):
        Path(f"{self.gate}-reached").touch()
        while not Path(self.gate).exists():
            time.sleep(0.01)
        return super().__getitem__(where)


@busload.batched()
def count_up(inputs):
    outputs = [_Gated(range(each["to"])) for each in inputs]
    for output, each in zip(outputs, inputs, strict=True):
        output.gate = each["gate"]
    return outputs


@busload.batched(setup=lambda: 1 / 0)
def unready(model, inputs):
    return inputs


def unmarked(inputs):
    return inputs


def open_log():
    """Waits for the stack's gate "setup"."""
    while not Path(os.environ["CHEAP_FOLDER"], "gate-setup").exists():
        time.sleep(0.01)
    return []


@busload.batched(setup=open_log, cost=int, max_batch_size=8, max_wait_ms=0)
def weigh(log, costs):
    """Each input is its own cost. Gives the batch that it was in, and that batch's number."""
    log.append(costs)
    return [{"batch": costs, "number": len(log)} for _ in costs]


@busload.batched()
def mirror(inputs):
    return [{"same": each, "seen": repr(each)[:200]} for each in inputs]
