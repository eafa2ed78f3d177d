"""A batch laid end to end in one row of tokens, with no padding."""

import functools
from collections.abc import Sequence

import numpy as np

from busload.workers.engines.encoder.tokens import Ids, Tokenized
from busload.workers.engines.ops.interface import Numbers, Segment


class PackedBatch:
    """It stays on the host, so that nothing has to be read back from a GPU."""

    def __init__(self, items: Sequence[Tokenized]) -> None:
        ids = [item.ids for item in items]
        lengths = list(map(len, ids))
        self.prompt_length = items[0].prompt_length  # where it matters, all the items have the same prompt
        # One of each for an item.
        self.segments = list(map(_whole_sequence, lengths))
        self.lengths: Numbers = np.array(lengths, np.int64)
        self.starts: Numbers = self.lengths.cumsum() - self.lengths
        # One of each for a token.
        self.ids = _joined(ids)
        self.type_ids = _joined([item.type_ids for item in items]) if items[0].type_ids else None

    def positions(self, pad_id: int | None) -> Numbers:
        """RoBERTa and MPNet count from after their `pad_id`, and skip that token even inside a text."""
        if pad_id is None or pad_id not in self.ids:
            first = 0 if pad_id is None else pad_id + 1
            return np.arange(len(self.ids)) - (self.starts - first).repeat(self.lengths)
        counts = self.ids != pad_id
        counted = np.cumsum(np.append(0, counts))
        positions: Numbers = pad_id + (counted[1:] - counted[self.starts].repeat(self.lengths)) * counts
        return positions


@functools.cache
def _whole_sequence(length: int) -> Segment:
    return Segment(range(length), range(length))


def _joined(rows: Sequence[Ids]) -> Numbers:
    return np.frombuffer(bytearray().join(rows), np.int64)
