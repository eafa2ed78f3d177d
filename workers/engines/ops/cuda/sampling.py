"""Each row's next token, in one launch with a program for each row. `ops.sampling` defines the choice.

A program's time goes on passes over its row. A greedy row takes one, and any other three. Nothing is sorted:
`top_k` and `top_p` each search for the least weight that they keep. That takes one pass if they keep few
tokens, and about ten if they keep most.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from busload.workers.engines.hardware.devices import upload
from busload.workers.engines.ops import sampling
from busload.workers.engines.ops.sampling import WORD, Batch

_WARPS = 16
_LANES = tl.constexpr(4 * 32 * _WARPS)  # one load of 16 bytes for each thread
_DEPTH = tl.constexpr(4)  # loads in flight: a lone row has one multiprocessor, which waits on their latency
_TILE = tl.constexpr(_DEPTH.value * _LANES.value)
_THREADS = tl.constexpr(32 * _WARPS)
_PIVOTS = tl.constexpr(4)  # more would slow a pass by more than they save in passes
_ABOVE_ONE = tl.constexpr(0x3F800001)  # the bits of the next float32, which no weight reaches
_INFINITY = tl.constexpr(float("inf"))

# A kernel sees only those globals that are constexprs.
_GROUP, _GAMMA, _NO_TOKEN, _NO_MASK = map(
    tl.constexpr, (sampling.GROUP, sampling.GAMMA, sampling.NO_TOKEN, sampling.NO_MASK)
)
_SHIFT_1, _FACTOR_1, _SHIFT_2, _FACTOR_2 = (tl.constexpr(part) for mix in sampling.MIXES for part in mix)
_ROW_WORDS, _ENTRY_WORDS = tl.constexpr(len(WORD)), tl.constexpr(len(sampling.ENTRY))
_TOKEN, _USES, _BIAS = map(tl.constexpr, sampling.ENTRY)
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _SEED, _POSITION, _MASK = (
    tl.constexpr(WORD[name])
    for name in ("temperature", "top_k", "top_p", "min_p", "seed", "position", "mask")
)
_REPETITION, _PRESENCE, _FREQUENCY = (
    tl.constexpr(WORD[name]) for name in ("repetition", "presence", "frequency")
)
_SLOT, _ENTRIES, _PROMPTED, _GUESS, _GUESSES = (
    tl.constexpr(WORD[name]) for name in ("slot", "entries", "prompted", "guess", "guesses")
)


def choose(logits: Tensor, batch: Batch) -> Tensor:
    (count, width), device = logits.shape, logits.device
    rows = upload(batch.rows.view(np.int64), device)
    masks = upload(batch.masks, device) if len(batch.masks) else rows.new_empty(0, dtype=torch.uint8)
    tiles = -(-width // _TILE.value)
    scratch = logits.new_empty(count, (1 + tiles) * _TILE.value)
    tokens = rows.new_empty(count)
    sizes = width, batch.masks.shape[1], batch.table.shape[1]
    _choose[(count,)](
        logits.contiguous(), rows, masks, batch.table, scratch, tokens, *sizes, num_warps=_WARPS
    )
    return tokens


# One variant serves every model and every step. Only the scratch, which most passes read, is surely aligned.
@triton.jit(do_not_specialize=["logits", "rows", "masks", "table", "tokens", "width", "mask_bytes", "room"])
def _choose(
    logits: tl.tensor,
    rows: tl.tensor,
    masks: tl.tensor,
    table: tl.tensor,
    scratch: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    mask_bytes: tl.tensor,
    room: tl.tensor,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    logits += number * width
    row = rows + number * _ROW_WORDS
    _apply_table(logits, row, table + tl.load(row + _SLOT) * room * _ENTRY_WORDS)
    mask = tl.load(row + _MASK)
    if mask != _NO_MASK:
        _apply_mask(logits, width, masks + mask * mask_bytes, mask_bytes)
    peak, token = _argmax(logits, width)
    if tl.abs(peak) == _INFINITY:
        token = tl.full([], _NO_TOKEN, tl.int32)
    elif _load_float(row + _TEMPERATURE) != 0:
        token = _draw(logits, width, peak, row, scratch + number * (1 + tl.cdiv(width, _TILE)) * _TILE)
    tl.store(tokens + number, token)


@triton.jit
def _load_float(words: tl.tensor, mask: tl.tensor = None) -> tl.tensor:
    return tl.load(words, mask).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def _apply_table(logits: tl.tensor, row: tl.tensor, entries: tl.tensor) -> None:
    count, guesses = tl.load(row + _ENTRIES).to(tl.int32), tl.load(row + _GUESSES).to(tl.int32)
    for start in range(0, count, _LANES):
        columns = start + tl.arange(0, _LANES)
        entry, is_listed = entries + columns * _ENTRY_WORDS, columns < count
        tokens = tl.load(entry + _TOKEN, is_listed, other=0)
        uses = tl.load(entry + _USES, is_listed, other=0).to(tl.int32)
        for back in range(guesses):
            uses += (tokens == tl.load(row - back * _ROW_WORDS + _GUESS)).to(tl.int32)
        scores = tl.load(logits + tokens, is_listed) + _load_float(entry + _BIAS, is_listed)
        is_repeated = (uses > 0) | (columns < tl.load(row + _PROMPTED))
        factors = tl.where(is_repeated, _load_float(row + _REPETITION), 1.0)
        presence = tl.where(uses > 0, _load_float(row + _PRESENCE), 0.0)
        deductions = _load_float(row + _FREQUENCY) * uses + presence
        scores = tl.where(scores > 0, tl.div_rn(scores, factors), scores * factors)
        tl.store(logits + tokens, scores - deductions, is_listed)
    tl.debug_barrier()  # here and below: other threads read next what these have written


@triton.jit
def _apply_mask(logits: tl.tensor, width: tl.tensor, mask: tl.tensor, mask_bytes: tl.tensor) -> None:
    for start in range(0, width, _TILE):
        at = start + tl.arange(0, _TILE)
        bits = tl.load(mask + (at >> 3), at >> 3 < mask_bytes, other=0).to(tl.int32)
        scores = tl.load(logits + at, at < width)
        tl.store(logits + at, scores - _INFINITY, (at < width) & ((bits >> (at & 7)) & 1 == 0))
    tl.debug_barrier()


@triton.jit
def _argmax(logits: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The best score and its first token. A NaN counts as infinity."""
    lanes = tl.arange(0, _TILE)
    peaks, starts = tl.full([_TILE], -_INFINITY, tl.float32), tl.full([_TILE], 0, tl.int32)
    for start in range(0, width, _TILE):
        scores = tl.load(logits + start + lanes, lanes < width - start, other=-_INFINITY)
        scores = tl.where(scores < _INFINITY, scores, _INFINITY)
        starts = tl.where(scores > peaks, start, starts)
        peaks = tl.maximum(peaks, scores)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, starts + lanes, width))


