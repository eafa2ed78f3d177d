"""From logits to scores, for the rerank and classify engines. Each request in a batch chooses how."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from busload.workers.engines.protocol import Item

# In float64, since a float32 sigmoid ties every logit over 17.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda logits: logits.double().sigmoid(),
    "softmax": lambda logits: logits.double().softmax(dim=-1),
    "none": lambda logits: logits,
}


def scores(
    logits: NDArray[np.float32], items: Sequence[Item], own: Callable[[Tensor], Tensor]
) -> list[list[float]]:
    """Each item's, under the activation that is its form, or else the model's `own`."""
    names = [item.payload.form for item in items]
    by_name = {name: _ACTIVATIONS.get(name, own)(torch.from_numpy(logits)).tolist() for name in set(names)}
    return [by_name[name][index] for index, name in enumerate(names)]
