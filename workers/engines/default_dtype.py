"""Keeps transformers from changing torch's default dtype while it builds a model.

All threads share that default, so a model or a task that ran meanwhile would compute in another's dtype.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.modeling_utils import local_torch_dtype

from busload.workers.engines.locks import DEVICE, LOADING


class _ThreadDefault(TorchFunctionMode):
    """A float32 that came from no other, and that nobody asked for, was the default."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._thread = threading.current_thread()
        self._shared_default = torch.get_default_dtype

    def get(self) -> torch.dtype:
        return self._dtype if threading.current_thread() is self._thread else self._shared_default()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        made = function(*args, **(kwargs or {}))
        if not isinstance(made, Tensor) or made.dtype != torch.float32 or function is Tensor.float:
            return made
        given = (each.dtype if isinstance(each, Tensor) else each for each in tree_leaves((args, kwargs)))
        return made if any(each is torch.float32 for each in given) else made.to(self._dtype)


@contextlib.contextmanager
def building_in(dtype: torch.dtype, model_class_name: str | None = None) -> Iterator[None]:
    """Takes the place of `local_torch_dtype`, for a task's `setup` too."""
    with LOADING:
        if dtype not in (torch.float16, torch.bfloat16):
            with local_torch_dtype(dtype, model_class_name):
                yield
        elif model_class_name in transformers.__all__:  # type: ignore[attr-defined]
            with _ThreadDefault(dtype) as default, mock.patch("torch.get_default_dtype", default.get):
                yield
        else:  # a model's own code may call `torch.Tensor(size)`, which no mode sees, so models wait instead
            with DEVICE, local_torch_dtype(dtype, model_class_name):
                yield


def keep_default_dtype() -> None:
    transformers.modeling_utils.local_torch_dtype = building_in
