"""One model call of the paged path."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from busload.batching.scheduler.sequences import TokenChunk
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.paged.limits import step_limits
from busload.workers.engines.models.layers import LayerMaker
from busload.workers.engines.models.llama import Llama
from busload.workers.engines.models.t5 import T5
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
        # Maps a token to itself, and a placeholder, which is a negative index, to its sample.
        length = checkpoint.vocabulary + step_limits(checkpoint).sequences
        self._token_table = torch.arange(length if self.ops.is_asynchronous else 0, device=self.ops.device)

    def run(self, cache: KVCache, chunks: Sequence[TokenChunk]) -> Tensor:
        """Compute the chunks, and return the float32 logits of each one's `outputs` in turn."""
        return self._logits(cache, chunks, self._pack(chunks)).float()

    def warm_up(self, cache: KVCache, chunks: Sequence[TokenChunk]) -> None:
        self.run(cache, chunks)

    def placeholders(self, samples: Tensor) -> range:
        """Numbers that the next step may have in place of these tokens, which only the device knows."""
        torch.clamp(samples, min=0, out=self._token_table[-len(samples) :])
        return range(-len(samples), 0)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.ops.block_size)

    @abstractmethod
    def _logits(self, cache: KVCache, chunks: Sequence[TokenChunk], packed: Packed) -> Tensor: ...

    def _captured(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`forward` takes the step's tokens first, with their placeholders filled in."""
        if not self.ops.is_asynchronous:
            return self.ops.capture(forward)
        table = self._token_table
        return self.ops.capture(lambda tokens, *others: forward(table[tokens], *others))

    def _pack(self, chunks: Sequence[TokenChunk]) -> Packed:
        tokens: list[int] = []
        wanted: list[int] = []
        for chunk in chunks:
            tokens += chunk.tokens
            wanted += range(len(tokens) - chunk.outputs, len(tokens))
        adapters = wanted_adapters = None
        if (numbers := self._checkpoint.adapter_numbers(c.sequence.adapter for c in chunks)) is not None:
            adapters = numbers.repeat([chunk.size for chunk in chunks])
            wanted_adapters = adapters[wanted]
        return Packed(np.array(tokens), np.array(wanted), adapters, wanted_adapters)

    def _plan(self, cache: KVCache, chunks: Sequence[TokenChunk]) -> Plan:
        segments = [Segment(range(c.start, c.end), range(c.end), c.sequence.blocks) for c in chunks]
        return self.ops.plan(segments, cache)


class LlamaRunner(ModelRunner):
    name = "our layers"

    def __init__(self, checkpoint: ModelCheckpoint, make: LayerMaker, model: Any) -> None:
        super().__init__(checkpoint, make, model)
        llama = Llama(make, model, checkpoint.context)
        self.layers = llama.attention_specs
        self._forward = self._captured(self.ops.record(llama))

    def _logits(self, cache: KVCache, chunks: Sequence[TokenChunk], packed: Packed) -> Tensor:
        tokens, wanted, adapters, wanted_adapters = packed
        return self._forward(tokens, self._plan(cache, chunks), wanted, adapters, wanted_adapters)


class T5Runner(ModelRunner):
    """A step is two calls: the encoder reads its new prompts, and the decoder takes all the other tokens."""

    name = "our layers"

    def __init__(self, checkpoint: ModelCheckpoint, make: LayerMaker, model: Any) -> None:
        super().__init__(checkpoint, make, model)
        t5 = T5(make, model)
        self.layers = t5.attention_specs
        self._encode = self.ops.capture(self.ops.record(t5.encode))
        self._decode = self._captured(self.ops.record(t5.decode))

    def run(self, cache: KVCache, chunks: Sequence[TokenChunk]) -> Tensor:
        if prompts := [TokenChunk(c.sequence, 0, c.sequence.encoded) for c in chunks if c.has_encoded]:
            self._read_prompts(cache, prompts)
        return super().run(cache, [replace(c, start=max(c.start, c.sequence.encoded)) for c in chunks])

    def warm_up(self, cache: KVCache, chunks: Sequence[TokenChunk]) -> None:
        self._read_prompts(cache, [TokenChunk(chunk.sequence, 0, chunk.size) for chunk in chunks])
        self.run(cache, chunks)

    def _read_prompts(self, cache: KVCache, prompts: Sequence[TokenChunk]) -> None:
        tokens, _, adapters, _ = self._pack(prompts)
        whole = [Segment(range(c.end), range(c.end), c.sequence.blocks) for c in prompts]
        self._encode(tokens, self.ops.plan(whole), self.ops.plan(whole, cache), adapters)

    def _logits(self, cache: KVCache, chunks: Sequence[TokenChunk], packed: Packed) -> Tensor:
        tokens, wanted, adapters, wanted_adapters = packed
        answers, prompts = [], []
        for chunk in chunks:
            positions, sequence = range(chunk.start, chunk.end), chunk.sequence
            answers.append(Segment(positions, range(sequence.encoded, chunk.end), sequence.blocks))
            prompts.append(Segment(positions, range(sequence.encoded), sequence.blocks))
        plans = self.ops.plan(answers, cache), self.ops.plan(prompts, cache)
        return self._decode(tokens, *plans, wanted, adapters, wanted_adapters)
