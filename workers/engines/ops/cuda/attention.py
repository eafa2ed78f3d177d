"""The attention kernels. Each takes and gives tensors shaped (rows or slots, heads, size)."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from busload.workers.engines.hardware.devices import upload
from busload.workers.engines.ops.cuda.plan import StepPlan
from busload.workers.engines.ops.interface import AttentionSpec

Kernel = Callable[[AttentionSpec, StepPlan, Tensor, Tensor, Tensor], Tensor]

MOST_GATHERED = 2**16  # tokens of context that are copied at once, unless one sequence has more
_UNBOUNDED = -1


def varlen(
    spec: AttentionSpec, plan: StepPlan, query: Tensor, key: Tensor, value: Tensor, *, grouped: bool = False
) -> Tensor:
    """One FlashAttention call, straight over the cache's pages. It takes contexts to begin at position 0.

    Its `grouped` path reads a key once for all the heads that share it, but only if every sequence has one
    token and the window is open on both sides. A last token has nothing to its right, so that may be opened.
    """
    _, extents, table = plan.tensors
    query_bounds, key_bounds, lengths = plan.once(varlen, lambda: (extents[0], extents[1], extents[2, :-1]))
    left = spec.window - 1 if spec.window else _UNBOUNDED
    is_open = not spec.causal or (grouped and plan.largest == 1 and not spec.window)
    attend = partial(varlen_attn, scale=spec.scale, window_size=(left, left if is_open else 0))
    if plan.cache:
        key, value = (states.unflatten(0, (-1, plan.block_size)) for states in (key, value))
        # Left to choose, the kernel splits long contexts, and with pages it then writes every sequence's
        # output over the first one's (pytorch issue 194167).
        attend = partial(attend, seqused_k=lengths, block_table=table, num_splits=1)
    # The kernel lines a segment's last row up with its last key, which is what a chunked prompt needs.
    bounds = (query_bounds, key_bounds, plan.largest, plan.longest)
    mixed = attend(query, key, value, *bounds, enable_gqa=spec.heads != spec.kv_heads)
    return mixed if isinstance(mixed, Tensor) else mixed[0]


def gather(spec: AttentionSpec, plan: StepPlan, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Copies the contexts out of the cache, and calls torch's fused attention once for each run of them."""
    kind = (gather, spec.causal, spec.window, id(spec.bias))
    runs = plan.once(kind, lambda: [_Run(spec, plan, run, query.dtype) for run in _runs(plan)])
    queries = query.split_with_sizes([run.rows for run in runs])
    mixed = [run.attend(spec, rows, key, value) for run, rows in zip(runs, queries, strict=True)]
    return torch.cat(mixed) if len(mixed) > 1 else mixed[0]


KERNELS: dict[str, Kernel] = {  # fastest first
    "grouped varlen": partial(varlen, grouped=True),
    "varlen": varlen,
    "gather": gather,
}


def _runs(plan: StepPlan) -> list[list[int]]:
    """Neighbouring segments of one size, for which padding the contexts costs less than another call."""
    runs: list[list[int]] = []
    first = plan.segments[0]
    for number, segment in enumerate(plan.segments):
        length, usual = len(segment.context), len(first.context)
        is_like = len(segment.positions) == len(first.positions) and abs(length - usual) <= max(
            1024, usual // 4
        )
        if runs and is_like and (len(runs[-1]) + 1) * max(length, usual) <= MOST_GATHERED:
            runs[-1].append(number)
        else:
            runs.append([number])
            first = segment
    return runs


class _Run:
    """Segments of one size, their contexts padded on the left to one length."""

    def __init__(self, spec: AttentionSpec, plan: StepPlan, numbers: list[int], dtype: torch.dtype) -> None:
        segments = [plan.segments[number] for number in numbers]
        self._shape = count, size = len(segments), len(segments[0].positions)
        self.rows = count * size
        extents = [(each.positions.start, each.context.start, each.context.stop) for each in segments]
        firsts, starts, stops = np.array(extents).T[..., None]
        if spec.window:
            starts = np.maximum(starts, firsts + 1 - spec.window)
        places = stops + np.arange(-(stops - starts).max(), 0)
        # Padding repeats a slot of the sequence's own: a mask would not hide a stranger's NaN.
        slots = plan.slots_of(np.array(numbers)[:, None], np.maximum(places, starts))
        self._slots, from_first, padding = upload(
            np.stack([slots, places - firsts, starts - places]), plan.device
        )
        ahead = from_first[:, None] - torch.arange(size, device=plan.device)[:, None]
        hidden = padding[:, None] > 0
        if spec.causal:
            hidden = hidden | (ahead > 0)
        if spec.window:
            hidden = hidden | (ahead.abs() >= spec.window)
        self._mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[:, None]
        if spec.bias is not None:
            reach = spec.bias.shape[1] // 2
            bias = spec.bias[:, ahead.clamp(-reach, reach) + reach].transpose(0, 1)
            self._mask = self._mask + bias.to(dtype)

    def attend(self, spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (count, size), group = self._shape, spec.heads // spec.kv_heads
        key, value = (states[self._slots].transpose(1, 2) for states in (key, value))
        if size == 1 and spec.bias is None:
            # The heads that share a key pose as that many tokens, so the key is read once for all of them.
            query = query.unflatten(1, (spec.kv_heads, group))
            return self._mix(spec, query, key, value).flatten(1, 2)
        if group > 1:  # on CUDA no fused kernel takes both a mask and groups
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        query = query.unflatten(0, (count, size)).transpose(1, 2)
        return self._mix(spec, query, key, value).transpose(1, 2).flatten(0, 1)

    def _mix(self, spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not spec.cap:
            return scaled_dot_product_attention(query, key, value, self._mask, scale=spec.scale)
        scores = torch.tanh(query @ key.mT * (spec.scale / spec.cap)) * spec.cap + self._mask
        return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
