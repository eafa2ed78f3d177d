"""Attention over the paged KV cache, inside an ONNX graph.

A step tells the graph which queries and which slots go together. A token's sums run over the same numbers in
the same order, whatever else is in the step. That matters in int8, where the least difference can tip a
rounding and grow from layer to layer.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from busload.batching.scheduler.sequences import TokenChunk
from busload.workers.engines.generation.attention.cache import Indices, KVCache
from busload.workers.engines.generation.attention.gather import MOST_GATHERED, PagedAttention, Scoring
from busload.workers.engines.hardware.onnx_graph import Graph, InPlaceSession, flattened, open_session

_MOST_SCORES = 2**19  # for one head, at once
_LONGEST_CHUNK = 128  # tokens; nearly half of a longer one's scores would only be masked
_MOST_PADDING = 300  # tokens of context, which cost about as much as another part
_ALIGNMENT = 256  # a window starts on a multiple of this, so that its sums are always grouped alike


class _Part(NamedTuple):
    """Chunks of one size, with their contexts padded on the right to one length."""

    queries: Indices  # (chunks, key heads, its query heads * tokens), as rows of (tokens * heads, size)
    slots: Indices  # (context, chunks)
    mask: NDArray[np.float32]  # (chunks, 1, tokens, context)


class AttentionWriter:
    """Adds each layer's attention to a graph, and the inputs that `OnnxAttention` fills."""

    def __init__(self, graph: Graph, group: int) -> None:
        """`group` is the number of heads that share a key."""
        self._group = group
        self.caches: dict[str, str] = {}  # each layer's keys and values: the input's name, and the output's
        self._graph = graph
        self._new_slots = graph.input("new slots", np.int64, ["new", 1])
        self._plans: dict[int | None, list[str]] = {}

    def add(self, query: str, key: str, value: str, shape: tuple[int, ...], scoring: Scoring) -> str:
        """Store the keys and values, and attend. The result is (1, tokens, heads, size).

        `shape` is that of one token's keys: (key heads, size).
        """
        graph, size = self._graph, shape[1]
        query = graph.add("Reshape", query, [-1, size])
        keys, values = self._stored(key, shape), self._stored(value, shape)
        multiply = partial(graph.add, "com.microsoft.FusedMatMul", transBatchB=1)  # by strides, with no copy

        def attend(queries: str, slots: str, mask: str) -> str:
            pair = graph.add("Gather", query, queries), graph.add("Gather", keys, slots)
            scores = multiply(*pair, transB=1, alpha=scoring.scale)
            masks = graph.add("Tile", mask, [1, 1, self._group, 1])
            weights = graph.add("Softmax", graph.add("Add", scores, masks))
            mixed = multiply(weights, graph.add("Gather", values, slots))
            return graph.add("Reshape", mixed, [-1, size])

        order, *parts = self._plan(scoring.window)
        body = graph.subgraph(attend, (np.int64, np.int64, np.float32))
        mixed = graph.add("ConcatFromSequence", graph.add("SequenceMap", *parts, body=body), axis=0)
        return graph.add("Gather", mixed, order)

    def _stored(self, rows: str, shape: tuple[int, ...]) -> str:
        graph = self._graph
        cache = graph.input(f"cache {len(self.caches)}", np.float32, ["slots", *shape])
        rows = graph.add("Reshape", rows, [-1, *shape])
        self.caches[cache] = graph.add("ScatterND", cache, self._new_slots, rows)
        return self.caches[cache]

    def _plan(self, window: int | None) -> list[str]:
        """The inputs that all layers with this window share: the rows' order, and each field of `_Part`."""
        if window not in self._plans:
            graph = self._graph
            self._plans[window] = [
                graph.input(f"order {window}", np.int64, [1, "tokens", "heads"]),
                graph.input_list(f"queries {window}", np.int64),
                graph.input_list(f"slots {window}", np.int64),
                graph.input_list(f"mask {window}", np.float32),
            ]
        return self._plans[window]


