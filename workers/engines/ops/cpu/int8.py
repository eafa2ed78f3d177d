"""Matrix products in int8 that stay close to float32, made at load with no data from the user.

Rounding does harm where a few numbers are far larger than the rest. So a layer's input is smoothed, which
moves its large channels into the weights, and then rotated, which spreads what is left over a block. The
weights undo both. Each row is rounded on a scale of its own, so no item can coarsen its batch-mates.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from busload.workers.engines.hardware.cores import torch_threads
from busload.workers.engines.ops.cpu.compiler import kernel
from busload.workers.engines.ops.cpu.memory import round_up
from busload.workers.engines.ops.cpu.native import Pointer
from busload.workers.engines.ops.cpu.simd import (
    absolute,
    hadamard,
    largest,
    load,
    load_first,
    splat,
    store,
    total,
    where_less,
)
from busload.workers.engines.ops.cpu.target import AVX2, LANES, VNNI

# What a model reads at load, to show what its layers are given. That depends little on the text.
SENTENCES = (
    "The night bus to the harbour was twelve minutes late, so we walked home along the canal instead.",
    "How much flour do I need for two loaves, and can I leave the dough in the fridge overnight?",
    "Revenue rose 4.7% to $18.3 million in Q3 2019; the board (see p. 41) proposed no dividend.",
    "Glaciers carve U-shaped valleys because the ice grinds against their walls as well as their floors.",
    "I loved it!!! Best film I've seen all year, even if the ending made NO sense :)",
    "The tenant shall give written notice at least thirty days before the lease ends.",
    "Patients who took the lower dose reported fewer headaches, but their blood pressure did not fall.",
    '"Who left the gate open?" she asked. Nobody answered, and the goats were already in the orchard.',
    "cheap flights lisbon",
    "Dear Sam,\n\nThanks for the parcel. It came on Tuesday, and nothing was broken.\n\n- Jo",
    "Gestern hat es in den Bergen zum ersten Mal geschneit. Demain, nous irons au marché.",
    "Поезд опоздал на час. Το λιμάνι είναι κλειστό. وصل القطار متأخرا",
    "明日は雨が降るでしょう。我们下午三点在车站见。 버스가 늦어요 🚌",
    "while (n-- > 0) { total += prices[n] * 1.2; } // TODO: round_up()",
    "+ + + = = = 0 0 0 ... ... ...",
    "Ok",
)

BLOCK = 2 * LANES  # channels that are rotated together
_LARGEST = 127
_INPUT_ZERO = 128
# Without VNNI, x86 first adds each pair of products in 16 bits. Bounding the pair costs about half a bit.
_LARGEST_PAIR = 128 if AVX2 and not VNNI else 2 * _LARGEST
_MOST_COMPENSATED = 2**22  # weights; for a larger layer it would take too long
_PASSES = 32  # in which channels are rounded. Neighbours are the most alike, so they get different ones
# A few sentences show only part of what a layer will be given, so every direction gets this much weight too.
_DAMPING = 1.0
_TINY = 1e-12


class Scales(NamedTuple):
    smoothing: Pointer  # what to multiply each input by
    steps: Pointer  # of each output
    offsets: Pointer  # what the inputs' zero adds to each sum


def quantise(weight: Tensor, samples: Tensor | None) -> tuple[Tensor, Scales]:
    weight = weight.float()
    scales = torch.ones(weight.shape[1]) if samples is None else (_peaks(samples) / _peaks(weight)).sqrt()
    pairs = _paired(_rotated(weight * scales) / BLOCK)
    steps = torch.maximum(pairs.abs().amax((0, 1)) / _LARGEST, pairs.sum(1).abs().amax(0) / _LARGEST_PAIR)
    pairs /= steps.clamp(min=_TINY)
    if samples is None or weight.numel() > _MOST_COMPENSATED:
        whole = _nearest(pairs).flatten(0, 1).T
    else:
        whole = _compensated(pairs, _paired(_rotated(samples / scales))).flatten(0, 1).T
    return whole.to(torch.int8), Scales(1 / scales, steps, _INPUT_ZERO * whole.sum(1))


@kernel
def stage(source: Pointer, width: int, staged: Pointer, scales: Scales, rotated: Pointer) -> float:
    """Smooths, rotates and rounds a row. Returns its step, which is NaN if anything in the row is."""
    smoothing, peaks, sums = scales.smoothing, splat(0.0), splat(0.0)
    for at in range(0, width, BLOCK):
        middle, left, rest = at + LANES, width - at, width - at - LANES
        low = hadamard(load_first(source + at, left) * load_first(smoothing + at, left))
        high = hadamard(load_first(source + middle, rest) * load_first(smoothing + middle, rest))
        store(rotated + at, low + high)
        store(rotated + middle, low - high)
        size = absolute(low) + absolute(high)
        peaks, sums = where_less(peaks, size, size, peaks), sums + size
    step = max(largest(peaks), _TINY) / _LARGEST
    for at in range(0, round_up(width, BLOCK), LANES):
        store(staged + at, load(rotated + at) * (1 / step))
    return step + 0 * total(sums)


def _peaks(rows: Tensor) -> Tensor:
    """A channel that was silent on these sentences may not be on other text. After a ReLU, most are."""
    peaks = rows.abs().amax(dim=0).float()
    return peaks.clamp(min=float(peaks[peaks > 0].median()) / 4 if peaks.any() else 1.0)


def _rotated(rows: Tensor) -> Tensor:
    """By a Hadamard matrix, whose square is `BLOCK` times the identity."""
    butterfly = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    matrix = functools.reduce(torch.kron, [butterfly] * (BLOCK.bit_length() - 1))
    return (pad(rows, (0, -rows.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK)) @ matrix).flatten(1)


def _paired(rows: Tensor) -> Tensor:
    """From (rows, width) to (pairs, 2, rows)."""
    return rows.T.contiguous().unflatten(0, (-1, 2))


def _nearest(pairs: Tensor) -> Tensor:
    whole = pairs.round().clamp_(-_LARGEST, _LARGEST)
    first, second = whole.unbind(1)
    second.clamp_(-_LARGEST_PAIR - first, _LARGEST_PAIR - first)
    return whole


@torch_threads(1)  # at each of its many small operators, several would wait for one that has lost its core
def _compensated(exact: Tensor, samples: Tensor) -> Tensor:
    """The channels that are rounded later make up for the earlier ones' errors, as in GPTQ.

    The error on the samples is |Lᵀ errors|, with L lower triangular. So it is cancelled from the end.
    """
    passes = [torch.arange(first, len(exact), _PASSES) for first in range(min(_PASSES, len(exact)))]
    channels = samples[torch.cat(passes)].flatten(0, 1)
    moments = channels @ channels.T
    moments.diagonal().add_(_DAMPING * moments.diagonal().mean() + _TINY)
    lower = torch.linalg.cholesky(moments)
    whole = torch.empty_like(exact)
    errors = torch.empty(len(lower), exact.shape[2])
    end = len(lower)
    for pairs in reversed(passes):
        start = end - 2 * len(pairs)
        owed = lower[end:, start:end].T @ errors[end:]
        shift = torch.linalg.solve_triangular(lower[start:end, start:end].T, owed, upper=True)
        whole[pairs] = _nearest(exact[pairs] + shift.unflatten(0, (-1, 2)))
        errors[start:end] = (exact[pairs] - whole[pairs]).flatten(0, 1)
        end = start
    return whole
