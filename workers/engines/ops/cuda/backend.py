"""`Ops` on a GPU. Its layers launch kernels, and a captured step replays them as a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from busload.workers.engines.ops.cuda import rows, sampling
from busload.workers.engines.ops.cuda.attention import TritonAttention
from busload.workers.engines.ops.cuda.graphs import Graphs, on_device
from busload.workers.engines.ops.cuda.linear import TritonLinear
from busload.workers.engines.ops.cuda.plan import Planner, StepPlan
from busload.workers.engines.ops.interface import AttentionSpec, LinearSpec, NormSpec, Rows, Segment
from busload.workers.engines.ops.reference import TorchOps
from busload.workers.engines.ops.sampling import Choose


class TritonOps(TorchOps):
    """It keeps the reference's cache, and its way to look up rows."""

    choose: Choose = staticmethod(sampling.choose)

    def __init__(self, device: torch.device, dtype: torch.dtype, *, graphs: bool) -> None:
        super().__init__(device, dtype)
        self.is_asynchronous = True
        self._planner = Planner(device)
        self._graphs = Graphs(device, dtype, enabled=graphs)

    @property
    def name(self) -> str:
        return "Triton and CUDA graphs" if self._graphs.enabled else "Triton"

    def embedding(self, table: Tensor, tied: object = None) -> rows.TritonEmbedding:
        return rows.TritonEmbedding(table)

    def norm(self, spec: NormSpec) -> rows.TritonNorm:
        return rows.TritonNorm(spec)

    def linear(self, spec: LinearSpec) -> TritonLinear:
        return TritonLinear(spec)

    def attention(self, spec: AttentionSpec) -> TritonAttention:
        return TritonAttention(spec, self._planner)

    def gather(self, given: Rows, indices: Tensor) -> Tensor:
        return rows.summed(given)[indices]

    def plan(self, segments: Sequence[Segment], cache: Any = None) -> StepPlan:
        return self._planner.plan(segments, cache)

    def record(self, forward: Callable[..., Rows]) -> Callable[..., Tensor]:
        return lambda *inputs: rows.summed(forward(*on_device(inputs, self.device)))

    def capture(self, step: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return self._graphs.wrap(step)

    def warm_up(self, run_step: Callable[[int], object], most_tokens: int) -> None:
        self._graphs.warm_up(run_step, most_tokens)

    def close(self) -> None:
        self._graphs.close()
