"""Norming and rotating queries and keys, and storing keys and values, in one launch."""

import triton
import triton.language as tl


@triton.jit
def rotate_and_store(
    rows,
    positions,
    slots,  # None if there is no cache, and the keys stay in their rows
    keys,
    values,
    rope,
    query_gain,
    key_gain,
    epsilon,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    QUERY_PARTS: tl.constexpr,  # a row has so many programs for its queries, then for its keys, then values
    KEY_PARTS: tl.constexpr,
    PART: tl.constexpr,  # heads in a program
    HALF_BLOCK: tl.constexpr,  # half of the larger size, as a power of two
):
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    queries = rows + row * STRIDE
    new_keys = queries + HEADS * KEY_SIZE
    if rope is not None:
        rope += tl.load(positions + row) * KEY_SIZE
    slot = 0 if slots is None else tl.load(slots + row) - 1
    if slot < 0:
        return
    head = tl.arange(0, PART)[:, None]
    if part < QUERY_PARTS:
        head += part * PART
        _move(queries, queries, head, rope, query_gain, epsilon, HEADS, KEY_SIZE, HALF_BLOCK)
    elif part < QUERY_PARTS + KEY_PARTS:
        head += (part - QUERY_PARTS) * PART
        target = new_keys if slots is None else keys + slot * (KV_HEADS * KEY_SIZE)
        _move(new_keys, target, head, rope, key_gain, epsilon, KV_HEADS, KEY_SIZE, HALF_BLOCK)
    elif slots is not None:
        head += (part - QUERY_PARTS - KEY_PARTS) * PART
        new_values, target = new_keys + KV_HEADS * KEY_SIZE, values + slot * (KV_HEADS * VALUE_SIZE)
        _move(new_values, target, head, None, None, epsilon, KV_HEADS, VALUE_SIZE, HALF_BLOCK)


@triton.jit
def _move(
    source,
    target,
    head,
    angles,
    gain,
    epsilon,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
):
    """Some heads of one token, as the two halves that the rope turns into each other."""
    HALF: tl.constexpr = (SIZE + 1) // 2
    column = tl.arange(0, HALF_BLOCK)[None, :]
    in_first, in_second = column < HALF, column < SIZE - HALF
    at, is_head = head * SIZE + column, head < HEADS
    first = tl.load(source + at, is_head & in_first, 0.0).to(tl.float32)
    second = tl.load(source + HALF + at, is_head & in_second, 0.0).to(tl.float32)
    if gain is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / SIZE + epsilon)
        first *= factor * tl.load(gain + column, in_first, 0.0)
        second *= factor * tl.load(gain + HALF + column, in_second, 0.0)
    if angles is not None:
        cos, sin = tl.load(angles + column, in_first, 0.0), tl.load(angles + HALF + column, in_first, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.debug_barrier()  # in place, and the compiler may have two threads read the same number
    tl.store(target + at, first, is_head & in_first)
    tl.store(target + HALF + at, second, is_head & in_second)
