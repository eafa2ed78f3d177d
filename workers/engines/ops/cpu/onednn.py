"""A large step's matrix products on oneDNN, which can use AMX. It needs a copy of the weights."""

import torch
from torch import Tensor

from busload.workers.engines.ops.cpu.program import Rows

LARGE = 64  # rows


class OneDnnProduct:
    """The operators are private to torch, so they are tried, and timed, before any layer relies on them."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self._outputs, self._dtype = len(weight), dtype
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), LARGE)

    def __call__(self, rows: Rows) -> Rows:
        products = rows.like(self._outputs)
        rows.program.call_back(self._multiply, rows, products)
        return products

    def _multiply(self, rows: Tensor, products: Tensor) -> None:
        given = rows.to(self._dtype)
        products.copy_(torch.ops.mkldnn._linear_pointwise(given, self._packed, None, "none", [], ""))
