"""Steps of every size, run at load over the cache that will serve, for a backend to compile and capture."""

import numpy as np
import torch

from busload.batching.scheduler.sequences import SequenceState, TokenChunk, block_table
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.paged.limits import StepLimits
from busload.workers.engines.generation.paged.runner import ModelRunner
from busload.workers.engines.hardware.probe_length import LONG_CONTEXT
from busload.workers.engines.ops.interface import KVCache

_PROBES = 2  # that an audit may add to a step


@torch.inference_mode()
def warm_up(
    checkpoint: ModelCheckpoint, runner: ModelRunner, limits: StepLimits, cache: KVCache, audit_tokens: int
) -> None:
    """The chunks are all parts of one random text. Where they overlap, they store the same keys."""
    random, encoded = np.random.default_rng(0), int(checkpoint.has_encoder)
    longest = min(checkpoint.context, cache.blocks * runner.ops.block_size)
    most_chunks = max(limits.sequences, limits.drafts.rows) + _PROBES
    overrun = longest if checkpoint.has_encoder else 0  # its last prompt runs whole
    most_tokens = min(limits.tokens + audit_tokens + overrun, most_chunks * (longest - encoded))
    length = min(longest, LONG_CONTEXT + most_tokens // most_chunks + encoded)
    tokens = random.integers(checkpoint.vocabulary, size=length).tolist()
    blocks = block_table(reversed(range(runner.blocks_for(length))))
    adapters = ["", *list(checkpoint.adapter_fingerprints)[:1]]  # a graph with one serves them all

    def run_step(size: int) -> None:
        sizes = [len(part) for part in np.array_split(range(size), min(size, most_chunks))]
        starts = random.integers(encoded, length + 1 - np.array(sizes)).tolist()
        for adapter in adapters:
            text = SequenceState(0, 0, tokens, blocks=blocks, adapter=adapter, encoded=encoded)
            chunks = [
                TokenChunk(text, start, start + size) for start, size in zip(starts, sizes, strict=True)
            ]
            runner.warm_up(cache, chunks)

    runner.ops.warm_up(run_step, most_tokens)
