"""Ways to call a model through the Python client.

This imports only busload's public names, so that it also runs on a released version: see versions.py.
"""

import asyncio
import itertools
import os
import signal
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import uvloop

from benchmarks.load import Round, Send, closed_loop, open_loop
from busload import AsyncClient

if TYPE_CHECKING:
    from benchmarks.checks import Vector
    from benchmarks.prompts import Prompt

Vectors: TypeAlias = Round[str, "Vector"]

# More than all the workers hold at once, so the last request to finish is among these.
_TAIL = 1024


@dataclass(frozen=True)
class Stream:
    tokens: list[int]
    times: list[float]  # when each token arrived
    cached_tokens: int


@dataclass(frozen=True)
class Queue:
    """A model, as one tenant calls it."""

    url: str
    model: str
    tenant: str | None = None

    @asynccontextmanager
    async def embed(self) -> AsyncIterator[Send[str, "Vector"]]:
        async def send(text: str) -> "Vector":
            handle = await client.embed(text, model=self.model)
            return (await handle.result()).vectors[0]

        async with self._client() as client:
            yield send

    @asynccontextmanager
    async def generate(self, temperature: float = 0) -> AsyncIterator[Send["Prompt", Stream]]:
        async def send(prompt: "Prompt") -> Stream:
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

        async with self._client() as client:
            yield send

    def token_times(self, prompt: "Prompt") -> list[float]:
        """Of a lone stream, which is sampled."""
        ((_, stream),) = closed_loop(partial(self.generate, temperature=1), iter([prompt]), clients=1).answers
        return stream.times

    def saturate(self, prefix: str, clients: int, seconds: float) -> Vectors:
        """A closed loop of numbered texts."""
        texts = (f"{prefix} {number}" for number in itertools.count())
        return closed_loop(self.embed, texts, clients, seconds)

    def trickle(self, texts: Sequence[str], rate: float, seconds: float) -> Vectors:
        """An open loop of so many texts a second."""
        return open_loop(self.embed, iter(texts), rate, lambda at: at > seconds)

    def fill(self, texts: Sequence[str]) -> list[str]:
        """Queue a request for each text, and return their ids."""

        async def main() -> list[str]:
            async with self._client() as client:
                return [handle.id for handle in await _send(client, self.model, texts)]

        return uvloop.run(main())

    def cancel(self, ids: Sequence[str]) -> list[bool]:
        """One by one."""

        async def main() -> list[bool]:
            async with self._client() as client:
                return [await client.handle(id).cancel() for id in ids]

        return uvloop.run(main())

    def drain(self, worker_pids: Sequence[int], texts: Sequence[str]) -> Vectors:
        """Time the workers on a backlog of one-text requests, so that no producer competes for the cores."""

        async def main() -> Vectors:
            async with self._client() as client:
                with paused(*worker_pids):
                    handles = await _send(client, self.model, texts)
                start = time.perf_counter()
                await _vectors(handles[-_TAIL:])
                seconds = time.perf_counter() - start
                return Round(list(zip(texts, await _vectors(handles), strict=True)), seconds=seconds)

        return uvloop.run(main())

    def _client(self) -> AsyncClient:
        return AsyncClient(self.url, tenant=self.tenant)


def fill_models(url: str, tenant: str, models: Sequence[str], texts: Sequence[str]) -> None:
    """Queue every text for each of the models, through one client."""

    async def main() -> None:
        async with AsyncClient(url, tenant=tenant) as client:
            for model in models:
                await _send(client, model, texts)

    uvloop.run(main())


async def _send(client: AsyncClient, model: str, texts: Sequence[str]) -> list[Any]:
    """The first goes alone, so that a new client looks the model up only once."""
    handles = [await client.embed(text, model=model) for text in texts[:1]]
    for first in range(1, len(texts), _TAIL):
        part = texts[first : first + _TAIL]
        handles += await asyncio.gather(*(client.embed(text, model=model) for text in part))
    return handles


async def _vectors(handles: Sequence[Any]) -> list["Vector"]:
    results = await asyncio.gather(*(handle.result(300) for handle in handles))
    return [result.vectors[0] for result in results]


@contextmanager
def paused(*pids: int) -> Iterator[None]:
    """Stop these processes, each with its group, for the length of the block."""
    for pid in pids:
        os.killpg(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.killpg(pid, signal.SIGCONT)
