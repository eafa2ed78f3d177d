"""Decoding on a CPU in float32, reading the KV cache where it lies.

Copying the contexts out and padding them takes as long as the attention itself. Seen as a matrix with a row
for each slot and head, the cache needs neither: the scores are a sampled matrix product, and the weighted sum
of values is an embedding bag.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from busload.batching.scheduler.sequences import TokenChunk
from busload.workers.engines.generation.attention.cache import KVCache, Unsupported
from busload.workers.engines.generation.attention.gather import AttentionPart, GatherAttention, Scoring


class SparseAttention(GatherAttention):
    name = "sparse"
    # Slots are read one by one, so small blocks cost nothing here. What a shared prefix has past its last
    # full block is computed again for every sequence, which for short rows is a good part of the work.
    block_size = 4

    def tensors(self, scorings: Sequence[Scoring], heads: int) -> list[Tensor] | None:
        """All that it knows of a step, for a trace to take as inputs. None unless it is one `_InPlace`."""
        tensors = [self._new_slots, *self.cache.keys, *self.cache.values]
        for scoring in scorings:
            part, *others = self._plan(scoring, heads)
            if others or not isinstance(part, _InPlace):
                return None
            tensors += part.tensors
        return tensors

    def _belongs(self, chunk: TokenChunk, run: list[TokenChunk]) -> bool:
        return abs(chunk.end - run[0].end) <= max(512, run[0].end // 2)  # only the scores are padded

    def _part(self, run: list[TokenChunk], scoring: Scoring, heads: int) -> AttentionPart:
        if scoring.cap or len({layer.shape for layer in self.cache.keys}) > 1:
            raise Unsupported("its attention scores are capped, or its layers differ in shape")
        if run[0].size > 1:
            return super()._part(run, scoring, heads)
        return _InPlace(self.cache, run, scoring.window, heads)


class _InPlace(AttentionPart):
    """One token each of some sequences."""

    def __init__(self, cache: KVCache, chunks: Sequence[TokenChunk], window: int | None, heads: int) -> None:
        self.tokens = len(chunks)
        self._cache = cache
        slots, kv_heads, _ = cache.keys[0].shape
        kv_head = np.arange(heads)[:, None] // (heads // kv_heads)
        contexts = [cache.visible_slots(chunk, window) for chunk in chunks]
        # For each head of each token, the rows of the cache that it reads.
        rows = np.concatenate([(context * kv_heads + kv_head).ravel() for context in contexts])
        lengths = np.repeat([len(context) for context in contexts], heads)
        bounds = torch.from_numpy(np.concatenate([[0], lengths.cumsum()]))
        columns = torch.from_numpy(rows)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # "sparse tensors are in beta"
            shape = (len(lengths), slots * kv_heads)
            scores = torch.sparse_csr_tensor(
                bounds, columns, torch.zeros(len(rows)), shape, check_invariants=False
            )
        padded = torch.full((len(lengths), lengths.max()), -torch.inf)
        places = torch.from_numpy(np.flatnonzero(np.arange(lengths.max()) < lengths[:, None]))
        self.tensors = columns, bounds[:-1], scores, scores.values(), padded, padded.view(-1), places

    def attend(self, query: Tensor, layer: int, scoring: Scoring) -> Tensor:
        rows, starts, scores, numbers, padded, cells, places = self.tensors
        keys, values = self._cache.keys[layer].flatten(0, 1), self._cache.values[layer].flatten(0, 1)
        torch.sparse.sampled_addmm(
            scores, query.flatten(0, 1), keys.t(), beta=0.0, alpha=scoring.scale, out=scores
        )
        cells.scatter_(0, places, numbers)
        weights = padded.softmax(-1).view(-1).index_select(0, places)
        mixed, *_ = torch.embedding_bag(values, rows, starts, per_sample_weights=weights)
        return mixed.view_as(query)
