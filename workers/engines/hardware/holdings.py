"""What an engine holds on its device. The allocator cannot tell, since other engines share it."""

import ctypes
import gc
from collections.abc import Iterable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType

import torch
from torch import Tensor, nn

_HOLDERS = (dict, list, tuple, set, partial, MethodType, CellType, nn.Module)


def held_bytes(root: object, device: torch.device) -> int:
    """Of its tensors there, and of its CUDA graphs' working memory."""
    parts = list(_parts(root))
    tensors = (tensor for tensor in _with_memory(parts) if tensor.device == device)
    pools = {part.pool() for part in parts if isinstance(part, torch.cuda.CUDAGraph)}
    segments = (each for pool in pools for each in torch.cuda.memory_snapshot(pool))
    return sum(map(len, blocks_of(tensors))) + sum(int(segment["total_size"]) for segment in segments)


def held_tensors(root: object) -> list[Tensor]:
    return list(_with_memory(_parts(root)))


def blocks_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Each of their storages once, as bytes."""
    by_length = sorted(map(_as_bytes, tensors), key=len)
    return list({(block.device, block.data_ptr()): block for block in by_length}.values())


def is_borrowed(block: Tensor) -> bool:
    """From NumPy or oneDNN, so that torch cannot free it."""
    return block.is_cpu and not block.untyped_storage().resizable()


def _parts(root: object) -> Iterator[object]:
    """It enters no class, module or library's object, since those lead to what other models share."""
    seen, pending = set(), [root]
    while pending:
        if id(part := pending.pop()) in seen:
            continue
        seen.add(id(part))
        yield part
        if isinstance(part, FunctionType):
            pending += part.__closure__ or ()
        elif isinstance(part, _HOLDERS) or type(part).__module__.startswith("busload."):
            pending += filter(gc.is_tracked, gc.get_referents(part))


def _with_memory(parts: Iterable[object]) -> Iterator[Tensor]:
    return (part for part in parts if isinstance(part, Tensor) and part.numel() and not part.is_meta)


def _as_bytes(tensor: Tensor) -> Tensor:
    """Its storage. One that is borrowed may have an unused end, and is cut where the tensor ends."""
    if tensor.is_mkldnn:  # which shows no storage
        memory = ctypes.c_char * torch.ops.mkldnn._nbytes(tensor)
        return torch.frombuffer(memory.from_address(torch.ops.mkldnn.data_ptr(tensor)), dtype=torch.uint8)
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return whole[: (tensor.storage_offset() + reach + 1) * tensor.itemsize] if is_borrowed(whole) else whole
