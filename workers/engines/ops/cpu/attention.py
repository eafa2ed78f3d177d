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
from busload.workers.engines.ops.cpu.pages import (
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
        program.launch(store_keys, self._arguments(rows, plan, None), plan.pieces, 1, spec.kv_heads)
        return rows

    def attend(self, rows: Rows, plan: PlanVariables) -> Rows:
        spec, program = self._spec, rows.program
        rows.require_shape(plan.rows, max(rows.width, spec.widths[0]))
        if rows.pages:
            rows.pages.require_shape(plan.blocks, Layout.of(torch.float32, [spec]).elements())
        output = rows.like(spec.heads * spec.value_size)
        program.need_scratch(_QUERIES + TALL * round_up(spec.key_size, LANES), plan.score_floats)
        program.launch(attend, self._arguments(rows, plan, output), plan.pieces, 1, spec.kv_heads)
        return output

    def _arguments(self, rows: Rows, plan: PlanVariables, output: Rows | None) -> Heads:
        spec = self._spec
        alone = Layout.of(torch.float32, [spec])
        layout, layer, cache = (
            (plan.layout, spec.layer, plan.cache) if plan.layout else (alone, 0, rows.pages)
        )
        if cache is None or layer < 0 or layout.layers[layer] != alone.layers[0]:
            raise ValueError("this layer's keys have no place in the cache")
        behind = spec.window - 1 if spec.window else _UNBOUNDED
        return Heads(
            rows, rows.width, output, plan.words, cache, layout.elements(), layout.elements(before=layer),
            spec.heads, spec.kv_heads, spec.key_size, spec.value_size,
            self._rope, self._gains, float(spec.head_norms[0].epsilon if spec.head_norms else 0),
            float(spec.scale), behind, 0 if spec.causal else behind, float(spec.cap or 0),
            self._bias, 0 if self._bias is None else self._bias.shape[1],
        )  # fmt: skip


class _Queries(NamedTuple):
    """A tile of queries that share a head of keys. They are numbered through a piece, token by token."""

    piece: Pointer
    head: int
    first: int
    size: int
    start: int  # the positions that any of them can see
    end: int
    scores: Pointer  # by position
    stride: int


@kernel
def attend(op: Heads, task: Task) -> None:
    group, scaled = op.heads // op.kv_heads, task.scratch + _QUERIES
    scores = scaled + TALL * round_up(op.key_size, LANES)
    for number in range(task.first_row, task.end_row):
        piece = op.plan + number * PIECE_WORDS
        for head in range(task.first_column, task.end_column):
            for first in range(0, piece[ROWS] * group, TALL):
                size = min(TALL, piece[ROWS] * group - first)
                start = _visible(op, piece, first // group)[0]
                end = _visible(op, piece, (first + size - 1) // group)[1]
                # Scores begin at a whole vector, so that a softmax adds the same lanes in any tile.
                origin = start - start % LANES
                stride = round_up(end - origin, LANES) | 16
                queries = _Queries(piece, head, first, size, start, end, scores + -origin, stride)
                _attend_tile(op, queries, task.scratch)


@kernel
def _attend_tile(op: Heads, queries: _Queries, scratch: Pointer) -> None:
    piece, size, group = queries.piece, queries.size, op.heads // op.kv_heads
    scaled, mixed, origin = scratch + _QUERIES, scratch + _MIXED, queries.start - queries.start % LANES
    for nth in range(size):
        token, head = _whose(queries, nth, group)
        source = op.rows + (piece[FIRST_ROW] + token) * op.width + head * op.key_size
        for at in range(0, op.key_size, LANES):
            store(scaled + nth * op.key_size + at, load_first(source + at, op.key_size - at) * op.scale)

    if size > SHORT:
        _score(tall_tile(), op, queries, scaled)
    else:
        _score(short_tile(), op, queries, scaled)

    for nth in range(size):
        token, head = _whose(queries, nth, group)
        scores, length = queries.scores + (nth * queries.stride + origin), queries.end - origin
        if op.cap or op.bias:
            _adjust(op, scores, length, head, origin - piece[POSITION] - token)
        start, end = _visible(op, piece, token)
        scratch[nth] = _softmax(scores, length, start - origin, end - origin)

    for at in range(0, op.value_size, LANES):
        if size > SHORT:
            store_tile(mixed, LANES, size, _mix(tall_tile(), op, queries, at))
        else:
            store_tile(mixed, LANES, size, _mix(short_tile(), op, queries, at))
        for nth in range(size):
            token, head = _whose(queries, nth, group)
            output = op.output + ((piece[FIRST_ROW] + token) * op.heads + head) * op.value_size
            store_first(output + at, load(mixed + nth * LANES) * scratch[nth], op.value_size - at)


@kernel
def _whose(queries: _Queries, nth: int, group: int) -> tuple[int, int]:
    """A query's token in the piece, and its head."""
    token, member = divmod(queries.first + nth, group)
    return token, queries.head * group + member


@kernel
def _visible(op: Heads, piece: Pointer, token: int) -> tuple[int, int]:
    start = min(max(piece[POSITION] + token - op.behind, piece[CONTEXT_START]), piece[CONTEXT_END])
    return start, min(max(piece[POSITION] + token + op.ahead + 1, start), piece[CONTEXT_END])


@kernel
def _keys(op: Heads, queries: _Queries, position: int) -> Pointer:
    """Past the end it is the last page again, whose scores are then masked."""
    return page_of(op, queries.piece, queries.head, min(position, queries.end - 1))


@kernel
def _score(zeros: Tile, op: Heads, queries: _Queries, scaled: Pointer) -> None:
    for at in range(queries.start - queries.start % LANES, queries.end, LANES):
        low, high, tile = _keys(op, queries, at), _keys(op, queries, at + PAGE), zeros
        next_low, next_high = _keys(op, queries, at + _AHEAD), _keys(op, queries, at + _AHEAD + PAGE)
        for k in range(op.key_size):
            prefetch(next_low + k * PAGE)
            prefetch(next_high + k * PAGE)
            keys = load_halves(low + k * PAGE, high + k * PAGE)
            tile = add_products(tile, scaled, op.key_size, queries.size, k, keys)
        store_tile(queries.scores + at, queries.stride, queries.size, tile)


@kernel
def _adjust(op: Heads, scores: Pointer, length: int, head: int, first_distance: int) -> None:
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
def _mix(tile: Tile, op: Heads, queries: _Queries, column: int) -> Tile:
    offset = PAGE * op.key_size + column
    for at in range(queries.start - queries.start % PAGE, queries.end, PAGE):
        page, next_page = _keys(op, queries, at) + offset, _keys(op, queries, at + _AHEAD) + offset
        for slot in range(max(queries.start - at, 0), min(queries.end - at, PAGE)):
            prefetch(next_page + slot * op.value_size)
            values = load(page + slot * op.value_size)
            tile = add_products(tile, queries.scores, queries.stride, queries.size, at + slot, values)
    return tile
