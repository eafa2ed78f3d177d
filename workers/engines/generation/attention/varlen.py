"""Attention on CUDA in half precision: one FlashAttention call a layer, straight over the cache's pages."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from busload.batching.scheduler.sequences import TokenChunk, decode_rows
from busload.workers.engines.generation.attention.cache import KVCache, Unsupported
from busload.workers.engines.generation.attention.gather import PagedAttention, Scoring

_UNBOUNDED = -1


class VarlenAttention(PagedAttention):
    """All that it knows of a step is in tensors, so a CUDA graph of it can serve other steps."""

    name = "varlen"
    block_size = 256  # FlashAttention 2 takes no smaller page
    grows_with_context = False

    def __init__(self, cache: KVCache, chunks: Sequence[TokenChunk], longest: int | None = None) -> None:
        """`longest` leaves room for the contexts that `point_at` may bring."""
        chunks = decode_rows(chunks)
        super().__init__(cache, chunks)
        self._largest = max(chunk.size for chunk in chunks)
        self._longest = longest or max(chunk.end for chunk in chunks)
        self._table = cache.upload(self._pages(chunks, self._longest))
        self._extents = cache.upload(_extents(chunks))
        sizes = [len(chunks), len(chunks) + 1, len(chunks) + 1]
        self._lengths, self._query_bounds, self._key_bounds = self._extents.split(sizes)

    def point_at(self, chunks: Sequence[TokenChunk]) -> None:
        """Overwrite its tensors, in place, for other chunks that make as many rows."""
        cache = self.cache
        chunks = decode_rows(chunks)
        pages = self._pages(chunks, max(chunk.end for chunk in chunks))
        self._table[:, : pages.shape[1]].copy_(cache.upload(pages))  # no page past a context's end is read
        self._extents.copy_(cache.upload(_extents(chunks)))
        self._new_slots.copy_(cache.upload(cache.new_slots(chunks)))

    def _pages(self, chunks: Sequence[TokenChunk], longest: int) -> NDArray[np.int32]:
        width = -(-longest // self.cache.block_size)
        filler = [self.cache.spare_block] * width
        return np.array([(chunk.sequence.blocks + filler)[:width] for chunk in chunks], np.int32)

    def _window(self, scoring: Scoring) -> tuple[int, int]:
        """How far a token sees to its left and right."""
        return _UNBOUNDED if scoring.window is None else scoring.window - 1, 0

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if scoring.cap:
            raise Unsupported("its attention scores are capped")
        layer = self._store(key, value)
        pages = (-1, self.cache.block_size)
        # The kernel lines a chunk's last token up with its last key, which is what a chunked prompt needs.
        mixed = varlen_attn(
            query,
            self.cache.keys[layer].unflatten(0, pages),
            self.cache.values[layer].unflatten(0, pages),
            self._query_bounds,
            self._key_bounds,
            self._largest,
            self._longest,
            scale=scoring.scale,
            window_size=self._window(scoring),
            enable_gqa=query.shape[1] != key.shape[1],
            seqused_k=self._lengths,
            block_table=self._table,
            # Left to choose, the kernel splits long contexts, and with pages it then writes every sequence's
            # output over the first one's (pytorch issue 194167).
            num_splits=1,
        )
        return mixed if isinstance(mixed, Tensor) else mixed[0]


class GroupedVarlenAttention(VarlenAttention):
    """Decodes on FlashAttention's grouped-query path, which reads a key once for all the heads that share it.

    The kernel takes that path only if every sequence has one token and the window is open on both sides. A
    sequence's last token has nothing to its right, so opening that side shows it nothing more.
    """

    name = "grouped varlen"

    def _window(self, scoring: Scoring) -> tuple[int, int]:
        if self._largest == 1 and scoring.window is None:
            return _UNBOUNDED, _UNBOUNDED
        return super()._window(scoring)


def _extents(chunks: Sequence[TokenChunk]) -> NDArray[np.int32]:
    """The contexts' lengths, the bounds of the chunks, and the bounds of the contexts, to upload as one."""
    lengths = [chunk.end for chunk in chunks]
    sizes = [chunk.size for chunk in chunks]
    return np.concatenate([lengths, np.cumsum([0, *sizes]), np.cumsum([0, *lengths])], dtype=np.int32)
