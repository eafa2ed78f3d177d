"""Steps as CUDA graphs: one launch in place of several hundred.

A graph repeats the same kernels on the same addresses. So it has a buffer for its inputs, and serves any step
whose arrays are no longer than those that it was captured with, by padding them with zeros.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from operator import le
from typing import Any

import numpy as np
import torch
from torch import Tensor

from busload.workers.engines.failures import first_line, is_fatal, is_out_of_memory
from busload.workers.engines.hardware.devices import copy_in, upload
from busload.workers.engines.ladder import require_close
from busload.workers.engines.locks import DEVICE
from busload.workers.engines.ops.cuda.plan import StepPlan
from busload.workers.engines.ops.cuda.recorder import CudaRecorder
from busload.workers.engines.ops.interface import Numbers

log = logging.getLogger(__name__)

Step = Callable[..., Tensor]

# Blocks in all of a step's contexts. A step with more is eager, and so slow that its launches are hidden.
_TABLE_ROOM = 2**20
# Padding changes the rounding, and nothing else.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}


def buckets(most_tokens: int) -> Iterator[int]:
    """The sizes of step that get a graph. Past 128 tokens, at most a ninth of one is padding."""
    size = 1
    while size < most_tokens:
        yield size
        size += size if size < 16 else max(16, 2 ** (size.bit_length() - 4))
    yield most_tokens


def on_device(inputs: Sequence[Any], device: torch.device) -> list[Any]:
    """With tensors in place of their arrays."""
    return _map_arrays(inputs, lambda array, is_table: upload(array, device))


def _map_arrays(inputs: Sequence[Any], replace: Callable[[Numbers, bool], Any]) -> list[Any]:
    """`replace` takes each array, a plan's included, and whether it is a block table."""

    def replaced(given: Any, name: str = "") -> Any:
        return replace(given, name == "block_table") if isinstance(given, np.ndarray) else given

    return [
        StepPlan(*map(replaced, given, given._fields)) if isinstance(given, StepPlan) else replaced(given)
        for given in inputs
    ]


class _Inputs:
    """A step's arguments, taken apart. Block tables are long and vary, so they travel on their own."""

    def __init__(self, given: Sequence[Any]) -> None:
        self.given = given
        self.arrays: list[Numbers] = []
        self.tables: list[Numbers] = []
        _map_arrays(given, lambda array, is_table: (self.tables if is_table else self.arrays).append(array))
        self.sizes = [array.size for array in self.arrays]
        self.outputs = min(len(each) for each in given if isinstance(each, np.ndarray))
        # A graph is for one cache, and for one choice of the arguments that are None.
        self.signature = tuple(
            id(each.cache) if isinstance(each, StepPlan) else each is None for each in given
        )


class _Graph:
    def __init__(
        self, step: Step, example: _Inputs, tables: Sequence[Tensor], output: Tensor, recorder: CudaRecorder
    ) -> None:
        self._sizes, self._tables, self._output = example.sizes, tables, output
        # Triton compiles another variant for an address that is not a multiple of 16.
        *self._starts, length = accumulate((size + size % 2 for size in example.sizes), initial=0)
        self._buffer = torch.zeros(length, dtype=torch.long, device=output.device)
        starts, own_tables = iter(self._starts), iter(tables)

        def place(array: Numbers, is_table: bool) -> Tensor:
            if is_table:
                return next(own_tables)
            return self._buffer.narrow(0, next(starts), array.size).view(array.shape)

        self._arguments = _map_arrays(example.given, place)  # held, since the graph uses their cache
        self._replay = recorder.record(lambda: output[: example.outputs].copy_(step(*self._arguments)))

    def fits(self, inputs: _Inputs) -> bool:
        return all(map(le, inputs.sizes, self._sizes))

    def run(self, inputs: _Inputs) -> Tensor:
        padded = np.zeros(len(self._buffer), np.int64)
        for start, array in zip(self._starts, inputs.arrays, strict=True):
            padded[start : start + array.size] = array.ravel()
        copy_in(self._buffer, padded)
        for buffer, table in zip(self._tables, inputs.tables, strict=True):
            copy_in(buffer[: len(table)], table)
        self._replay()
        return self._output[: inputs.outputs].to(torch.float32, copy=True)  # the next replay overwrites it


