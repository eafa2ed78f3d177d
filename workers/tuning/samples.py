"""The texts that `busload tune` and `busload doctor` measure with."""

import io
import json
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from busload.errors import ConfigurationError
from busload.kinds import AnyKind
from busload.workers.engines.protocol import BatchEngine, Item

MOST_TEXTS = 2000
_FEWEST_WORDS = 8


def read_texts(path: Path) -> list[str]:
    """The first lines of a file that are not blank."""
    try:
        with path.open("rb") as raw:
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)))
            texts = list(islice(filter(None, map(str.strip, file)), MOST_TEXTS))
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigurationError(f"{path} is not UTF-8 text; --input takes one text on each line") from None
    if not texts:
        raise ConfigurationError(f"{path} is empty; --input takes one text on each line")
    return texts


def stock_texts() -> list[str]:
    """Paragraphs of Python's own manual, which every installation has."""
    from pydoc_data.topics import topics

    paragraphs = (
        part.split() for topic in topics.values() for part in topic.split("\n\n") if part[:1].isalpha()
    )
    return list(dict.fromkeys(" ".join(words) for words in paragraphs if len(words) >= _FEWEST_WORDS))


def prepare(engine: BatchEngine, kind: AnyKind, texts: Sequence[str]) -> list[Item]:
    """An item for each text that the engine takes. The rest of its body is the kind's example."""
    # A long text is cut, so that the figures do not leave out the costliest ones.
    bodies = (
        kind.body.parse(kind.example | {kind.body.items_field: text, "truncate": True}) for text in texts
    )
    slots = [slot for body in bodies for slot in engine.prepare(body)]
    if items := [slot for slot in slots if isinstance(slot, Item)]:
        return items
    raise ConfigurationError(f"the model takes none of the sample texts: {slots[0]}")
