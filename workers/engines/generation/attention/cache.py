"""The KV cache's memory, and where one step's tokens lie in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from busload.batching.scheduler.sequences import TokenChunk
from busload.workers.engines.hardware.devices import upload

Indices = NDArray[np.int64]


class Unsupported(NotImplementedError):
    """The paged path cannot run this model; the message says why."""


@dataclass(frozen=True)
class LayerShape:
    """What one token leaves in one layer, as (heads, size)."""

    key: tuple[int, ...]
    value: tuple[int, ...]


def token_bytes(layers: Sequence[LayerShape], dtype: torch.dtype) -> int:
    return sum(math.prod(layer.key) + math.prod(layer.value) for layer in layers) * dtype.itemsize


class KVCache:
    """Each layer's keys and values as (slots, heads, size). A block is `block_size` slots in a row.

    After the `blocks` that sequences may hold comes a spare one, for the rows that pad a batch.
    """

    def __init__(
        self,
        layers: Sequence[LayerShape],
        blocks: int,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.blocks = blocks
        self.spare_block = blocks
        self.block_size = block_size
        self.device = device
        slots = (blocks + 1) * block_size
        self.keys = [_reserve((slots, *layer.key), dtype, device) for layer in layers]
        self.values = [_reserve((slots, *layer.value), dtype, device) for layer in layers]

    def new_slots(self, chunks: Sequence[TokenChunk]) -> Indices:
        """The slots that the chunks' own tokens go to."""
        size = self.block_size
        slots = [
            chunk.sequence.blocks[position // size] * size + position % size
            for chunk in chunks
            for position in range(chunk.start, chunk.end)
        ]
        return np.array(slots, np.int64)

    def visible_slots(self, chunk: TokenChunk, window: int | None) -> Indices:
        """The slots that any token of the chunk can see."""
        size = self.block_size
        start = 0 if window is None else max(0, chunk.start + 1 - window)
        blocks = np.array(chunk.sequence.blocks[start // size : -(-chunk.end // size)])
        slots: Indices = (blocks[:, None] * size + np.arange(size)).ravel()
        return slots[start % size :][: chunk.end - start]

    def upload(self, array: NDArray[np.generic]) -> Tensor:
        return upload(array, self.device)


def _reserve(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)  # a kernel may load a whole page
    # The host gives memory only as it is written. NumPy asks for huge pages, which suit scattered reads.
    return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)
