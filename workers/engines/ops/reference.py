"""The operators in plain torch, on any device. This is their definition, and every kernel is tested on it."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from busload.workers.engines.hardware.devices import upload
from busload.workers.engines.ops import sampling
from busload.workers.engines.ops.interface import (
    Attention,
    AttentionSpec,
    Embedding,
    Linear,
    LinearSpec,
    Norm,
    NormSpec,
    Numbers,
    Segment,
)

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda rows: rows,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}
_COPIED_AT_ONCE = 24  # layers' keys or values, which bounds the memory that a copy takes


class SlotCache:
    """Each layer's keys and values as (slots, heads, size). A block is `block_size` slots in a row."""

    def __init__(self, ops: "TorchOps", layers: Sequence[AttentionSpec], blocks: int) -> None:
        self.blocks, self.block_size = blocks, ops.block_size
        shapes = [(spec.kv_heads, size) for spec in layers for size in (spec.key_size, spec.value_size)]
        # Those of one shape are stacked, so that a copy takes few launches.
        zeros = partial(torch.zeros, dtype=ops.dtype, device=ops.device)
        stacks = {shape: zeros(n, blocks, self.block_size, *shape) for shape, n in Counter(shapes).items()}
        self._slabs = [slab for stack in stacks.values() for slab in stack.split(_COPIED_AT_ONCE)]
        unused = {shape: iter(stack.flatten(1, 2)) for shape, stack in stacks.items()}
        states = [next(unused[shape]) for shape in shapes]
        self.keys, self.values = states[::2], states[1::2]

    def copy(self, sources: list[int], targets: list[int]) -> None:
        read, written = upload(np.array([sources, targets]), self.keys[0].device)
        for slab in self._slabs:
            slab.index_copy_(1, written, slab.index_select(1, read))


class SlotPlan(NamedTuple):
    segments: Sequence[Segment]
    cache: SlotCache | None
    positions: Tensor
    slots: Tensor  # where each row's key goes; with no cache, it stays in its row
    contexts: Tensor  # the slots that each segment may attend to, in turn
    memo: dict[Hashable, Any]  # what one layer works out for the others


