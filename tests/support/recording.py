"""A CUDA graph's stand-in for a CPU: it records a step's launches once, and replays them with no Python."""

from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_WAITS = {torch.ops.aten.item, torch.ops.aten.is_nonzero, torch.ops.aten._local_scalar_dense}


class CpuRecorder:
    """As in a graph, each operator and kernel keeps its first arguments, and writes where it first wrote."""

    def __init__(self, device):
        pass

    def record(self, work):
        from triton.runtime.interpreter import InterpretedFunction

        tape = _Tape()
        with tape, patch.object(InterpretedFunction, "run", tape.as_one_operator(InterpretedFunction.run)):
            work()
        return tape.replay


def note_replays(monkeypatch):
    """A list that gains the length of the first array of each step that is a graph."""
    from busload.workers.engines.ops.cuda.graphs import _Graph

    replayed, run = [], _Graph.run
    monkeypatch.setattr(_Graph, "run", lambda *call: replayed.append(call[-1].sizes[0]) or run(*call))
    return replayed


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.overloadpacket in _WAITS:
            raise RuntimeError("operation not permitted when stream is capturing")
        return self._note(operator, arguments, options or {})

    def as_one_operator(self, kernel):
        def call(*arguments, **options):
            with _disable_current_modes():
                return self._note(kernel, arguments, options)

        return call

    def replay(self):
        for operator, arguments, options, outputs in self._calls:
            for old, new in zip(
                tree_leaves(outputs), tree_leaves(operator(*arguments, **options)), strict=True
            ):
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def _note(self, operator, arguments, options):
        outputs = operator(*arguments, **options)
        self._calls.append((operator, arguments, options, outputs))
        return outputs
