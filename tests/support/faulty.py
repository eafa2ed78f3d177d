"""Stand-in kernels and devices with faults."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import torch

from busload.batching import audits
from busload.workers.engines.generation.paged.runner import ModelRunner
from tests.support.varlen import varlen_as_documented


def audit_every_batch(patch):
    patch(audits, "INTERVAL_SECONDS", 0)
    patch(audits, "SHARE_OF_WORK", 10**6)


@dataclass
class PagedKernel:
    """`varlen_attn` over pages, on a CPU. It takes no notice of `num_splits`, as if that were unset.

    With `splits`, it has split-KV's bug: when a few sequences decode past that many tokens, every output
    lands on the first one's. With `grouped_only`, that happens only on the grouped-query path.
    """

    splits: int | None = None
    grouped_only: bool = False

    def __call__(self, query, key, value, query_bounds, key_bounds, largest, longest, **options):
        mixed = varlen_as_documented(query, key, value, query_bounds, key_bounds, largest, longest, **options)
        would_split = (
            self.splits and 1 < len(mixed) <= 8 and largest == 1 and key_bounds.diff().max() > self.splits
        )
        if would_split and (options["window_size"][1] < 0 or not self.grouped_only):
            return torch.cat([mixed[-1:], torch.zeros_like(mixed[1:])])
        return mixed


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
