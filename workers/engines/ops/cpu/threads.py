"""Runs a table of operators on several threads, in one call that never takes the GIL.

Each operator is cut into tasks, which any thread may claim. Nobody waits for a thread, only for a task that
one has claimed, so a helper that has no core costs nothing. Between tasks a helper offers its core to other
programs, or they would take it in the middle of one.
"""

import ctypes
import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from busload.workers.engines.ops.cpu.compiler import entry_point, kernel
from busload.workers.engines.ops.cpu.memory import ceil_div, round_up
from busload.workers.engines.ops.cpu.native import (
    FLOATS,
    I32,
    I64,
    WORDS,
    Builder,
    Pointer,
    Value,
    call,
    primitive,
)


class Task(NamedTuple):
    """A rectangle of an operator's grid, which is a kernel's second argument."""

    first_row: int
    end_row: int
    first_column: int
    end_column: int
    scratch: Pointer  # the thread's own floats
    has_new_rows: int  # if not, the thread's last task had these rows too, and the scratch is as it left it


class Header(NamedTuple):
    """Begins an operator's row of the table. The kernel's first argument follows it."""

    kernel: int  # its address; 0 ends the table
    rows: Any
    rows_per_task: Any
    columns: Any = 1
    splits: Any = 1  # the least number of tasks to share the columns among


TASK = types.NamedTuple([types.int64] * 4 + [FLOATS, types.int64], Task)
TABLE_WIDTH = 32

_TASKS_PER_THREAD = 4  # so that threads of unequal speed finish together
_YIELD_EVERY_NS = 100_000
_LINGER_NS = 300_000  # for a step that follows at once; waking a thread takes a good part of this

# The words that the threads share. Tasks are numbered from the start of the process, and never again.
_CLAIMED, _OPENED, _DONE, _OPERATOR, _FIRST_TASK, _SPLITS = range(6)
_TABLE, _THREADS, _SCRATCH, _SCRATCH_BYTES = range(6, 10)  # the only ones that Python writes
_KERNEL, _ROWS, _ROWS_PER_TASK, _COLUMNS, _LEAST_SPLITS, _ARGUMENTS = range(len(Header._fields) + 1)


class ThreadPool:
    def __init__(self, most: int) -> None:
        self._shared = np.zeros(16, np.int64)
        self._work = _native_work(self._shared)
        self._wakeups = [threading.Lock() for _ in range(most - 1)]  # released to wake a helper
        closed = threading.Event()
        helpers = []
        for number, wakeup in enumerate(self._wakeups, 1):
            wakeup.acquire()
            serve = functools.partial(_helper_loop, self._work, number, wakeup, closed)
            helpers.append(threading.Thread(target=serve, name="busload-kernels", daemon=True))
            helpers[-1].start()
        self.close = weakref.finalize(self, _stop, helpers, self._wakeups, closed)

    def run(self, table: int, threads: int, scratch: int, scratch_bytes: int) -> None:
        """`table` and `scratch` are addresses."""
        self._shared[_TABLE : _SCRATCH_BYTES + 1] = table, threads, scratch, scratch_bytes
        _wake(self._wakeups[: threads - 1])
        self._work(0)


def _native_work(shared: Any) -> Callable[[int], None]:
    signature = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64), ctypes.POINTER(ctypes.c_int64))
    work = signature(entry_point(_work, WORDS, types.int64))
    address = ctypes.c_int64(shared.ctypes.data)
    address.owner = shared  # type: ignore[attr-defined]
    return lambda thread: work(address, ctypes.c_int64(thread))


def _helper_loop(
    work: Callable[[int], None], number: int, wakeup: threading.Lock, closed: threading.Event
) -> None:
    while wakeup.acquire() and not closed.is_set():
        work(number)


def _wake(wakeups: list[threading.Lock]) -> None:
    for wakeup in wakeups:
        if wakeup.locked():
            wakeup.release()


def _stop(helpers: list[threading.Thread], wakeups: list[threading.Lock], closed: threading.Event) -> None:
    closed.set()
    _wake(wakeups)
    for helper in helpers:
        if helper is not threading.current_thread():  # the collector may run on any thread
            helper.join()


