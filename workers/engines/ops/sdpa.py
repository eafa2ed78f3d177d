"""The reference, with torch's fused attention: for a GPU that our kernels do not serve."""

from busload.workers.engines.ops.reference import TorchOps


class SdpaOps(TorchOps):
    name = "torch's attention"
