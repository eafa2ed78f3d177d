"""How an encoder's linear layers are written into a graph: in float32, or in int8."""

from typing import NamedTuple

import torch
from torch import Tensor

from busload.workers.engines.hardware import int8
from busload.workers.engines.hardware.onnx_graph import Graph


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    samples: Tensor  # of its input; float32 needs none

    def smoothed(self, scales: Tensor) -> "Linear":
        """The layer that gives the same answers from inputs that are divided by `scales`."""
        return Linear(self.weight * scales, self.bias, self.samples / scales)

    def rotated(self, block: int = int8.BLOCK) -> "Linear":
        """The layer that gives the same answers from rotated inputs."""
        return Linear(int8.rotated(self.weight, block), self.bias, int8.rotated(self.samples, block))


class Products:
    """In float32. Each method is for the layers that read one kind of input."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def folded(self, value: Linear, merge: Linear, heads: int) -> tuple[Linear, Linear]:
        """The layers on either side of attention, with less left to do between them.

        Attention only averages values, so their bias can be added after it.
        """
        assert value.bias is not None and merge.bias is not None
        bias = merge.bias + merge.weight @ value.bias
        return value._replace(bias=None), Linear(merge.weight, bias, merge.samples - value.bias)

    def after_norm(self, rows: str, *layers: Linear) -> list[str]:
        return [self._multiply(rows, layer) for layer in layers]

    def after_attention(self, rows: str, merge: Linear) -> str:
        return self._multiply(rows, merge)

    def after_gelu(self, rows: str, bias: Tensor, narrow: Linear) -> str:
        """The GELU of `rows + bias` is written here too."""
        return self._multiply(self._graph.add("com.microsoft.BiasGelu", rows, bias), narrow)

    def _multiply(self, rows: str, layer: Linear) -> str:
        product = self._graph.add("MatMul", rows, layer.weight.T)
        return product if layer.bias is None else self._graph.add("Add", product, layer.bias)


class Int8Products(Products):
    def folded(self, value: Linear, merge: Linear, heads: int) -> tuple[Linear, Linear]:
        """For the same reason, values can be smoothed and rotated before it, each within its head."""
        value, merge = super().folded(value, merge, heads)
        scales = _smoothing(merge)
        head = len(scales) // heads
        block = head & -head  # the largest power of two that divides it
        value = value._replace(weight=int8.rotated(value.weight.T / scales, block).T)
        return value, merge.smoothed(scales).rotated(block)

    def after_norm(self, rows: str, *layers: Linear) -> list[str]:
        # The norm cannot take the scales, since the residual reads it too.
        scales = _smoothing(*layers)
        turned = int8.add_rotation(self._graph, self._graph.add("Mul", rows, 1 / scales), len(scales))
        rounded = int8.add_rounding(self._graph, turned)
        return [self._multiply(rounded, layer.smoothed(scales).rotated()) for layer in layers]

    def after_gelu(self, rows: str, bias: Tensor, narrow: Linear) -> str:
        """Which of GELU's channels run large changes with each token, so smoothing would gain nothing."""
        # The tanh approximation is faster, and its error is lost in int8's own.
        active = self._graph.add("com.microsoft.FastGelu", rows, bias)
        return self._multiply(int8.add_rotation(self._graph, active, len(bias)), narrow.rotated())

    def _multiply(self, rows: str | int8.RoundedRows, layer: Linear) -> str:
        return int8.add_product(self._graph, rows, *layer)


def _smoothing(*layers: Linear) -> Tensor:
    """For layers that read the same input."""
    peaks = layers[0].samples.abs().amax(dim=0)
    return int8.smoothing(peaks, torch.cat([layer.weight for layer in layers]))
