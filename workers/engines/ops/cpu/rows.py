"""The operators that take each row alone: looking it up, and norming it."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from busload.workers.engines.ops.cpu.compiler import kernel
from busload.workers.engines.ops.cpu.memory import Weights, narrowest
from busload.workers.engines.ops.cpu.native import Pointer
from busload.workers.engines.ops.cpu.program import Indices, Rows
from busload.workers.engines.ops.cpu.simd import fma, load_first, splat, store_first, total
from busload.workers.engines.ops.cpu.target import LANES
from busload.workers.engines.ops.cpu.threads import Task
from busload.workers.engines.ops.interface import NormSpec

_ROWS_PER_TASK = 32


class CpuEmbedding:
    """Given the `panels` of a linear layer with the same weights, it reads those, and keeps no copy."""

    def __init__(self, table: Tensor, weights: Weights, panels: Tensor | None = None) -> None:
        self._entries, self._width = table.shape
        self._kernel = _look_up if panels is None else _look_up_in_panels
        self._table = weights.keep(table, narrowest(table)) if panels is None else panels

    def __call__(self, ids: Indices, residual: Rows | None = None) -> Rows:
        ids.require_within(0, self._entries)
        return _look_up_rows(self._kernel, self._table, self._width, ids, residual)


def gather(rows: Rows, indices: Indices) -> Rows:
    indices.require_within(0, rows.count)
    return _look_up_rows(_look_up, rows, rows.width, indices, None)


def _look_up_rows(
    look_up: Any, table: Tensor | Rows, width: int, indices: Indices, residual: Rows | None
) -> Rows:
    if residual:
        residual.require_shape(indices.count, width)
    output = indices.program.allocate(indices.count, width, indices.is_large)
    arguments = _LookUp(table, indices, residual, output, width)
    output.program.launch(look_up, arguments, output.count, _ROWS_PER_TASK)
    return output


class _LookUp(NamedTuple):
    table: Pointer
    indices: Pointer
    residual: Pointer
    output: Pointer
    width: int


@kernel
def _look_up(op: _LookUp, task: Task) -> None:
    for row in range(task.first_row, task.end_row):
        source = op.table + op.indices[row] * op.width
        for at in range(0, op.width, LANES):
            left, place = op.width - at, row * op.width + at
            values = load_first(source + at, left)
            if op.residual:
                values += load_first(op.residual + place, left)
            store_first(op.output + place, values, left)


@kernel
def _look_up_in_panels(op: _LookUp, task: Task) -> None:
    for row in range(task.first_row, task.end_row):
        panel, lane = divmod(op.indices[row], LANES)
        source = op.table + panel * op.width * LANES + lane
        for at in range(op.width):
            place = row * op.width + at
            value = total(load_first(source + at * LANES, 1))
            op.output[place] = value + op.residual[place] if op.residual else value


class CpuNorm:
    def __init__(self, spec: NormSpec, weights: Weights) -> None:
        self._gain = weights.keep(spec.gain)
        self._bias = None if spec.bias is None else weights.keep(spec.bias.expand_as(spec.gain))
        self._epsilon, self._centred = float(spec.epsilon), spec.centred

    def __call__(self, rows: Rows) -> Rows:
        rows.require_shape(rows.count, len(self._gain))
        output = rows.like(rows.width)
        arguments = _Norm(rows, output, rows.width, self._gain, self._bias, self._epsilon, self._centred)
        rows.program.launch(_norm, arguments, rows.count, _ROWS_PER_TASK)
        return output


class _Norm(NamedTuple):
    rows: Pointer
    output: Pointer
    width: int
    gain: Pointer
    bias: Pointer
    epsilon: float
    centred: int


@kernel
def _norm(op: _Norm, task: Task) -> None:
    for row in range(task.first_row, task.end_row):
        source, output = op.rows + row * op.width, op.output + row * op.width
        if op.centred:
            _centre(source, output, op.width)
            source = output
        factor = inverse_rms(source, op.width, op.epsilon)
        for at in range(0, op.width, LANES):
            left = op.width - at
            values = load_first(source + at, left) * factor * load_first(op.gain + at, left)
            if op.bias:
                values += load_first(op.bias + at, left)
            store_first(output + at, values, left)


@kernel
def _centre(source: Pointer, output: Pointer, width: int) -> None:
    sums = splat(0.0)
    for at in range(0, width, LANES):
        sums += load_first(source + at, width - at)
    mean = total(sums) / width
    for at in range(0, width, LANES):
        store_first(output + at, load_first(source + at, width - at) - mean, width - at)


@kernel
def inverse_rms(source: Pointer, width: int, epsilon: float) -> float:
    squares = splat(0.0)
    for at in range(0, width, LANES):
        values = load_first(source + at, width - at)
        squares = fma(values, values, squares)
    return 1 / math.sqrt(total(squares) / width + epsilon)
