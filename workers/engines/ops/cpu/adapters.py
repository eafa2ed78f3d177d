"""What a linear layer's adapters add to its sums. Each row is multiplied by its own adapter alone.

Shrinking rows to the ranks is an operator of its adapted. The layer's kernel expands them, panel by panel.
"""

from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from busload.workers.engines.ops.cpu.compiler import kernel
from busload.workers.engines.ops.cpu.memory import Weights, narrowest, round_up, supported
from busload.workers.engines.ops.cpu.native import Pointer
from busload.workers.engines.ops.cpu.panels import SHORT, in_panels, multiply
from busload.workers.engines.ops.cpu.program import Indices, Rows
from busload.workers.engines.ops.cpu.target import LANES, TALL
from busload.workers.engines.ops.cpu.threads import Task
from busload.workers.engines.ops.interface import NO_ADAPTER, LinearSpec, LowRank


class Adapted(NamedTuple):
    """A step's rows, on their way through their adapters."""

    rows: Any  # how many
    numbers: Pointer  # each row's adapter
    low: Pointer  # each row's product with its `down`
    ranks: int  # the width of those
    panels: Pointer
    # Each panel's start, first input and depth, for no adapter and then for each. Those of `down` come first.
    # In joined layers, most ranks have no part in a panel of `up`.
    directory: Pointer
    entries: int  # for one adapter


class CpuAdapters:
    def __init__(self, spec: LinearSpec, dtype: torch.dtype, weights: Weights) -> None:
        self._count = len(spec.adapters)
        self._ranks = round_up(max(len(adapter.down) for adapter in spec.adapters if adapter), LANES)
        nothing = LowRank(spec.weight[:0], spec.weight.T[:0])
        panels, directory, start = [], [], 0
        for down, up in (adapter or nothing for adapter in (None, *spec.adapters)):
            if (up.shape[1], down.shape[1], len(up)) != (*spec.weight.shape, len(down)):
                raise ValueError("an adapter does not fit its layer")
            for matrix in (pad(down, (0, 0, 0, self._ranks - len(down))), *up.T.chunk(1 + spec.gated)):
                for panel in in_panels(matrix).flatten(2):
                    used = panel.any(dim=1).nonzero().flatten().tolist() or [0, -1]
                    panels.append(panel[used[0] : used[-1] + 1])
                    directory.append((start, used[0], len(panels[-1])))
                    start += panels[-1].numel()
        joined = torch.cat(panels)
        stored = {torch.float32: narrowest(joined), torch.int8: torch.bfloat16}.get(dtype, supported(dtype))
        self._panels = weights.keep(joined, stored)
        self._directory = torch.tensor(directory).view(1 + self._count, -1, 3)

    def shrink(self, rows: Rows, numbers: Indices) -> Adapted:
        numbers.require_within(NO_ADAPTER, self._count)
        rows.program.require_equal(numbers.count, rows.count)
        low, entries = rows.like(self._ranks), self._directory.shape[1]
        adapted = Adapted(rows.count, numbers, low, self._ranks, self._panels, self._directory, entries)
        arguments = _Shrink(rows, rows.width, adapted)
        rows.program.launch(_shrink, arguments, rows.count, SHORT, self._ranks // LANES)
        return adapted


class _Shrink(NamedTuple):
    rows: Pointer
    width: int
    adapted: Adapted


@kernel
def _shrink(op: _Shrink, task: Task) -> None:
    """A tile of rows with one adapter belongs to the task that it begins in, so its weights are read once."""
    adapted = op.adapted
    for first in range(task.first_row, task.end_row):
        if first % TALL == 0 or adapted.numbers[first] != adapted.numbers[first - 1]:
            count = _run_length(adapted, first, min(first - first % TALL + TALL, adapted.rows))
            rows = op.rows + first * op.width
            for panel in range(task.first_column, task.end_column):
                weights, skipped, depth = _panel(adapted, first, panel)
                low = adapted.low + first * adapted.ranks + panel * LANES
                multiply(low, adapted.ranks, rows + skipped, op.width, count, weights, depth)


@kernel
def expand(adapted: Adapted, task: Task, panel: int, sums: Pointer, stride: int) -> bool:
    """Writes a vector for each of the task's rows."""
    first = task.first_row
    while first < task.end_row:
        count = _run_length(adapted, first, task.end_row)
        weights, skipped, depth = _panel(adapted, first, adapted.ranks // LANES + panel)
        place, low = sums + (first - task.first_row) * stride, adapted.low + first * adapted.ranks
        multiply(place, stride, low + skipped, adapted.ranks, count, weights, depth)
        first += count
    return True


@kernel
def no_adapters(adapted: None, task: Task, panel: int, sums: Pointer, stride: int) -> bool:
    return False


@kernel
def _run_length(adapted: Adapted, first: int, limit: int) -> int:
    end = first + 1
    while end < limit and adapted.numbers[end] == adapted.numbers[first]:
        end += 1
    return end - first


@kernel
def _panel(adapted: Adapted, row: int, number: int) -> tuple[Pointer, int, int]:
    entry = adapted.directory + 3 * ((adapted.numbers[row] - NO_ADAPTER) * adapted.entries + number)
    return adapted.panels + entry[0], entry[1], entry[2]
