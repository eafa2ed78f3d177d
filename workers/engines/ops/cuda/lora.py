"""What a linear layer's adapters add to its sums: one launch shrinks rows to the ranks, and one expands them.

A program takes a tile of rows, and the tile's adapters one after another. Each product is stored only in its
adapter's rows, so no overflow reaches another's. In a small step, a tile's adapters are dealt out by number
to several programs, its lanes.
"""

from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from busload.workers.engines.ops import interface
from busload.workers.engines.ops.interface import LinearSpec, LowRank

NO_ADAPTER = tl.constexpr(interface.NO_ADAPTER)
# The sides of the tiles.
ROWS = tl.constexpr(32)
INPUTS = tl.constexpr(128)
OUTPUTS = tl.constexpr(128)
RANKS = tl.constexpr(32)

# Until there are programs for about this many multiprocessors, they split the inputs between them.
_MULTIPROCESSORS = 128
_MOST_SPLITS = 8
_MOST_PROGRAMS_IN_LANES = 2048  # a lane with no adapter costs little, but not nothing


class TritonAdapters:
    def __init__(self, spec: LinearSpec) -> None:
        nothing = LowRank(spec.weight[:0], spec.weight.T[:0])
        adapters = [adapter or nothing for adapter in spec.adapters]
        for down, up in adapters:
            if (up.shape[1], down.shape[1], len(up)) != (*spec.weight.shape, len(down)):
                raise ValueError("an adapter does not fit its layer")
        ranks = [len(adapter.down) for adapter in adapters]
        self._rank_tiles = triton.cdiv(max(ranks), RANKS.value)
        # One adapter's ranks follow another's, with no padding.
        self._downs = torch.cat([adapter.down for adapter in adapters]).to(spec.weight).contiguous()
        self._ups = torch.cat([adapter.up for adapter in adapters]).to(spec.weight).contiguous()
        self._starts = torch.tensor([0, *accumulate(ranks)], device=spec.weight.device)
        self._spans = torch.stack([_spans(up) for up in self._ups.split(ranks)])

    def add_to(self, sums: Tensor, rows: Tensor, numbers: Tensor) -> None:
        (count, inputs), outputs = rows.shape, sums.shape[1]
        if len(numbers) != count:
            raise ValueError("a step's adapters do not fit its rows")
        if not count:
            return
        rows, numbers = rows.contiguous(), numbers.contiguous()
        wanted_splits = triton.cdiv(_MULTIPROCESSORS, triton.cdiv(count, ROWS.value))
        splits = min(wanted_splits, triton.cdiv(inputs, INPUTS.value), _MOST_SPLITS)
        low = rows.new_empty(self._rank_tiles, count, splits, RANKS.value, dtype=torch.float32)
        shared = numbers, self._starts, low, count, splits
        shrink = _shrink[self._grid(self._rank_tiles * splits, count)]
        shrink(*shared, rows, self._downs, inputs, num_warps=8, num_stages=4)
        expand = _expand[self._grid(self._spans.shape[1], count)]
        expand(*shared, self._spans, self._ups, sums, outputs, num_stages=1)

    def _grid(self, parts: int, count: int) -> tuple[int, int, int]:
        """The parts of a tile's work, the tiles, and the lanes."""
        tiles = triton.cdiv(count, ROWS.value)
        return parts, tiles, min(triton.cdiv(_MOST_PROGRAMS_IN_LANES, parts * tiles), len(self._spans), count)


def _spans(up: Tensor) -> Tensor:
    """The range of ranks that each tile of outputs needs. In joined layers, most have no part in it."""
    tiles = triton.cdiv(up.shape[1], OUTPUTS.value)
    padded = functional.pad(up != 0, (0, tiles * OUTPUTS.value - up.shape[1]))
    is_used = padded.view(len(up), tiles, OUTPUTS.value).any(dim=2)
    unused_before, unused_after = ((used.cumsum(0) == 0).sum(0) for used in (is_used, is_used.flip(0)))
    return torch.stack([unused_before, len(up) - unused_after], dim=1).int()


