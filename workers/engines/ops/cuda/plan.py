"""Where a step's rows lie, and how its attention is shared out among the GPU's multiprocessors.

A tile is a few neighbouring tokens of one segment. An item of work is a tile and one share of the keys that
it sees, and gets a program for each head of keys.
"""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from busload.workers.engines.ops.interface import AttentionSpec, Numbers, Segment
from busload.workers.engines.ops.reference import SlotCache

TILE = 64  # queries, each one head of one token: the height of a Hopper's matrix instruction

# An item's columns. The origin is where its segment begins in the block table, or with no cache in the rows.
COLUMNS = 8
ROW, TOKENS, POSITION, CONTEXT_START, CONTEXT_END, ORIGIN, SHARE, SHARES = range(COLUMNS)

_PROGRAMS_PER_MULTIPROCESSOR = 4  # two at a time, and as many again to even out their ends
# A share writes a result for each query, which is then read back. That must be little beside its keys.
_LEAST_KEYS = 64
_LEAST_KEYS_PER_QUERY = 16


class StepPlan(NamedTuple):
    """Its arrays are int64, and become tensors before a layer sees them. A graph pads them with zeros."""

    cache: SlotCache | None
    items: Any  # those of split tiles come first, and a tile's are neighbours
    positions: Any  # for each row
    slots: Any = None  # for each row, counted from 1, so that padding has none
    block_table: Any = None  # each segment's in turn


class Planner:
    """One plan serves every layer, so it must be told of them all first."""

    def __init__(self, device: torch.device) -> None:
        is_gpu = device.type == "cuda"
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 2
        self._programs = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors
        self._group = 1  # the most queries that share a key
        self._enough_items = 1  # to fill the GPU

    def add_layer(self, spec: AttentionSpec) -> None:
        self._group = max(self._group, spec.heads // spec.kv_heads)
        self._enough_items = max(self._enough_items, -(-self._programs // spec.kv_heads))

    @property
    def most_split_items(self) -> int:
        """Fewer than `_enough_items` tiles are split, and that adds fewer items than it too."""
        return 2 * self._enough_items

    def plan(self, segments: Sequence[Segment], cache: SlotCache | None) -> StepPlan:
        spans, table = _paged_spans(segments) if cache else (_whole_spans(segments), None)
        sizes = spans[:, TOKENS]
        ends = sizes.cumsum()
        rows = int(ends[-1])
        spans[:, ROW] = ends - sizes
        positions = np.arange(rows) + (spans[:, POSITION] - spans[:, ROW]).repeat(sizes)
        # Room for any step of as many rows and segments, so that one graph serves them all.
        room = len(spans) + (rows - len(spans)) // self._tile_tokens
        if cache is None or table is None:
            spans[:, ORIGIN] = spans[:, ROW]
            return StepPlan(None, _padded(self._tiles(spans), room), positions)
        blocks, offsets = np.divmod(positions, cache.block_size)
        slots = table[spans[:, ORIGIN].repeat(sizes) + blocks] * cache.block_size + offsets + 1
        items = self._split(self._tiles(spans) if rows > len(spans) else spans)
        return StepPlan(cache, _padded(items, room + self._enough_items), positions, slots, table)

    @property
    def _tile_tokens(self) -> int:
        return max(1, TILE // self._group)

    def _tiles(self, spans: Numbers) -> Numbers:
        size = self._tile_tokens
        tiles, numbers = _repeated(spans, (spans[:, TOKENS] + (size - 1)) // size)
        before = numbers * size
        tiles[:, ROW] += before
        tiles[:, POSITION] += before
        tiles[:, TOKENS] = np.minimum(tiles[:, TOKENS] - before, size)
        return tiles

    def _split(self, tiles: Numbers) -> Numbers:
        """Split each tile that has more than an even part of the step's keys. The longest begin first."""
        tokens = tiles[:, TOKENS]
        keys = np.minimum(tiles[:, POSITION] + tokens, tiles[:, CONTEXT_END]) - tiles[:, CONTEXT_START]
        keys = np.maximum(keys, 1)
        even = max(_LEAST_KEYS, -(-int(keys.sum()) // self._enough_items))
        share = np.maximum(tokens * (self._group * _LEAST_KEYS_PER_QUERY), even)
        tiles[:, SHARES] = shares = (keys - 1) // share + 1
        order = ((shares << 32) + keys).argsort()[::-1]
        items, numbers = _repeated(tiles.take(order, axis=0), shares[order])
        items[:, SHARE] = numbers
        return items


def _paged_spans(segments: Sequence[Segment]) -> tuple[Numbers, Numbers]:
    """Each segment as one item, and the block table."""
    table = array("q")
    fields: list[int] = []
    for positions, context, blocks in segments:
        fields += (len(positions), positions.start, context.start, context.stop, len(table))
        table.extend(blocks)
    spans = np.zeros((len(segments), COLUMNS), np.int64)
    spans[:, TOKENS:SHARE] = np.fromiter(fields, np.int64, len(fields)).reshape(len(segments), -1)
    return spans, np.frombuffer(table, np.int64)


def _whole_spans(segments: Sequence[Segment]) -> Numbers:
    spans = np.zeros((len(segments), COLUMNS), np.int64)
    lengths = np.fromiter([segment.positions.stop for segment in segments], np.int64, len(segments))
    spans[:, TOKENS] = spans[:, CONTEXT_END] = lengths
    spans[:, SHARES] = 1
    return spans


def _repeated(items: Numbers, counts: Numbers) -> tuple[Numbers, Numbers]:
    """So many copies of each, and each copy's number among them."""
    copies = items.repeat(counts, axis=0)
    return copies, np.arange(len(copies)) - (counts.cumsum() - counts).repeat(counts)


def _padded(items: Numbers, room: int) -> Numbers:
    padded = np.zeros((room, COLUMNS), np.int64)
    padded[: len(items)] = items
    return padded
