"""A forward pass, recorded as a table with a row for each kernel that it launches.

What differs from step to step, such as a number of rows or an array's address, is a `Variable`. Kernels check
no bounds, so operators state what they rely on as they are recorded, and that is checked before each run.
"""

import ctypes
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import is_jitted
from torch import Tensor

from busload.workers.engines.hardware.cores import torch_threads
from busload.workers.engines.ops.cpu.compiler import entry_point
from busload.workers.engines.ops.cpu.memory import Workspace, round_up
from busload.workers.engines.ops.cpu.native import FLOATS, POINTERS
from busload.workers.engines.ops.cpu.threads import TABLE_WIDTH, TASK, Header, ThreadPool


@dataclass(frozen=True)
class Variable:
    slot: int
    type: Any = types.int64


@dataclass(eq=False)
class Rows:
    """Stands for (count, width) float32s. A kernel that is given it gets their address."""

    program: "Program"  # held weakly: a cycle would keep the weights until the next full collection
    count: Variable
    width: int
    address: Variable
    is_large: bool = False
    pages: "Rows | None" = None  # with no cache, where their keys and values were stored

    def like(self, width: int) -> "Rows":
        return self.program.allocate(self.count, width, self.is_large)

    def require_shape(self, count: Variable, width: int) -> None:
        if width != self.width:
            raise ValueError(f"rows of width {self.width} were given to an operator that takes {width}")
        self.program.require_equal(self.count, count)


@dataclass(eq=False)
class Indices:
    program: "Program"
    count: Variable
    address: Variable
    least: Variable
    most: Variable
    is_large: bool

    def require_within(self, least: int, end: Variable | int) -> None:
        self.program.require_less(least - 1, self.least, "an index is negative")
        self.program.require_less(self.most, end, "an index is past the end of its table")


