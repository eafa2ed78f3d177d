"""Choosing a token from each row of logits."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class Choose(Protocol):
    def __call__(self, scores: Tensor, settings: NDArray[np.float32], states: NDArray[np.int64]) -> Any: ...


def choose(scores: Tensor, settings: NDArray[np.float32], states: NDArray[np.int64]) -> Any:
    raise NotImplementedError