@triton.jit
def _draw(
    logits: tl.tensor, width: tl.tensor, peak: tl.tensor, row: tl.tensor, scratch: tl.tensor
) -> tl.tensor:
    """The scratch holds a tile for summaries, and then the weights in whole tiles."""
    summary, weights, length = scratch, scratch + _TILE, tl.cdiv(width, _TILE) * _TILE
    _weigh(logits, width, peak, _load_float(row + _TEMPERATURE), weights, summary)
    top_k, top_p = tl.load(row + _TOP_K), _load_float(row + _TOP_P)
    least = tl.full([], 0, tl.float32)
    if top_k < width:
        least = _cutoff(weights, length, summary, least, top_k.to(tl.float32), True)
    if top_p < 1:
        mass = tl.maximum(top_p * _mass(weights, length, least), 1.0)  # the best token weighs 1
        least = _cutoff(weights, length, summary, least, mass, False)
    least = tl.maximum(least, _load_float(row + _MIN_P))

    _sum_groups(weights, length, least, summary)
    groups = tl.cdiv(width, _GROUP)
    seed, first = tl.load(row + _SEED), tl.load(row + _POSITION) * (_GROUP + groups)
    group = _race(summary, groups, 0.0, seed, first + _GROUP)
    return group * _GROUP + _race(weights + group * _GROUP, _GROUP, least, seed, first)


@triton.jit
def _weigh(
    logits: tl.tensor,
    width: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    weights: tl.tensor,
    heaviest: tl.tensor,
) -> None:
    """Write each token's weight, the best one's being 1, and the heaviest of each lane."""
    lanes, scale = tl.arange(0, _TILE), 1.4426950408889634 / temperature
    most = tl.full([_TILE], 0, tl.float32)
    for start in range(0, width, _TILE):
        scores = tl.load(logits + start + lanes, lanes < width - start, other=-_INFINITY)
        values = tl.exp2((scores - peak) * scale)
        tl.store(weights + start + lanes, values)
        most = tl.maximum(most, values)
    tl.store(heaviest + lanes, most)
    tl.debug_barrier()