class OnnxAttention(PagedAttention):
    """One step's inputs for the attention that is in a graph."""

    name = "ONNX"
    block_size = 4  # as for sparse attention

    def inputs(self, heads: int, windows: set[int | None]) -> dict[str, NDArray[Any]]:
        inputs = {"new slots": self._new_slots.numpy()[:, None]}
        for window in windows:
            parts, first = [], 0
            for run in _runs(self._chunks):
                parts.append(self._part(run, first, heads, window))
                first += len(run) * run[0].size
            # Where each token's heads are, among the rows that the parts give.
            _, order = np.unique(np.concatenate([part.queries.ravel() for part in parts]), return_index=True)
            inputs[f"order {window}"] = order.reshape(1, -1, heads)
            for name, arrays in zip(_Part._fields, zip(*parts, strict=True), strict=True):
                inputs |= flattened(f"{name} {window}", arrays)
        return inputs

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """A first layer's attention in a graph of its own, for the check at load."""
        graph = Graph()
        writer = AttentionWriter(graph, group=query.shape[1] // key.shape[1])
        given = {"query": query, "key": key, "value": value}
        query_rows, key_rows, value_rows = (graph.input(name, np.float32, None) for name in given)
        mixed = writer.add(query_rows, key_rows, value_rows, tuple(key.shape[1:]), scoring)
        session = open_session(graph.serialize(mixed, *writer.caches.values()), threads=1)
        inputs = {name: rows.contiguous().numpy() for name, rows in given.items()}
        inputs |= self.inputs(query.shape[1], {scoring.window})
        return torch.from_numpy(over_cache(session, writer.caches, self.cache).run(inputs)[0])

    def _part(self, run: list[TokenChunk], first: int, heads: int, window: int | None) -> _Part:
        size = run[0].size
        queries = _query_rows(run, first, heads, key_heads=self.cache.keys[0].shape[1])
        starts = np.array([chunk.start for chunk in run])
        ends = starts + size
        oldest = (starts + 1 - window).clip(0) // _ALIGNMENT * _ALIGNMENT if window else 0 * starts
        context = oldest[:, None] + np.arange((ends - oldest).max())
        # Padding repeats a slot of the sequence's own: a mask would not hide a stranger's NaN.
        own = np.minimum(context, ends[:, None] - 1)
        slots = np.stack([self.cache.visible_slots(c, None)[at] for c, at in zip(run, own, strict=True)])
        positions = starts[:, None] + np.arange(size)
        behind = positions[:, :, None] - context[:, None]
        hidden = (behind < 0) | (behind >= window) if window else behind < 0
        mask = np.where(hidden, np.float32(-np.inf), np.float32(0))[:, None]
        return _Part(queries, slots.T, mask)


def over_cache(session: Any, names: dict[str, str], cache: KVCache) -> InPlaceSession:
    """A session whose graph reads and writes the cache where it lies."""
    arrays = (states.numpy() for pair in zip(cache.keys, cache.values, strict=True) for states in pair)
    return InPlaceSession(session, dict(zip(names.items(), arrays, strict=True)))


def _query_rows(run: list[TokenChunk], first: int, heads: int, key_heads: int) -> Indices:
    """`_Part.queries`, for a run that begins at the step's token `first`."""
    size = run[0].size
    rows = first * heads + np.arange(len(run) * size * heads).reshape(len(run), size, key_heads, -1)
    queries = rows.transpose(0, 2, 3, 1).reshape(len(run), key_heads, -1)
    # A single row would get a kernel that sums in another order.
    return queries.repeat(2, axis=2) if queries.shape[2] == 1 else queries


def _runs(chunks: Sequence[TokenChunk]) -> list[list[TokenChunk]]:
    """Neighbours that are worth padding to one length."""
    runs: list[list[TokenChunk]] = []
    for chunk in _pieces(chunks):
        if runs and chunk.size == runs[-1][0].size and _fit_together([*runs[-1], chunk]):
            runs[-1].append(chunk)
        else:
            runs.append([chunk])
    return runs


def _fit_together(run: list[TokenChunk]) -> bool:
    ends = [chunk.end for chunk in run]
    padded = len(run) * max(ends)
    return padded - sum(ends) <= _MOST_PADDING and padded <= min(MOST_GATHERED, _MOST_SCORES // run[0].size)


def _pieces(chunks: Sequence[TokenChunk]) -> Iterator[TokenChunk]:
    """The chunks, cut so that no one's scores take much memory."""
    for chunk in chunks:
        most = max(1, min(_LONGEST_CHUNK, _MOST_SCORES // chunk.end))
        for start in range(chunk.start, chunk.end, most):
            yield TokenChunk(chunk.sequence, start, min(start + most, chunk.end))
