"""Capturing a CUDA graph."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator

import torch

from busload.workers.engines.failures import first_line, is_out_of_memory
from busload.workers.engines.locks import DEVICE

Work = Callable[[], object]


class CudaRecorder:
    """Captures graphs that share their working memory, and so must keep no result there."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Work) -> Work:
        """A function that launches the kernels of `work` again."""
        with DEVICE:  # torch allows one capture at a time, and other threads' work can break it off
            return self._capture(work)

    def _capture(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        try:
            # `torch.cuda.graph` alone would stay on its stream after a failure.
            with torch.cuda.stream(self._stream):
                # A first run lets libraries set themselves up. It also finds a model that waits for the
                # device, before that can break off a capture and leak its memory (pytorch PR 190308).
                with _waits_forbidden():
                    work()
                capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
                with _own_workspace(), capture:
                    work()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # A broken capture raises what a broken device does, but only the latter fails this call too.
            torch.cuda.synchronize()
            raise NotImplementedError(f"a step cannot be captured: {first_line(error)}") from None
        return graph.replay


@contextlib.contextmanager
def _own_workspace() -> Iterator[None]:
    """Have cuBLAS take its workspace from the graph's memory, as torch's compiler does.

    The one that it has is its stream's, and the end of any other graph on that stream would free it.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextlib.contextmanager
def _waits_forbidden() -> Iterator[None]:
    """On this thread. torch's own error for a wait would be raised on every thread, a task's included."""
    before, waiting = torch.cuda.get_sync_debug_mode(), set()

    def note(message: Warning | str, *_: object, **__: object) -> None:
        if "called a synchronizing" in str(message):
            waiting.add(threading.current_thread())

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if threading.current_thread() in waiting:
        raise RuntimeError("it waits for the device")
