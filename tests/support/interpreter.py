"""The GPU's backend on whatever is here: a GPU, or else Triton's interpreter and a stand-in for graphs."""

import pytest
import torch

from busload.workers.engines.ops import checks
from busload.workers.engines.ops.backends import BACKENDS, Backend
from tests.support.recording import CpuRecorder

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
# The interpreter's arithmetic in bfloat16 is wrong, and a GPU gets our kernels only in half precision.
DTYPES = [torch.float16, torch.bfloat16] if HAS_GPU else [torch.float32, torch.float16]

# For `pytestmark`. A module imports the kernels only inside its tests, since `make test` has no Triton.
ON_TRITON = [pytest.mark.slow, pytest.mark.triton]


def triton_ops(dtype=DTYPES[0], *, graphs=False):
    from busload.workers.engines.ops.cuda.backend import TritonOps

    return TritonOps(DEVICE, dtype, graphs=graphs)


def serve_on_triton(monkeypatch):
    """Have the engines that load on `DEVICE` take a GPU's backends."""
    if not HAS_GPU:
        kernels = Backend(lambda device, dtype, cores, graphs: triton_ops(dtype, graphs=graphs))
        monkeypatch.setitem(BACKENDS, "cpu", [kernels, *BACKENDS["cuda"][1:]])
        monkeypatch.setattr("busload.workers.engines.ops.cuda.graphs.CudaRecorder", CpuRecorder)
        # The interpreter would take minutes over the checks' long contexts.
        monkeypatch.setattr(checks, "CACHED_STEPS", {"a step": [(1, 70), (5, 5)]})
        monkeypatch.setattr(checks, "WHOLE_STEPS", {"a batch": [(20, 20), (3, 3)]})
