"""Where a backend keeps its numbers, and in which dtype."""

import numpy as np
import torch
from torch import Tensor

from busload.workers.engines.ops.cpu import target
from busload.workers.engines.ops.cpu.compiler import also_in_kernels

_LINE = 64
_SLACK = 4 * target.LANES  # a kernel may load a whole vector at the end of an array, and ignore the rest
_CHUNK = 2**26


@also_in_kernels
def ceil_div(number: int, unit: int) -> int:
    return -(-number // unit)


@also_in_kernels
def round_up(number: int, unit: int) -> int:
    return ceil_div(number, unit) * unit


def allocate(size: int) -> Tensor:
    """Bytes that take no memory until they are written. NumPy asks for huge pages, and torch does not."""
    memory = np.empty(size + _LINE + _SLACK, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _LINE :][:size])


def supported(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 and not target.FLOAT16 else dtype


def narrowest(tensor: Tensor) -> torch.dtype:
    """That holds it exactly. Most models are published in 16 bits, and a step mostly waits for memory."""
    if tensor.dtype != torch.float32:
        return supported(tensor.dtype)
    if not np.bitwise_or.reduce(tensor.detach().numpy().view(np.uint32), axis=None) & 0xFFFF:
        return torch.bfloat16  # which is a float32's upper half
    parts = tensor.flatten(0, -2).split(256)  # which stay in the cache, and end the search early
    is_float16 = all(torch.equal(part.half().float(), part) for part in parts)
    return supported(torch.float16) if is_float16 else torch.float32


class Weights:
    """Lays weights end to end, so that even small ones lie in huge pages."""

    def __init__(self) -> None:
        self._chunk, self._used = allocate(0).numpy(), 0  # no tensor, or its unused end would count as held

    def keep(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        size = tensor.numel() * dtype.itemsize
        if self._used + size > len(self._chunk):
            self._chunk, self._used = allocate(max(round_up(size, _LINE), _CHUNK)).numpy(), 0
        place = torch.from_numpy(self._chunk)[self._used : self._used + size]
        self._used += round_up(size, _LINE)
        with torch.inference_mode():
            return place.view(dtype).view(tensor.shape).copy_(tensor)


class Workspace:
    """The rows between operators, and the threads' scratch. All of a backend's programs share it."""

    def __init__(self) -> None:
        self._memory = allocate(0)

    def reserve(self, size: int) -> int:
        """The address of so many bytes."""
        if size > self._memory.nbytes:
            self._memory = allocate(2 * size)
        return self._memory.data_ptr()
