"""Which device and dtype a model runs in, and how much memory it has there."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from busload.errors import ConfigurationError
from busload.workers.engines.hardware import cgroup
from busload.workers.engines.hardware.gpus import own_gpu

FLOAT_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_device(requested: str | None, dtype: str | None = None) -> torch.device:
    """The device asked for, else CUDA when present, else the CPU. It becomes the calling thread's device."""
    if dtype == "int8":
        if requested not in (None, "auto", "cpu"):
            raise ConfigurationError("--dtype int8 runs on the CPU only; drop either it or --device")
        return torch.device("cpu")
    if requested in (None, "auto"):
        requested = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(requested)
    except RuntimeError:
        raise ConfigurationError(f"{requested!r} is not a device; use cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ConfigurationError(f"{requested} is not supported; use cpu, cuda or cuda:N")
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ConfigurationError(
            f"there is no {requested}: torch {torch.__version__} sees {count} CUDA devices; "
            "check the driver and CUDA_VISIBLE_DEVICES, or pass --device cpu"
        )
    if device.index is None:
        device = torch.device("cuda", own_gpu(count) if count > 1 else 0)
    torch.cuda.set_device(device)
    # cuDNN's attention plans anew for each shape, and corrupts answers on a B200 (pytorch issue 193893).
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def pick_dtype(requested: str | None, device: torch.device) -> torch.dtype:
    """The dtype asked for, else bfloat16 where the hardware is fast at it. int8 is made from float32."""
    if requested == "int8":
        return torch.float32
    if requested in (None, "auto"):
        if device.type == "cuda":
            return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
        return torch.bfloat16 if _cpu_has_bfloat16() else torch.float32
    if requested not in FLOAT_DTYPES:
        raise ConfigurationError(
            f"--dtype {requested} is not supported; use {', '.join(FLOAT_DTYPES)} or int8"
        )
    return FLOAT_DTYPES[requested]


def encoder_dtypes(requested: str | None, device: torch.device) -> list[torch.dtype]:
    """The dtypes to try, in order. float16 is as fast as bfloat16 and eight times finer, but can overflow."""
    usual = pick_dtype(requested, device)
    if device.type != "cuda" or requested not in (None, "auto"):
        return [usual]
    return [torch.float16, torch.float32 if usual == torch.float16 else usual]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def free_memory(device: torch.device) -> int:
    """The bytes that this process could still take on the device, within its container's limit."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(min(psutil.virtual_memory().available, cgroup.memory_left()))


def free_beside_neighbours(device: torch.device, headroom: int | None) -> int:
    """A GPU's free bytes, as if other workers already held `headroom`, or half of what we have left."""
    free, total = torch.cuda.mem_get_info(device)
    if not headroom:
        return free
    left = total - torch.cuda.memory_reserved(device)
    return min(free, max(left - headroom, left // 2))


def gpu_share(device: torch.device, requested: str | None, workers: int) -> int:
    """One worker's part of a GPU. Those that start together would each find all of it free."""
    gpus = 1 if ":" in (requested or "") else torch.cuda.device_count()
    return int(torch.cuda.mem_get_info(device)[1]) // math.ceil(workers / gpus)


def upload(array: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    """An array on the device, without waiting for the work that is queued there."""
    return _staged(array, device).to(device, non_blocking=True)


def copy_in(buffer: torch.Tensor, array: NDArray[np.generic]) -> None:
    """The same, into a tensor that is there already."""
    buffer.copy_(_staged(array, buffer.device), non_blocking=True)


def download(tensor: torch.Tensor) -> Callable[[], NDArray[Any]]:
    """Queue a copy to the host. The function waits for it, but not for work that is queued later."""
    copy = tensor.to("cpu", non_blocking=True)
    if not tensor.is_cuda:
        return copy.numpy
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def read() -> NDArray[Any]:
        copied.synchronize()
        return copy.numpy()

    return read


def _staged(array: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    """A copy from ordinary memory may wait for the stream. torch keeps pinned memory until it is copied."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def _cpu_has_bfloat16() -> bool:
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
