"""Endless texts made from two corpora that the install brings: Python's manual, and open-source licences.

Each stream is seeded and never repeats itself. Every server reads a stream of its own from the start, so all
see the same texts, none sees a text twice, and one reference answer serves them all.
"""

import itertools
import random
import re
from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import files
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from benchmarks.plan import chosen

SMALL_MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "generate": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
EMBEDDER, RERANKER, GENERATOR = (chosen(kind, model) for kind, model in SMALL_MODELS.items())

MANUAL, LICENCES = "Python's manual", "licences"

_NOT_PROSE = re.compile(r">>>|::=|---|\*\*\*|===")
_STRATA = 32


def short_name(model: str) -> str:
    return Path(model).name


@cache
def tokenizer(model: str) -> Tokenizer:
    file = Path(model, "tokenizer.json")
    loaded = Tokenizer.from_file(str(file)) if file.exists() else Tokenizer.from_pretrained(model)
    loaded.no_padding()
    loaded.no_truncation()
    return loaded


def count_tokens(text: str) -> int:
    """By one tokenizer, so that every model is given the same texts."""
    return len(tokenizer(SMALL_MODELS["embed"]).encode(text))


@cache
def paragraphs(corpus: str = MANUAL) -> list[str]:
    """Those of 10 to 256 tokens, shortest first."""
    blocks = {" ".join(block.split()) for page in _pages(corpus) for block in re.split(r"\n\s*\n", page)}
    prose = [text for text in blocks if text.endswith((".", ":")) and not _NOT_PROSE.search(text)]
    counted = sorted((count_tokens(text), text) for text in prose if text.count(" ") >= 5)
    return [text for tokens, text in counted if 10 <= tokens <= 256]


@cache
def manual_words() -> list[str]:
    """The manual's paragraphs, end to end."""
    return " ".join(paragraphs()).split()


def passages(corpus: str = MANUAL) -> Iterator[str]:
    """Paragraphs, with words swapped once they have been used, which keeps their length in tokens.

    Every 32 in a row hold the whole range of lengths, so that even a short round does typical work.
    """
    rng, pool = random.Random(1), paragraphs(corpus)
    seen: set[str] = set()
    while True:
        for stratum in rng.sample(range(_STRATA), _STRATA):
            words = pool[int((stratum + rng.random()) * len(pool) / _STRATA)].split()
            while (text := " ".join(words)).lower() in seen:
                first, second = rng.sample(range(len(words)), 2)
                words[first], words[second] = words[second], words[first]
            seen.add(text.lower())
            yield text


def queries() -> Iterator[str]:
    """Runs of words of 5 to 20 tokens, each length equally often."""
    rng, pool = random.Random(2), manual_words()
    seen: set[str] = set()
    for wanted in itertools.cycle(rng.sample(range(5, 21), 16)):
        text = ""
        while not text or text.lower() in seen:
            # The first word comes from elsewhere, or the shortest queries would soon run out.
            start = rng.randrange(len(pool) - wanted)
            text = _run_of(wanted, [rng.choice(pool), *pool[start : start + wanted]])
        seen.add(text.lower())
        yield text


def unseen(stream: Iterator[str]) -> Iterator[str]:
    """With first words that differ in every run, for a server that outlives one."""
    vocabulary = tokenizer(SMALL_MODELS["embed"]).get_vocab()
    words = [word for word in vocabulary if word.isascii() and word.isalpha()]
    rng = random.Random()
    return (f"{rng.choice(words)} {text.partition(' ')[2]}" for text in stream)


def numbered() -> Iterator[str]:
    """For engines that never read their input."""
    return (f"request number {number} of the benchmark" for number in itertools.count())


def take(stream: Iterator[str], count: int) -> list[str]:
    return list(itertools.islice(stream, count))


def ahead(make: Callable[[], Iterator[str]], count: int) -> Iterator[str]:
    """A stream whose first texts are ready, so that making them is not timed."""
    return itertools.chain(_first(make, count), itertools.islice(make(), count, None))


@cache
def _first(make: Callable[[], Iterator[str]], count: int) -> list[str]:
    return take(make(), count)


def _pages(corpus: str) -> list[str]:
    if corpus == MANUAL:
        return list(topics.values())
    return [file.read_text() for file in files("pyarrow") or () if file.name == "LICENSE.txt"]


def _run_of(tokens: int, words: list[str]) -> str:
    """The first words, if they make exactly this many tokens with the two that frame a text."""
    lengths = list(itertools.accumulate(map(_word_tokens, words), initial=2))
    return " ".join(words[: lengths.index(tokens)]) if tokens in lengths else ""


@cache
def _word_tokens(word: str) -> int:
    return count_tokens(word) - 2
