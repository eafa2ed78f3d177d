"""Which backend a device gets."""

import torch

from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.ops.cpu.backend import CpuOps
from busload.workers.engines.ops.cuda.backend import CudaOps
from busload.workers.engines.ops.interface import Ops


def open_ops(device: torch.device, dtype: torch.dtype, cores: CoreShare, *, graphs: bool = True) -> Ops:
    """`dtype` is that of the matrix products. It may be int8 on a CPU, for a model loaded in float32."""
    if device.type == "cuda":
        flash = dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)
        return CudaOps(device, dtype, flash=flash, graphs=graphs)
    return CpuOps(dtype, cores)
