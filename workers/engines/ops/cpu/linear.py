"""A linear layer, with its bias, activation and residual applied while its sums are still in the cache."""

from typing import Any, NamedTuple

import torch

from busload.workers.engines.ops.cpu import int8, target
from busload.workers.engines.ops.cpu.adapters import Adapted, CpuAdapters, expand, no_adapters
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

_ROWS_PER_TASK = 4 * TALL
_BYTES_PER_TASK = 2**21  # of weights. A thread reads memory fastest in a long stretch
# A thread's scratch holds each row's step in int8, then its sums, and then its inputs. A row's sums are a
# vector for a panel and one for its gated twin, and the same from its adapter.
_SUMS, _SUMS_WIDTH = round_up(_ROWS_PER_TASK, LANES), 4 * LANES
_STAGED = _SUMS + _ROWS_PER_TASK * _SUMS_WIDTH


class _Linear(NamedTuple):
    """A layer. A call fills in the fields from `rows` on."""

    inputs: int
    outputs: int
    activation: int
    gated: int
    bias: Pointer
    scales: int8.Scales
    panels: Pointer  # a gated layer's first half, and then its second
    depth: int
    stage: Any  # the kernel that copies a row into the scratch
    staged: Pointer  # only for its type
    stride: int  # of the staged rows
    rows: Pointer = None
    residual: Pointer = None
    output: Pointer = None
    products: Pointer = None  # from oneDNN, in place of the panels'
    expand: Any = no_adapters
    adapted: Adapted | None = None


class CpuLinear:
    def __init__(self, spec: LinearSpec, dtype: torch.dtype, weights: Weights, takes_onednn: bool) -> None:
        self._adapters = CpuAdapters(spec, dtype, weights) if any(spec.adapters) else None
        self._onednn = OneDnnProduct(spec.weight, dtype) if takes_onednn else None
        weight, stage, staged, scales = spec.weight, _stage, torch.float32, int8.Scales(None, None, None)
        if dtype == torch.int8:
            weight, scales = int8.quantise(weight, spec.samples)
            stage, staged, scales = int8.stage, torch.uint8, int8.Scales(*map(weights.keep, scales))
        elif dtype == torch.bfloat16 and target.BFLOAT16:
            staged = dtype
        else:
            dtype = narrowest(weight) if dtype == torch.float32 else supported(dtype)
        halves, per_lane = 1 + spec.gated, 4 // staged.itemsize
        panels = weights.keep(in_panels(weight.unflatten(0, (halves, -1)), per_lane), dtype).flatten(0, 1)
        self.plain_panels = panels if per_lane == 1 else None  # each weight is a float in a lane of its own
        panels = panels.view(torch.float32) if per_lane > 1 else panels
        inputs, outputs, depth = spec.weight.shape[1], len(weight) // halves, panels.shape[1]
        bias = None if spec.bias is None else weights.keep(spec.bias.expand(len(weight)))
        # An odd number of cache lines, so that the rows do not all compete for the same few places.
        words = round_up(depth, LANES) | 16
        self._scratch = _STAGED + _ROWS_PER_TASK * words + round_up(inputs, int8.BLOCK)
        layer = inputs, outputs, ACTIVATIONS.index(spec.activation), spec.gated, bias, scales, panels, depth
        self._op = _Linear(*layer, stage, staged=torch.empty(0, dtype=staged), stride=words * per_lane)

    def __call__(self, rows: Rows, adapters: Indices | None = None, residual: Rows | None = None) -> Rows:
        op = self._op._replace(rows=rows, residual=residual, output=rows.like(self._op.outputs))
        rows.require_shape(rows.count, op.inputs)
        if residual:
            residual.require_shape(rows.count, op.outputs)
        if self._adapters and adapters:
            op = op._replace(expand=expand, adapted=self._adapters.shrink(rows, adapters))
        if self._onednn and rows.is_large:
            op = op._replace(products=self._onednn(rows), depth=0)
        columns, splits = ceil_div(op.outputs, LANES), ceil_div(op.panels.nbytes, _BYTES_PER_TASK)
        rows.program.need_scratch(self._scratch)
        rows.program.launch(_linear, op, rows.count, _ROWS_PER_TASK, columns, splits)
        return op.output


@kernel
def _linear(op: _Linear, task: Task) -> None:
    count, panels = task.end_row - task.first_row, ceil_div(op.outputs, LANES)
    staged, sums = view(task.scratch + _STAGED, op.staged), task.scratch + _SUMS
    if task.has_new_rows and op.depth:
        spare = view(staged + _ROWS_PER_TASK * op.stride, sums)
        for row in range(count):
            source = op.rows + (task.first_row + row) * op.inputs
            task.scratch[row] = op.stage(source, op.inputs, staged + row * op.stride, op.scales, spare)
    for panel in range(task.first_column, task.end_column):
        column, is_adapted = panel * LANES, False
        for half in range(1 + op.gated):
            number = half * panels + panel
            weights = op.panels + number * op.depth * LANES
            multiply(sums + half * LANES, _SUMS_WIDTH, staged, op.stride, count, weights, op.depth)
            is_adapted = op.expand(op.adapted, task, number, sums + (2 + half) * LANES, _SUMS_WIDTH)
        for row in range(count):
            place, left = (task.first_row + row) * op.outputs + column, op.outputs - column
            values = activate(_preactivation(op, task, row, column, 0, is_adapted), op.activation)
            if op.gated:
                values *= _preactivation(op, task, row, column, 1, is_adapted)
            if op.residual:
                values += load_first(op.residual + place, left)
            store_first(op.output + place, values, left)


@kernel
def _preactivation(op: _Linear, task: Task, row: int, column: int, half: int, is_adapted: bool) -> Vector:
    own, at = task.scratch + _SUMS + row * _SUMS_WIDTH + half * LANES, half * op.outputs + column
    sums = load(own)
    if op.products:
        first = (task.first_row + row) * (1 + op.gated) * op.outputs
        sums = load_first(op.products + first + at, op.outputs - column)
    if op.scales.steps:
        whole = from_integers(sums) - load(op.scales.offsets + at)
        sums = whole * load(op.scales.steps + at) * task.scratch[row]
    if op.bias:
        sums += load(op.bias + at)
    return sums + load(own + 2 * LANES) if is_adapted else sums


@kernel
def _stage(source: Pointer, width: int, staged: Pointer, scales: int8.Scales, rotated: Pointer) -> float:
    for at in range(0, width, LANES):
        store(staged + at, load_first(source + at, width - at))
    return 1.0
