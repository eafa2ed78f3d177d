"""FlashAttention over a plan's items, and the merging of a split tile's shares.

Scores are kept in base 2, which is what the hardware raises.
"""

import math

import triton
import triton.language as tl

from busload.workers.engines.ops.cuda import plan

_COLUMNS = tl.constexpr(plan.COLUMNS)
_ROW, _TOKENS, _POSITION = map(tl.constexpr, (plan.ROW, plan.TOKENS, plan.POSITION))
_CONTEXT_START, _CONTEXT_END = map(tl.constexpr, (plan.CONTEXT_START, plan.CONTEXT_END))
_ORIGIN, _SHARE, _SHARES = map(tl.constexpr, (plan.ORIGIN, plan.SHARE, plan.SHARES))

_LOG2_E = tl.constexpr(math.log2(math.e))
# Every softmax begins with one score this low. It weighs nothing, and spares an empty share 0 / 0.
_FLOOR = tl.constexpr(-1e30)
_MERGED_AT_ONCE = tl.constexpr(32)  # shares


@triton.jit(do_not_specialize=["behind", "ahead", "reach"])
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    items: tl.tensor,
    block_table: tl.tensor,  # None if the keys and values are in the step's rows
    partials: tl.tensor,  # the outputs of a split tile's programs: (programs, TILE, VALUE_SIZE)
    log_weights: tl.tensor,
    bias: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    behind: tl.tensor,  # how many places a token sees on either side
    ahead: tl.tensor,
    reach: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,  # those two as powers of two
    VALUE_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,  # keys at a time
) -> None:
    program = tl.program_id(0)
    item, kv_head = items + program // KV_HEADS * _COLUMNS, program % KV_HEADS
    # All are asked for before any is used, so that they take one trip to memory.
    first_row, tokens = tl.load(item + _ROW), tl.load(item + _TOKENS).to(tl.int32)
    first_position, origin = tl.load(item + _POSITION).to(tl.int32), tl.load(item + _ORIGIN).to(tl.int32)
    context_start = tl.load(item + _CONTEXT_START).to(tl.int32)
    context_end = tl.load(item + _CONTEXT_END).to(tl.int32)
    share, shares = tl.load(item + _SHARE).to(tl.int32), tl.load(item + _SHARES).to(tl.int32)
    if tokens == 0:
        return

    # The keys that any of the tile's tokens sees, and of those this item's.
    last_position = first_position + tokens - 1
    start = tl.maximum(context_start, first_position - behind)
    end = tl.minimum(context_end, last_position + ahead + 1)
    length = (end - start + shares * STEP - 1) // (shares * STEP) * STEP
    start += share * length
    end = tl.minimum(end, start + length)

    lane, key_column, value_column = tl.arange(0, TILE), tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    token, head = lane // GROUP, kv_head * GROUP + lane % GROUP
    is_live, in_key, in_value = token < tokens, key_column < KEY_SIZE, value_column < VALUE_SIZE
    position = first_position + token
    query_at = queries + first_row * QUERY_STRIDE + (token * QUERY_STRIDE + head * KEY_SIZE)
    query = tl.load(query_at[:, None] + key_column, is_live[:, None] & in_key, 0.0)
    keys += kv_head * KEY_SIZE
    values += kv_head * VALUE_SIZE

    factor = scale * _LOG2_E
    peak = tl.full([TILE], _FLOOR, tl.float32)
    if sinks is not None:
        peak = tl.maximum(peak, tl.load(sinks + head, share == 0, _FLOOR) * _LOG2_E)
    total = tl.full([TILE], 1.0, tl.float32)
    mixed = tl.full([TILE, VALUE_BLOCK], 0.0, tl.float32)
    lowest, highest = position - behind, tl.minimum(position + ahead, end - 1)
    slot = _slots(block_table, origin, start + tl.arange(0, STEP), end, PAGE)
    for first in range(start, end, STEP):
        place = first + tl.arange(0, STEP)
        in_range = (place < end)[:, None]  # what lies beyond is not read: a weight of 0 would not hide a NaN
        at = slot.to(tl.int64)[:, None]
        key = tl.load(keys + at * KEY_STRIDE + key_column, in_range & in_key, 0.0)
        value = tl.load(values + at * VALUE_STRIDE + value_column, in_range & in_value, 0.0)
        # A step early, or the compiler spends one of its stages on the table, and then waits for every key.
        slot = _slots(block_table, origin, place + STEP, end, PAGE)

        scores = tl.dot(query, tl.trans(key))  # scaled last, in the instruction that takes off the peak
        if cap is not None:  # tanh
            scores = (1 - 2 / (tl.exp2(scores * (2 * factor / cap)) + 1)) * (cap / scale)
        if bias is not None:
            distance = tl.minimum(tl.maximum(place - position[:, None], -reach), reach)
            scores += tl.load(bias + ((head * (2 * reach + 1) + reach)[:, None] + distance)) * (1 / scale)
        if (first < last_position - behind) | (first + STEP > tl.minimum(first_position + ahead + 1, end)):
            scores = tl.where((place >= lowest[:, None]) & (place <= highest[:, None]), scores, -math.inf)

        new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
        weights, rescale = tl.exp2(scores * factor - new_peak[:, None]), tl.exp2(peak - new_peak)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * rescale[:, None])
        total, peak = total * rescale + tl.sum(weights, 1), new_peak
    mixed *= (1 / total)[:, None]

    is_wanted = is_live[:, None] & in_value
    if shares == 1:
        output_at = output + first_row * (KV_HEADS * GROUP * VALUE_SIZE)
        output_at += (token * (KV_HEADS * GROUP) + head) * VALUE_SIZE
        tl.store(output_at[:, None] + value_column, mixed, is_wanted)
    elif partials is not None:
        partial = program * TILE + lane
        tl.store(partials + (partial[:, None] * VALUE_SIZE + value_column), mixed, is_wanted)
        tl.store(log_weights + partial, peak + tl.log2(total), is_live)


