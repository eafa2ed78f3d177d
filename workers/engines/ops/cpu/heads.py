"""A layer's heads as the kernels see them, and the kernel that puts a step's keys and values in the cache."""

from typing import NamedTuple

from busload.workers.engines.ops.cpu.compiler import kernel
from busload.workers.engines.ops.cpu.native import Pointer
from busload.workers.engines.ops.cpu.pages import PAGE, Piece, piece_of
from busload.workers.engines.ops.cpu.rows import inverse_rms
from busload.workers.engines.ops.cpu.simd import load_first, scatter, store_first
from busload.workers.engines.ops.cpu.target import LANES
from busload.workers.engines.ops.cpu.threads import Task


class Heads(NamedTuple):
    """A call fills in the fields from `rows` on. A task is one piece of the plan, and some heads of keys."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    cap: float
    behind: int  # how far a token sees
    ahead: int
    rope: Pointer = None
    gains: Pointer = None
    epsilon: float = 0.0
    bias: Pointer = None
    bias_width: int = 0
    sinks: Pointer = None
    rows: Pointer = None
    width: int = 0
    output: Pointer = None
    plan: Pointer = None
    cache: Pointer = None
    block_stride: int = 0
    layer_offset: int = 0


@kernel
def page_of(op: Heads, piece: Piece, head: int, position: int) -> Pointer:
    """The keys of the block that a position is in. Its values follow them."""
    block = op.cache + piece.block_table[position // PAGE] * op.block_stride
    return block + (op.layer_offset + head * PAGE * (op.key_size + op.value_size))


@kernel
def store_keys(op: Heads, task: Task) -> None:
    piece, group = piece_of(op.plan, task.first_row), op.heads // op.kv_heads
    for head in range(task.first_column, task.end_column):
        for nth in range(piece.rows):
            row, position = op.rows + (piece.first_row + nth) * op.width, piece.position + nth
            key = row + (op.heads + head) * op.key_size
            value = row + (op.heads + op.kv_heads) * op.key_size + head * op.value_size
            for query in range(head * group, (head + 1) * group):
                _norm_and_rotate(op, row + query * op.key_size, 0, position)
            _norm_and_rotate(op, key, op.key_size, position)
            page, slot = page_of(op, piece, head, position), position % PAGE
            for at in range(0, op.key_size, LANES):
                left = op.key_size - at
                scatter(page + at * PAGE + slot, PAGE, load_first(key + at, left), left)
            page += PAGE * op.key_size + slot * op.value_size
            for at in range(0, op.value_size, LANES):
                store_first(page + at, load_first(value + at, op.value_size - at), op.value_size - at)


@kernel
def _norm_and_rotate(op: Heads, head: Pointer, gain: int, position: int) -> None:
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
