"""Attention that stays within each item of a packed row, for the stock transformers model classes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from busload.workers.engines.encoder.paths.row import PackedRow
from busload.workers.engines.encoder.prompts import NO_PROMPT
from busload.workers.engines.encoder.tokens import Tokenized
from busload.workers.engines.hardware.reference import LONG_CONTEXT, plain_attention, require_plain

PACKED_ATTENTION = "busload_packed_encoder"

_UNSUPPORTED = ("softcap", "s_aux", "position_bias")
_UNBOUNDED = -1
# The lengths of the items in each batch that the kernel is checked on.
_CHECKED_BATCHES = ([LONG_CONTEXT], [300, 129], [257, 64, 64, 7, 1], [*range(40, 0, -1)])


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_row: PackedRow,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes tensors shaped (1, heads, tokens, width), and gives one shaped (1, tokens, heads, width)."""
    if attention_mask is not None or any(extras.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("its attention has a mask, bias or cap of its own")
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    reach = _UNBOUNDED if sliding_window is None else sliding_window - 1
    query, key, value = (heads[0].transpose(0, 1) for heads in (query, key, value))
    return _attend(query, key, value, packed_row, scaling, (reach, 0 if causal else reach))[None], None


def check_kernel(config: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Raise `WrongAnswers` unless the kernel alone equals plain attention, on long and ragged batches."""
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    is_grouped = getattr(config, "num_key_value_heads", None) not in (None, heads)
    reaches = [(_UNBOUNDED, _UNBOUNDED)]
    if getattr(config, "sliding_window", None):
        reaches.append((config.sliding_window, config.sliding_window))
    if is_grouped:  # a decoder that was tuned to embed
        reaches.append((_UNBOUNDED, 0))
    # Of queries, keys and values. A kernel is compiled for a size of head, so two heads are as good as all.
    head_counts = (2, 1, 1) if is_grouped else (2, 2, 2)
    generator = torch.Generator().manual_seed(0)
    for lengths in _CHECKED_BATCHES:
        row = PackedRow.of([Tokenized((), NO_PROMPT, [0] * n, [], n, 0) for n in lengths], None, device)
        shapes = [(sum(lengths), count, size) for count in head_counts]
        query, key, value = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
        items = list(zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True))
        for reach in reaches:
            expected = torch.cat([plain_attention(q, k, v, size**-0.5, reach) for q, k, v in items])
            found = _attend(query, key, value, row, size**-0.5, reach)
            require_plain(found, expected, f"a batch of {len(lengths)} with up to {max(lengths)} tokens")


def _attend(
    query: Tensor, key: Tensor, value: Tensor, row: PackedRow, scale: float | None, reach: tuple[int, int]
) -> Tensor:
    return (attend_at_once if query.is_cuda else attend_by_runs)(query, key, value, row, scale, reach)


def attend_at_once(
    query: Tensor, key: Tensor, value: Tensor, row: PackedRow, scale: float | None, reach: tuple[int, int]
) -> Tensor:
    """One variable-length FlashAttention call. `reach` is how far a token sees to its left and right."""
    longest, grouped = max(row.lengths), query.shape[1] != key.shape[1]
    bounds = (row.bounds, row.bounds, longest, longest)
    result = varlen_attn(query, key, value, *bounds, scale=scale, window_size=reach, enable_gqa=grouped)
    return result if isinstance(result, Tensor) else result[0]


def attend_by_runs(
    query: Tensor, key: Tensor, value: Tensor, row: PackedRow, scale: float | None, reach: tuple[int, int]
) -> Tensor:
    """The same on a CPU, which has no such kernel: one call for each run of equal lengths."""
    left, right = reach
    results = []
    for run in row.runs:
        mask = None
        if _UNBOUNDED < left < run.length - 1:
            mask = torch.ones(run.length, run.length, dtype=torch.bool).triu(-left).tril(right)
        queries, keys, values = (
            heads[run.tokens].unflatten(0, (run.items, -1)).transpose(1, 2) for heads in (query, key, value)
        )
        result = nn.functional.scaled_dot_product_attention(
            queries,
            keys,
            values,
            attn_mask=mask,
            is_causal=right == 0 and mask is None,
            scale=scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )
        results.append(result.transpose(1, 2).flatten(0, 1))
    return torch.cat(results)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
