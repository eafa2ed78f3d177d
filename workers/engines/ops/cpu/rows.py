"""The operators that take each row alone: looking it up, and norming it."""

import math
from typing import NamedTuple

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
    def __init__(self, table: Tensor, weights: Weights) -> None:
        self._table = weights.keep(table, narrowest(table))

    def __call__(self, ids: Indices, residual: Rows | None = None) -> Rows:
        ids.require_within(0, len(self._table))
        return _look_up_rows(self._table, self._table.shape[1], ids, residual)


def gather(rows: Rows, indices: Indices) -> Rows:
    indices.require_within(0, rows.count)
    return _look_up_rows(rows, rows.width, indices, None)


def _look_up_rows(table: Tensor | Rows, width: int, indices: Indices, residual: Rows | None) -> Rows:
    if residual:
        residual.require_shape(indices.count, width)
    output = indices.program.allocate(indices.count, width, indices.is_large)
    arguments = _LookUp(table, indices, residual, output, width)
    output.program.launch(_look_up, arguments, output.count, _ROWS_PER_TASK)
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
