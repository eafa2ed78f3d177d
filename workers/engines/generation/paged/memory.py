"""How large the KV cache is. It takes what the weights and a largest step leave of the model's memory."""

import functools
import gc
import logging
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
from busload.workers.engines.hardware.holdings import held_bytes
from busload.workers.engines.locks import DEVICE
from busload.workers.engines.ops.interface import KVCache
from busload.workers.engines.ops.sdpa import MOST_KEYS
from busload.workers.engines.protocol import SavedProgress

log = logging.getLogger(__name__)

# Parts of the free memory.
_CPU_SHARE = 0.125  # the rest is for other workers on the host
_GPU_SHARE = 0.9  # for the cache and the steps; the rest is for the driver, and for the allocator's gaps
_LEAST_GPU_SHARE = 0.5  # a step that runs out of memory can be halved, but a context cannot

_LEAST_TOKENS = 2048  # however little memory the model was granted

# Other models come and go, and a prompt that fitted at one load must fit at the next.
_free_at_first = functools.cache(free_memory)


def allocate_cache(
    checkpoint: ModelCheckpoint, runner: ModelRunner, limits: StepLimits, extra_blocks: int
) -> KVCache:
    """The cache for steps within those limits, and `extra_blocks` more."""
    block_bytes = runner.ops.block_bytes(runner.layers)
    if (asked := checkpoint.options.kv_cache_bytes) is None:
        blocks = _usual_blocks(checkpoint, runner, limits, block_bytes)
    elif asked > (free := free_memory(checkpoint.device)):
        raise ConfigurationError(
            f"a KV cache of {asked:,} bytes does not fit: {free:,} are free; lower --kv-cache-bytes"
        )
    else:
        blocks = asked // block_bytes
    if blocks < 1:
        raise ConfigurationError(f"the KV cache needs at least {block_bytes:,} bytes; raise --kv-cache-bytes")
    return runner.ops.cache(runner.layers, blocks + extra_blocks)


def _usual_blocks(
    checkpoint: ModelCheckpoint, runner: ModelRunner, limits: StepLimits, block_bytes: int
) -> int:
    device, granted = checkpoint.device, checkpoint.options.memory_bytes
    if device.type == "cuda":
        for_steps = _gpu_step_bytes(checkpoint, runner, limits)
        # Asked afterwards, since libraries keep what they took for a step.
        free = free_beside_neighbours(device, checkpoint.options.gpu_headroom_bytes)
        room = max(free * _GPU_SHARE - for_steps, free * _LEAST_GPU_SHARE)
    else:
        for_steps, room = 0.0, _free_at_first(device) * _CPU_SHARE
    # An encoder's prompt has a context of its own.
    longest = checkpoint.context * (2 if checkpoint.has_encoder else 1)
    if granted is not None:
        left = granted - held_bytes(runner, device)
        least = runner.blocks_for(min(longest, _LEAST_TOKENS)) * block_bytes
        room = min(room, max(left - for_steps, left * _LEAST_GPU_SHARE, least))
    blocks = min(int(room) // block_bytes, limits.sequences * runner.blocks_for(longest))
    if (tokens := blocks * runner.ops.block_size) < checkpoint.context:
        log.warning(
            "%s takes only %d of its %d tokens of context, for lack of memory; raise --kv-cache-bytes",
            checkpoint.options.model,
            tokens,
            checkpoint.context,
        )
    return blocks


def _gpu_step_bytes(checkpoint: ModelCheckpoint, runner: ModelRunner, limits: StepLimits) -> float:
    device = checkpoint.device
    gc.collect()  # a rung that has just failed may have left its cache in a cycle
    with DEVICE:  # the peak is that of all threads
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        try:
            _run_largest_step(checkpoint, runner, min(limits.sequences, limits.tokens), limits.tokens)
            peak: float = torch.cuda.max_memory_allocated(device) - before
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            peak = math.inf
        torch.cuda.empty_cache()  # or the driver would count the step's memory as taken
    # Graphs keep a step's memory to themselves. Sampling needs its own, and so does each eager step at load.
    return 2 * peak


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
