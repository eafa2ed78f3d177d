"""The paged path's probe for audits."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from busload.batching.scheduler.sequences import TokenChunk
from busload.workers.engines.generation.paged.runner import ModelRunner
from busload.workers.engines.generation.reference import Audit, StockReference, distance
from busload.workers.engines.ops.interface import KVCache

_PREFILLED = 4  # of its tokens, in a step that has prompts


class ResidentProbe:
    """A probe whose context stays in the live cache, in blocks of its own, so that an audit costs one token.

    It therefore also shows a stray write to the cache. In a step with adapters, the short text runs too,
    whole, under one of them. So it does in a step that runs an encoder.
    """

    def __init__(self, reference: StockReference, runner: ModelRunner) -> None:
        self._runner = runner
        self._adapted = reference.adapted
        short = len(reference.short.tokens) if len(self._adapted) > 1 or reference.short.encoded else 0
        self.audit = Audit(_PREFILLED + short)
        self._long_blocks = runner.blocks_for(reference.audit_length)
        self.blocks = self._long_blocks + runner.blocks_for(short)
        self._short_blocks: list[int] = []
        self._rotation = itertools.count()
        self._end = reference.audit_length
        self._expected = reference.long.logits[self._end]
        self._sequence = reference.long.sequence(())

    @torch.inference_mode()
    def prefill(self, cache: KVCache) -> None:
        """Fill the cache's last blocks, and leave the result of a first decode step in `audit`."""
        blocks = list(range(cache.blocks - self.blocks, cache.blocks))
        self._sequence.blocks, self._short_blocks = blocks[: self._long_blocks], blocks[self._long_blocks :]
        self._runner.run(cache, [TokenChunk(self._sequence, 0, self._end)])
        self.run_beside(cache, [])

    def run_beside(self, cache: KVCache, chunks: Sequence[TokenChunk]) -> Tensor:
        """The chunks' logits, from a step with the probe in it. A step that only decodes still does."""
        self.audit.requested = False
        tokens = 1 if all(chunk.is_decode for chunk in chunks) else _PREFILLED
        probes = {TokenChunk(self._sequence, self._end - tokens, self._end): self._expected}
        names = {chunk.sequence.adapter for chunk in chunks if chunk.sequence.adapter or chunk.has_encoded}
        if names:
            text = self._adapted[sorted(names)[next(self._rotation) % len(names)]]
            sequence, end = text.sequence(self._short_blocks), len(text.tokens)
            probes[TokenChunk(sequence, 0, end)] = text.logits[end]
        logits = self._runner.run(cache, [*chunks, *probes])
        self.audit.distance = distance(logits[-len(probes) :], torch.stack(list(probes.values())))
        return logits[: -len(probes)]
