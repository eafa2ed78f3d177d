"""The generation workload: prompts of 20 to 200 tokens, and answers of 8 to 128 with a mean near 43."""

import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from benchmarks.checks import WrongAnswer
from benchmarks.texts import GENERATOR, MANUAL, paragraphs, tokenizer

AT_A_TIME = 16

# The end of a user's turn, in SmolLM2's and Qwen's chat templates.
REQUEST = "\n\n{}<|im_end|>\n<|im_start|>assistant\n"
TASKS = (
    "Now tell me a long story about a fox.",
    "Now explain at length how bread is made.",
    "Now plan a week's holiday in Italy.",
    "Now write an essay on the seasons.",
    "Now write a long letter to a friend.",
    "Now explain in detail why volcanoes erupt.",
    "Now give me advice on learning the piano.",
    "Now describe life in ancient Rome.",
)
_WORD = re.compile("▁?[A-Za-z]+")


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: tuple[int, ...]
    answer_tokens: int


class Prompts:
    """A stream in which no two prompts begin with the same token, so none can use another's cached prefix.

    With no seed it differs in every run, for a server that outlives one.
    """

    def __init__(self, corpus: str = MANUAL, seed: int | None = 3) -> None:
        self._rng = random.Random(seed)
        self._tokenizer = tokenizer(GENERATOR)
        self._prose = self._encode(" ".join(paragraphs(corpus)))
        words = sorted(filter(_WORD.fullmatch, self._tokenizer.get_vocab()))
        self._openers: Iterator[str] = iter(self._rng.sample(words, len(words)))

    def one(self, tokens: int, answer_tokens: int) -> Prompt:
        """An excerpt and, if there is room, a request for new prose. Left to go on from an excerpt, a small
        model soon repeats it, and that would favour any side that drafts from the prompt.
        """
        request = self._encode(REQUEST.format(self._rng.choice(TASKS)))
        if len(request) >= tokens:
            request = []
        length = tokens - len(request) - 1
        while True:
            start = self._rng.randrange(len(self._prose) - length)
            opener = self._tokenizer.token_to_id(next(self._openers))
            ids = [opener, *self._prose[start : start + length], *request]
            # Some sides take text and others tokens, so the two must say the same.
            text = self._tokenizer.decode(ids, skip_special_tokens=False)
            if self._encode(text) == ids:
                return Prompt(text, tuple(self._tokenizer.encode(text).ids), answer_tokens)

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

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids


def repeated_share(answers: Iterable[tuple[Sequence[int], Sequence[int]]]) -> float:
    """Of the tokens in (prompt, answer) pairs, the share that end a run of four which came earlier."""
    repeats = []
    for prompt, answer in answers:
        tokens = (*prompt, *answer)
        runs = [tokens[max(0, end - 4) : end] for end in range(1, len(tokens) + 1)]
        repeats += [runs[at] in runs[:at] for at in range(len(prompt), len(tokens))]
    return sum(repeats) / len(repeats)


def check_lengths(side: str, prompts: Sequence[Prompt], lengths: Sequence[int]) -> None:
    for prompt, length in itertools.zip_longest(prompts, lengths):
        if length != prompt.answer_tokens:
            raise WrongAnswer(f"{side} gave {length} tokens where {prompt.answer_tokens} were asked for")
