"""Round a layer's weights to whole numbers, as finely as this CPU can multiply them."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from busload.workers.engines.hardware.onnx_graph import Graph, open_session, run


class Limits(NamedTuple):
    """The largest size of a weight, and of the sum of those for channels 0 and 1, for 2 and 3, and so on."""

    each: int
    pair: int


# With VNNI, and on ARM, products are added in 32 bits.
EIGHT_BITS = Limits(127, 254)
# Other x86 CPUs first add each pair of products in 16 bits. Bounding the pair costs about half a bit.
EIGHT_BITS_A_PAIR = Limits(127, 128)
# This cannot overflow 16 bits, whichever channels are paired.
SEVEN_BITS = Limits(63, 126)

# Channels are rounded in this many turns. Neighbours are the most alike, so they get different ones.
_TURNS = 32
# A few sentences show only part of what a layer will be given, so every direction gets this much weight too.
_DAMPING = 1.0
_TINY = 1e-12


@cache
def weight_limits() -> Limits:
    """The widest that ONNX Runtime's kernel for this CPU multiplies exactly."""
    return next(filter(_is_exact, (EIGHT_BITS, EIGHT_BITS_A_PAIR)), SEVEN_BITS)


def round_weights(weight: Tensor, samples: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Whole numbers shaped (width, outputs), and the step of each output.

    Given `samples` of the layer's input, the channels that are rounded later make up for the earlier ones'
    errors, as in GPTQ.
    """
    limits = weight_limits()
    pairs = _paired(weight.detach())
    steps = torch.maximum(pairs.abs().amax((0, 1)) / limits.each, pairs.sum(1).abs().amax(0) / limits.pair)
    exact = pairs / steps.clamp(min=_TINY)
    whole = _nearest(exact, limits) if samples is None else _compensated(exact, _paired(samples), limits)
    return whole.flatten(0, 1)[: weight.shape[1]].to(torch.int8), steps


def _paired(rows: Tensor) -> Tensor:
    """From (rows, width) to (pairs, 2, rows)."""
    return nn.functional.pad(rows, (0, rows.shape[1] % 2)).T.contiguous().view(-1, 2, len(rows))


def _nearest(pairs: Tensor, limits: Limits) -> Tensor:
    first, second = pairs.round().clamp(-limits.each, limits.each).unbind(1)
    return torch.stack([first, second.clamp(-limits.pair - first, limits.pair - first)], dim=1)


def _compensated(exact: Tensor, samples: Tensor, limits: Limits) -> Tensor:
    """The error on the samples is |Lᵀ errors|, with L lower triangular. So it is cancelled from the end."""
    turns = [torch.arange(turn, len(exact), _TURNS) for turn in range(min(_TURNS, len(exact)))]
    channels = samples[torch.cat(turns)].flatten(0, 1)
    moments = channels @ channels.T
    moments.diagonal().add_(_DAMPING * moments.diagonal().mean() + _TINY)
    lower = torch.linalg.cholesky(moments)
    whole = torch.empty_like(exact)
    errors = torch.empty(len(lower), exact.shape[2])
    end = len(lower)
    for turn in reversed(turns):
        start = end - 2 * len(turn)
        owed = lower[end:, start:end].T @ errors[end:]
        shift = torch.linalg.solve_triangular(lower[start:end, start:end].T, owed, upper=True)
        whole[turn] = _nearest(exact[turn] + shift.unflatten(0, (-1, 2)), limits)
        errors[start:end] = (exact[turn] - whole[turn]).flatten(0, 1)
        end = start
    return whole


def _is_exact(limits: Limits) -> bool:
    """Multiplies the largest inputs by weights at these limits, with either of a pair as the larger."""
    width = 64
    pairs = np.tile([limits.each, limits.pair - limits.each], (width, width // 2, 1))
    weight = np.random.default_rng(0).permuted(pairs, axis=2).reshape(width, width).T.astype(np.int8)
    weight[:, ::2] *= -1
    graph = Graph()
    rows = graph.input("rows", np.uint8, [1, "tokens", width])
    product = graph.add("com.microsoft.MatMulIntegerToFloat", rows, weight, np.float32(1), np.float32(1))
    session = open_session(graph.serialize(product), threads=1)
    # One row, a few and many can each have a kernel of their own.
    found = (run(session, {rows: np.full((1, tokens, width), 255, np.uint8)})[0] for tokens in (1, 5, 64))
    return all((each == 255 * weight.sum(axis=0)).all() for each in found)
