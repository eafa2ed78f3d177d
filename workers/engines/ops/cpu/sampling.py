"""Each row's next token, in one call. `ops.sampling` defines the choice, in torch."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from busload.workers.engines.ops.cpu.compiler import entry_point, kernel
from busload.workers.engines.ops.cpu.maths import exp
from busload.workers.engines.ops.cpu.memory import round_up
from busload.workers.engines.ops.cpu.native import FLOATS, WORDS, Pointer
from busload.workers.engines.ops.cpu.simd import (
    Vector,
    lane_numbers,
    largest,
    load,
    load_first,
    splat,
    store,
    total,
    where_less,
)
from busload.workers.engines.ops.cpu.target import LANES
from busload.workers.engines.ops.sampling import (
    BIAS,
    ENTRY,
    GAMMA,
    GROUP,
    MIXES,
    NO_TOKEN,
    TOKEN,
    USES,
    WORD,
    Batch,
    apply_masks,
)

_MIXES = tuple((np.uint64(shift), np.uint64(factor)) for shift, factor in MIXES)
_ROW_WORDS, _ENTRY_WORDS = len(WORD), len(ENTRY)
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _SEED, _POSITION = (
    WORD[name] for name in ("temperature", "top_k", "top_p", "min_p", "seed", "position")
)
_REPETITION, _PRESENCE, _FREQUENCY = (WORD[name] for name in ("repetition", "presence", "frequency"))
_SLOT, _ENTRIES, _PROMPTED, _GUESS, _GUESSES = (
    WORD[name] for name in ("slot", "entries", "prompted", "guess", "guesses")
)


class _Batch(NamedTuple):
    scores: Pointer
    width: int
    table: Pointer
    slot_words: int
    rows: Pointer
    tokens: Pointer
    weights: Pointer  # room for a row, in whole groups


def choose(logits: Tensor, batch: Batch) -> Tensor:
    (count, width), rows = logits.shape, np.ascontiguousarray(batch.rows)
    if logits.dtype != torch.float32 or not logits.is_contiguous():
        logits = logits.float().contiguous()
    apply_masks(logits, rows["mask"], batch.masks)
    tokens, weights = np.empty(count, np.int64), np.empty(width + GROUP, np.float32)
    addresses = (array.ctypes.data for array in (rows, tokens, weights))
    table = batch.table.data_ptr(), batch.table.stride(0)
    fields = struct.pack("7q", logits.data_ptr(), width, *table, *addresses)
    compiled_choice()(fields, struct.pack("q", count))
    return torch.from_numpy(tokens)


@functools.cache
def compiled_choice() -> Callable[[bytes, bytes], None]:
    batch = types.NamedTuple([FLOATS, types.int64, WORDS, types.int64, WORDS, WORDS, FLOATS], _Batch)
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(entry_point(_choose, batch, types.int64))


@kernel
def _choose(batch: _Batch, count: int) -> None:
    width, weights, padded = batch.width, batch.weights, round_up(batch.width, GROUP)
    for number in range(count):
        scores, row = batch.scores + number * width, batch.rows + number * _ROW_WORDS
        temperature, top_k, top_p = _single(row[_TEMPERATURE]), row[_TOP_K], _single(row[_TOP_P])
        _apply_table(scores, row, batch.table + row[_SLOT] * batch.slot_words)
        token = _argmax(scores, width)
        if temperature and token != NO_TOKEN:
            for at in range(0, padded, LANES):
                store(weights + at, exp((_scores_at(scores, width, at) - scores[token]) / temperature))
            least = _cutoff(weights, padded, top_k, True) if top_k < width else 0.0
            if top_p < 1:
                mass = max(top_p * _sum(weights, padded, least, False), 1.0)  # the best token weighs 1
                least = max(least, _cutoff(weights, padded, mass, False))
            least, groups = max(least, _single(row[_MIN_P])), padded // GROUP
            seed, first = row[_SEED], row[_POSITION] * (GROUP + groups)
            group = _race(weights, groups, GROUP, least, seed, first + GROUP)
            token = group * GROUP + _race(weights + group * GROUP, GROUP, 1, least, seed, first)
        batch.tokens[number] = token


@kernel
def _double(word: int) -> Any:
    return np.int64(word).view(np.float64)


@kernel
def _single(word: int) -> Any:
    return np.float32(_double(word))


@kernel
def _apply_table(scores: Pointer, row: Pointer, entries: Pointer) -> None:
    repetition = _single(row[_REPETITION])
    for column in range(row[_ENTRIES]):
        entry = entries + column * _ENTRY_WORDS
        token, uses = entry[TOKEN], entry[USES]
        for back in range(row[_GUESSES]):
            uses += token == row[_GUESS - back * _ROW_WORDS]
        score = scores[token] + _single(entry[BIAS])
        if uses or column < row[_PROMPTED]:
            score = score / repetition if score > 0 else score * repetition
        deduction = _double(row[_FREQUENCY]) * uses + _double(row[_PRESENCE]) * (uses > 0)
        scores[token] = score - np.float32(deduction)


@kernel
def _scores_at(scores: Pointer, width: int, at: int) -> Vector:
    if at + LANES <= width:
        return load(scores + at)
    return where_less(lane_numbers(), width - at, load_first(scores + at, width - at), -math.inf)


@kernel
def _argmax(scores: Pointer, width: int) -> int:
    """The first of the best, unless the row has a NaN, or a maximum that is not finite."""
    peaks, places, flaws = splat(-math.inf), splat(0.0), splat(0.0)
    for at in range(0, width, LANES):
        values = _scores_at(scores, width, at)
        places, peaks = where_less(peaks, values, at, places), where_less(peaks, values, values, peaks)
        flaws = where_less(values, math.inf, flaws, 1.0)
    peak = largest(peaks)
    if total(flaws) or peak == -math.inf:
        return NO_TOKEN
    return int(-largest(where_less(peaks, peak, -math.inf, (places + lane_numbers()) * -1.0)))


@kernel
def _sum(weights: Pointer, length: int, least: float, counts: bool) -> float:
    """Of the weights that are at least `least`; or how many they are."""
    sums = splat(0.0)
    for at in range(0, length, LANES):
        values = load_first(weights + at, length) if length < LANES else load(weights + at)
        sums += where_less(values, least, 0.0, splat(1.0) if counts else values)
    return float(total(sums))


@kernel
def _cutoff(weights: Pointer, length: int, amount: float, counts: bool) -> float:
    """The highest `least` that keeps so much. Bisection needs no sort, and each round is one quick pass."""
    low, high = 1e-38, 2.0
    while high > low * (1 + 1e-7):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if _sum(weights, length, middle, counts) >= amount else (low, middle)
    return low


@kernel
def _race(weights: Pointer, runners: int, size: int, least: float, seed: int, first: int) -> int:
    """Each runner is `size` weights, and takes the next random time, from the generator's `first`."""
    winner, best = 0, 0.0
    for runner in range(runners):
        weight = _sum(weights + runner * size, size, least, False)
        speed = weight / _exponential(np.uint64(seed) + np.uint64(first + runner + 1) * np.uint64(GAMMA))
        if speed > best:
            winner, best = runner, speed
    return winner


@kernel
def _exponential(bits: np.uint64) -> float:
    for shift, factor in _MIXES:
        bits = (bits ^ bits >> shift) * factor
    bits ^= bits >> np.uint64(31)
    return -math.log(((bits >> np.uint64(12)) + 0.5) / 2**52)
