"""One model call of the paged path."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from busload.batching.scheduler.sequences import TokenChunk, decode_rows
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.models.layers import LayerMaker
from busload.workers.engines.models.llama import Llama
from busload.workers.engines.ops.cuda.backend import CudaOps
from busload.workers.engines.ops.interface import AttentionSpec, Indices, KVCache, Plan, Segment


class Packed(NamedTuple):
    """A step's tokens in one row."""

    tokens: Indices
    wanted: Indices  # the rows that logits are to follow
    adapters: Indices | None  # each row's, unless the step has none
    wanted_adapters: Indices | None


class ModelRunner(ABC):
    name: str
    layers: Sequence[AttentionSpec]
    needs_torch_threads = False

    def __init__(self, checkpoint: ModelCheckpoint, make: LayerMaker, model: Any) -> None:
        self.ops = make.ops
        self._checkpoint = checkpoint

    def run(self, cache: KVCache, chunks: Sequence[TokenChunk]) -> Tensor:
        """Compute the chunks, and return the float32 logits of each one's `outputs` in turn."""
        tokens: list[int] = []
        wanted: list[int] = []
        for chunk in chunks:
            tokens += chunk.tokens
            wanted += range(len(tokens) - chunk.outputs, len(tokens))
        adapters = wanted_adapters = None
        if (numbers := self._checkpoint.adapter_numbers(c.sequence.adapter for c in chunks)) is not None:
            adapters = numbers.repeat([chunk.size for chunk in chunks])
            wanted_adapters = adapters[wanted]
        packed = Packed(np.array(tokens), np.array(wanted), adapters, wanted_adapters)
        return self._logits(cache, chunks, packed).float()

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.ops.block_size)

    @abstractmethod
    def _logits(self, cache: KVCache, chunks: Sequence[TokenChunk], packed: Packed) -> Tensor: ...

    def _plan(self, cache: KVCache, chunks: Sequence[TokenChunk]) -> Plan:
        if isinstance(self.ops, CudaOps):  # its graphs and its fastest kernel take only single tokens
            chunks = decode_rows(chunks)
        segments = [Segment(range(c.start, c.end), range(c.end), c.sequence.blocks) for c in chunks]
        return self.ops.plan(segments, cache)


class LlamaRunner(ModelRunner):
    name = "our layers"

    def __init__(self, checkpoint: ModelCheckpoint, make: LayerMaker, model: Any) -> None:
        super().__init__(checkpoint, make, model)
        llama = Llama(make, model, checkpoint.context)
        self.layers = llama.attention_specs
        self._forward = self.ops.record(llama)

    def _logits(self, cache: KVCache, chunks: Sequence[TokenChunk], packed: Packed) -> Tensor:
        tokens, wanted, adapters, wanted_adapters = packed
        return self._forward(tokens, self._plan(cache, chunks), wanted, adapters, wanted_adapters)
