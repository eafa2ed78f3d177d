"""The models, and the inputs that each is given."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.plan import Plan
from benchmarks.texts import manual_words


class Workload(NamedTuple):
    title: str
    shortest: int  # in words
    longest: int
    alone: bool = False


ALONE = Workload("one small input at a time", 4, 14, alone=True)
SMALL = Workload("many small inputs", 4, 14)
LARGE = Workload("many large inputs", 20, 180)


@dataclass(frozen=True)
class Case:
    kind: str
    model: str
    counts: dict[Workload, int]  # of a round's inputs
    max_tokens: int = 0  # of an answer
    template: str = "{}"
    target: float = 1  # for many inputs over HTTP; every other ratio's is 1

    def inputs(self, plan: Plan, workload: Workload) -> Iterator[list[str]]:
        """Rounds of new texts, with lengths spread evenly, so that every round is the same work."""
        rng, pool = random.Random(workload.title), manual_words()
        count = plan.size(self.counts[workload], 2)
        step = (workload.longest - workload.shortest) / count
        lengths = [round(workload.shortest + step * (place + 0.5)) for place in range(count)]

        def text(length: int) -> str:
            start = rng.randrange(len(pool) - length)
            return self.template.format(" ".join(pool[start : start + length]))

        while True:
            yield [text(length) for length in rng.sample(lengths, count)]


def _counts(alone: int, small: int, large: int) -> dict[Workload, int]:
    return {ALONE: alone, SMALL: small, LARGE: large}


CASES = {
    "mpnet": Case("embed", "sentence-transformers/all-mpnet-base-v2", _counts(16, 192, 24)),
    "e5-small": Case("embed", "intfloat/e5-small-v2", _counts(32, 512, 64)),
    "reranker": Case("rerank", "cross-encoder/ms-marco-MiniLM-L12-v2", _counts(32, 256, 64)),
    "distilbert": Case(
        "classify", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", _counts(32, 384, 48)
    ),
    "gpt2": Case("generate", "openai-community/gpt2", _counts(2, 16, 8), max_tokens=24),
    "flan-t5-small": Case(
        "generate",
        "google/flan-t5-small",
        _counts(3, 32, 32),
        max_tokens=64,
        template="Translate to German: {}",
        target=1.5,
    ),
    "qwen3-1.7b-shape": Case("generate", "qwen3-1.7b-shape", _counts(1, 8, 2), max_tokens=12),
}
