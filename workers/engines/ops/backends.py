"""The backends of each kind of device, fastest first."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.ops.interface import Ops
from busload.workers.engines.ops.sdpa import SdpaOps


class Backend(NamedTuple):
    # Takes the device, the dtype of the matrix products, the cores, and whether to use graphs.
    open: Callable[[torch.device, torch.dtype, CoreShare, bool], Ops]
    label: str = ""  # for a rung's name


def open_ops(device: torch.device, dtype: torch.dtype, cores: CoreShare, *, graphs: bool = True) -> Ops:
    """The device's own kernels. `dtype` may be int8 on a CPU, for a model loaded in float32."""
    return BACKENDS[device.type][0].open(device, dtype, cores, graphs)


def _numba(device: torch.device, dtype: torch.dtype, cores: CoreShare, graphs: bool) -> Ops:
    from busload.workers.engines.ops.cpu.backend import CpuOps

    return CpuOps(dtype, cores)


def _triton(device: torch.device, dtype: torch.dtype, cores: CoreShare, graphs: bool) -> Ops:
    # Without the matrix units of Ampere, the attention kernel spills its registers and loses to torch's.
    if dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
        raise NotImplementedError("our kernels need half precision, and an Ampere GPU or later")
    from busload.workers.engines.ops.cuda.backend import TritonOps  # only CUDA builds of torch bring Triton

    return TritonOps(device, dtype, graphs=graphs)


def _sdpa(device: torch.device, dtype: torch.dtype, cores: CoreShare, graphs: bool) -> Ops:
    return SdpaOps(device, dtype)


BACKENDS = {"cpu": [Backend(_numba)], "cuda": [Backend(_triton), Backend(_sdpa, ", torch's attention")]}