class Program:
    def __init__(self) -> None:
        self.values = [0]  # of the variables, by slot. The first is for the table's fixed words
        self._constants: dict[int, Variable] = {}
        self._steps: list[Sequence[Any]] = []  # which keep alive the tensors that the table points to
        self._buffers: set[Rows] = set()
        self._less: dict[tuple[int, int], str] = {}  # pairs of slots, and what it means if they are not
        self._equal: set[tuple[int, int]] = set()
        self._scratch = 0  # floats for each thread
        self._more_scratch: set[Variable] = set()
        self._interludes: dict[int, tuple[Callable[..., None], Sequence[Rows]]] = {}  # by the row after

    def variable(self, type: Any = types.int64, value: int = 0) -> Variable:
        self.values.append(value)
        return Variable(len(self.values) - 1, type)

    def allocate(self, count: Variable, width: int, is_large: bool = False) -> Rows:
        self._buffers.add(rows := Rows(weakref.proxy(self), count, width, self.variable(FLOATS), is_large))
        return rows

    def require_less(self, low: Variable | int, high: Variable | int, problem: str) -> None:
        self._less[self._slot(low), self._slot(high)] = problem

    def require_equal(self, first: Variable, second: Variable) -> None:
        if first != second:
            self._equal.add((first.slot, second.slot))

    def need_scratch(self, floats: int, more: Variable | None = None) -> None:
        self._scratch = max(self._scratch, floats)
        self._more_scratch |= {more} if more else set()

    def launch(self, kernel: Any, arguments: Any, *grid: Variable | int) -> None:
        """The kernel is compiled for the types in the named tuple `arguments`. `grid` ends its `Header`."""
        header = Header(entry_point(kernel, _type_of(arguments), TASK), *grid)
        self._steps.append([*header, *_flattened(arguments)])

    def call_back(self, function: Callable[..., None], *buffers: Rows) -> None:
        """Leave the table here, to call a Python function on the buffers as tensors."""
        self._steps.append((0, *buffers))
        self._interludes[len(self._steps)] = function, buffers

    def finish(self, result: Rows) -> None:
        self._result = result
        self._homes = self._share_buffers()
        self._fixed, self._slots = np.zeros((2, len(self._steps) + 1, TABLE_WIDTH), np.int64)
        for row, step in enumerate(self._steps):
            for column, each in enumerate(step):
                each = each.address if isinstance(each, Rows | Indices) else each
                if isinstance(each, Variable):
                    self._slots[row, column] = each.slot
                else:
                    self._fixed[row, column] = _word(each)
        self._table = np.empty_like(self._fixed)
        self._table_address = self._table.ctypes.data

    def run(self, pool: ThreadPool, threads: int, workspace: Workspace) -> Tensor:
        """The inputs' variables must have their values."""
        values, result = self.values, self._result
        for (low, high), problem in self._less.items():
            if values[low] >= values[high]:
                raise IndexError(problem)
        if any(values[first] != values[second] for first, second in self._equal):
            raise ValueError("a step's inputs differ in their numbers of rows")
        scratch = 4 * (self._scratch + max((values[more.slot] for more in self._more_scratch), default=0))
        scratch = round_up(scratch, 64)
        sizes = [round_up(4 * values[home.count.slot] * home.width, 64) for home in self._homes]
        address = workspace.reserve(sum(sizes) + threads * scratch)
        for home, size in zip(self._homes, sizes, strict=True):
            values[home.address.slot] = address
            address += size
        output = torch.empty(values[result.count.slot], result.width, dtype=torch.float32)
        if result not in self._buffers:  # it is an input, so the kernels work on a copy
            ctypes.memmove(output.data_ptr(), values[result.address.slot], output.nbytes)
        values[result.address.slot] = output.data_ptr()
        np.add(self._fixed, np.array(values).take(self._slots), out=self._table)
        pool.run(self._table_address, threads, address, scratch)
        if self._interludes:
            with torch_threads(threads):
                for row, (function, buffers) in self._interludes.items():
                    function(*map(self._as_tensor, buffers))
                    pool.run(self._table_address + 8 * TABLE_WIDTH * row, threads, address, scratch)
        return output

    def _share_buffers(self) -> list[Rows]:
        """A buffer takes the place of one of its shape that is no longer read. Returns the others."""
        used = [[each for each in step if each in self._buffers] for step in self._steps]
        last_use = {rows: number for number, step in enumerate(used) for rows in step}
        free: dict[tuple[Variable, int], list[Variable]] = defaultdict(list)
        homes, placed = [], {self._result}
        for number, step in enumerate(used):
            for rows in (rows for rows in step if rows not in placed):
                placed.add(rows)
                if spare := free[rows.count, rows.width]:
                    rows.address = spare.pop()
                else:
                    homes.append(rows)
            for rows in dict.fromkeys(step):
                if last_use[rows] == number and rows is not self._result:
                    free[rows.count, rows.width].append(rows.address)
        return homes

    def _slot(self, number: Variable | int) -> int:
        if isinstance(number, Variable):
            return number.slot
        if number not in self._constants:
            self._constants[number] = self.variable(value=number)
        return self._constants[number].slot

    def _as_tensor(self, rows: Rows) -> Tensor:
        floats = ctypes.c_float * (self.values[rows.count.slot] * rows.width)
        memory = floats.from_address(self.values[rows.address.slot])
        return torch.frombuffer(memory, dtype=torch.float32).view(-1, rows.width)


def _type_of(argument: Any) -> Any:
    match argument:
        case Rows() | Indices():
            return argument.address.type
        case Variable():
            return argument.type
        case Tensor():
            return POINTERS[argument.dtype]
        case None:  # a null pointer
            return FLOATS
        case float():
            return types.float64
        case tuple():
            return types.BaseTuple.from_types([_type_of(each) for each in argument], type(argument))
    return types.Dispatcher(argument) if is_jitted(argument) else types.int64


def _flattened(argument: Any) -> list[Any]:
    if isinstance(argument, tuple):
        return [leaf for each in argument for leaf in _flattened(each)]
    return [argument]


def _word(argument: Any) -> int:
    match argument:
        case Tensor():
            return argument.data_ptr()
        case float():
            return int(struct.unpack("q", struct.pack("d", argument))[0])
        case int():
            return argument
    return 0  # None, or a kernel that is compiled in
