"""The engines in this process, with no queue: the most that a worker could get from them."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

from benchmarks.checks import Vector, WrongAnswer, check_vectors
from benchmarks.machine import fast_float
from busload.batching.scheduler.drafts import DraftBudget
from busload.kinds.embed import EmbedBody
from busload.kinds.generate import GenerateBody
from busload.workers.engines import generation
from busload.workers.engines.generation.paged import limits
from busload.workers.engines.protocol import (
    BatchEngine,
    EngineInfo,
    EngineOptions,
    Item,
    SavedProgress,
    StepEngine,
)

REQUEST_SIZE = 256


@dataclass
class Answer:
    text: str = ""
    steps: int = 0
    times: list[float] = field(default_factory=list)  # of each token, from the start of the run
    seconds: float = 0  # until it ended

    @property
    def tokens(self) -> int:
        return len(self.times)


def passages_per_second(engine: BatchEngine, passages: list[str]) -> float:
    start = time.perf_counter()
    vectors = embed_all(engine, passages)
    seconds = time.perf_counter() - start
    check_vectors("the engine", zip(passages, vectors, strict=True), fast_float())
    return len(passages) / seconds


def embed_all(engine: BatchEngine, texts: list[str], spread: Callable[..., Iterator] = map) -> list[Vector]:
    """In full batches of the size that a worker would form. A pool's `map` tokenises beside the model."""
    requests = (texts[at : at + REQUEST_SIZE] for at in range(0, len(texts), REQUEST_SIZE))
    items = itertools.chain.from_iterable(spread(partial(prepare_texts, engine), requests))
    return [vector for batch in _batches(items, engine.info) for vector in engine.run(batch).values]


def prepare_texts(engine: BatchEngine, texts: list[str]) -> list[Item]:
    return [_accepted(slot) for slot in engine.prepare(EmbedBody(input=texts))]


def load_without_drafts(options: EngineOptions) -> StepEngine:
    """Drafts speed up a small or seeded model, which repeats itself."""
    with patch.object(limits, "_draft_budget", return_value=DraftBudget()):
        return generation.load(options)


def generate_all(engine: StepEngine, bodies: Iterable[dict[str, Any]]) -> list[Answer]:
    """All at once, and greedily. The time includes preparing them, and so any compiling of a grammar."""
    start = time.perf_counter()
    answers = []
    for number, fields in enumerate(bodies):
        (slot,) = engine.prepare(GenerateBody.parse({"temperature": 0, **fields}))
        engine.add(number, _accepted(slot), 0, SavedProgress())
        answers.append(Answer())
    while not all(answer.seconds for answer in answers):
        deltas = engine.step().deltas
        now = time.perf_counter() - start
        for delta in deltas:
            if delta.error:
                raise WrongAnswer(delta.error.message)
            answer = answers[delta.sequence]
            answer.text += delta.text
            answer.times += [now] * len(delta.token_ids)
            answer.steps += 1  # every step that samples for an answer reports on it
            answer.seconds = now if delta.finish_reason else 0
    return answers


def _accepted(slot: Any) -> Item:
    if not isinstance(slot, Item):
        raise WrongAnswer(f"the engine refused an input: {slot.message}")
    return slot


def _batches(items: Iterable[Item], info: EngineInfo) -> Iterator[list[Item]]:
    batch: list[Item] = []
    tokens = 0
    for item in items:
        if batch and (len(batch) == info.max_batch_size or tokens + item.tokens > info.max_batch_tokens):
            yield batch
            batch, tokens = [], 0
        batch.append(item)
        tokens += item.tokens
    yield batch
