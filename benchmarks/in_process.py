"""The embedding engine in this process, with no queue: the most that a job could get from it."""

import time
from collections.abc import Iterator, Sequence

from benchmarks.checks import check_vectors
from benchmarks.machine import fast_float
from busload.kinds.embed import EmbedBody
from busload.workers.engines.protocol import BatchEngine, EngineInfo, Item


def passages_per_second(engine: BatchEngine, passages: list[str]) -> float:
    """In this process, in full batches of the size that a worker would form."""
    start = time.perf_counter()
    slots = [
        slot for at in range(0, len(passages), 256) for slot in _prepare(engine, passages[at : at + 256])
    ]
    vectors = [vector for batch in _batches(slots, engine.info) for vector in engine.run(batch).values]
    seconds = time.perf_counter() - start
    check_vectors("the engine", zip(passages, vectors, strict=True), fast_float())
    return len(passages) / seconds


def _prepare(engine: BatchEngine, passages: list[str]) -> list[Item]:
    return [slot for slot in engine.prepare(EmbedBody(input=passages)) if isinstance(slot, Item)]


def _batches(items: Sequence[Item], info: EngineInfo) -> Iterator[list[Item]]:
    batch: list[Item] = []
    for item in items:
        tokens = item.tokens + sum(member.tokens for member in batch)
        if batch and (len(batch) == info.max_batch_size or tokens > info.max_batch_tokens):
            yield batch
            batch = []
        batch.append(item)
    yield batch
