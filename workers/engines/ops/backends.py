"""Which backend a device gets."""

import torch

from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.ops.interface import Ops
from busload.workers.engines.ops.reference import TorchOps


def open_ops(device: torch.device, dtype: torch.dtype, cores: CoreShare) -> Ops:
    """`dtype` is that of the matrix products. It may be int8 on a CPU, for a model loaded in float32."""
    return TorchOps(device, dtype)