class TorchOps:
    """Its rows and its cache are in `dtype`, as the layers' tensors must be."""

    block_size = 16
    has_faster_linear = False
    choose: sampling.Choose = staticmethod(sampling.choose)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.is_asynchronous = device.type != "cpu"

    @property
    def name(self) -> str:
        return "torch"

    def embedding(self, table: Tensor, tied: object = None) -> Embedding:
        return lambda ids, residual=None: _plus(table[ids], residual)

    def norm(self, spec: NormSpec) -> Norm:
        return partial(_norm, spec)

    def linear(self, spec: LinearSpec) -> Linear:
        return partial(_linear, spec)

    def attention(self, spec: AttentionSpec) -> Attention:
        return PlainAttention(spec)

    def gather(self, rows: Tensor, indices: Tensor) -> Tensor:
        return rows[indices]

    def block_bytes(self, layers: Sequence[AttentionSpec]) -> int:
        return sum(sum(layer.widths[1:]) for layer in layers) * self.block_size * self.dtype.itemsize

    def cache(self, layers: Sequence[AttentionSpec], blocks: int) -> Any:
        return SlotCache(self, layers, blocks)

    def plan(self, segments: Sequence[Segment], cache: Any = None) -> Any:
        def slots(segment: Segment, positions: range, first_row: int) -> Numbers:
            size, at = self.block_size, np.arange(positions.start, positions.stop)
            return np.asarray(segment.blocks)[at // size] * size + at % size if cache else first_row + at

        def joined(parts: Sequence[Any]) -> Tensor:
            return upload(np.concatenate(parts), self.device)

        first_rows = np.cumsum([0, *(len(segment.positions) for segment in segments)])
        placed = list(zip(segments, first_rows, strict=False))
        return SlotPlan(
            segments,
            cache,
            positions=joined([segment.positions for segment in segments]),
            slots=joined([slots(segment, segment.positions, row) for segment, row in placed]),
            contexts=joined([slots(segment, segment.context, row) for segment, row in placed]),
            memo={},
        )

    def record(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(*inputs: Any) -> Tensor:
            return forward(*(upload(x, self.device) if isinstance(x, np.ndarray) else x for x in inputs))

        return run

    def capture(self, step: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return self.record(step)

    def warm_up(self, run_step: Callable[[int], object], most_tokens: int) -> None:
        pass

    def close(self) -> None:
        pass

    def reopen(self) -> None:
        pass


def _plus(rows: Tensor, residual: Tensor | None) -> Tensor:
    return rows if residual is None else residual + rows


def _norm(spec: NormSpec, rows: Tensor) -> Tensor:
    if spec.centred:
        return functional.layer_norm(rows, spec.gain.shape, spec.gain, spec.bias, spec.epsilon)
    return _plus(functional.rms_norm(rows, list(spec.gain.shape), spec.gain, spec.epsilon), spec.bias)


def _linear(
    spec: LinearSpec, rows: Tensor, adapters: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    sums = functional.linear(rows, spec.weight, spec.bias)
    for number, adapter in enumerate(spec.adapters):
        if adapter and adapters is not None:
            # Not a product with zero, which would keep another adapter's overflow as NaN.
            low = functional.linear(rows, adapter.down).where(adapters[:, None] == number, 0)
            sums.addmm_(low, adapter.up)
    activate = ACTIVATIONS[spec.activation]
    if spec.gated:
        gate, up = sums.chunk(2, dim=1)
        return _plus(activate(gate) * up, residual)
    return _plus(activate(sums), residual)


@dataclass(frozen=True)
class PlainAttention:
    spec: AttentionSpec

    def split(self, rows: Tensor) -> list[Tensor]:
        """Views of the queries, keys and values, each (tokens, heads, size)."""
        spec = self.spec
        sizes = (spec.key_size, spec.key_size, spec.value_size)
        parts = zip(rows.split(list(spec.widths), dim=1), sizes, strict=True)
        return [part.unflatten(1, (part.shape[1] // size, size)) for part, size in parts]

    def store(self, rows: Tensor, plan: Any) -> Tensor:
        spec = self.spec
        query, key, value = self.split(rows)
        for heads, norm in zip((query, key), spec.head_norms or (), strict=False):
            heads.copy_(_norm(norm, heads))
        if spec.rope is not None:
            cos, sin = spec.rope[plan.positions, None].chunk(2, dim=2)
            both = rows[:, : sum(spec.widths[:2])].unflatten(1, (-1, spec.key_size))
            first, second = both.chunk(2, dim=2)
            both.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2))
        if plan.cache:
            plan.cache.keys[spec.layer].index_copy_(0, plan.slots, key)
            plan.cache.values[spec.layer].index_copy_(0, plan.slots, value)
        return rows

    def attend(self, rows: Tensor, plan: Any) -> Tensor:
        keys, values = self.states(rows, plan)
        queries = rows[:, : self.spec.widths[0]].split([len(segment.positions) for segment in plan.segments])
        contexts = plan.contexts.split([len(segment.context) for segment in plan.segments])
        mixed = []
        for query, slots, (positions, context, _) in zip(queries, contexts, plan.segments, strict=True):
            ahead = upload(np.array(context) - np.array(positions)[:, None], rows.device)
            mixed.append(self.mix(query, keys[slots], values[slots], self.offsets(ahead, torch.float32)))
        return torch.cat(mixed)

    def states(self, rows: Tensor, plan: Any) -> Sequence[Tensor]:
        """The keys and the values, by slot."""
        layer, cache = self.spec.layer, plan.cache
        return (cache.keys[layer], cache.values[layer]) if cache else self.split(rows)[1:]

    def offsets(self, ahead: Tensor, dtype: torch.dtype) -> Tensor:
        """What is added to the scores, given each key's position less each query's. It hides with -inf."""
        spec, ahead = self.spec, ahead[..., None, None, :, :]
        if spec.bias is None:
            offsets = torch.zeros_like(ahead, dtype=dtype)
        else:
            reach = spec.bias.shape[1] // 2
            head = torch.arange(spec.heads, device=ahead.device).view(spec.kv_heads, -1, 1, 1)
            offsets = spec.bias[head, ahead.clamp(-reach, reach) + reach]
        if spec.causal:
            offsets.masked_fill_(ahead > 0, -torch.inf)
        if spec.window:
            offsets.masked_fill_(ahead.abs() >= spec.window, -torch.inf)
        return offsets.to(dtype)

    def mix(self, query: Tensor, key: Tensor, value: Tensor, offsets: Tensor) -> Tensor:
        """Scores are (heads of keys, their group, queries, keys). Any axes before those are a batch."""
        spec = self.spec
        groups = query.unflatten(-1, (spec.kv_heads, -1, spec.key_size))
        scores = torch.einsum("...qhgd,...khd->...hgqk", groups.float(), key.float()) * spec.scale
        if spec.cap:
            scores = torch.tanh(scores / spec.cap) * spec.cap
        scores += offsets
        if spec.sinks is not None:
            sinks = spec.sinks.view(spec.kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sinks], dim=-1)
        weights = scores.softmax(-1)[..., : key.shape[-3]]
        return torch.einsum("...hgqk,...khd->...qhgd", weights, value.float()).flatten(-3).to(query.dtype)
