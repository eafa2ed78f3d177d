"""Attention over the paged cache, read in place. Prompts, decoding and encoders all take the same kernels."""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from busload.workers.engines.ops.cpu.compiler import kernel
from busload.workers.engines.ops.cpu.heads import Heads, page_of, store_keys
from busload.workers.engines.ops.cpu.maths import exp, tanh
from busload.workers.engines.ops.cpu.memory import round_up
from busload.workers.engines.ops.cpu.native import Pointer
from busload.workers.engines.ops.cpu.pages import PAGE, Layout, Piece, PlanVariables, piece_of
from busload.workers.engines.ops.cpu.panels import SHORT, short_tile, tall_tile
from busload.workers.engines.ops.cpu.program import Rows
from busload.workers.engines.ops.cpu.simd import (
    Tile,
    add_products,
    lane_numbers,
    largest,
    load,
    load_first,
    load_halves,
    prefetch,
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
_AHEAD = 6 * PAGE  # tokens whose keys or values are on their way from memory
# A thread's scratch holds a tile's softmax factors, its mixed values, its queries and then its scores.
_MIXED = LANES
_QUERIES = _MIXED + TALL * LANES


class CpuAttention:
    def __init__(self, spec: AttentionSpec) -> None:
        if spec.heads % spec.kv_heads or (spec.rope is not None and spec.rope.shape[1] != spec.key_size):
            raise ValueError("attention's heads or its rope do not fit its keys")
        sizes = spec.heads, spec.kv_heads, spec.key_size, spec.value_size
        behind = spec.window - 1 if spec.window else _UNBOUNDED
        op = Heads(*sizes, float(spec.scale), float(spec.cap or 0), behind, 0 if spec.causal else behind)
        if spec.rope is not None:
            op = op._replace(rope=spec.rope.float().contiguous())
        if spec.head_norms:
            gains = torch.stack([norm.gain.float().expand(spec.key_size) for norm in spec.head_norms])
            op = op._replace(gains=gains, epsilon=float(spec.head_norms[0].epsilon))
        if spec.bias is not None:  # a vector that lies wholly past either end is read from the padding
            bias = pad(spec.bias.float().expand(spec.heads, -1), (LANES, LANES), "replicate")
            op = op._replace(bias=bias.contiguous(), bias_width=bias.shape[1])
        if spec.sinks is not None:
            op = op._replace(sinks=spec.sinks.float().expand(spec.heads).contiguous())
        self._spec, self._op, self._uncached = spec, op, Layout.of(torch.float32, [spec])

    def store(self, rows: Rows, plan: PlanVariables) -> Rows:
        op, program = self._op, rows.program
        rows.require_shape(plan.rows, sum(self._spec.widths))
        if op.rope is not None:
            program.require_less(plan.last_position, len(op.rope), "a position is past the model's context")
        if not plan.layout:
            rows.pages = program.allocate(plan.blocks, self._uncached.elements())
        program.launch(store_keys, self._placed(rows, plan), plan.pieces, 1, op.kv_heads)
        return rows

    def attend(self, rows: Rows, plan: PlanVariables) -> Rows:
        op, program = self._placed(rows, plan), rows.program
        rows.require_shape(plan.rows, max(rows.width, self._spec.widths[0]))
        output = rows.like(op.heads * op.value_size)
        program.need_scratch(_QUERIES + TALL * round_up(op.key_size, LANES), plan.score_floats)
        program.launch(_attend, op._replace(output=output), plan.pieces, 1, op.kv_heads)
        return output

    def _placed(self, rows: Rows, plan: PlanVariables) -> Heads:
        """The kernels' arguments, with where these rows and their keys lie."""
        op, layer = self._op._replace(rows=rows, width=rows.width, plan=plan.words), self._spec.layer
        if (layout := plan.layout) and layer >= 0 and layout.layers[layer] == self._uncached.layers[0]:
            stride, offset = layout.elements(), layout.elements(before=layer)
            return op._replace(cache=plan.cache, block_stride=stride, layer_offset=offset)
        if layout or not rows.pages:
            raise ValueError("this layer's keys have no place in the cache")
        rows.pages.require_shape(plan.blocks, self._uncached.elements())
        return op._replace(cache=rows.pages, block_stride=rows.pages.width)


class _Queries(NamedTuple):
    """A tile of queries that share a head of keys. They are numbered through a piece, token by token."""

    piece: Piece
    head: int
    first: int
    size: int
    origin: int  # a whole vector, at which scores begin, so that a softmax adds the same lanes in any tile
    start: int  # the positions that any of them can see
    end: int
    scores: Pointer  # by position
    stride: int


@kernel
def _attend(op: Heads, task: Task) -> None:
    piece, group = piece_of(op.plan, task.first_row), op.heads // op.kv_heads
    scores = task.scratch + (_QUERIES + TALL * round_up(op.key_size, LANES))
    for head in range(task.first_column, task.end_column):
        for first in range(0, piece.rows * group, TALL):
            size = min(TALL, piece.rows * group - first)
            start = _visible(op, piece, first // group)[0]
            end = _visible(op, piece, (first + size - 1) // group)[1]
            origin = start - start % LANES
            stride = round_up(end - origin, LANES) | 16  # an odd number of cache lines
            queries = _Queries(piece, head, first, size, origin, start, end, scores + -origin, stride)
            _attend_tile(op, queries, task.scratch)


@kernel
def _attend_tile(op: Heads, queries: _Queries, scratch: Pointer) -> None:
    piece, size, origin, group = queries.piece, queries.size, queries.origin, op.heads // op.kv_heads
    scaled, mixed = scratch + _QUERIES, scratch + _MIXED
    for nth in range(size):
        token, head = _token_and_head(queries, nth, group)
        source = op.rows + (piece.first_row + token) * op.width + head * op.key_size
        for at in range(0, op.key_size, LANES):
            store(scaled + nth * op.key_size + at, load_first(source + at, op.key_size - at) * op.scale)

    if size > SHORT:
        _score(tall_tile(), op, queries, scaled)
    else:
        _score(short_tile(), op, queries, scaled)

    for nth in range(size):
        token, head = _token_and_head(queries, nth, group)
        scores, length = queries.scores + (nth * queries.stride + origin), queries.end - origin
        if op.cap or op.bias:
            _cap_and_bias(op, scores, length, head, origin - piece.position - token)
        start, end = _visible(op, piece, token)
        sink = op.sinks[head] if op.sinks else -math.inf
        scratch[nth] = _softmax(scores, length, start - origin, end - origin, sink)

    for at in range(0, op.value_size, LANES):
        if size > SHORT:
            store_tile(mixed, LANES, size, _mix(tall_tile(), op, queries, at))
        else:
            store_tile(mixed, LANES, size, _mix(short_tile(), op, queries, at))
        for nth in range(size):
            token, head = _token_and_head(queries, nth, group)
            output = op.output + ((piece.first_row + token) * op.heads + head) * op.value_size
            store_first(output + at, load(mixed + nth * LANES) * scratch[nth], op.value_size - at)


@kernel
def _token_and_head(queries: _Queries, nth: int, group: int) -> tuple[int, int]:
    token, member = divmod(queries.first + nth, group)
    return token, queries.head * group + member


@kernel
def _visible(op: Heads, piece: Piece, token: int) -> tuple[int, int]:
    start = min(max(piece.position + token - op.behind, piece.context_start), piece.context_end)
    return start, min(max(piece.position + token + op.ahead + 1, start), piece.context_end)


@kernel
def _page(op: Heads, queries: _Queries, position: int) -> Pointer:
    """Past the end it is the last page again, whose scores are then masked."""
    return page_of(op, queries.piece, queries.head, min(position, queries.end - 1))


@kernel
def _score(zeros: Tile, op: Heads, queries: _Queries, scaled: Pointer) -> None:
    for at in range(queries.origin, queries.end, LANES):
        low, high, tile = _page(op, queries, at), _page(op, queries, at + PAGE), zeros
        next_low, next_high = _page(op, queries, at + _AHEAD), _page(op, queries, at + _AHEAD + PAGE)
        for k in range(op.key_size):
            prefetch(next_low + k * PAGE)
            prefetch(next_high + k * PAGE)
            keys = load_halves(low + k * PAGE, high + k * PAGE)
            tile = add_products(tile, scaled, op.key_size, queries.size, k, keys)
        store_tile(queries.scores + at, queries.stride, queries.size, tile)


@kernel
def _cap_and_bias(op: Heads, scores: Pointer, length: int, head: int, first_distance: int) -> None:
    for at in range(0, length, LANES):
        values = load(scores + at)
        if op.cap:
            values = tanh(values / op.cap) * op.cap
        if op.bias:
            place = min(max(op.bias_width // 2 + first_distance + at, 0), op.bias_width - LANES)
            values += load(op.bias + head * op.bias_width + place)
        store(scores + at, values)


@kernel
def _softmax(scores: Pointer, length: int, start: int, end: int, sink: float) -> float:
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
    if sink > -math.inf:
        return 1 / (total(sums) + largest(exp(splat(sink - peak))))
    return 1 / total(sums)


@kernel
def _mix(tile: Tile, op: Heads, queries: _Queries, column: int) -> Tile:
    offset = PAGE * op.key_size + column
    for at in range(queries.start - queries.start % PAGE, queries.end, PAGE):
        page, next_page = _page(op, queries, at) + offset, _page(op, queries, at + _AHEAD) + offset
        for slot in range(max(queries.start - at, 0), min(queries.end - at, PAGE)):
            prefetch(next_page + slot * op.value_size)
            values = load(page + slot * op.value_size)
            tile = add_products(tile, queries.scores, queries.stride, queries.size, at + slot, values)
    return tile
