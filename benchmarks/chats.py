"""Chats for the benchmark of drafts: tasks whose answers copy their input, and ordinary questions.

Both streams are seeded, take their kinds in turn, and never repeat a chat.
"""

import calendar
import colorsys
import inspect
import itertools
import posixpath
import random
import re
import shlex
import statistics
import textwrap
from collections.abc import Iterator

from benchmarks.texts import count_tokens, paragraphs

_FIRST = ("Maria", "Tom", "Aiko", "Samuel", "Priya", "Lars", "Fatima", "Diego")
_LAST = ("Lopez", "Becker", "Tanaka", "Okafor", "Nair", "Lindqvist", "Haddad", "Moretti")
_GOODS = ("oak desk lamp", "wireless keyboard", "cast iron skillet", "wool picnic blanket", "road bike pump")
_STREETS = ("Harbour Road", "Mill Lane", "Station Avenue", "Orchard Close", "Cathedral Square")
_TOPICS = (
    *("tides", "sourdough", "the Silk Road", "inflation", "vaccines", "chess", "volcanoes", "jazz", "bees"),
    *("solar panels", "sleep", "glaciers", "the printing press", "coral reefs", "marathons", "black holes"),
    *("recycling", "opera", "deserts", "lighthouses"),
)
_QUESTIONS = (
    "Explain {} to a ten-year-old.",
    "Write the opening of a story that involves {}.",
    "What do people often get wrong about {}?",
    "Draft an email that invites a colleague to a talk on {}.",
    "Give me three ideas for a school project on {}.",
)


def copying() -> Iterator[str]:
    """A question about retrieved passages, a text to correct, code to change, and orders to extract from."""
    rng = random.Random(4)
    prose = [text for text in paragraphs() if 45 <= count_tokens(text) <= 90]
    texts, functions = iter(rng.sample(prose, len(prose))), _functions()
    for function in rng.sample(functions, len(functions)):
        yield _question_about([next(texts), next(texts)], rng)
        yield _correction(next(texts), rng)
        yield _renaming(function)
        yield _extraction(rng)


def ordinary() -> Iterator[str]:
    for turn, topic in itertools.product(range(len(_QUESTIONS)), range(len(_TOPICS))):
        yield _QUESTIONS[(turn + topic) % len(_QUESTIONS)].format(_TOPICS[topic])


def _question_about(passages: list[str], rng: random.Random) -> str:
    term = max(re.findall("[a-z]+", rng.choice(passages)), key=len)
    listing = "\n\n".join(f"[{number}] {text}" for number, text in enumerate(passages, 1))
    return f'{listing}\n\nWhat do these passages say about "{term}"? Answer by quoting them.'


def _correction(text: str, rng: random.Random) -> str:
    words = text.split()
    long = [at for at, word in enumerate(words) if len(word) > 4 and word.isalpha()]
    for at in rng.sample(long, min(len(long), 3)):
        words[at] = words[at][:2] + words[at][3:]
    return f"Correct the spelling in this text, and change nothing else.\n\n{' '.join(words)}"


def _functions() -> list[str]:
    """Short ones from the standard library."""
    modules = (calendar, colorsys, inspect, posixpath, shlex, statistics, textwrap)
    found = (each for module in modules for _, each in inspect.getmembers(module, inspect.isfunction))
    sources = {inspect.getsource(each) for each in found if each.__code__.co_filename.endswith(".py")}
    return sorted(source for source in sources if source.startswith("def ") and 200 <= len(source) <= 450)


def _renaming(function: str) -> str:
    name = function.removeprefix("def ").partition("(")[0]
    return f"```python\n{function}```\n\nRename the function {name} to helper, and show the whole code."


def _extraction(rng: random.Random) -> str:
    orders = [
        f"{first} {last} ({first.lower()}.{last.lower()}@example.com) ordered the {rng.choice(_GOODS)} as "
        f"order {rng.randrange(10**5, 10**6)}, for {rng.randrange(1, 200)} {rng.choice(_STREETS)}."
        for first, last in zip(rng.sample(_FIRST, 3), rng.sample(_LAST, 3), strict=True)
    ]
    return " ".join(orders) + "\n\nList each customer's name, email address, order number and street."
