"""sentence-transformers' pooling, for a packed batch.

Its own adds atomically on a GPU, so that a vector varies between runs, and it waits for the device to leave
out a prompt. This one sums each item's rows in order, in float32, and reads no value.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from busload.workers.engines.encoder.packed import PackedBatch
from busload.workers.engines.ops.interface import Numbers

# The columns of a batch's spans, which have a row for each item. A row of zeros is an item with no tokens.
_SKIPPED, _POOLED = 0, 1  # numbers of tokens: its prompt's, if that is left out, and the rest
PICKED = {"cls": 2, "lasttoken": 3}  # the row that each of these modes takes

_PADDING_RUN = 64


def spans_of(batch: PackedBatch, include_prompt: bool) -> Numbers:
    lengths, starts = batch.lengths, batch.starts
    skipped = np.minimum(lengths, 0 if include_prompt else batch.prompt_length)
    first = starts + skipped % lengths  # of the prompt, if nothing follows it
    return np.column_stack([skipped, lengths - skipped, first, starts + lengths - 1])


class Pooler:
    """One batch's `states` in float32, which may end in rows of padding that hold anything."""

    def __init__(self, states: Tensor, spans: Tensor) -> None:
        self._states, self._spans = states, spans
        self._rows = torch.arange(len(states), device=states.device)
        # An item is two runs of rows: those that are skipped, and those that are pooled.
        lengths = spans[:, : _POOLED + 1].flatten()
        self._ends = lengths.cumsum(0)
        self._starts = self._ends - lengths
        self._pooled_runs = slice(_POOLED, len(lengths), 2)

    def pool(self, mode: str) -> Tensor:
        counts = self._spans[:, _POOLED, None].clamp(min=1)
        match mode:
            case "mean":
                return self._sums() / counts
            case "mean_sqrt_len_tokens":
                return self._sums() / counts.sqrt()
            case "weightedmean":
                mean_weights = self._spans[:, _SKIPPED, None] + (counts + 1) / 2
                return self._sums(self._places() + 1.0) / (counts * mean_weights)
            case "max":
                return self._maxima()
        return self._states[self._spans[:, PICKED[mode]]]

    def _sums(self, weights: Tensor | None = None) -> Tensor:
        # A bag reaches to the next, and one thread of a GPU walks it, so the padding gets short ones.
        padding = self._rows[::_PADDING_RUN].clamp(min=self._ends[-1])
        offsets = torch.cat([self._starts, padding])
        bags = functional.embedding_bag(
            self._rows, self._states, offsets, mode="sum", per_sample_weights=weights
        )
        return bags[self._pooled_runs]

    def _maxima(self) -> Tensor:
        """The order of atomic operations cannot change a maximum."""
        lowest = self._states.new_full((len(self._ends) + 1, self._states.shape[1]), -torch.inf)
        runs = self._runs[:, None].expand_as(self._states)
        return lowest.scatter_reduce_(0, runs, self._states, "amax")[self._pooled_runs]

    def _places(self) -> Tensor:
        """Each row's place in its item."""
        items = (self._runs // 2).clamp(max=len(self._spans) - 1)
        return self._rows - self._starts[2 * items]

    @cached_property
    def _runs(self) -> Tensor:
        """Each row's run. The padding is in one after the last."""
        return torch.searchsorted(self._ends, self._rows, right=True)
