"""Matrix products in int8 that stay close to float32, made at load with no data from the user.

Rounding does harm where a few numbers are far larger than the rest. So a layer's input is smoothed, which
moves its large channels into the weights, and then rotated, which spreads what is left over a block. The
weights undo both. Each token is rounded on a scale of its own, so no item can coarsen its batch-mates.

Rows in a graph are shaped (1, tokens, width), and weights as in `nn.Linear`: (outputs, width).
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from busload.workers.engines.hardware.onnx_graph import Graph, open_session, run

# What a model reads at load, to show which channels run large. Those depend little on the text.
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
)
# Rotating a block of this many channels costs as many multiplications for each number.
BLOCK = 16

_WEIGHT_STEPS = 127
_INPUT_STEPS = 127
_INPUT_ZERO = np.uint8(128)
_TINY = 1e-12


@dataclass
class Inputs:
    """What a linear layer was given, channel by channel."""

    peaks: Tensor
    total: Tensor
    tokens: int

    @property
    def mean(self) -> Tensor:
        return self.total / self.tokens


@contextmanager
def observing(model: nn.Module) -> Iterator[dict[nn.Module, Inputs]]:
    """The inputs of each linear layer that runs inside the block. Run `SENTENCES` there, unpadded."""
    seen: dict[nn.Module, Inputs] = {}

    def note(layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        rows = given[0].detach().flatten(0, -2).float()
        old = seen.get(layer) or Inputs(torch.zeros(()), torch.zeros(()), 0)
        peaks = torch.maximum(old.peaks, rows.abs().amax(dim=0))
        seen[layer] = Inputs(peaks, old.total + rows.sum(dim=0), old.tokens + len(rows))

    hooks = [part.register_forward_pre_hook(note) for part in model.modules() if isinstance(part, nn.Linear)]
    try:
        yield seen
    finally:
        for hook in hooks:
            hook.remove()


def smoothing(peaks: Tensor, weight: Tensor) -> Tensor:
    """What to divide each channel of the input by, and to multiply its weights by, to make them as large."""
    return (_floored(peaks) / _floored(weight.detach().abs().amax(dim=0))).sqrt()


def rotated(values: Tensor, block: int = BLOCK) -> Tensor:
    """With each block of the last dimension rotated. Rotating both sides of a product leaves it as it was."""
    matrix = _hadamard(math.gcd(values.shape[-1], block))
    return (values.reshape(-1, len(matrix)) @ matrix).reshape(values.shape)


def add_rotation(graph: Graph, rows: str, width: int, block: int = BLOCK) -> str:
    """`rotated`, in a graph. It is not needed where the layer before can have its outputs rotated."""
    matrix = _hadamard(math.gcd(width, block))
    blocks = graph.add("Reshape", rows, [-1, len(matrix)])
    return graph.add("Reshape", graph.add("MatMul", blocks, matrix), [1, -1, width])


def add_product(graph: Graph, rows: str, weight: Tensor, bias: Tensor | None = None) -> str:
    """`rows @ weight.T + bias`, in int8. Both sides come already smoothed and rotated."""
    weight_step = _weight_peaks(weight).clamp(min=_TINY) / _WEIGHT_STEPS
    whole_weight = (weight.T / weight_step).round().to(torch.int8)
    peak = graph.add("Squeeze", graph.add("ReduceMax", graph.add("Abs", rows), [2]), [0, 2])
    step = graph.add("Max", graph.add("Div", peak, np.float32(_INPUT_STEPS)), np.float32(_TINY))
    zeros = graph.add("Expand", _INPUT_ZERO, graph.add("Shape", step))
    whole_rows = graph.add("QuantizeLinear", rows, step, zeros, axis=1)
    product = _add_whole_product(
        graph, whole_rows, whole_weight, graph.add("Unsqueeze", step, [1]), weight_step
    )
    return product if bias is None else graph.add("Add", product, bias)


def _weight_peaks(weight: Tensor) -> Tensor:
    """For each output, the largest number that has to fit in 8 bits.

    Without VNNI, x86 adds the products of each two neighbouring channels in 16 bits. That cannot overflow if
    their weights' sum fits in 8 bits too, which costs about half a bit.
    """
    peaks = weight.abs().amax(dim=1)
    if multiplies_exactly() or weight.shape[1] == 1:
        return peaks
    return peaks.maximum((weight[:, :-1:2] + weight[:, 1::2]).abs().amax(dim=1))


@cache
def multiplies_exactly() -> bool:
    """Whether this CPU gets products of the largest 8-bit numbers right, as with VNNI and on ARM."""
    width = 64
    weight = np.tile(np.array([127, -127], np.int8), (width, width // 2))
    graph = Graph()
    rows = graph.input("rows", np.uint8, [1, "tokens", width])
    product = _add_whole_product(graph, rows, weight, np.float32(1), np.ones(width, np.float32))
    session = open_session(graph.serialize(product), threads=1)
    exact = _INPUT_STEPS * weight.sum(axis=0)
    # One row, a few and many can each have a kernel of their own.
    found = (run(session, {rows: np.full((1, tokens, width), 255, np.uint8)})[0] for tokens in (1, 5, 64))
    return all((each == exact).all() for each in found)


def _add_whole_product(graph: Graph, rows: str, weight: Any, row_step: Any, weight_step: Any) -> str:
    return graph.add("com.microsoft.MatMulIntegerToFloat", rows, weight, row_step, weight_step, _INPUT_ZERO)


def _floored(peaks: Tensor) -> Tensor:
    """A channel that was all but silent on these few sentences may not be on other text."""
    return peaks.clamp(min=max(float(peaks.median()) / 4, _TINY))


def _hadamard(size: int) -> Tensor:
    """Orthogonal and symmetric, with every entry as large as any other. `size` is a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)
