"""The reference, with torch's fused attention: for a GPU that our kernels do not serve.

Contexts are copied out of the cache, and those of about one shape are padded and attended to in one call.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from busload.workers.engines.hardware.devices import upload
from busload.workers.engines.ops.interface import Attention, AttentionSpec, Segment
from busload.workers.engines.ops.reference import PlainAttention, SlotPlan, TorchOps

# What one call may take, which bounds its memory. Only a single longer context exceeds them.
MOST_KEYS = 2**16
MOST_SCORES = 2**22  # for each head
_FEW_KEYS = 128  # padding a context to this costs less than another call


class SdpaOps(TorchOps):
    @property
    def name(self) -> str:
        return "torch's attention"

    def attention(self, spec: AttentionSpec) -> Attention:
        return _FusedAttention(spec)


class _Piece(NamedTuple):
    """Some of a segment's tokens, and the keys that any of them sees."""

    row: int
    tokens: int
    start: int
    keys: int
    origin: int  # where position 0 would be among the plan's contexts


class _Batch:
    """Padding repeats a piece's last row and its last key. A mask would not hide a stranger's NaN."""

    def __init__(self, pieces: Sequence[_Piece], plan: SlotPlan) -> None:
        device = plan.positions.device
        row, tokens, start, keys, origin = upload(np.array(pieces), device).T[..., None]
        token = torch.arange(max(piece.tokens for piece in pieces), device=device)
        key = torch.arange(max(piece.keys for piece in pieces), device=device)
        self.rows = row + token.minimum(tokens - 1)
        self.slots = plan.contexts[origin + start + key.minimum(keys - 1)]
        # These three broadcast to (pieces, queries, keys).
        self.positions = plan.positions[self.rows][:, :, None].int()
        self.places = (start + key)[:, None].int()
        self.is_padding = (key >= keys)[:, None]


class _FusedAttention(PlainAttention):
    def attend(self, rows: Tensor, plan: Any) -> Tensor:
        spec, (keys, values) = self.spec, self.states(rows, plan)
        if (kind := (spec.causal, spec.window)) not in plan.memo:
            plan.memo[kind] = [_Batch(pieces, plan) for pieces in _alike(_pieces(spec, plan.segments))]
        queries = rows[:, : spec.widths[0]]
        output = rows.new_empty(len(rows), spec.heads * spec.value_size)
        mix = self.mix if spec.cap or spec.sinks is not None else self._fused  # torch's has neither
        for batch in plan.memo[kind]:
            offsets = self.offsets(batch.places - batch.positions, rows.dtype)
            offsets.masked_fill_(batch.is_padding[:, None, None], -torch.inf)
            output[batch.rows] = mix(queries[batch.rows], keys[batch.slots], values[batch.slots], offsets)
        return output

    def _fused(self, query: Tensor, key: Tensor, value: Tensor, offsets: Tensor) -> Tensor:
        """The heads that share a key pose as more tokens: no fused kernel takes both a mask and groups."""
        spec, group = self.spec, self.spec.heads // self.spec.kv_heads
        query = query.unflatten(2, (spec.kv_heads, group, -1)).permute(0, 2, 3, 1, 4).flatten(2, 3)
        mask = offsets.expand(-1, -1, group, -1, -1).flatten(2, 3)
        key, value = key.transpose(1, 2), value.transpose(1, 2)
        mixed = scaled_dot_product_attention(query, key, value, mask, scale=spec.scale)
        return torch.unflatten(mixed, 2, (group, -1)).permute(0, 3, 1, 2, 4).flatten(2)


def _pieces(spec: AttentionSpec, segments: Sequence[Segment]) -> Iterator[_Piece]:
    row = offset = 0
    for positions, context, _ in segments:
        most = max(1, MOST_SCORES // len(context))
        for first in positions[::most]:
            tokens, start, end = min(most, positions.stop - first), context.start, context.stop
            if spec.window:
                start, end = max(start, first + 1 - spec.window), min(end, first + tokens - 1 + spec.window)
            if spec.causal:
                end = min(end, first + tokens)
            yield _Piece(row, tokens, start, end - start, offset - context.start)
            row += tokens
        offset += len(context)


def _alike(pieces: Iterator[_Piece]) -> Iterator[list[_Piece]]:
    """Batches whose tokens, and whose keys, round up to one power of two."""
    shapes = defaultdict(list)
    for piece in pieces:
        shapes[_rounded(piece.tokens), _rounded(max(piece.keys, _FEW_KEYS))].append(piece)
    for (tokens, keys), alike in shapes.items():
        most = max(1, min(MOST_KEYS, MOST_SCORES // tokens) // keys)
        for first in range(0, len(alike), most):
            yield alike[first : first + most]


def _rounded(size: int) -> int:
    return 1 << (size - 1).bit_length()
