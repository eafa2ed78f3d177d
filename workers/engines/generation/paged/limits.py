"""How large a step may be."""

from typing import NamedTuple

import torch

from busload.batching.scheduler.drafts import DraftBudget
from busload.workers.engines.generation.checkpoint import ModelCheckpoint


class StepLimits(NamedTuple):
    sequences: int
    tokens: int
    drafts: DraftBudget


def step_limits(checkpoint: ModelCheckpoint) -> StepLimits:
    options, (usual_sequences, usual_tokens) = checkpoint.options, _usual_limits(checkpoint.device)
    sequences = options.max_batch_size or usual_sequences
    tokens = options.max_batch_tokens or usual_tokens
    return StepLimits(sequences, tokens, _draft_budget(checkpoint.device, sequences))


def _usual_limits(device: torch.device) -> tuple[int, int]:
    """Sequences and tokens in a step. A CPU is saturated early, and larger steps only delay streams."""
    if device.type != "cuda":
        return 16, 256
    large = torch.cuda.get_device_properties(device).total_memory >= 32 * 2**30
    return (256, 8192) if large else (64, 2048)


def _draft_budget(device: torch.device, sequences: int) -> DraftBudget:
    """Reading the weights takes a CPU as long as 20 rows do in float32, and a GPU as long as many."""
    if device.type == "cpu":
        return DraftBudget(rows=16, step_cost=20)
    # The memory that is kept for a step holds a full batch's logits.
    return DraftBudget(rows=min(max(sequences, 16), 64), step_cost=64)
