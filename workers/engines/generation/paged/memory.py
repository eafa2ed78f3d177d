"""How large the KV cache is. On a GPU it takes the memory that a largest step leaves."""

import gc
import math

import torch

from busload.batching.scheduler.sequences import SequenceState, TokenChunk, block_table
from busload.errors import ConfigurationError
from busload.kinds.generate import GenerateBody
from busload.workers.engines.failures import is_out_of_memory
from busload.workers.engines.generation.answer import Answer
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.paged.limits import StepLimits
from busload.workers.engines.generation.paged.runner import ModelRunner
from busload.workers.engines.generation.prompts import Prompt
from busload.workers.engines.generation.sampling import Sampler
from busload.workers.engines.hardware.devices import free_beside_neighbours, free_memory
from busload.workers.engines.ops.interface import KVCache
from busload.workers.engines.ops.sdpa import MOST_KEYS
from busload.workers.engines.protocol import SavedProgress

# Parts of the free memory.
_CPU_SHARE = 0.125  # the rest is for other workers on the host
_GPU_SHARE = 0.9  # for the cache and the steps; the rest is for the driver, and for the allocator's gaps
_LEAST_GPU_SHARE = 0.5  # a step that runs out of memory can be halved, but a context cannot


def allocate_cache(
    checkpoint: ModelCheckpoint, runner: ModelRunner, limits: StepLimits, extra_blocks: int
) -> KVCache:
    """The cache for steps within those limits, and `extra_blocks` more."""
    block_bytes = runner.ops.block_bytes(runner.layers)
    asked = checkpoint.options.kv_cache_bytes
    free = free_memory(checkpoint.device)
    if asked is None:
        is_gpu = checkpoint.device.type == "cuda"
        room = _room_on_gpu(checkpoint, runner, limits) if is_gpu else int(free * _CPU_SHARE)
        # An encoder's prompt has a context of its own.
        longest = checkpoint.context * (2 if checkpoint.has_encoder else 1)
        blocks = min(room // block_bytes, limits.sequences * runner.blocks_for(longest))
    elif asked > free:
        raise ConfigurationError(
            f"a KV cache of {asked:,} bytes does not fit: {free:,} are free; lower --kv-cache-bytes"
        )
    else:
        blocks = asked // block_bytes
    if blocks < 1:
        raise ConfigurationError(f"the KV cache needs at least {block_bytes:,} bytes; raise --kv-cache-bytes")
    return runner.ops.cache(runner.layers, blocks + extra_blocks)


def _room_on_gpu(checkpoint: ModelCheckpoint, runner: ModelRunner, limits: StepLimits) -> int:
    device = checkpoint.device
    gc.collect()  # a rung that has just failed may have left its cache in a cycle
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    try:
        _run_largest_step(checkpoint, runner, min(limits.sequences, limits.tokens), limits.tokens)
        peak: float = torch.cuda.max_memory_allocated(device) - before
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        peak = math.inf
    # Asked afterwards, since libraries keep what they took for the step. Gaps among the weights are left out.
    torch.cuda.empty_cache()
    free = free_beside_neighbours(device, checkpoint.options.gpu_headroom_bytes)
    # Graphs keep a step's memory to themselves. Sampling needs its own, and so does each eager step at load.
    return int(max(free * _GPU_SHARE - 2 * peak, free * _LEAST_GPU_SHARE))


@torch.inference_mode()
def _run_largest_step(checkpoint: ModelCheckpoint, runner: ModelRunner, sequences: int, tokens: int) -> None:
    """Long prompts and a full batch, sampled in the costliest way. All its contexts lie in one block."""
    context = min(checkpoint.context, max(MOST_KEYS, tokens))  # attention takes no more memory past that
    cache = runner.ops.cache(runner.layers, 1)
    sequence = SequenceState(0, 0, [0] * context, blocks=block_table([0] * runner.blocks_for(context)))
    sequence.encoded = int(checkpoint.has_encoder)  # the decoder's rows take as much memory as the encoder's
    chunks = []
    for others in reversed(range(sequences)):
        size = min(tokens - others, context)
        end = context if size > 1 else min(context, -(-MOST_KEYS // sequences))
        chunks.append(TokenChunk(sequence, end - size, end))
        tokens -= size
    body = GenerateBody(prompt=["."], top_p=0.5, repetition_penalty=2, logit_bias={0: 1}, logprobs=20)
    answers = [Answer(at, Prompt([0], body, 1, at), checkpoint, SavedProgress()) for at in range(sequences)]
    Sampler(runner.ops, checkpoint.vocabulary).sample(runner.run(cache, chunks), answers).read()
