"""A layer's heads as the kernels see them, and the kernel that puts a step's keys and values in the cache."""

from typing import NamedTuple

from busload.workers.engines.ops.cpu.compiler import kernel
from busload.workers.engines.ops.cpu.native import Pointer
from busload.workers.engines.ops.cpu.pages import BLOCK_TABLE, FIRST_ROW, PAGE, PIECE_WORDS, POSITION, ROWS
from busload.workers.engines.ops.cpu.rows import inverse_rms
from busload.workers.engines.ops.cpu.simd import load_first, scatter, store_first
from busload.workers.engines.ops.cpu.target import LANES
from busload.workers.engines.ops.cpu.threads import Task


class Heads(NamedTuple):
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
def page_of(op: Heads, piece: Pointer, head: int, position: int) -> Pointer:
    """The keys of the block that a position is in. Its values follow them."""
    block = op.plan[piece[BLOCK_TABLE] + position // PAGE]
    return op.cache + (
        block * op.block_elements + op.layer_offset + head * PAGE * (op.key_size + op.value_size)
    )


@kernel
def store_keys(op: Heads, task: Task) -> None:
    group = op.heads // op.kv_heads
    for number in range(task.first_row, task.end_row):
        piece = op.plan + number * PIECE_WORDS
        for head in range(task.first_column, task.end_column):
            for nth in range(piece[ROWS]):
                row, position = op.rows + (piece[FIRST_ROW] + nth) * op.width, piece[POSITION] + nth
                key = row + (op.heads + head) * op.key_size
                value = row + (op.heads + op.kv_heads) * op.key_size + head * op.value_size
                for query in range(head * group, (head + 1) * group):
                    _rotate(op, row + query * op.key_size, 0, position)
                _rotate(op, key, op.key_size, position)
                page, slot = page_of(op, piece, head, position), position % PAGE
                for at in range(0, op.key_size, LANES):
                    left = op.key_size - at
                    scatter(page + at * PAGE + slot, PAGE, load_first(key + at, left), left)
                page += PAGE * op.key_size + slot * op.value_size
                for at in range(0, op.value_size, LANES):
                    store_first(page + at, load_first(value + at, op.value_size - at), op.value_size - at)


@kernel
def _rotate(op: Heads, head: Pointer, gain: int, position: int) -> None:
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
