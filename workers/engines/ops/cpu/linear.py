"""A linear layer, with its bias, activation and residual applied while its sums are still in the cache."""

from typing import Any, NamedTuple

import torch

from busload.workers.engines.ops.cpu import int8, target
from busload.workers.engines.ops.cpu.adapters import Adapted, CpuAdapters, lead_up, no_adapters
from busload.workers.engines.ops.cpu.compiler import kernel
from busload.workers.engines.ops.cpu.maths import ACTIVATIONS, activate
from busload.workers.engines.ops.cpu.memory import Weights, ceil_div, narrowest, round_up, supported
from busload.workers.engines.ops.cpu.native import Pointer, view
from busload.workers.engines.ops.cpu.onednn import OneDnnProduct
from busload.workers.engines.ops.cpu.panels import in_panels, multiply
from busload.workers.engines.ops.cpu.program import Indices, Rows
from busload.workers.engines.ops.cpu.simd import Vector, from_integers, load, load_first, store, store_first
from busload.workers.engines.ops.cpu.target import LANES, TALL
from busload.workers.engines.ops.cpu.threads import Task
from busload.workers.engines.ops.interface import LinearSpec

_ROWS_A_TASK = 4 * TALL
_BYTES_A_TASK = 2**21  # of weights. A thread reads memory fastest in a long stretch
# A thread's scratch holds each row's step in int8, then its sums, and then its inputs. A row's sums are a
# vector for a panel and one for its gated twin, and the same from its adapter.
_SUMS, _SUMS_WIDTH = round_up(_ROWS_A_TASK, LANES), 4 * LANES
_STAGED = _SUMS + _ROWS_A_TASK * _SUMS_WIDTH


class CpuLinear:
    """Keeps its weights in panels: a gated layer's first half, and then its second."""

    def __init__(self, spec: LinearSpec, dtype: torch.dtype, weights: Weights, takes_onednn: bool) -> None:
        halves = 1 + spec.gated
        self._inputs, self._outputs = spec.weight.shape[1], len(spec.weight) // halves
        self._activation, self._gated = ACTIVATIONS.index(spec.activation), spec.gated
        self._bias = None if spec.bias is None else weights.keep(spec.bias.expand(len(spec.weight)))
        self._adapters = CpuAdapters(spec, dtype, weights) if any(spec.adapters) else None
        self._onednn = OneDnnProduct(spec.weight, dtype) if takes_onednn else None
        weight, staged, scales = spec.weight, torch.float32, int8.Scales(None, None, None)
        if dtype == torch.int8:
            weight, scales = int8.quantise(weight, spec.samples)
            staged, scales = torch.uint8, int8.Scales(*map(weights.keep, scales))
        elif dtype == torch.bfloat16 and target.BFLOAT16:
            staged = dtype
        else:
            dtype = narrowest(weight) if dtype == torch.float32 else supported(dtype)
        per_lane = 4 // staged.itemsize
        panels = weights.keep(torch.cat([in_panels(half, per_lane) for half in weight.chunk(halves)]), dtype)
        self._panels = panels.view(torch.float32) if per_lane > 1 else panels
        self._staged, self._scales = torch.empty(0, dtype=staged), scales

    def __call__(self, rows: Rows, adapters: Indices | None = None, residual: Rows | None = None) -> Rows:
        program, output = rows.program, rows.like(self._outputs)
        rows.require_shape(rows.count, self._inputs)
        if residual:
            residual.require_shape(rows.count, self._outputs)
        adapted = self._adapters.lead_down(rows, adapters) if self._adapters and adapters else None
        products = self._onednn(rows) if self._onednn and rows.is_large else None
        depth = 0 if products else self._panels.shape[1]
        # An odd number of cache lines, so that the rows do not all compete for the same few places.
        words = (round_up(depth, LANES) // 16 | 1) * 16
        program.need_scratch(_STAGED + _ROWS_A_TASK * words + round_up(self._inputs, int8.BLOCK))
        arguments = _Linear(
            rows, self._inputs, int8.stage if self._staged.itemsize == 1 else _stage, self._staged,
            words * 4 // self._staged.itemsize, self._panels, depth, self._scales, products, self._bias,
            lead_up if adapted else no_adapters, adapted, self._activation, self._gated, residual, output,
            self._outputs,
        )  # fmt: skip
        columns, splits = ceil_div(self._outputs, LANES), ceil_div(self._panels.nbytes, _BYTES_A_TASK)
        program.launch(_linear, arguments, rows.count, _ROWS_A_TASK, columns, splits)
        return output


class _Linear(NamedTuple):
    rows: Pointer
    inputs: int
    stage: Any  # the kernel that copies a row into the scratch
    staged: Pointer  # only for its type
    stride: int  # of the staged rows
    panels: Pointer
    depth: int
    scales: int8.Scales
    products: Pointer  # from oneDNN, in place of the panels'
    bias: Pointer
    adapt: Any
    adapted: Adapted | None
    activation: int
    gated: int
    residual: Pointer
    output: Pointer
    outputs: int


@kernel
def _linear(op: _Linear, task: Task) -> None:
    count, panels = task.end_row - task.first_row, ceil_div(op.outputs, LANES)
    staged, sums = view(task.scratch + _STAGED, op.staged), task.scratch + _SUMS
    if task.has_new_rows and op.depth:
        spare = view(staged + _ROWS_A_TASK * op.stride, sums)
        for row in range(count):
            source = op.rows + (task.first_row + row) * op.inputs
            task.scratch[row] = op.stage(source, op.inputs, staged + row * op.stride, op.scales, spare)
    for panel in range(task.first_column, task.end_column):
        column, is_adapted = panel * LANES, False
        for half in range(1 + op.gated):
            number = half * panels + panel
            weights = op.panels + number * op.depth * LANES
            multiply(sums + half * LANES, _SUMS_WIDTH, staged, op.stride, count, weights, op.depth)
            is_adapted = op.adapt(op.adapted, task, number, sums + (2 + half) * LANES, _SUMS_WIDTH)
        for row in range(count):
            place, left = (task.first_row + row) * op.outputs + column, op.outputs - column
            values = activate(_completed(op, task, row, column, 0, is_adapted), op.activation)
            if op.gated:
                values *= _completed(op, task, row, column, 1, is_adapted)
            if op.residual:
                values += load_first(op.residual + place, left)
            store_first(op.output + place, values, left)


@kernel
def _completed(op: _Linear, task: Task, row: int, column: int, half: int, is_adapted: bool) -> Vector:
    """A vector of a row's sums, with all that comes before the activation."""
    own, at = task.scratch + _SUMS + row * _SUMS_WIDTH + half * LANES, half * op.outputs + column
    sums = load(own)
    if op.products:
        first = (task.first_row + row) * (1 + op.gated) * op.outputs
        sums = load_first(op.products + first + at, op.outputs - column)
    if op.scales.steps:
        sums = (
            (from_integers(sums) - load(op.scales.offsets + at))
            * load(op.scales.steps + at)
            * task.scratch[row]
        )
    if op.bias:
        sums += load(op.bias + at)
    return sums + load(own + 2 * LANES) if is_adapted else sums


@kernel
def _stage(source: Pointer, width: int, staged: Pointer, scales: int8.Scales, rotated: Pointer) -> float:
    for at in range(0, width, LANES):
        store(staged + at, load_first(source + at, width - at))
    return 1.0