@triton.jit
def _slots(
    block_table: tl.tensor, origin: tl.tensor, place: tl.tensor, end: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    if block_table is None:
        slots = origin + place
    else:
        page, offset = place.to(tl.uint32) // PAGE, place & (PAGE - 1)
        slots = tl.load(block_table + origin + page, place < end, 0).to(tl.int32) * PAGE + offset
    return slots


@triton.jit
def merge(
    output: tl.tensor,
    items: tl.tensor,
    partials: tl.tensor,
    log_weights: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program for each head and item. A tile's items take its tokens in turn."""
    head, number = tl.program_id(0), tl.program_id(1)
    item = items + number * _COLUMNS
    first_row, tokens = tl.load(item + _ROW), tl.load(item + _TOKENS).to(tl.int32)
    share, shares = tl.load(item + _SHARE).to(tl.int32), tl.load(item + _SHARES).to(tl.int32)
    if shares < 2:
        return
    column = tl.arange(0, VALUE_BLOCK)
    in_value = column < VALUE_SIZE
    for token in range(share, tokens, shares):
        peak, total = tl.full([], _FLOOR, tl.float32), tl.full([], 1.0, tl.float32)
        mixed = tl.full([VALUE_BLOCK], 0.0, tl.float32)
        for first in range(0, shares, _MERGED_AT_ONCE):
            other = first + tl.arange(0, _MERGED_AT_ONCE)
            program = (number - share + other) * KV_HEADS + head // GROUP
            partial, in_range = program * TILE + token * GROUP + head % GROUP, other < shares
            logs = tl.load(log_weights + partial, in_range, -math.inf)
            parts = tl.load(
                partials + (partial[:, None] * VALUE_SIZE + column), in_range[:, None] & in_value, 0.0
            )
            new_peak = tl.maximum(peak, tl.max(logs))
            weights, rescale = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
            mixed = mixed * rescale + tl.sum(parts * weights[:, None], 0)
            total, peak = total * rescale + tl.sum(weights), new_peak
        output_at = output + ((first_row + token) * (KV_HEADS * GROUP) + head) * VALUE_SIZE
        tl.store(output_at + column, mixed / total, in_value)
