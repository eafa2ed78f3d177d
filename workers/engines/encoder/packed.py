"""A batch laid end to end in one row of tokens, with no padding."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from busload.workers.engines.encoder.tokens import Tokenized
from busload.workers.engines.ops.interface import Segment

Numbers = NDArray[np.int64]


class PackedBatch:
    """It stays on the host, so that nothing has to be read back from a GPU."""

    def __init__(self, items: Sequence[Tokenized]) -> None:
        self.items = items
        lengths = [len(item.ids) for item in items]
        self.segments = [Segment(range(length), range(length)) for length in lengths]
        self.bounds: Numbers = np.cumsum([0, *lengths])  # where each item starts, then where the last ends
        # One of each for a token.
        self.owners: Numbers = np.repeat(np.arange(len(items)), lengths)
        self.ids = _joined(item.ids for item in items)
        self.is_typed = bool(items[0].type_ids)
        self.type_ids = _joined(item.type_ids for item in items) if self.is_typed else np.zeros_like(self.ids)

    def positions(self, pad_id: int | None) -> Numbers:
        """RoBERTa and MPNet count from after their `pad_id`, and skip that token even inside a text."""
        starts = self.bounds[self.owners]
        if pad_id is None:
            return np.arange(len(self.ids)) - starts
        counts = self.ids != pad_id
        counted = np.cumsum(np.append(0, counts))
        positions: Numbers = pad_id + (counted[1:] - counted[starts]) * counts
        return positions


def _joined(rows: Iterable[list[int]]) -> Numbers:
    return np.fromiter(chain.from_iterable(rows), np.int64)
