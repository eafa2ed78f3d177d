"""Attention for one step's packed tokens, over the paged KV cache, on any device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from busload.batching.scheduler.sequences import TokenChunk, decode_rows
from busload.workers.engines.generation.attention.cache import KVCache

MOST_GATHERED = 2**16  # tokens of context that are copied at once, unless one sequence has more


@dataclass(frozen=True, slots=True)
class Scoring:
    """How one layer weighs its keys."""

    scale: float
    window: int | None = None  # a token sees this many, itself included
    cap: float | None = None


class PagedAttention(ABC):
    """Made for one step, and called once by each layer in turn. Tokens lie in the order of `chunks`."""

    name: ClassVar[str]
    block_size: ClassVar[int] = 16
    grows_with_context: ClassVar[bool] = True  # whether its working memory does

    def __init__(self, cache: KVCache, chunks: Sequence[TokenChunk]) -> None:
        self.cache = cache
        self._chunks = chunks
        self._layer = 0
        self._new_slots = cache.upload(cache.new_slots(chunks))

    @abstractmethod
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Store the keys and values, and attend. All are (tokens, heads, size), and so is the result."""

    def _store(self, key: Tensor, value: Tensor) -> int:
        """Write to the cache of the layer whose turn it is, and return its number."""
        layer, cache = self._layer, self.cache
        self._layer = (layer + 1) % len(cache.keys)
        cache.keys[layer].index_copy_(0, self._new_slots, key)
        cache.values[layer].index_copy_(0, self._new_slots, value)
        return layer


class AttentionPart(ABC):
    """Attention for some neighbouring chunks of a step. It is planned once and serves every layer."""

    tokens: int

    @abstractmethod
    def attend(self, query: Tensor, layer: int, scoring: Scoring) -> Tensor: ...


class GatherAttention(PagedAttention):
    """Copies each sequence's keys and values out of the cache, and calls torch's fused attention on them."""

    name = "gather"

    def __init__(self, cache: KVCache, chunks: Sequence[TokenChunk]) -> None:
        super().__init__(cache, chunks)
        self._parts: dict[int | None, list[AttentionPart]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        layer = self._store(key, value)
        parts = self._parts.get(scoring.window) or self._plan(scoring, query.shape[1])
        if len(parts) == 1:
            return parts[0].attend(query, layer, scoring)
        queries = query.split_with_sizes([part.tokens for part in parts])
        return torch.cat([part.attend(q, layer, scoring) for part, q in zip(parts, queries, strict=True)])

    def _plan(self, scoring: Scoring, heads: int) -> list[AttentionPart]:
        runs: list[list[TokenChunk]] = []
        for chunk in decode_rows(self._chunks):
            if runs and chunk.size == runs[-1][0].size == 1 and self._belongs(chunk, runs[-1]):
                runs[-1].append(chunk)
            else:
                runs.append([chunk])
        self._parts[scoring.window] = [self._part(run, scoring, heads) for run in runs]
        return self._parts[scoring.window]

    def _belongs(self, chunk: TokenChunk, run: list[TokenChunk]) -> bool:
        """Whether padding a single token's context to the run's costs less than another call."""
        if (len(run) + 1) * chunk.end > MOST_GATHERED:
            return False
        slack = 48 if self.cache.device.type == "cpu" else 1024
        return abs(chunk.end - run[0].end) <= max(slack, run[0].end // 4)

    def _part(self, run: list[TokenChunk], scoring: Scoring, heads: int) -> AttentionPart:
        return _Gathered(self.cache, run, scoring.window)


class _Gathered(AttentionPart):
    """Chunks of one size, their contexts padded on the left to one length."""

    def __init__(self, cache: KVCache, chunks: Sequence[TokenChunk], window: int | None) -> None:
        self._cache = cache
        self._count = len(chunks)
        self._size = chunks[0].size
        self.tokens = self._count * self._size
        contexts = [cache.visible_slots(chunk, window) for chunk in chunks]
        lengths = np.array([len(context) for context in contexts])
        longest = lengths.max()
        # Padding repeats a slot of the sequence's own: a mask would not hide a stranger's NaN.
        padded = [part for slots in contexts for part in (slots[:1].repeat(longest - len(slots)), slots)]
        self._slots = cache.upload(np.concatenate(padded))
        column = torch.arange(longest, device=cache.device)
        behind = column[longest - self._size :, None] - column
        hidden = (behind < 0) | (behind >= (window or longest))
        hidden = hidden | (column < cache.upload(longest - lengths).view(-1, 1, 1, 1))
        self._mask = torch.zeros_like(hidden, dtype=cache.keys[0].dtype).masked_fill_(hidden, -torch.inf)

    def attend(self, query: Tensor, layer: int, scoring: Scoring) -> Tensor:
        count, keys, values = self._count, self._cache.keys[layer], self._cache.values[layer]
        heads, kv_heads = query.shape[1], keys.shape[1]
        key = keys.index_select(0, self._slots).view(count, -1, *keys.shape[1:]).transpose(1, 2)
        value = values.index_select(0, self._slots).view(count, -1, *values.shape[1:]).transpose(1, 2)
        if self._size == 1:
            # The heads that share a key pose as that many tokens, so the key is read once for all of them.
            query = query.view(count, kv_heads, heads // kv_heads, -1)
            return _attention(query, key, value, self._mask, scoring).reshape(count, heads, -1)
        query = query.unflatten(0, (count, self._size)).transpose(1, 2)
        return _attention(query, key, value, self._mask, scoring).transpose(1, 2).flatten(0, 1)


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    group = query.shape[1] // key.shape[1]
    if group > 1 and (scoring.cap or query.is_cuda):  # on CUDA no fused kernel takes both a mask and groups
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        group = 1
    if not scoring.cap:
        return scaled_dot_product_attention(
            query, key, value, mask, scale=scoring.scale, enable_gqa=group > 1
        )
    scores = torch.tanh(query @ key.mT * (scoring.scale / scoring.cap)) * scoring.cap + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
