"""Decode-only steps as CUDA graphs: one launch in place of several hundred.

A graph repeats the same kernels on the same addresses. So each size of batch has buffers of its own, which a
step overwrites, and a batch is padded up to the next size with rows that use only the cache's spare block.
"""

import contextlib
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from busload.workers.engines.failures import first_line
from busload.workers.engines.hardware.devices import upload
from busload.workers.engines.ladder import require_close
from busload.workers.engines.ops.cuda.plan import StepPlan
from busload.workers.engines.ops.interface import Segment

BUCKETS = (1, 2, 4, 8, *range(16, 513, 16))
# Padding changes the rounding, and nothing else.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}

Work = Callable[[], object]


def bucket_for(rows: int) -> int:
    """The size of batch that they are padded to, or the largest if there are too many."""
    return BUCKETS[bisect_left(BUCKETS, min(rows, BUCKETS[-1]))]


class DecodeGraphs:
    """One function's graphs over one cache. The first is the largest, and the others fit in its memory.

    The function takes indices and plans, and gives a row for each index of its shortest argument.
    """

    def __init__(self, forward: Callable[..., Tensor], rows: int, like: Tensor) -> None:
        self.most_rows = bucket_for(rows)
        self._forward = forward
        self._recorder = CudaRecorder(like.device)
        self._output = like.new_empty(self.most_rows, like.shape[1])
        self._graphs: dict[int, tuple[list[Tensor], Work]] = {}

    def has(self, rows: int) -> bool:
        return bucket_for(rows) in self._graphs

    def capture(self, inputs: Sequence[Any], rows: int, expected: Tensor) -> None:
        """Capture on nothing but padding, and raise unless a replay on `inputs` then gives `expected`."""
        size, device = bucket_for(rows), self._output.device
        blanks = [_blank(each, size, device) for each in inputs if each is not None]
        buffers = [part for each in blanks for part in ([each] if isinstance(each, Tensor) else each.tensors)]

        def work() -> None:
            fresh = (each if isinstance(each, Tensor) else _over_same_tensors(each) for each in blanks)
            self._output[:size].copy_(
                self._forward(*(each if each is None else next(fresh) for each in inputs))
            )

        self._graphs[size] = buffers, self._recorder.record(work)
        _require_same(self.run(inputs, rows), expected, size)

    def run(self, inputs: Sequence[Any], rows: int) -> Tensor:
        size = bucket_for(rows)
        buffers, replay = self._graphs[size]
        arrays = [array for each in inputs if each is not None for array in _arrays(each, size)]
        for buffer, array in zip(buffers, arrays, strict=True):
            # A block table is narrower than its buffer, and no page past a context's end is read.
            buffer[..., : array.shape[-1]].copy_(upload(array, buffer.device))
        replay()
        wanted = min(len(each) for each in inputs if isinstance(each, np.ndarray))
        return self._output[:wanted].clone()  # the next replay overwrites them


def _require_same(found: Tensor, expected: Tensor, size: int) -> None:
    errors = (found - expected).float().std(dim=1) / expected.float().std(dim=1)
    what = f"the graph for {size} rows differs from an eager step"
    require_close(what, float(errors.max()), _TOLERANCES[expected.dtype])


def _padded(plan: StepPlan, size: int) -> StepPlan:
    assert plan.cache
    padding = Segment(range(1), range(1), [plan.cache.blocks])
    return replace(plan, segments=[*plan.segments, *[padding] * (size - len(plan.segments))])


def _arrays(given: Any, size: int) -> list[NDArray[Any]]:
    if isinstance(given, StepPlan):
        return _padded(given, size).arrays()
    return [np.concatenate([given, np.zeros(size - len(given), np.int64)])]


def _blank(given: Any, size: int, device: torch.device) -> Tensor | StepPlan:
    if isinstance(given, StepPlan) and given.cache:
        return _padded(replace(given, segments=[], longest=given.cache.blocks * given.block_size), size)
    return torch.zeros(size, dtype=torch.long, device=device)


def _over_same_tensors(plan: StepPlan) -> StepPlan:
    """Whatever a plan derives from its tensors must be derived again inside the graph."""
    fresh = replace(plan)
    fresh.tensors = plan.tensors
    return fresh


class CudaRecorder:
    """Captures graphs that share their working memory, and so must keep no result there."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Work) -> Work:
        """A function that launches the kernels of `work` again."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        try:
            # `torch.cuda.graph` alone would stay on its stream after a failure.
            with torch.cuda.stream(self._stream):
                # A first run lets libraries set themselves up. It also finds a model that waits for the
                # device, before that can break off a capture and leak its memory (pytorch PR 190308).
                with _waits_forbidden():
                    work()
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    work()
        except RuntimeError as error:
            # A broken capture raises what a broken device does, but only the latter fails this call too.
            torch.cuda.synchronize()
            raise NotImplementedError(f"a step cannot be captured: {first_line(error)}") from None
        return graph.replay


@contextlib.contextmanager
def _waits_forbidden() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # "a prototype feature"
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
