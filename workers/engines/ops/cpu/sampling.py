"""Each row's next token, in one call. `generation.sampling` defines the choice, in torch."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numba import types
from numpy.typing import NDArray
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

GROUP = 256  # tokens that race as one
NO_TOKEN = -1
GAMMA, MIXES = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # SplitMix64's

_MIXES = tuple((np.uint64(shift), np.uint64(factor)) for shift, factor in MIXES)


class _Batch(NamedTuple):
    scores: Pointer
    stride: int
    width: int
    settings: Pointer
    states: Pointer
    tokens: Pointer
    weights: Pointer  # room for a row, in whole groups


def choose(scores: Tensor, settings: NDArray[np.float32], states: NDArray[np.int64]) -> NDArray[np.int64]:
    """`settings` has each row's temperature (0 is greedy), top_k, top_p and min_p; `states` its generator."""
    rows, width = scores.shape
    settings, states = np.ascontiguousarray(settings, np.float32), np.ascontiguousarray(states, np.int64)
    if settings.shape != (rows, 4) or states.shape != (rows,):
        raise ValueError("each row needs its settings and a state")
    if scores.dtype != torch.float32 or scores.stride(1) != 1:
        scores = scores.float().contiguous()
    tokens, weights = np.empty(rows, np.int64), np.empty(width + GROUP, np.float32)
    addresses = (array.ctypes.data for array in (settings, states, tokens, weights))
    batch = struct.pack("7q", scores.data_ptr(), scores.stride(0), width, *addresses)
    compiled_choice()(batch, struct.pack("q", rows))
    return tokens


@functools.cache
def compiled_choice() -> Callable[[bytes, bytes], None]:
    batch = types.NamedTuple([FLOATS, types.int64, types.int64, FLOATS, WORDS, WORDS, FLOATS], _Batch)
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(entry_point(_choose, batch, types.int64))


@kernel
def _choose(batch: _Batch, rows: int) -> None:
    width, weights, padded = batch.width, batch.weights, round_up(batch.width, GROUP)
    for row in range(rows):
        scores, setting = batch.scores + row * batch.stride, batch.settings + 4 * row
        temperature, top_k, top_p, min_p = setting[0], setting[1], setting[2], setting[3]
        token = _argmax(scores, width)
        if temperature and token != NO_TOKEN:
            for at in range(0, padded, LANES):
                store(weights + at, exp((_scores_at(scores, width, at) - scores[token]) / temperature))
            least = _cutoff(weights, padded, top_k, True) if top_k < width else 0.0
            if top_p < 1:
                mass = max(top_p * _sum(weights, padded, least, False), 1.0)  # the best token weighs 1
                least = max(least, _cutoff(weights, padded, mass, False))
            least, state = max(least, min_p), batch.states[row]
            group = _race(weights, padded // GROUP, GROUP, least, state, GROUP)
            token = group * GROUP + _race(weights + group * GROUP, GROUP, 1, least, state, 0)
        batch.tokens[row] = token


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
def _race(weights: Pointer, runners: int, size: int, least: float, state: int, first: int) -> int:
    """Each runner is `size` weights, and takes the next random time, from the generator's `first`."""
    winner, best = 0, 0.0
    for runner in range(runners):
        weight = _sum(weights + runner * size, size, least, False)
        speed = weight / _exponential(np.uint64(state) + np.uint64(first + runner + 1) * np.uint64(GAMMA))
        if speed > best:
            winner, best = runner, speed
    return winner


@kernel
def _exponential(bits: np.uint64) -> float:
    for shift, factor in _MIXES:
        bits = (bits ^ bits >> shift) * factor
    bits ^= bits >> np.uint64(31)
    return -math.log(((bits >> np.uint64(12)) + 0.5) / 2**52)
