"""What to make of a model call that raised."""

import logging

import torch

from busload.workers.engines.protocol import is_out_of_memory

log = logging.getLogger(__name__)


def is_fatal(error: Exception) -> bool:
    """After a fault on the device itself, every later call fails too."""
    return isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error)


def blame(error: Exception) -> str:
    """Why a sequence that ran alone failed. The exception's own message might quote the caller's text."""
    reason = "ran out of memory" if is_out_of_memory(error) else f"raised {type(error).__name__}"
    log.warning("the model %s on one sequence, which fails alone", reason)
    return f"the model {reason} on this prompt"
