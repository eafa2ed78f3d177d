"""Embeddings and norms, and the residual sums that a norm adds on its way."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from busload.workers.engines.ops.interface import NormSpec, Rows

TILE = 2048  # the numbers that one program of four warps takes, so that narrow rows share one


@dataclass(slots=True)
class PendingSum:
    """`Rows` that still lack their residual. The next norm adds it, which saves a launch and a pass."""

    rows: Tensor  # contiguous, and ours to overwrite
    residual: Tensor | None  # None once it is added


def plus(rows: Tensor, residual: Rows | None) -> Rows:
    if residual is None:
        return rows
    if (added := summed(residual)).shape != rows.shape:
        raise ValueError("a residual does not fit its rows")
    return PendingSum(rows, added)


def summed(given: Rows) -> Tensor:
    """Any `Rows` as a tensor."""
    if isinstance(given, Tensor):
        return given
    pending: PendingSum = given
    if pending.residual is not None:
        pending.rows += pending.residual
        pending.residual = None
    return pending.rows


class TritonEmbedding:
    def __init__(self, table: Tensor) -> None:
        self._table = table

    def __call__(self, ids: Tensor, residual: Rows | None = None) -> Rows:
        return plus(functional.embedding(ids, self._table), residual)


class TritonNorm:
    def __init__(self, spec: NormSpec) -> None:
        self._spec = spec
        # Models with RMS norms use the sum again, as the next residual. Those with layer norms do not, so it
        # stays pending, and a quarter of the traffic is saved.
        self._keeps_sum = not spec.centred
        self._columns = triton.next_power_of_2(len(spec.gain))
        self._rows = max(TILE // self._columns, 1)
        self._warps = min(4 * self._rows * self._columns // TILE, 16)

    def __call__(self, given: Rows) -> Tensor:
        spec, residual = self._spec, None
        if isinstance(given, PendingSum) and given.residual is not None:
            rows, residual = given.rows, given.residual.contiguous()
            if self._keeps_sum:
                given.residual = None
        else:
            rows = summed(given).contiguous()
        if rows.shape[1:] != spec.gain.shape:
            raise ValueError("a norm does not fit its rows")
        output = rows.new_empty(rows.shape)
        _add_and_norm[(triton.cdiv(len(rows), self._rows),)](
            rows,
            residual,
            spec.gain,
            spec.bias,
            output,
            len(rows),
            spec.epsilon,
            WIDTH=len(spec.gain),
            CENTRED=spec.centred,
            KEEPS_SUM=self._keeps_sum,
            ROWS=self._rows,
            COLUMNS=self._columns,
            num_warps=self._warps,
        )
        return output


@triton.jit(do_not_specialize=["count"])
def _add_and_norm(
    rows: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    KEEPS_SUM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, is_live = row * WIDTH + column, (row < count) & (column < WIDTH)
    # Read before the sums, so that a step of one row waits for memory only once.
    gains = tl.load(gain + column, column < WIDTH)
    hidden = tl.load(rows + at, is_live, other=0).to(tl.float32)
    if residual is not None:
        hidden += tl.load(residual + at, is_live, other=0).to(tl.float32)
        if KEEPS_SUM:
            rounded = hidden.to(rows.dtype.element_ty)
            tl.store(rows + at, rounded, is_live)
            hidden = rounded.to(tl.float32)
    if CENTRED:
        hidden = tl.where(is_live, hidden - tl.sum(hidden, 1, keep_dims=True) / WIDTH, 0)
    hidden *= tl.rsqrt(tl.sum(hidden * hidden, 1, keep_dims=True) / WIDTH + epsilon)
    hidden *= gains.to(tl.float32)
    if bias is not None:
        hidden += tl.load(bias + column, column < WIDTH).to(tl.float32)
    tl.store(output + at, hidden, is_live)
