"""Text generation with a local transformers model."""

import logging

import torch

from busload.workers.engines.generation.audited import AuditedEngine
from busload.workers.engines.generation.checkpoint import open_checkpoint
from busload.workers.engines.generation.rungs import GenerationRungs
from busload.workers.engines.generation.windowed.engine import WindowedEngine
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.ladder import Ladder
from busload.workers.engines.protocol import EngineOptions, StepEngine
from busload.workers.engines.reloading import load_or_reopen

__all__ = ["load"]

log = logging.getLogger(__name__)


def load(options: EngineOptions) -> StepEngine:
    """The model on the fastest path that reproduces it. The checks warm it up."""
    return load_or_reopen(options, _load)


@torch.no_grad()
def _load(options: EngineOptions) -> AuditedEngine:
    cores = CoreShare(options.threads)
    cores.adjust()
    checkpoint, model = open_checkpoint(options)
    rungs = GenerationRungs(checkpoint, model, cores)
    del model  # a later rung may need its memory
    ladder = Ladder(options.model, rungs)
    if isinstance(ladder.path, WindowedEngine):
        reason = [finding.reason for finding in ladder.findings if finding.name.startswith("paged")][-1]
        log.warning("%s runs in windowed generate() batches, which are slower: %s", options.model, reason)
    if checkpoint.tokenizer.chat_template:
        log.info("%s %s", options.model, checkpoint.chat.description)
    return AuditedEngine(checkpoint, rungs, ladder)
