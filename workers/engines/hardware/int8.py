"""Matrix products in int8 that stay close to float32, made at load with no data from the user.

Rounding does harm where a few numbers are far larger than the rest. So a layer's input is smoothed, which
moves its large channels into the weights, and then rotated, which spreads what is left over a block. The
weights undo both. Each token is rounded on a scale of its own, so no item can coarsen its batch-mates.

Rows in a graph are shaped (1, tokens, width), and weights as in `nn.Linear`: (outputs, width).
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from busload.workers.engines.hardware.int8_weights import round_weights
from busload.workers.engines.hardware.onnx_graph import Graph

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
# Rotating a block of this many channels costs as many multiplications for each number.
BLOCK = 16

_INPUT_STEPS = 127
_INPUT_ZERO = np.uint8(128)
_TINY = 1e-12


class RoundedRows(NamedTuple):
    whole: str  # (1, tokens, width)
    steps: str  # (1, tokens, 1)
    factor: float = 1.0  # by which the steps are still to be multiplied


class Inputs(list[Tensor]):
    """What a linear layer was given, call by call."""

    @property
    def samples(self) -> Tensor:
        return torch.cat([given.flatten(0, -2) for given in self]).float()

    @property
    def peaks(self) -> Tensor:
        return self.samples.abs().amax(dim=0)


@contextmanager
def observing(model: nn.Module) -> Iterator[dict[nn.Module, Inputs]]:
    """The inputs of each linear layer that runs inside the block. Run `SENTENCES` there, unpadded."""
    seen: dict[nn.Module, Inputs] = {}

    def note(layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        seen.setdefault(layer, Inputs()).append(given[0].detach())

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


def add_rounding(graph: Graph, rows: str) -> RoundedRows:
    """Needed only where several products read the same rows."""
    peaks = graph.add("ReduceMax", graph.add("Abs", rows), [2])
    # A row of zeros has a step of zero. Whatever it is rounded to, its product is scaled by that.
    steps = graph.add("Div", peaks, np.float32(_INPUT_STEPS))
    flat = graph.add("Squeeze", steps, [0, 2])
    zeros = graph.add("Expand", _INPUT_ZERO, graph.add("Shape", flat))
    return RoundedRows(graph.add("QuantizeLinear", rows, flat, zeros, axis=1), steps)


def add_short_rounding(graph: Graph, rows: str) -> RoundedRows:
    """The same in four operators, but one more pass. It is faster for a few rows, or on several threads."""
    peaks = graph.add("ReduceMax", graph.add("Abs", rows), [2])
    step = np.float32(1 / _INPUT_STEPS)
    whole = graph.add("QuantizeLinear", graph.add("Div", rows, peaks), step, _INPUT_ZERO)
    return RoundedRows(whole, peaks, float(step))


def add_product(
    graph: Graph,
    rows: str | RoundedRows,
    weight: Tensor,
    bias: Tensor | None = None,
    samples: Tensor | None = None,
) -> str:
    """`rows @ weight.T + bias`, in int8. With `samples` of the rows, the weights are rounded to suit them.

    The rows, the weight and the samples all come already smoothed and rotated.
    """
    whole_rows, row_steps, factor = add_rounding(graph, rows) if isinstance(rows, str) else rows
    whole_weight, weight_steps = round_weights(weight, samples)
    steps = row_steps, weight_steps * factor
    product = graph.add("com.microsoft.MatMulIntegerToFloat", whole_rows, whole_weight, *steps, _INPUT_ZERO)
    return product if bias is None else graph.add("Add", product, bias)


def _floored(peaks: Tensor) -> Tensor:
    """A channel that was all but silent on these few sentences may not be on other text."""
    return peaks.clamp(min=max(float(peaks.median()) / 4, _TINY))


def _hadamard(size: int) -> Tensor:
    """Orthogonal and symmetric, with every entry as large as any other. `size` is a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)
