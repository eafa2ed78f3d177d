"""A CPU's decode step as one call: its operators are recorded once, and torch replays them without Python.

TorchScript is deprecated, but its successors need a C++ compiler on the worker's machine. If it goes, this
rung fails at load and the eager one takes over.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from busload.workers.engines.generation.adapters.stacked import are_applied
from busload.workers.engines.generation.attention.sparse import SparseAttention
from busload.workers.engines.generation.paged.llama import FusedLlama


class TracedLlama(nn.Module):
    """One trace serves any number of rows and any cache. Steps with prompts or adapters run eagerly."""

    def __init__(self, eager: FusedLlama) -> None:
        super().__init__()
        self._eager = eager
        self._replays: list[Callable[..., Tensor]] = []

    def forward(self, tokens: Tensor, positions: Tensor, wanted: Tensor, attend: SparseAttention) -> Tensor:
        hidden, turn = self._eager.embedded(tokens, positions)
        tensors = None if are_applied() else attend.tensors(self._eager.scorings, self._eager.heads)
        if tensors is None:
            return self._eager.logits(hidden, turn, wanted, attend)
        inputs = (hidden, turn, wanted, *tensors)
        if not self._replays:
            with warnings.catch_warnings(action="ignore"):
                self._replays.append(torch.jit.trace(_Step(self._eager, attend), inputs, check_trace=False))
        # The optimiser would specialise the trace to each shape.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return self._replays[0](*inputs)


class _Step(nn.Module):
    def __init__(self, model: FusedLlama, attend: SparseAttention) -> None:
        super().__init__()
        self.model = model
        self.attend = attend

    def forward(self, hidden: Tensor, turn: Tensor, wanted: Tensor, *_: Tensor) -> Tensor:
        """The rest are the attention's own tensors. The tracer knows them when it sees them used."""
        return self.model.logits(hidden, turn, wanted, self.attend)
