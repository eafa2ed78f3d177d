"""Has a GPU capture every graph at load, over the cache that it will serve. It checks each against eager."""

import numpy as np
import torch

from busload.batching.scheduler.sequences import SequenceState, TokenChunk
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.paged.runner import ModelRunner
from busload.workers.engines.hardware.reference import LONG_CONTEXT
from busload.workers.engines.ops.cuda.backend import CudaOps
from busload.workers.engines.ops.cuda.graphs import BUCKETS, bucket_for
from busload.workers.engines.ops.interface import KVCache

_LENGTHS = (LONG_CONTEXT, 280)  # past the end of a page


@torch.inference_mode()
def capture_graphs(checkpoint: ModelCheckpoint, runner: ModelRunner, cache: KVCache, most_rows: int) -> None:
    """Ready the runner for steps of up to so many decoded tokens. The cache is unused."""
    if not (isinstance(runner.ops, CudaOps) and runner.ops.graphs):
        return
    random = np.random.default_rng(0)
    sizes = [size for size in BUCKETS if size <= bucket_for(most_rows)]
    for adapter in ["", *list(checkpoint.adapter_fingerprints)[:1]]:  # a graph with one serves them all
        tokens = []
        for at, length in enumerate(_LENGTHS[: cache.blocks]):  # random tokens, in interleaved blocks
            blocks = list(range(cache.blocks - 1 - at, -1, -len(_LENGTHS)))
            length = min(length, checkpoint.context, len(blocks) * runner.ops.block_size)
            ids = random.integers(checkpoint.vocabulary, size=length).tolist()
            text = SequenceState(at, 0, ids, blocks=blocks[: runner.blocks_for(length)], adapter=adapter)
            runner.run(cache, [TokenChunk(text, 0, length)])
            # Computing a token again changes nothing, so any of these can stand for a sequence.
            tokens += [TokenChunk(text, place, place + 1) for place in range(length)]
        for size in reversed(sizes):
            rows = size - 1 if size > 2 else size  # one row of padding, where a step can have any
            runner.run(cache, [tokens[at] for at in np.resize(random.permutation(len(tokens)), rows)])
