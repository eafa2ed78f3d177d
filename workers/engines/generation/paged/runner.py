"""One model call of the paged path."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor, nn

from busload.batching.scheduler.sequences import TokenChunk, output_rows
from busload.workers.engines.generation.adapters.stacked import StackedAdapters
from busload.workers.engines.generation.attention.cache import KVCache, LayerShape
from busload.workers.engines.generation.attention.gather import PagedAttention
from busload.workers.engines.generation.paged.graphs import DecodeGraphs


@dataclass(eq=False)
class ModelRunner:
    """A way to run the model. Each fast feature is one argument, and is chosen apart from the others."""

    decoder: nn.Module  # `FusedLlama`, `StockDecoder` or `Int8Llama`
    layers: list[LayerShape]
    attention: type[PagedAttention]  # the kernel; `GroupedVarlenAttention` adds grouped-query decoding
    graphs: bool = False  # whether decode-only steps are CUDA graphs, which takes a varlen attention
    adapters: StackedAdapters = field(default_factory=StackedAdapters)  # attached to the decoder
    precision: str = ""  # if it is not the checkpoint's dtype
    _captured: DecodeGraphs | None = field(default=None, init=False, repr=False)

    def run(self, cache: KVCache, chunks: Sequence[TokenChunk]) -> Tensor:
        """Compute the chunks, and return the float32 logits of each one's `outputs` in turn."""
        is_adapted = self.adapters.any_of(chunk.sequence.adapter for chunk in chunks)
        if self.graphs and not is_adapted and (captured := self.graphs_over(cache)).can_run(chunks):
            return captured.run(chunks)
        return self.run_eagerly(cache, chunks)

    def graphs_over(self, cache: KVCache, context: int | None = None) -> DecodeGraphs:
        """A graph holds its cache's addresses, so another cache gets new ones."""
        if self._captured is None or self._captured.cache is not cache:
            capacity = cache.blocks * cache.block_size
            longest = min(context or capacity, capacity)
            self._captured = DecodeGraphs(self.decoder, self.attention, cache, longest)
        return self._captured

    def run_eagerly(self, cache: KVCache, chunks: Sequence[TokenChunk]) -> Tensor:
        # Attention takes neighbouring single tokens with contexts of like length in one call.
        order = sorted(range(len(chunks)), key=lambda at: (not chunks[at].is_decode, chunks[at].end))
        packed = [chunks[at] for at in order]
        tokens = [token for chunk in packed for token in chunk.tokens]
        positions = [position for chunk in packed for position in range(chunk.start, chunk.end)]
        wanted = np.array(output_rows(chunks, order))
        sizes = [chunk.size for chunk in packed]
        uploaded = cache.upload(np.concatenate([tokens, positions, wanted]))
        inputs = uploaded.split([len(tokens), len(tokens), len(wanted)])
        with self.adapters.applied([chunk.sequence.adapter for chunk in packed], sizes, wanted):
            logits: Tensor = self.decoder(*inputs, self.attention(cache, packed))
        return logits.float()
