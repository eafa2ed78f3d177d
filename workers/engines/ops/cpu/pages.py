"""The KV cache, and where a step's rows lie in it.

A block holds `PAGE` tokens: for each layer and head, a page of keys and then a page of values. Keys lie as
(size, token), so that two pages are a panel to multiply queries by. Values lie as (token, size).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from busload.workers.engines.ops.cpu.compiler import kernel
from busload.workers.engines.ops.cpu.memory import allocate, ceil_div
from busload.workers.engines.ops.cpu.native import Pointer
from busload.workers.engines.ops.cpu.program import Variable
from busload.workers.engines.ops.cpu.target import LANES, TALL
from busload.workers.engines.ops.interface import AttentionSpec, Segment

PAGE = LANES // 2


class Piece(NamedTuple):
    """Some rows of a segment, which one task takes. A plan's words are its pieces, and then their tables."""

    first_row: int
    rows: int
    position: int
    context_start: int
    context_end: int
    block_table: Pointer


_PIECE_WORDS, _PIECE_ROWS = len(Piece._fields), 4 * TALL


@kernel
def piece_of(plan: Pointer, number: int) -> Piece:
    words = plan + number * _PIECE_WORDS
    return Piece(words[0], words[1], words[2], words[3], words[4], plan + words[5])


class Layout(NamedTuple):
    dtype: torch.dtype
    layers: tuple[tuple[int, int, int], ...]  # the heads, key size and value size of each

    @classmethod
    def of(cls, dtype: torch.dtype, layers: Sequence[AttentionSpec]) -> "Layout":
        return cls(dtype, tuple((layer.kv_heads, layer.key_size, layer.value_size) for layer in layers))

    def elements(self, before: int | None = None) -> int:
        """In a block, or in its layers before one."""
        return PAGE * sum(heads * (keys + values) for heads, keys, values in self.layers[:before])


class PagedCache:
    def __init__(self, layout: Layout, blocks: int) -> None:
        self.layout, self.blocks = layout, blocks
        self.memory = allocate(blocks * layout.elements() * layout.dtype.itemsize).view(layout.dtype)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        blocks = self.memory.view(torch.uint8).view(self.blocks, -1).numpy()
        blocks[targets] = blocks[sources]


class PlanVariables(NamedTuple):
    """Stands for a `PagedPlan` while a program is recorded."""

    layout: Layout | None
    rows: Variable
    pieces: Variable
    words: Variable
    cache: Variable
    blocks: Variable
    last_position: Variable
    score_floats: Variable


class PagedPlan:
    """With no cache, the segments take consecutive blocks of a buffer that each layer uses in turn."""

    def __init__(self, segments: Sequence[Segment], cache: PagedCache | None) -> None:
        self.cache = cache
        pieces: list[int] = []
        tables: list[int] = []
        row = longest = last = 0
        first_table = _PIECE_WORDS * sum(ceil_div(len(each.positions), _PIECE_ROWS) for each in segments)
        for positions, context, blocks in segments:
            count = ceil_div(max(positions.stop, context.stop), PAGE)
            if any(span.start < 0 or span.step != 1 for span in (positions, context)) or not context:
                raise ValueError("a segment has a negative position, a gap, or nothing to attend to")
            if len(blocks) < count if cache else positions != context:
                raise ValueError("a segment has positions that no block holds")
            for start in positions[::_PIECE_ROWS]:
                rows = min(_PIECE_ROWS, positions.stop - start)
                pieces += row, rows, start, context.start, context.stop, first_table + len(tables)
                row += rows
            tables.extend(blocks[:count] if cache else range(len(tables), len(tables) + count))
            longest, last = max(longest, len(context)), max(last, positions.stop - 1)
        if cache and tables and not 0 <= min(tables) <= max(tables) < cache.blocks:
            raise IndexError("a block table names a block that is not in the cache")
        self._words = np.array(pieces + tables, np.int64)
        self.values = (  # of `PlanVariables`
            row,
            len(pieces) // _PIECE_WORDS,
            self._words.ctypes.data,
            cache.memory.data_ptr() if cache else 0,
            len(tables),
            last,
            TALL * (longest + 3 * LANES),
        )
