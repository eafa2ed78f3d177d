"""The generation workload: prompts of 20 to 200 tokens, and answers of 8 to 128 with a mean near 43."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.checks import WrongAnswer
from benchmarks.texts import GENERATOR, paragraphs, tokenizer

AT_A_TIME = 16


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: tuple[int, ...]
    answer_tokens: int


@dataclass(frozen=True)
class Timed:
    seconds: float
    answers: list[list[int]]  # in the order of the prompts

    @property
    def rate(self) -> float:
        return sum(map(len, self.answers)) / self.seconds


class Prompts:
    """A seeded stream. No two prompts begin with the same token, so none can use another's cached prefix."""

    def __init__(self) -> None:
        self._rng = random.Random(3)
        self._tokenizer = tokenizer(GENERATOR)
        self._prose = self._tokenizer.encode(" ".join(paragraphs())).ids
        words = sorted(word for word in self._tokenizer.get_vocab() if word.isascii() and word.isalpha())
        self._openers: Iterator[str] = iter(self._rng.sample(words, len(words)))

    def one(self, tokens: int, answer_tokens: int) -> Prompt:
        while True:
            start = self._rng.randrange(len(self._prose) - tokens)
            ids = [self._tokenizer.token_to_id(next(self._openers)), *self._prose[start : start + tokens - 1]]
            # Some sides take text and others tokens, so the two must say the same.
            if self._tokenizer.encode(text := self._tokenizer.decode(ids)).ids == ids:
                return Prompt(text, tuple(ids), answer_tokens)

    def take(self, count: int, scale: float = 1.0) -> list[Prompt]:
        """Every 16 hold the lengths that a random draw gives on average, so each batch does typical work."""
        places = [(place + 1) / (AT_A_TIME + 1) for place in range(AT_A_TIME)]
        prompts: list[Prompt] = []
        while len(prompts) < count:
            asked = self._rng.sample([20 + 180 * place for place in places], AT_A_TIME)
            answered = self._rng.sample([8 * 16**place for place in places], AT_A_TIME)
            for lengths in zip(asked, answered, strict=True):
                prompts.append(self.one(*(max(2, round(length * scale)) for length in lengths)))
        return prompts[:count]


def check_lengths(side: str, prompts: Sequence[Prompt], lengths: Sequence[int]) -> None:
    for prompt, length in itertools.zip_longest(prompts, lengths):
        if length != prompt.answer_tokens:
            raise WrongAnswer(f"{side} gave {length} tokens where {prompt.answer_tokens} were asked for")