class _Buckets:
    """One function's graphs for one signature. The first is the largest, and lends its buffers."""

    def __init__(self, step: Step, first: _Inputs, result: Tensor, recorder: CudaRecorder) -> None:
        tables = [result.new_zeros(_TABLE_ROOM, dtype=torch.long) for _ in first.tables]
        output = torch.empty_like(result)
        self._new_graph = partial(_Graph, step, tables=tables, output=output, recorder=recorder)
        self._graphs: list[_Graph] = []  # smallest first
        self._scale = _rms(result)  # of the largest step, since a lone output may be near zero

    def find(self, inputs: _Inputs) -> _Graph | None:
        at = bisect_left(self._graphs, True, key=lambda graph: graph.fits(inputs))
        fits = at < len(self._graphs) and all(len(table) <= _TABLE_ROOM for table in inputs.tables)
        return self._graphs[at] if fits else None

    def add(self, inputs: _Inputs, expected: Tensor, tolerance: float) -> None:
        """Raise unless it gives `expected`. The next larger graph must too, which tests its padding."""
        self._graphs.insert(0, self._new_graph(inputs))
        for graph in self._graphs[:2]:
            what = f"a graph differs from an eager step of {inputs.sizes[0]} tokens"
            distance = _rms(_finite(graph.run(inputs)) - _finite(expected)) / self._scale
            require_close(what, distance, tolerance)


def _finite(result: Tensor) -> Tensor:
    """A model may ban tokens with minus infinity, or overflow on the warm-up's random ones."""
    return result.float().nan_to_num(0, 0, 0)


def _rms(result: Tensor) -> float:
    return float(_finite(result).square().mean().sqrt())


class Graphs:
    """All of one backend's. A step that has none runs eagerly."""

    def __init__(self, device: torch.device, dtype: torch.dtype, *, enabled: bool) -> None:
        self.enabled = enabled
        self._device = device
        self._tolerance = _TOLERANCES[dtype]
        self._buckets: dict[Hashable, _Buckets] = {}
        self._recorder: CudaRecorder | None = None  # during the warm-up

    def wrap(self, step: Step) -> Step:
        def run(*given: Any) -> Tensor:
            inputs = _Inputs(given)
            captured = self._buckets.get((step, inputs.signature))
            if captured and not self._recorder and (graph := captured.find(inputs)):
                return graph.run(inputs)
            result = step(*on_device(given, self._device))
            if self._recorder:  # this runs the step again, which stores the same keys
                self._capture(step, inputs, result, self._recorder)
            return result.float()

        return run

    def warm_up(self, run_step: Callable[[int], object], most_tokens: int) -> None:
        """Largest first, so that the others fit in the memory that it took."""
        self._start_afresh()
        try:
            for size in reversed(list(buckets(most_tokens))):
                try:
                    run_step(size)
                except Exception as error:
                    if size == 1 or not is_out_of_memory(error):
                        raise
                    log.warning("a step of %d tokens does not fit in memory; lower --max-batch-tokens", size)
                    self._start_afresh()
        finally:
            self._recorder = None

    def close(self) -> None:
        with DEVICE:  # the end of a graph frees cuBLAS's workspaces, which another's capture may be using
            self._buckets.clear()

    def _start_afresh(self) -> None:
        """A capture that breaks off may spoil the memory that its recorder's graphs share."""
        self.close()
        self._recorder = CudaRecorder(self._device) if self.enabled else None

    def _capture(self, step: Step, inputs: _Inputs, result: Tensor, recorder: CudaRecorder) -> None:
        key = step, inputs.signature
        try:
            if key not in self._buckets:
                self._buckets[key] = _Buckets(step, inputs, result, recorder)
            self._buckets[key].add(inputs, result, self._tolerance)
        except Exception as error:
            if is_fatal(error) or is_out_of_memory(error):
                raise
            self.enabled = False
            self._start_afresh()
            log.warning("CUDA graphs cannot be used, so steps are much slower: %s", first_line(error))
