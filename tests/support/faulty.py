"""Stand-in kernels and devices with faults."""

from dataclasses import dataclass

import torch

from busload.batching import audits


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
        table, lengths, (left, right) = options["block_table"], options["seqused_k"], options["window_size"]
        outputs = []
        for rows, pages, length in zip(
            query.split(query_bounds.diff().tolist()), table, lengths, strict=True
        ):
            behind = torch.arange(length - len(rows), length)[:, None] - torch.arange(length)
            states = (rows, key[pages].flatten(0, 1)[:length], value[pages].flatten(0, 1)[:length])
            output = torch.nn.functional.scaled_dot_product_attention(
                *(state.transpose(0, 1) for state in states),
                attn_mask=(behind >= 0) & (behind <= (length if left < 0 else left)),
                scale=options["scale"],
                enable_gqa=options["enable_gqa"],
            )
            outputs.append(output.transpose(0, 1))
        would_split = self.splits and 1 < len(outputs) <= 8 and largest == 1 and lengths.max() > self.splits
        if would_split and (right < 0 or not self.grouped_only):
            outputs = [outputs[-1], *map(torch.zeros_like, outputs[1:])]
        return torch.cat(outputs)


def break_every_model(is_broken):
    """As a failing device would. Returns the hook's handle."""

    def hook(module, inputs, output):
        return output.flip(-1) if isinstance(module, torch.nn.Embedding) and is_broken() else None

    return torch.nn.modules.module.register_module_forward_hook(hook)
