"""A linear layer, with its bias, activation and residual applied while its sums are still in the cache."""

from typing import Any, NamedTuple

import torch

from busload.workers.engines.ops.cpu import int8, target
from busload.workers.engines.ops.cpu.adapters import CpuAdapters
from busload.workers.engines.ops.cpu.compiler import kernel
from busload.workers.engines.ops.cpu.maths import ACTIVATIONS, activate
from busload.workers.engines.ops.cpu.memory import Weights, narrowest, round_up, supported
from busload.workers.engines.ops.cpu.native import Pointer, view
from busload.workers.engines.ops.cpu.onednn import OneDnnProduct
from busload.workers.engines.ops.cpu.panels import in_panels, multiply
from busload.workers.engines.ops.cpu.program import Indices, Rows
from busload.workers.engines.ops.cpu.simd import Vector, from_integers, load, load_first, store, store_first
from busload.workers.engines.ops.cpu.target import LANES, TALL
from busload.workers.engines.ops.cpu.threads import Task
from busload.workers.engines.ops.interface import LinearSpec

_ROWS_A_TASK = 4 * TALL
# A thread's scratch holds each row's step in int8, the sums of a panel and of its gated twin, and the inputs.
_SUMS = LANES
_STAGED = _SUMS + 2 * _ROWS_A_TASK * LANES


class CpuLinear:
    """Keeps its weights in panels: a gated layer's first half, and then its second."""

    def __init__(
        self, spec: LinearSpec, dtype: torch.dtype, weights: Weights, library: OneDnnProduct | None
    ) -> None:
        halves = 2 if spec.gated else 1
        self._inputs, self._outputs = spec.weight.shape[1], len(spec.weight) // halves
        self._activation, self._gated = ACTIVATIONS.index(spec.activation), spec.gated
        self._bias = None if spec.bias is None else weights.keep(spec.bias.expand(len(spec.weight)))
        self._adapters = CpuAdapters(spec, dtype, weights)
        self._library = library
        self._stage, self._smoothing, self._steps, self._offsets = _stage, None, None, None
        weight, staged = spec.weight, torch.float32
        if dtype == torch.int8:
            weight, *scales = int8.quantise(weight, spec.samples)
            self._smoothing, self._steps, self._offsets = map(weights.keep, scales)
            self._stage, staged = int8.stage, torch.uint8
        elif dtype == torch.bfloat16 and target.BFLOAT16:
            staged = dtype
        else:
            dtype = narrowest(weight) if dtype == torch.float32 else supported(dtype)
        per_lane = 4 // staged.itemsize
        panels = weights.keep(torch.cat([in_panels(half, per_lane) for half in weight.chunk(halves)]), dtype)
        self._panels = panels.view(torch.float32) if per_lane > 1 else panels
        self._staged = torch.empty(0, dtype=staged)

    def __call__(self, rows: Rows, adapters: Indices | None = None, residual: Rows | None = None) -> Rows:
        program, depth = rows.program, self._panels.shape[1]
        rows.require_shape(rows.count, self._inputs)
        if residual:
            residual.require_shape(rows.count, self._outputs)
        addend = self._adapters(rows, adapters)
        if self._library and rows.is_large:
            addend, depth = self._library(rows, addend), 0
        # An odd number of cache lines, so that the rows do not all compete for the same few places.
        words = (round_up(depth, LANES) // 16 | 1) * 16
        program.need_scratch(_STAGED + _ROWS_A_TASK * words + int8.room(self._inputs))
        output = rows.like(self._outputs)
        arguments = _Linear(
            rows, self._inputs, self._stage, self._staged, words * 4 // self._staged.itemsize,
            self._smoothing, self._panels, depth, self._steps, self._offsets, self._bias, addend,
            self._activation, self._gated, residual, output, self._outputs,
        )  # fmt: skip
        program.launch(_linear, arguments, rows.count, _ROWS_A_TASK, -(-self._outputs // LANES))
        return output


class _Linear(NamedTuple):
    rows: Pointer
    inputs: int
    stage: Any  # the kernel that copies a row into the scratch
    staged: Pointer  # only for its type
    stride: int  # of the staged rows
    smoothing: Pointer
    panels: Pointer
    depth: int
    steps: Pointer
    offsets: Pointer
    bias: Pointer
    addend: Pointer  # more to add before the activation, for each row
    activation: int
    gated: int
    residual: Pointer
    output: Pointer
    outputs: int


@kernel
def _linear(op: _Linear, task: Task) -> None:
    count, panels = task.end_row - task.first_row, -(-op.outputs // LANES)
    staged, sums = view(task.scratch + _STAGED, op.staged), task.scratch + _SUMS
    if task.has_new_rows and op.depth:
        spare = view(staged + _ROWS_A_TASK * op.stride, sums)
        for row in range(count):
            source = op.rows + (task.first_row + row) * op.inputs
            task.scratch[row] = op.stage(source, op.inputs, staged + row * op.stride, op.smoothing, spare)
    for panel in range(task.first_column, task.end_column):
        for half in range(1 + op.gated):
            weights = op.panels + (half * panels + panel) * op.depth * LANES
            multiply(sums + half * LANES, 2 * LANES, staged, op.stride, count, weights, op.depth)
        column = panel * LANES
        left = op.outputs - column
        for row in range(count):
            own, place = sums + row * 2 * LANES, (task.first_row + row) * op.outputs + column
            values = activate(_completed(op, task, row, column, left, load(own)), op.activation)
            if op.gated:
                values *= _completed(op, task, row, op.outputs + column, left, load(own + LANES))
            if op.residual:
                values += load_first(op.residual + place, left)
            store_first(op.output + place, values, left)


@kernel
def _completed(op: _Linear, task: Task, row: int, column: int, left: int, sums: Vector) -> Vector:
    if op.steps:
        sums = (from_integers(sums) - load(op.offsets + column)) * load(op.steps + column) * task.scratch[row]
    if op.bias:
        sums += load(op.bias + column)
    if op.addend:
        sums += load_first(op.addend + (task.first_row + row) * (1 + op.gated) * op.outputs + column, left)
    return sums


@kernel
def _stage(source: Pointer, width: int, staged: Pointer, smoothing: Pointer, rotated: Pointer) -> float:
    for at in range(0, width, LANES):
        store(staged + at, load_first(source + at, width - at))
    return 1.0