@triton.jit
def _rows_of_lane(numbers: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The tile's rows, and the adapter of each that is this program's to compute."""
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    number = tl.load(numbers + row, row < count, other=NO_ADAPTER).to(tl.int32)
    return row, tl.where(number % tl.num_programs(2) == tl.program_id(2), number, NO_ADAPTER)


@triton.jit
def _first_split(
    low: tl.tensor, rank_tile: tl.tensor, row: tl.tensor, count: tl.tensor, splits: tl.tensor
) -> tl.tensor:
    return low + (rank_tile * count + row[:, None]) * splits * RANKS + tl.arange(0, RANKS)[None, :]


@triton.jit(do_not_specialize=["numbers", "count", "splits"])
def _shrink(
    numbers: tl.tensor,
    starts: tl.tensor,
    low: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    downs: tl.tensor,
    inputs: tl.tensor,
) -> None:
    """Puts each split's part of `rows @ down.T` in `low`."""
    rank_tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    rank = rank_tile * RANKS + tl.arange(0, RANKS)[:, None]
    row, waiting = _rows_of_lane(numbers, count)
    number = tl.max(waiting)
    while number != NO_ADAPTER:
        is_own = (waiting == number)[:, None]
        start, end = tl.load(starts + number), tl.load(starts + number + 1)
        if start + rank_tile * RANKS < end:
            total = tl.zeros((ROWS, RANKS), tl.float32)
            for first in range(split * INPUTS, inputs, splits * INPUTS):
                column = first + tl.arange(0, INPUTS)[None, :]
                x = tl.load(rows + row[:, None] * inputs + column, is_own & (column < inputs), other=0)
                is_weight = (start + rank < end) & (column < inputs)
                down = tl.load(downs + (start + rank) * inputs + column, is_weight, other=0)
                total = tl.dot(x, tl.trans(down), total, input_precision="ieee")
            tl.store(_first_split(low, rank_tile, row, count, splits) + split * RANKS, total, is_own)
        waiting = tl.where(waiting == number, NO_ADAPTER, waiting)
        number = tl.max(waiting)


@triton.jit(do_not_specialize=["numbers", "count", "splits"])
def _expand(
    numbers: tl.tensor,
    starts: tl.tensor,
    low: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    spans: tl.tensor,
    ups: tl.tensor,
    sums: tl.tensor,
    outputs: tl.tensor,
) -> None:
    """Sums the splits in `low`, always in the same order, and adds their product with `up` to `sums`."""
    column = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    row, waiting = _rows_of_lane(numbers, count)
    number = tl.max(waiting)
    while number != NO_ADAPTER:
        is_own = (waiting == number)[:, None]
        span = spans + 2 * (number * tl.num_programs(0) + tl.program_id(0))
        start, begin, end = tl.load(starts + number), tl.load(span), tl.load(span + 1)
        at, is_changed = row[:, None] * outputs + column, is_own & (column < outputs) & (begin < end)
        before = tl.load(sums + at, is_changed)  # on its way while the product is made
        total = tl.zeros((ROWS, OUTPUTS), tl.float32)
        for rank_tile in range(begin // RANKS, tl.cdiv(end, RANKS)):
            rank = rank_tile * RANKS + tl.arange(0, RANKS)[:, None]
            is_weight = (begin <= rank) & (rank < end) & (column < outputs)
            up = tl.load(ups + (start + rank) * outputs + column, is_weight, other=0)
            parts, x = _first_split(low, rank_tile, row, count, splits), tl.zeros((ROWS, RANKS), tl.float32)
            for split in tl.range(splits, num_stages=5):
                x += tl.load(parts + split * RANKS, is_own, other=0)
            total = tl.dot(x.to(up.dtype), up, total, input_precision="ieee")
        tl.store(sums + at, before.to(tl.float32) + total, is_changed)
        waiting = tl.where(waiting == number, NO_ADAPTER, waiting)
        number = tl.max(waiting)
