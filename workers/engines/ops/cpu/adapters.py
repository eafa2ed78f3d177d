"""What a linear layer's adapters add to its sums. Each row is multiplied by its own adapter alone."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from busload.workers.engines.ops.cpu.compiler import kernel
from busload.workers.engines.ops.cpu.memory import Weights, narrowest, round_up, supported
from busload.workers.engines.ops.cpu.native import Pointer
from busload.workers.engines.ops.cpu.panels import SHORT, in_panels, multiply
from busload.workers.engines.ops.cpu.program import Indices, Rows
from busload.workers.engines.ops.cpu.simd import load, store_first
from busload.workers.engines.ops.cpu.target import LANES, TALL
from busload.workers.engines.ops.cpu.threads import Task
from busload.workers.engines.ops.interface import NO_ADAPTER, LinearSpec, LowRank


class CpuAdapters:
    """All their panels lie in one array. The directory has a row for no adapter, and then for each.

    A row gives the start and the number of the panels that lead down. For each panel that leads up, it then
    gives the start, first rank and depth: in joined layers, most ranks have no part in most outputs.
    """

    def __init__(self, spec: LinearSpec, dtype: torch.dtype, weights: Weights) -> None:
        self._count, (self._outputs, self._inputs) = len(spec.adapters), spec.weight.shape
        self._panels = None
        if not any(spec.adapters):
            return
        nothing = LowRank(spec.weight[:0], spec.weight.T[:0])
        panels: list[Tensor] = []
        directory, start = [], 0
        for down, up in (adapter or nothing for adapter in (None, *spec.adapters)):
            directory += [start, -(-len(down) // LANES)]
            panels.append(in_panels(down).reshape(-1, LANES))
            start += panels[-1].numel()
            for panel in pad(up, (0, -self._outputs % LANES)).split(LANES, dim=1):
                ranks = panel.any(dim=1).nonzero().flatten().tolist() or [0, -1]
                panels.append(panel[ranks[0] : ranks[-1] + 1])
                directory += [start, ranks[0], len(panels[-1])]
                start += panels[-1].numel()
        joined = torch.cat(panels)
        stored = {torch.float32: narrowest(joined), torch.int8: torch.bfloat16}.get(dtype, supported(dtype))
        self._panels = weights.keep(joined, stored)
        self._directory = torch.tensor(directory)
        self._ranks = round_up(max(len(adapter.down) for adapter in spec.adapters if adapter), LANES)

    def __call__(self, rows: Rows, adapters: Indices | None) -> Rows | None:
        if adapters is None or self._panels is None:
            return None
        program, output = rows.program, rows.like(self._outputs)
        adapters.require_within(NO_ADAPTER, self._count)
        program.require_equal(adapters.count, rows.count)
        program.need_scratch(TALL * (LANES + self._ranks))
        arguments = _Adapt(
            rows,
            rows.count,
            self._inputs,
            adapters,
            self._directory,
            self._panels,
            self._ranks,
            output,
            self._outputs,
        )
        program.launch(_adapt, arguments, rows.count, SHORT)
        return output


class _Adapt(NamedTuple):
    rows: Pointer
    count_of_rows: Pointer
    inputs: int
    adapters: Pointer
    directory: Pointer
    panels: Pointer
    ranks: int
    output: Pointer
    outputs: int


@kernel
def _adapt(op: _Adapt, task: Task) -> None:
    """A run of rows with one adapter belongs to the task that it begins in, so its weights are read once."""
    for first in range(task.first_row, task.end_row):
        adapter, end = op.adapters[first], first + 1
        if first % TALL == 0 or adapter != op.adapters[first - 1]:
            while end % TALL and end < op.count_of_rows and op.adapters[end] == adapter:
                end += 1
            _adapt_run(op, first, end - first, task.scratch)


@kernel
def _adapt_run(op: _Adapt, first: int, count: int, sums: Pointer) -> None:
    low, panels = sums + TALL * LANES, -(-op.outputs // LANES)
    entry = op.directory + (op.adapters[first] - NO_ADAPTER) * (2 + 3 * panels)
    for panel in range(entry[1]):
        down = op.panels + entry[0] + panel * op.inputs * LANES
        multiply(
            low + panel * LANES, op.ranks, op.rows + first * op.inputs, op.inputs, count, down, op.inputs
        )
    for panel in range(panels):
        up, column = entry + 2 + 3 * panel, panel * LANES
        multiply(sums, LANES, low + up[1], op.ranks, count, op.panels + up[0], up[2])
        for row in range(count):
            store_first(
                op.output + (first + row) * op.outputs + column, load(sums + row * LANES), op.outputs - column
            )
