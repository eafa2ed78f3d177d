"""Attention over the paged cache, read in place. Prompts, decoding and encoders all take the same kernels."""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from busload.workers.engines.ops.cpu.compiler import kernel
from busload.workers.engines.ops.cpu.maths import exp, tanh
from busload.workers.engines.ops.cpu.memory import round_up
from busload.workers.engines.ops.cpu.native import Pointer
from busload.workers.engines.ops.cpu.pages import (
    BLOCK_TABLE,
    CONTEXT_END,
    CONTEXT_START,
    FIRST_ROW,
    PAGE,
    PIECE_WORDS,
    POSITION,
    ROWS,
    Layout,
    PlanVariables,
)
from busload.workers.engines.ops.cpu.panels import SHORT, short_tile, tall_tile
from busload.workers.engines.ops.cpu.program import Rows
from busload.workers.engines.ops.cpu.rows import inverse_rms
from busload.workers.engines.ops.cpu.simd import (
    Tile,
    add_products,
    lane_numbers,
    largest,
    load,
    load_first,
    load_halves,
    prefetch,
    scatter,
    splat,
    store,
    store_first,
    store_tile,
    total,
    where_less,
)
from busload.workers.engines.ops.cpu.target import LANES, TALL
from busload.workers.engines.ops.cpu.threads import Task
from busload.workers.engines.ops.interface import AttentionSpec

_UNBOUNDED = 2**40
# A thread's scratch holds a tile's softmax factors, its mixed values, its queries and then its scores.
_MIXED = LANES
_QUERIES = _MIXED + TALL * LANES


class CpuAttention:
    def __init__(self, spec: AttentionSpec) -> None:
        if spec.heads % spec.kv_heads or (spec.rope is not None and spec.rope.shape[1] != spec.key_size):
            raise ValueError("attention's heads or its rope do not fit its keys")
        self._spec = spec
        self._rope = None if spec.rope is None else spec.rope.float().contiguous()
        self._gains = self._bias = None
        if spec.head_norms:
            self._gains = torch.stack([norm.gain.float().expand(spec.key_size) for norm in spec.head_norms])
        if spec.bias is not None:  # a vector that lies wholly past either end is read from the padding
            self._bias = pad(
                spec.bias.float().expand(spec.heads, -1), (LANES, LANES), "replicate"
            ).contiguous()

    def store(self, rows: Rows, plan: PlanVariables) -> Rows:
        spec, program = self._spec, rows.program
        rows.require_shape(plan.rows, sum(spec.widths))
        if self._rope is not None:
            program.require_less(
                plan.last_position, len(self._rope), "a position is past the model's context"
            )
        if not plan.layout:
            rows.pages = program.allocate(plan.blocks, Layout.of(torch.float32, [spec]).elements())
        program.launch(_store, self._arguments(rows, plan, None), plan.pieces, 1, spec.kv_heads)
        return rows

    def attend(self, rows: Rows, plan: PlanVariables) -> Rows:
        spec, program = self._spec, rows.program
        rows.require_shape(plan.rows, max(rows.width, spec.widths[0]))
        output = rows.like(spec.heads * spec.value_size)
        program.need_scratch(_QUERIES + TALL * round_up(spec.key_size, LANES), plan.score_floats)
        program.launch(_attend, self._arguments(rows, plan, output), plan.pieces, 1, spec.kv_heads)
        return output

    def _arguments(self, rows: Rows, plan: PlanVariables, output: Rows | None) -> "_Attention":
        spec = self._spec
        alone = Layout.of(torch.float32, [spec])
        layout, layer, cache = (
            (plan.layout, spec.layer, plan.cache) if plan.layout else (alone, 0, rows.pages)
        )
        if cache is None or layer < 0 or layout.layers[layer] != alone.layers[0]:
            raise ValueError("this layer's keys have no place in the cache")
        behind = spec.window - 1 if spec.window else _UNBOUNDED
        return _Attention(
            rows, rows.width, output, plan.words, cache, layout.elements(), layout.elements(before=layer),
            spec.heads, spec.kv_heads, spec.key_size, spec.value_size,
            self._rope, self._gains, float(spec.head_norms[0].epsilon if spec.head_norms else 0),
            float(spec.scale), behind, 0 if spec.causal else behind, float(spec.cap or 0),
            self._bias, 0 if self._bias is None else self._bias.shape[1],
        )  # fmt: skip


