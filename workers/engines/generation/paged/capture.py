"""Capturing every graph at load, over the cache that it will serve, and checking each against eager."""

import numpy as np
import torch

from busload.batching.scheduler.sequences import SequenceState, TokenChunk
from busload.workers.engines.generation.attention.cache import KVCache
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.paged.graphs import BUCKETS, bucket_for
from busload.workers.engines.generation.paged.runner import ModelRunner
from busload.workers.engines.generation.reference import agree
from busload.workers.engines.hardware.reference import LONG_CONTEXT
from busload.workers.engines.ladder import WrongAnswers

_LENGTHS = (LONG_CONTEXT, 280)  # past the end of a page


@torch.inference_mode()
def capture_graphs(checkpoint: ModelCheckpoint, runner: ModelRunner, cache: KVCache, most_rows: int) -> None:
    """Ready the runner for steps of up to so many decoded tokens, or raise. The cache is unused."""
    graphs = runner.graphs_over(cache, checkpoint.context)
    random = np.random.default_rng(0)
    texts = _texts(checkpoint, cache, random)
    for text in texts:
        runner.run_eagerly(cache, [TokenChunk(text, 0, len(text.tokens))])
    # Computing a token again changes nothing, so any token of these texts can stand for a sequence.
    tokens = [TokenChunk(text, at, at + 1) for text in texts for at in range(len(text.tokens))]
    sizes = [size for size in BUCKETS if size <= bucket_for(most_rows)]
    for size in reversed(sizes):  # the largest goes first, so that the others fit in its memory
        rows = size - 1 if size > 2 else size  # one row of padding, where a step can have any
        chunks = [tokens[at] for at in np.resize(random.permutation(len(tokens)), rows)]
        if not agree(graphs.run(chunks), runner.run_eagerly(cache, chunks), checkpoint.dtype):
            raise WrongAnswers(f"the graph for {size} sequences differs from an eager step")


def _texts(checkpoint: ModelCheckpoint, cache: KVCache, random: np.random.Generator) -> list[SequenceState]:
    """Random tokens, in interleaved blocks."""
    texts = []
    for at, length in enumerate(_LENGTHS[: cache.blocks]):
        blocks = list(range(cache.blocks - 1 - at, -1, -len(_LENGTHS)))
        length = min(length, checkpoint.context, len(blocks) * cache.block_size)
        tokens = random.integers(checkpoint.vocabulary, size=length).tolist()
        texts.append(SequenceState(at, 0, tokens, blocks=blocks[: -(-length // cache.block_size)]))
    return texts