@triton.jit
def _mass(weights: tl.tensor, length: tl.tensor, least: tl.tensor) -> tl.tensor:
    sums = tl.full([_TILE], 0, tl.float32)
    for start in range(0, length, _TILE):
        values = tl.load(weights + start + tl.arange(0, _TILE))
        sums += tl.where(values >= least, values, 0.0)
    return tl.sum(sums)


@triton.jit
def _cutoff(
    weights: tl.tensor,
    length: tl.tensor,
    heaviest: tl.tensor,
    least: tl.tensor,
    amount: tl.tensor,
    counts: tl.constexpr,
) -> tl.tensor:
    """The highest cutoff, from `least` up, that keeps `amount` of weight, or of tokens if it `counts`.

    The cutoff among the lanes' heaviest tokens is no higher, and is found in one tile. It is the very same
    unless two tokens that are kept share a lane, and then the first pass over the row only confirms it.
    """
    low = _search(heaviest, _TILE, least.to(tl.int32, bitcast=True), amount, counts)
    return _search(weights, length, low, amount, counts).to(tl.float32, bitcast=True)


@triton.jit
def _search(
    weights: tl.tensor, length: tl.tensor, low: tl.tensor, amount: tl.tensor, counts: tl.constexpr
) -> tl.tensor:
    """On the weights' bits, which are in the weights' order. The answer is at least `low`, and below `high`.

    A pass leaves a quarter of that range at most, so there are never more than 15. It also moves the bounds
    in to the nearest weights, which ends the search once a single value lies between them.
    """
    tile = tl.arange(0, _DEPTH)[None, :, None] * _LANES + tl.arange(0, _LANES)[None, None, :]
    high = tl.full([], _ABOVE_ONE, tl.int32)
    while high - low > 1:
        pivots = low + 1 + tl.arange(0, _PIVOTS) * tl.cdiv(high - low - 1, _PIVOTS)
        sums = tl.full([_PIVOTS, _LANES], 0, tl.float32)
        above, below = tl.full([1, _LANES], _ABOVE_ONE, tl.int32), tl.full([1, _LANES], 0, tl.int32)
        for start in range(0, length, _TILE):
            values = tl.load(weights + start + tile)
            bits = values.to(tl.int32, bitcast=True)
            sums += tl.sum(tl.where(bits >= pivots[:, None, None], 1.0 if counts else values, 0.0), 1)
            above = tl.minimum(above, tl.min(tl.where(bits > low, bits, _ABOVE_ONE), 1))
            below = tl.maximum(below, tl.max(tl.where(bits < high, bits, 0), 1))
        is_enough = tl.sum(sums, 1) >= amount
        low = tl.max(tl.where(is_enough, tl.maximum(pivots, tl.min(above)), low))
        high = tl.minimum(tl.min(tl.where(is_enough, high, pivots)), tl.max(below) + 1)
    return low


@triton.jit
def _sum_groups(weights: tl.tensor, length: tl.tensor, least: tl.tensor, sums: tl.tensor) -> None:
    """`sums` is one tile, which serves two million tokens."""
    groups = tl.arange(0, _TILE // _GROUP)
    tl.debug_barrier()  # the searches have finished with what this overwrites
    for start in range(0, length, _TILE):
        values = tl.load(weights + start + groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :])
        tl.store(sums + start // _GROUP + groups, tl.sum(tl.where(values >= least, values, 0.0), 1))
    tl.debug_barrier()


@triton.jit
def _race(
    weights: tl.tensor, count: tl.tensor, least: tl.tensor, seed: tl.tensor, first: tl.tensor
) -> tl.tensor:
    """The runner whose weight is greatest for its random time. They take the times from the `first` on."""
    lanes = tl.arange(0, _THREADS)
    bests, winners = tl.full([_THREADS], 0, tl.float64), lanes
    for start in range(0, count, _THREADS):
        runners = start + lanes
        values = tl.load(weights + runners, runners < count, other=0.0)
        speeds = tl.where(values >= least, values, 0.0) / _exponential(seed, first + runners + 1)
        winners = tl.where(speeds > bests, runners, winners)
        bests = tl.maximum(bests, speeds)
    return tl.min(tl.where(bests == tl.max(bests), winners, count))


@triton.jit
def _exponential(seed: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """In float64: a time that float32 rounded to zero would let the least likely runner win."""
    bits = seed.to(tl.uint64) + numbers.to(tl.uint64) * _GAMMA
    bits = (bits ^ (bits >> _SHIFT_1)) * _FACTOR_1
    bits = (bits ^ (bits >> _SHIFT_2)) * _FACTOR_2
    bits ^= bits >> 31
    return -tl.log(((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52)
