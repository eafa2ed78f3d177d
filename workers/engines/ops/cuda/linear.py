"""A linear layer: cuBLAS's product and bias, then the adapters, then the activation."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from busload.workers.engines.ops.cuda.lora import TritonAdapters
from busload.workers.engines.ops.cuda.rows import TILE, plus, summed
from busload.workers.engines.ops.interface import LinearSpec, Rows

_MOST_COLUMNS = 512  # few enough that little of a row's last tile is idle


class TritonLinear:
    def __init__(self, spec: LinearSpec) -> None:
        # Not the spec itself, which would keep the adapters a second time.
        self._weight, self._bias = spec.weight, spec.bias
        self._activation, self._gated = spec.activation, spec.gated
        self._adapters = TritonAdapters(spec) if any(spec.adapters) else None

    def __call__(self, given: Rows, adapters: Tensor | None = None, residual: Rows | None = None) -> Rows:
        rows = summed(given)
        sums = functional.linear(rows, self._weight, self._bias)
        if self._adapters and adapters is not None:
            self._adapters.add_to(sums, rows, adapters)
        return plus(self._activated(sums) if self._activation or self._gated else sums, residual)

    def _activated(self, sums: Tensor) -> Tensor:
        count, width = len(sums), sums.shape[1] // (1 + self._gated)
        output = sums.new_empty(count, width) if self._gated else sums
        columns = min(triton.next_power_of_2(width), _MOST_COLUMNS)
        rows = TILE // columns
        _activate[triton.cdiv(count, rows), triton.cdiv(width, columns)](
            sums,
            output,
            count,
            WIDTH=width,
            ACTIVATION=self._activation,
            GATED=self._gated,
            ROWS=rows,
            COLUMNS=columns,
        )
        return output


@triton.jit(do_not_specialize=["count"])
def _activate(
    sums: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_live = (row < count) & (column < WIDTH)
    sums += row * (2 * WIDTH if GATED else WIDTH) + column
    x = tl.load(sums, is_live).to(tl.float32)
    if ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 * y)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0, x)  # `maximum` would hide a NaN
    if GATED:
        x *= tl.load(sums + WIDTH, is_live).to(tl.float32)
    tl.store(output + row * WIDTH + column, x, is_live)