class _Attention(NamedTuple):
    """A task's rows are pieces of the plan, and its columns are heads of keys."""

    rows: Pointer
    width: int
    output: Pointer
    plan: Pointer
    cache: Pointer
    block_elements: int
    layer_offset: int
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    rope: Pointer
    gains: Pointer
    epsilon: float
    scale: float
    behind: int  # how far a token sees
    ahead: int
    cap: float
    bias: Pointer
    bias_width: int


@kernel
def _page(op: _Attention, piece: Pointer, head: int, position: int) -> Pointer:
    """The keys of the block that a position is in. Its values follow them."""
    block = op.plan[piece[BLOCK_TABLE] + position // PAGE]
    return op.cache + (
        block * op.block_elements + op.layer_offset + head * PAGE * (op.key_size + op.value_size)
    )


@kernel
def _store(op: _Attention, task: Task) -> None:
    group = op.heads // op.kv_heads
    for number in range(task.first_row, task.end_row):
        piece = op.plan + number * PIECE_WORDS
        for nth in range(piece[ROWS]):
            row, position = op.rows + (piece[FIRST_ROW] + nth) * op.width, piece[POSITION] + nth
            for head in range(task.first_column, task.end_column):
                key = row + (op.heads + head) * op.key_size
                value = row + (op.heads + op.kv_heads) * op.key_size + head * op.value_size
                for query in range(head * group, (head + 1) * group):
                    _rotate(op, row + query * op.key_size, 0, position)
                _rotate(op, key, op.key_size, position)
                page, slot = _page(op, piece, head, position), position % PAGE
                for at in range(0, op.key_size, LANES):
                    left = op.key_size - at
                    scatter(page + at * PAGE + slot, PAGE, load_first(key + at, left), left)
                page += PAGE * op.key_size + slot * op.value_size
                for at in range(0, op.value_size, LANES):
                    store_first(page + at, load_first(value + at, op.value_size - at), op.value_size - at)


@kernel
def _rotate(op: _Attention, head: Pointer, gain: int, position: int) -> None:
    """In place, after its norm."""
    size, half = op.key_size, op.key_size // 2
    if op.gains:
        factor = inverse_rms(head, size, op.epsilon)
        for at in range(0, size, LANES):
            normed = load_first(head + at, size - at) * factor * load_first(op.gains + gain + at, size - at)
            store_first(head + at, normed, size - at)
    if op.rope:
        for at in range(0, half, LANES):
            left, angles = half - at, op.rope + position * size + at
            cos, sin = load_first(angles, left), load_first(angles + half, left)
            first, second = load_first(head + at, left), load_first(head + half + at, left)
            store_first(head + at, first * cos - second * sin, left)
            store_first(head + half + at, second * cos + first * sin, left)


@kernel
def _attend(op: _Attention, task: Task) -> None:
    """The queries that share a head of keys are taken a tile at a time, token by token."""
    group = op.heads // op.kv_heads
    for number in range(task.first_row, task.end_row):
        piece = op.plan + number * PIECE_WORDS
        for head in range(task.first_column, task.end_column):
            for first in range(0, piece[ROWS] * group, TALL):
                _attend_tile(op, piece, head, first, min(TALL, piece[ROWS] * group - first), task.scratch)


@kernel
def _attend_tile(op: _Attention, piece: Pointer, head: int, first: int, count: int, scratch: Pointer) -> None:
    group = op.heads // op.kv_heads
    queries, mixed = scratch + _QUERIES, scratch + _MIXED
    scores = queries + TALL * -(-op.key_size // LANES) * LANES
    for nth in range(count):
        token, query = divmod(first + nth, group)
        source = op.rows + (piece[FIRST_ROW] + token) * op.width + (head * group + query) * op.key_size
        for at in range(0, op.key_size, LANES):
            store(queries + nth * op.key_size + at, load_first(source + at, op.key_size - at) * op.scale)

    # Scores begin at a whole vector's position, so that a softmax adds the same lanes in any tile.
    start = _visible(op, piece, piece[POSITION] + first // group)[0]
    end = _visible(op, piece, piece[POSITION] + (first + count - 1) // group)[1]
    origin = start - start % LANES
    length = -(-(end - origin) // LANES) * LANES
    stride = length + 16
    for at in range(origin, end, LANES):
        low, high = _page(op, piece, head, at), _page(op, piece, head, min(at + PAGE, end - 1))
        next_low = _page(op, piece, head, min(at + 2 * PAGE, end - 1))
        next_high = _page(op, piece, head, min(at + 3 * PAGE, end - 1))
        place, pair = scores + (at - origin), (low, high, next_low, next_high)
        if count > SHORT:
            store_tile(place, stride, count, _score(tall_tile(), queries, op.key_size, count, pair))
        else:
            store_tile(place, stride, count, _score(short_tile(), queries, op.key_size, count, pair))

    for nth in range(count):
        token, query = divmod(first + nth, group)
        position = piece[POSITION] + token
        own = scores + nth * stride
        if op.cap or op.bias:
            _adjust(op, own, length, head * group + query, origin - position)
        seen = _visible(op, piece, position)
        scratch[nth] = _softmax(own, length, seen[0] - origin, seen[1] - origin)

    for at in range(0, op.value_size, LANES):
        weights = scores + -origin
        if count > SHORT:
            store_tile(
                mixed,
                LANES,
                count,
                _mix(tall_tile(), op, piece, head, weights, stride, count, start, end, at),
            )
        else:
            store_tile(
                mixed,
                LANES,
                count,
                _mix(short_tile(), op, piece, head, weights, stride, count, start, end, at),
            )
        for nth in range(count):
            token, query = divmod(first + nth, group)
            output = (
                op.output + ((piece[FIRST_ROW] + token) * op.heads + head * group + query) * op.value_size
            )
            store_first(output + at, load(mixed + nth * LANES) * scratch[nth], op.value_size - at)


@kernel
def _visible(op: _Attention, piece: Pointer, position: int) -> tuple[int, int]:
    start = min(max(position - op.behind, piece[CONTEXT_START]), piece[CONTEXT_END])
    return start, min(max(position + op.ahead + 1, start), piece[CONTEXT_END])


@kernel
def _score(tile: Tile, queries: Pointer, size: int, count: int, pages: tuple[Pointer, ...]) -> Tile:
    low, high, next_low, next_high = pages
    for k in range(size):
        prefetch(next_low + k * PAGE)
        prefetch(next_high + k * PAGE)
        tile = add_products(tile, queries, size, count, k, load_halves(low + k * PAGE, high + k * PAGE))
    return tile


@kernel
def _adjust(op: _Attention, scores: Pointer, length: int, head: int, first_distance: int) -> None:
    for at in range(0, length, LANES):
        values = load(scores + at)
        if op.cap:
            values = tanh(values / op.cap) * op.cap
        if op.bias:
            place = min(max(op.bias_width // 2 + first_distance + at, 0), op.bias_width - LANES)
            values += load(op.bias + head * op.bias_width + place)
        store(scores + at, values)


@kernel
def _softmax(scores: Pointer, length: int, start: int, end: int) -> float:
    """In place, and zero outside `start:end`. Returns what they are still to be multiplied by."""
    peaks, sums = splat(-math.inf), splat(0.0)
    for at in range(0, length, LANES):
        values = load(scores + at)
        if at < start or at + LANES > end:
            lanes = lane_numbers()
            values = where_less(lanes, start - at, -math.inf, where_less(lanes, end - at, values, -math.inf))
            store(scores + at, values)
        peaks = where_less(peaks, values, values, peaks)
    peak = largest(peaks)
    for at in range(0, length, LANES):
        values = exp(load(scores + at) - peak)
        store(scores + at, values)
        sums += values
    return 1 / total(sums)


@kernel
def _mix(
    tile: Tile,
    op: _Attention,
    piece: Pointer,
    head: int,
    weights: Pointer,
    stride: int,
    count: int,
    start: int,
    end: int,
    column: int,
) -> Tile:
    offset = PAGE * op.key_size + column
    for at in range(start - start % PAGE, end, PAGE):
        values = _page(op, piece, head, at) + offset
        ahead = _page(op, piece, head, min(at + 2 * PAGE, end - 1)) + offset
        for slot in range(max(start - at, 0), min(end - at, PAGE)):
            prefetch(ahead + slot * op.value_size)
            tile = add_products(tile, weights, stride, count, at + slot, load(values + slot * op.value_size))
    return tile
