"""The reference's operators in fewer launches. A kernel or a graph that fails gives way, with a warning."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from busload.workers.engines.failures import first_line, is_fatal
from busload.workers.engines.ops.checks import bare, check_attention
from busload.workers.engines.ops.cuda.attention import KERNELS, Kernel
from busload.workers.engines.ops.cuda.graphs import BUCKETS, DecodeGraphs
from busload.workers.engines.ops.cuda.plan import PagedCache, StepPlan
from busload.workers.engines.ops.interface import Attention, AttentionSpec, Linear, LinearSpec, Segment
from busload.workers.engines.ops.reference import PlainAttention, TorchOps, finish_linear

log = logging.getLogger(__name__)

_FLASH_PAGE = 256  # FlashAttention 2 takes no smaller one


class CudaOps(TorchOps):
    """`flash` says that the device has FlashAttention for `dtype`. Only with that can steps be graphs."""

    def __init__(self, device: torch.device, dtype: torch.dtype, *, flash: bool, graphs: bool) -> None:
        super().__init__(device, dtype)
        self.block_size = _FLASH_PAGE if flash else TorchOps.block_size
        self._checked: set[tuple[AttentionSpec, bool]] = set()
        self._use(list(KERNELS) if flash else ["gather"], graphs)

    def linear(self, spec: LinearSpec) -> Linear:
        return _Linear(spec)

    def attention(self, spec: AttentionSpec) -> Attention:
        if spec.cap or spec.bias is not None or spec.key_size != spec.value_size:  # FlashAttention has none
            self.block_size = TorchOps.block_size
            self._use(["gather"], graphs=False)
        return _Attention(spec, partial(self._kernel, bare(spec)))

    def cache(self, layers: Sequence[AttentionSpec], blocks: int) -> PagedCache:
        slots = super().cache(layers, blocks + 1)
        return PagedCache(blocks, slots.keys, slots.values, self.block_size)

    def plan(self, segments: Sequence[Segment], cache: Any = None) -> StepPlan:
        longest = max(segment.context.stop for segment in segments)
        return StepPlan(segments, cache, self.block_size, self.device, longest)

    def record(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """A step is a graph if it is given no rows, and each of its segments is one token in a cache."""
        eager = super().record(forward)

        def run(*inputs: Any) -> Tensor:
            plan = _decode_plan(inputs) if self.graphs else None
            if not (plan and plan.cache):
                return eager(*inputs)
            rows, known, kind = len(plan.segments), plan.cache.graphs, (forward, *(x is None for x in inputs))
            graphs: DecodeGraphs | None = known.get(kind)
            if graphs and graphs.has(rows):
                return graphs.run(inputs, rows)
            result = eager(*inputs)  # computing a token again changes nothing, so a new graph can be checked
            if self.graphs and (not graphs or rows <= graphs.most_rows):
                try:
                    known[kind] = graphs = graphs or DecodeGraphs(forward, rows, result)
                    graphs.capture(inputs, rows, result)
                except Exception as error:
                    known.clear()
                    self._give_up("CUDA graphs", error, self._kernels, graphs=False)
                    return eager(*inputs)  # the graph may have left wrong keys in the cache
            return result

        return run

    def _kernel(self, spec: AttentionSpec, cached: bool) -> Kernel:
        """The fastest that is right for such a layer, which its first call finds out."""
        while self.flash and (spec, cached) not in self._checked:
            self._checked.add((spec, cached))  # the check comes back here for the kernel
            try:
                check_attention(self, spec, self.dtype, cached=cached)
            except Exception as error:
                self._checked.clear()
                self._give_up(f"{self._kernels[0]} attention", error, self._kernels[1:], self.graphs)
        return KERNELS[self._kernels[0]]

    def _give_up(self, what: str, error: Exception, kernels: list[str], graphs: bool) -> None:
        if is_fatal(error):
            raise error
        self._use(kernels, graphs)
        log.warning("%s cannot be used, so steps run on %s: %s", what, self.name, first_line(error))

    def _use(self, kernels: list[str], graphs: bool) -> None:
        self._kernels = kernels
        self.flash = kernels[0] != "gather"
        self.graphs = graphs and self.flash
        self.name = f"{kernels[0]} attention" + (" and CUDA graphs" if self.graphs else "")


def _decode_plan(inputs: Sequence[Any]) -> StepPlan | None:
    plans = [each for each in inputs if isinstance(each, StepPlan)]
    if len(plans) != 1 or any(isinstance(each, Tensor) for each in inputs):
        return None
    (plan,) = plans
    fits = plan.cache and plan.longest <= plan.cache.blocks * plan.block_size
    return plan if fits and plan.largest == 1 and len(plan.segments) <= BUCKETS[-1] else None


class _Linear:
    """Its adapters are stacked as if they were one of a higher rank, and each row keeps its own ranks."""

    def __init__(self, spec: LinearSpec) -> None:
        self._spec = replace(spec, adapters=())
        changes = {number: change for number, change in enumerate(spec.adapters) if change}
        self._owners = None
        if changes:
            self._down, self._up = (torch.cat(halves) for halves in zip(*changes.values(), strict=True))
            owners = [number for number, change in changes.items() for _ in range(len(change.down))]
            self._owners = torch.tensor(owners, device=spec.weight.device)

    def __call__(
        self, rows: Tensor, adapters: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        spec = self._spec
        if residual is not None and spec.bias is None and spec.activation is None:
            sums, residual = torch.addmm(residual, rows, spec.weight.T), None
        else:
            sums = functional.linear(rows, spec.weight, spec.bias)
        if adapters is not None and self._owners is not None:
            # Not a product with zero, which would keep another adapter's overflow as NaN.
            low = functional.linear(rows, self._down).masked_fill_(adapters[:, None] != self._owners, 0)
            sums.addmm_(low, self._up)
        return finish_linear(spec, sums, residual)


class _Attention:
    def __init__(self, spec: AttentionSpec, kernel: Callable[[bool], Kernel]) -> None:
        self._spec = spec
        self._kernel = kernel
        self._split = PlainAttention(spec).split
        if spec.head_norms:  # a row of gains for each query and key
            pairs = zip(spec.head_norms, (spec.heads, spec.kv_heads), strict=True)
            self._gains = torch.cat([norm.gain.expand(heads, -1) for norm, heads in pairs])

    def store(self, rows: Tensor, plan: StepPlan) -> Tensor:
        spec = self._spec
        both = rows[:, : sum(spec.widths[:2])].unflatten(1, (-1, spec.key_size))
        if spec.head_norms:
            torch.mul(
                torch.rms_norm(both, [spec.key_size], None, spec.head_norms[0].epsilon), self._gains, out=both
            )
        if spec.rope is not None:
            cos, sin = plan.once(id(spec.rope), partial(_turns, spec.rope, plan.positions))
            torch.addcmul(both * cos, both.roll(spec.key_size // 2, 2), sin, out=both)
        if plan.cache:
            _, key, value = self._split(rows)
            plan.cache.keys[spec.layer].index_copy_(0, plan.slots, key)
            plan.cache.values[spec.layer].index_copy_(0, plan.slots, value)
        return rows

    def attend(self, rows: Tensor, plan: StepPlan) -> Tensor:
        spec, cache = self._spec, plan.cache
        states = (cache.keys[spec.layer], cache.values[spec.layer]) if cache else self._split(rows)[1:]
        query = rows[:, : spec.widths[0]].unflatten(1, (spec.heads, spec.key_size))
        return self._kernel(bool(cache))(spec, plan, query, *states).flatten(1)


def _turns(rope: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """What each head is multiplied by, and what it is multiplied by with its halves swapped."""
    cos, sin = rope[positions, None].chunk(2, dim=2)
    return torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)
