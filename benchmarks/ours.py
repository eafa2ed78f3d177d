"""busload's side: real processes at their default settings, and the ways to call them."""

import asyncio
import os
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import uvloop
from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

from benchmarks.checks import DIMENSIONS, Vector
from benchmarks.load import Round, Send, closed_loop
from benchmarks.machine import DEVICE, SHARED_KV_CACHE_BYTES
from benchmarks.prompts import Prompt
from busload import AsyncClient
from busload.store.usage import read_usage
from tests.support.processes import Process, Stack
from tests.support.tenants import connect
from tests.support.waiting import free_port

FULL_SIZE_VECTORS = {"CHEAP_DIMENSIONS": str(DIMENSIONS)}
# More than all the workers hold at once, so the last request to finish is among these.
_TAIL = 1024


def start_worker(stack: Stack, *arguments: str, **flags: str | None) -> Process:
    """A worker on the device where the peers are too. `stack.ready` waits for it.

    Busy workers find each other under HF_HOME and divide the cores. Sides that take turns must not, so each
    has an HF_HOME of its own around the common models and compiled kernels.
    """
    home, kernels = stack.folder / f"home-{len(stack.processes)}", Path("busload", "kernels")
    (HF_HOME / kernels).mkdir(parents=True, exist_ok=True)
    (home / kernels).parent.mkdir(parents=True)
    (home / kernels).symlink_to(HF_HOME / kernels)
    env = {"HF_HOME": str(home), "HF_HUB_CACHE": HF_HUB_CACHE}
    if SHARED_KV_CACHE_BYTES and "generate" in flags:
        flags["kv_cache_bytes"] = str(SHARED_KV_CACHE_BYTES)
    return stack.worker(*arguments, device=DEVICE, wait=False, env=env, **flags)


def dtype_flag(dtype: str) -> str | None:
    """The value of `--dtype` for one of `Plan.dtypes`."""
    return None if dtype == "default" else dtype


def start_workers(stack: Stack, dtypes: Sequence[str], **model: str) -> list[Process]:
    """One for each dtype, which serves the model under that name."""
    return [start_worker(stack, name=dtype, dtype=dtype_flag(dtype), **model) for dtype in dtypes]


def start_gateway(stack: Stack) -> tuple[Process, str]:
    """The process, and its OpenAI base URL."""
    port = free_port()
    process = stack.start("gateway", port=port, data_dir=stack.folder / "data")
    wait_for_http(process, f"http://127.0.0.1:{port}/ready")
    return process, f"http://127.0.0.1:{port}/v1"


def wait_for_http(process: Process, url: str) -> None:
    def answers() -> bool:
        with suppress(OSError), urlopen(url, timeout=5):
            return True
        return False

    process.wait_for(answers, timeout=300)


@dataclass(frozen=True)
class Stream:
    tokens: list[int]
    times: list[float]  # when each token arrived
    cached_tokens: int


@dataclass(frozen=True)
class Queue:
    """A model, called through the Python client."""

    url: str
    model: str
    tenant: str | None = None

    @asynccontextmanager
    async def embed(self) -> AsyncIterator[Send[str, Vector]]:
        async def send(text: str) -> Vector:
            handle = await client.embed(text, model=self.model)
            return (await handle.result()).vectors[0]

        async with AsyncClient(self.url, tenant=self.tenant) as client:
            yield send

    @asynccontextmanager
    async def generate(self, temperature: float = 0) -> AsyncIterator[Send[Prompt, Stream]]:
        async def send(prompt: Prompt) -> Stream:
            handle = await client.generate(
                prompt.text,
                model=self.model,
                max_tokens=prompt.answer_tokens,
                temperature=temperature,
                ignore_eos=True,
            )
            tokens, times = [], []
            async for chunk in handle.stream():
                tokens += chunk.token_ids
                times += [time.perf_counter()] * len(chunk.token_ids)
            return Stream(tokens, times, (await handle.result()).usage.cached_tokens)

        async with AsyncClient(self.url, tenant=self.tenant) as client:
            yield send

    def token_times(self, prompt: Prompt) -> list[float]:
        """Of a lone stream, which is sampled."""
        ((_, stream),) = closed_loop(partial(self.generate, temperature=1), iter([prompt]), clients=1).answers
        return stream.times

    def fill(self, texts: Sequence[str]) -> None:
        """Queue a request for each text, and wait for none."""

        async def main() -> None:
            async with AsyncClient(self.url, tenant=self.tenant) as client:
                await self._send(client, texts)

        uvloop.run(main())

    def drain(self, workers: Sequence[Process], texts: Sequence[str]) -> Round[str, Vector]:
        """Time the workers on a backlog of one-text requests, so that no producer competes for the cores."""

        async def main() -> Round[str, Vector]:
            async with AsyncClient(self.url, tenant=self.tenant) as client:
                with paused(workers):
                    handles = await self._send(client, texts)
                start = time.perf_counter()
                await asyncio.gather(*(handle.result(300) for handle in handles[-_TAIL:]))
                seconds = time.perf_counter() - start
                results = await asyncio.gather(*(handle.result(300) for handle in handles))
            vectors = (result.vectors[0] for result in results)
            return Round(list(zip(texts, vectors, strict=True)), seconds=seconds)

        return uvloop.run(main())

    async def _send(self, client: AsyncClient, texts: Sequence[str]) -> list[Any]:
        handles = []
        for first in range(0, len(texts), _TAIL):
            part = texts[first : first + _TAIL]
            handles += await asyncio.gather(*(client.embed(text, model=self.model) for text in part))
        return handles


def redis_busy_seconds(stack: Stack) -> float:
    """The CPU time of the thread that runs Redis's commands."""
    cpu = stack.redis.client.info("cpu")
    return float(cpu["used_cpu_user_main_thread"] + cpu["used_cpu_sys_main_thread"])


def tokens_served(stack: Stack) -> Counter[str]:
    """By tenant, so far."""
    tokens: Counter[str] = Counter()
    with connect(stack) as connection:
        for row in read_usage(connection, since=date.today() - timedelta(2)):
            tokens[row.tenant] += row.prompt_tokens
    return tokens


@contextmanager
def paused(processes: Sequence[Process]) -> Iterator[None]:
    for process in processes:
        os.killpg(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGCONT)
