"""A CPU's decode step as one call: its operators are recorded once, and torch replays them without Python.

TorchScript is deprecated, but its successors need a C++ compiler on the worker's machine. If it goes, this
rung fails at load and the eager one takes over.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from busload.workers.engines.generation.adapters.stacked import StackedAdapters
from busload.workers.engines.generation.attention.sparse import SparseAttention
from busload.workers.engines.generation.paged.llama import FusedLlama


class TracedLlama(nn.Module):
    """A trace serves any number of rows, and any cache. A step with a prompt in it runs eagerly."""

    def __init__(self, eager: FusedLlama, adapters: StackedAdapters) -> None:
        super().__init__()
        self._eager = eager
        self._adapters = adapters
        self._traces: dict[bool, Callable[..., Tensor]] = {}  # without adapters, and with them

    def forward(self, tokens: Tensor, positions: Tensor, wanted: Tensor, attend: SparseAttention) -> Tensor:
        hidden, turn = self._eager.embedded(tokens, positions)
        attending = attend.tensors(self._eager.scorings, self._eager.heads)
        adapting = self._adapters.tensors()
        if attending is None or adapting is None:
            return self._eager.logits(hidden, turn, wanted, attend)
        inputs = (hidden, turn, wanted, *attending, *adapting)
        if bool(adapting) not in self._traces:
            self._traces[bool(adapting)] = _trace(_Step(self._eager, attend), inputs)
        # The optimiser would specialise the trace to each shape.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return self._traces[bool(adapting)](*inputs)


class _Step(nn.Module):
    def __init__(self, model: FusedLlama, attend: SparseAttention) -> None:
        super().__init__()
        self.model = model
        self.attend = attend

    def forward(self, hidden: Tensor, turn: Tensor, wanted: Tensor, *_: Tensor) -> Tensor:
        """The rest belong to the attention and the adapters. The tracer knows them when they are used."""
        return self.model.logits(hidden, turn, wanted, self.attend)


def _trace(step: _Step, inputs: tuple[Tensor, ...]) -> Callable[..., Tensor]:
    with warnings.catch_warnings(action="ignore"):
        # Stored inputs would keep alive the cache that the check at load ran on.
        traced: Callable[..., Tensor] = torch.jit.trace(step, inputs, check_trace=False, _store_inputs=False)
    return traced
