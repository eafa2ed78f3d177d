"""Norming and rotating queries and keys, and storing keys and values, in one launch."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count", "query_programs", "key_programs"])
def rotate_and_store(
    rows: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,  # None if there is no cache, and the keys stay in their rows
    keys: tl.tensor,
    values: tl.tensor,
    rope: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    epsilon: tl.tensor,
    count: tl.tensor,  # of rows
    query_programs: tl.tensor,  # these come first, then those for the keys, and as many for the values
    key_programs: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PART: tl.constexpr,  # heads in a program, which may be of several rows
    HALF_BLOCK: tl.constexpr,  # half of the larger size, as a power of two
) -> None:
    program, lane, column = tl.program_id(0), tl.arange(0, PART), tl.arange(0, HALF_BLOCK)
    if program < query_programs:
        if HEADS > 0:
            number = program * PART + lane
            row, head = (number // HEADS).to(tl.int64), number % HEADS
            query, is_live = rows + row * STRIDE + head * KEY_SIZE, row < count
            _move(query, query, is_live, column, KEY_SIZE, query_gain, epsilon, rope, positions + row)
    else:
        number = (program - query_programs) % key_programs * PART + lane
        row, head = (number // KV_HEADS).to(tl.int64), number % KV_HEADS
        key, is_live = rows + row * STRIDE + (HEADS + head) * KEY_SIZE, row < count
        if slots is None:
            _move(key, key, is_live, column, KEY_SIZE, key_gain, epsilon, rope, positions + row)
        else:
            slot = tl.load(slots + row, is_live, 0) - 1
            place, is_live = slot * KV_HEADS + head, slot >= 0
            if program < query_programs + key_programs:
                target = keys + place * KEY_SIZE
                _move(key, target, is_live, column, KEY_SIZE, key_gain, epsilon, rope, positions + row)
            else:
                value = rows + row * STRIDE + ((HEADS + KV_HEADS) * KEY_SIZE + head * VALUE_SIZE)
                _move(value, values + place * VALUE_SIZE, is_live, column, VALUE_SIZE)


@triton.jit
def _move(
    source: tl.tensor,
    target: tl.tensor,
    is_live: tl.tensor,
    column: tl.tensor,
    SIZE: tl.constexpr,
    gain: tl.tensor = None,
    epsilon: tl.tensor = None,
    rope: tl.tensor = None,
    position: tl.tensor = None,
) -> None:
    """Some heads, each as the two halves that the rope turns into each other."""
    HALF: tl.constexpr = (SIZE + 1) // 2
    source, target = source[:, None] + column, target[:, None] + column
    in_first, in_second = is_live[:, None] & (column < HALF), is_live[:, None] & (column < SIZE - HALF)
    first = tl.load(source, in_first, 0.0).to(tl.float32)
    second = tl.load(source + HALF, in_second, 0.0).to(tl.float32)
    if rope is not None:  # read before the sums, so that the trips to memory overlap
        angles = rope + tl.load(position, is_live, 0)[:, None] * SIZE + column
        cos, sin = tl.load(angles, in_first, 0.0), tl.load(angles + HALF, in_first, 0.0)
    if gain is not None:
        first_gain = tl.load(gain + column, column < HALF, 0.0)
        second_gain = tl.load(gain + HALF + column, column < SIZE - HALF, 0.0)
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / SIZE + epsilon)
        first, second = first * factor * first_gain, second * factor * second_gain
    if rope is not None:
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.debug_barrier()  # it may be in place, and the compiler may have two threads read one number
    tl.store(target, first, in_first)
    tl.store(target + HALF, second, in_second)