@kernel
def _work(shared: Pointer, thread: int) -> None:
    """Thread 0 begins the table, and returns at its end. A helper returns when there is no more to do."""
    if thread == 0:
        _open(shared, _words_at(shared[_TABLE]))
    last_rows = -1
    worked_at = yielded_at = _now()
    while True:
        task = _read(shared + _CLAIMED)
        if task < _read(shared + _OPENED) and thread < _read(shared + _THREADS):
            if not _compare_and_swap(shared + _CLAIMED, task, task + 1):
                continue
            last_rows = _run(shared, thread, task, last_rows)
            worked_at = _now()
            if thread == 0:
                yielded_at = worked_at  # it yields only while it waits, perhaps for a helper on its own core
        elif thread == 0 and not _read(shared + _OPERATOR):
            return
        now = _now()
        if now - yielded_at > _YIELD_EVERY_NS:
            is_spare = not _read(shared + _OPERATOR) or thread >= _read(shared + _THREADS)
            if thread and is_spare and now - worked_at > _LINGER_NS:
                return
            _yield()
            yielded_at = _now()


@kernel
def _open(shared: Pointer, operator: Pointer) -> None:
    """Offer the tasks of this operator, or of the next that has any."""
    while operator[_KERNEL] and not operator[_ROWS] * operator[_COLUMNS]:
        operator += TABLE_WIDTH
    if not operator[_KERNEL]:
        _write(shared + _OPERATOR, 0)
        return
    blocks = ceil_div(operator[_ROWS], operator[_ROWS_PER_TASK])
    threads, splits = shared[_THREADS], operator[_LEAST_SPLITS]
    if blocks < _TASKS_PER_THREAD * threads:
        splits = round_up(splits, threads)
    shared[_SPLITS] = min(splits, operator[_COLUMNS])
    shared[_FIRST_TASK] = shared[_OPENED]
    _write(shared + _OPERATOR, _address(operator))
    _write(shared + _OPENED, shared[_OPENED] + blocks * shared[_SPLITS])


@kernel
def _run(shared: Pointer, thread: int, task: int, last_rows: int) -> int:
    """Returns a number for the task's rows. Whoever finishes an operator opens the next."""
    operator, splits, opened = _words_at(shared[_OPERATOR]), shared[_SPLITS], shared[_OPENED]
    block, split = divmod(task - shared[_FIRST_TASK], splits)
    first_row = block * operator[_ROWS_PER_TASK]
    rectangle = Task(
        first_row,
        min(first_row + operator[_ROWS_PER_TASK], operator[_ROWS]),
        operator[_COLUMNS] * split // splits,
        operator[_COLUMNS] * (split + 1) // splits,
        _floats_at(shared[_SCRATCH] + thread * shared[_SCRATCH_BYTES]),
        int(task - split != last_rows),
    )
    _launch(operator[_KERNEL], operator + _ARGUMENTS, rectangle)
    if _increment(shared + _DONE) + 1 == opened:
        _open(shared, operator + TABLE_WIDTH)
    return task - split


@primitive(types.none)
def _launch(builder: Builder, address: Value, arguments: Value, task: Value) -> None:
    spilled = cgutils.alloca_once_value(builder, task)
    signature = ir.FunctionType(ir.VoidType(), [arguments.type, spilled.type])
    builder.call(builder.inttoptr(address, signature.as_pointer()), [arguments, spilled])


@primitive(types.int64)
def _now(builder: Builder) -> Value:
    found = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
    call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), found)
    seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(found))
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)


@primitive(types.boolean)
def _compare_and_swap(builder: Builder, word: Value, old: Value, new: Value) -> Value:
    return builder.extract_value(builder.cmpxchg(word, old, new, "acq_rel", "acquire"), 1)


_read = primitive(types.int64)(lambda builder, word: builder.load_atomic(word, "acquire", 8))
_write = primitive(types.none)(lambda builder, word, new: builder.store_atomic(new, word, "release", 8))
_increment = primitive(types.int64)(lambda builder, word: builder.atomic_rmw("add", word, I64(1), "acq_rel"))
_yield = primitive(types.int32)(lambda builder: call(builder, "sched_yield", I32))
_address = primitive(types.int64)(lambda builder, pointer: builder.ptrtoint(pointer, I64))
_words_at = primitive(WORDS)(lambda builder, address: builder.inttoptr(address, WORDS.llvm))
_floats_at = primitive(FLOATS)(lambda builder, address: builder.inttoptr(address, FLOATS.llvm))
