"""Stand-in kernels and devices with faults."""

import contextlib
from unittest import mock

import torch

from busload.batching import audits
from busload.workers.engines.generation.paged.runner import ModelRunner


def audit_every_batch(patch):
    patch(audits, "INTERVAL_SECONDS", 0)
    patch(audits, "SHARE_OF_WORK", 10**6)


@contextlib.contextmanager
def inspecting_tokens(inspect):
    """Calls `inspect`, which may raise, with the tokens of each call of a language model, on any rung."""
    run = ModelRunner.run

    def inspected(runner, cache, chunks):
        inspect([token for chunk in chunks for token in chunk.tokens])
        return run(runner, cache, chunks)

    def hook(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            inspect(inputs[0].flatten().tolist())

    with (
        mock.patch.object(ModelRunner, "run", inspected),
        torch.nn.modules.module.register_module_forward_pre_hook(hook),
    ):
        yield


def break_every_model(is_broken):
    """As a failing device would. Returns the hook's handle."""

    def hook(module, inputs, output):
        return output.flip(-1) if isinstance(module, torch.nn.Embedding) and is_broken() else None

    return torch.nn.modules.module.register_module_forward_hook(hook)
