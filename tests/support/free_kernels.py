"""Operators that cost nothing, on the `meta` device."""

from collections import Counter
from unittest.mock import Mock, patch

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

META = torch.device("meta")


class FreeKernels(TorchDispatchMode):
    """Answers each operator on the `meta` device with what it returned before for the same shapes.

    `counts` has the "operators" that would launch a kernel or a copy, the "views", and the "reads" by the
    host. A read gives random tokens.
    """

    def __init__(self, vocabulary):
        super().__init__()
        self.counts = Counter()
        self.random = np.random.default_rng(0)
        self._vocabulary = vocabulary
        self._known = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        key = (operator, _signature(arguments), *options.items())
        if key not in self._known:
            self._known[key] = _first_call(operator, arguments, options)
        kind, output = self._known[key]
        self.counts[kind] += 1
        if kind == "reads":
            return torch.from_numpy(self.random.integers(self._vocabulary, size=arguments[0].shape))
        return operator(*arguments, **options) if kind == "on the host" else output


def _signature(value):
    if type(value) in (tuple, list):
        return tuple(map(_signature, value))
    return (value.shape, value.stride(), value.dtype, value.is_meta) if isinstance(value, Tensor) else value


def _first_call(operator, arguments, options):
    if options.get("device") == torch.device("cpu") and getattr(arguments[0], "is_meta", False):
        return "reads", None
    output = operator(*arguments, **options)
    first = output[0] if isinstance(output, tuple | list) else output
    if not (isinstance(first, Tensor) and first.is_meta):
        return "on the host", None
    if "empty" in operator.__name__:
        return "views", output  # which launch nothing either
    is_view = operator.is_view and first.untyped_storage() is arguments[0].untyped_storage()
    return "views" if is_view else "operators", output


def free_graphs(record=lambda work: lambda: None):
    """`record` makes a graph's replay. That has no numbers to check."""
    stand_ins = {"CudaRecorder": lambda _: Mock(record=record), "_rms": lambda _: 1, "require_close": Mock()}
    return patch.multiple("busload.workers.engines.ops.cuda.graphs", **stand_ins)
