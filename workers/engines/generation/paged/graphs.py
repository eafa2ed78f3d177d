"""Decode-only steps as CUDA graphs: one launch in place of several hundred.

A graph repeats the same kernels on the same addresses. So each size of batch has buffers of its own, which a
step overwrites, and a batch is padded up to the next size with rows that use only the cache's spare block.
"""

import contextlib
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from busload.batching.scheduler.sequences import SequenceState, TokenChunk, output_rows
from busload.workers.engines.generation.attention.cache import Indices, KVCache, Unsupported
from busload.workers.engines.generation.attention.gather import PagedAttention
from busload.workers.engines.generation.attention.varlen import VarlenAttention

BUCKETS = (1, 2, 4, 8, *range(16, 513, 16))

Work = Callable[[], object]


def bucket_for(sequences: int) -> int:
    """The size of batch that they are padded to, or the largest if there are too many."""
    return BUCKETS[bisect_left(BUCKETS, min(sequences, BUCKETS[-1]))]


class DecodeGraphs:
    """One decoder's graphs over one KV cache. Each is captured when it is first needed."""

    def __init__(
        self, decoder: nn.Module, attention: type[PagedAttention], cache: KVCache, longest: int
    ) -> None:
        if not issubclass(attention, VarlenAttention):
            raise Unsupported(f"{attention.name} attention changes shape from step to step")
        self.cache = cache
        self._decoder = decoder
        self._attention = attention
        self._longest = longest
        self._recorder = CudaRecorder(cache.device)
        self._padding = TokenChunk(SequenceState(-1, 0, [0], blocks=[cache.spare_block]), 0, 1)
        self._graphs: dict[int, Callable[[Sequence[TokenChunk]], Tensor]] = {}
        self._logits = torch.empty(0)

    def can_run(self, chunks: Sequence[TokenChunk]) -> bool:
        if not all(chunk.is_decode and chunk.end <= self._longest for chunk in chunks):
            return False
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        # Forced and drafted tokens take a row each, but only in a graph that was checked at load.
        return rows <= (BUCKETS[-1] if rows == len(chunks) else max(self._graphs, default=0))

    @torch.inference_mode()
    def run(self, chunks: Sequence[TokenChunk]) -> Tensor:
        """The float32 logits of each chunk's `outputs` in turn."""
        rows = sum(chunk.size for chunk in chunks)
        size = bucket_for(rows)
        if size not in self._graphs:
            self._graphs[size] = self._capture(size)
        logits = self._graphs[size]([*chunks, *[self._padding] * (size - rows)])
        outputs = sum(chunk.outputs for chunk in chunks)
        if outputs < rows:
            logits = logits[self.cache.upload(np.array(output_rows(chunks, range(len(chunks)))))]
        return logits[:outputs].to(torch.float32, copy=True)  # the next replay overwrites them

    def _capture(self, size: int) -> Callable[[Sequence[TokenChunk]], Tensor]:
        cache, decoder = self.cache, self._decoder
        padding = [self._padding] * size
        inputs = cache.upload(_inputs(padding))
        attention = self._attention(cache, padding, self._longest)
        if len(self._logits) < size:  # one buffer serves every smaller size too
            self._logits = decoder(*inputs, attention)
        logits = self._logits[:size]
        replay = self._recorder.record(lambda: logits.copy_(decoder(*inputs, attention)))

        def run(chunks: Sequence[TokenChunk]) -> Tensor:
            inputs.copy_(cache.upload(_inputs(chunks)))
            attention.point_at(chunks)
            replay()
            return logits

        return run


def _inputs(chunks: Sequence[TokenChunk]) -> Indices:
    """The decoder's tokens, their positions, and the rows that it is to give logits for."""
    tokens = [token for chunk in chunks for token in chunk.tokens]
    positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
    return np.array([tokens, positions, np.arange(len(tokens))], np.int64)


class CudaRecorder:
    """Captures graphs that share their working memory, and so must keep no result there."""

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise Unsupported("graphs need a CUDA device")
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
            first_line = str(error).partition("\n")[0]
            raise Unsupported(f"a step cannot be captured: {first_line}") from None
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
