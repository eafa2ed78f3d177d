"""The three ways into busload. Each takes texts, and gives its seconds and the answers in order."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import orjson
import pyarrow.parquet as pq

from benchmarks.checks import WrongAnswer
from benchmarks.endpoint import Endpoint
from benchmarks.kinds import Kind
from benchmarks.load import Connect, Send, closed_loop
from busload import AsyncClient
from tests.support.processes import Stack
from tests.support.tenants import set_tenant

PYTHON, HTTP, JOB = "busload, Python", "busload, HTTP", "busload, a job"

Route = Callable[..., tuple[float, list]]


def routes(stack: Stack, base_url: str, kind: Kind) -> dict[str, Route]:
    """All are given the same prompts, so each is a tenant of its own: tenants share no cached prefixes."""
    for tenant in ("python", "job"):
        set_tenant(stack, tenant)

    @asynccontextmanager
    async def python() -> AsyncIterator[Send[list[str], Any]]:
        async def send(texts: list[str]) -> Any:
            handle = await getattr(client, kind.name)(**kind.request(texts))
            return await handle.result()

        async with AsyncClient(stack.url, tenant="python") as client:
            yield send

    http = Endpoint(f"{base_url}/{kind.path}", lambda texts: {"model": kind.model, **kind.body(texts)})
    found: dict[str, Route] = {
        PYTHON: partial(_call, python, kind.in_result, kind.request_size),
        HTTP: partial(_call, http.connect, lambda body: kind.in_reply(orjson.loads(body)), kind.request_size),
    }
    if kind.job:
        found[JOB] = lambda texts, alone: _job(stack, kind, texts)
    return found


def _call(
    connect: Connect, read: Callable[[Any], list], request_size: int, texts: list[str], *, alone: bool
) -> tuple[float, list]:
    size = 1 if alone else request_size
    requests = [texts[first : first + size] for first in range(0, len(texts), size)]
    measured = closed_loop(connect, iter(requests), clients=1 if alone else len(requests))
    replies = {id(request): reply for request, reply in measured.answers}
    answers = [answer for request in requests for answer in read(replies[id(request)])]
    return measured.seconds, _one_each(texts, answers)


def _job(stack: Stack, kind: Kind, texts: list[str]) -> tuple[float, list]:
    assert kind.job
    source, output = stack.folder / "rows.jsonl", stack.folder / "answers.parquet"
    source.write_bytes(b"\n".join(orjson.dumps({"text": text}) for text in texts))
    start = time.perf_counter()
    kind.job(source, output, overwrite=True, tenant="job", url=stack.url)
    seconds = time.perf_counter() - start
    return seconds, _one_each(texts, [kind.in_row(row) for row in pq.read_table(output).to_pylist()])


def _one_each(texts: list[str], answers: list) -> list:
    if len(answers) != len(texts):
        raise WrongAnswer(f"busload gave {len(answers)} answers for {len(texts)} inputs")
    return answers
