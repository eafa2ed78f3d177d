"""Spread replicas with identical settings over a host's GPUs.

Replicas in containers share nothing but the GPUs, so the driver's list of processes is the record of claims.
"""

import contextlib
import logging
import random
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

log = logging.getLogger(__name__)

# Replicas start together, and each would find the same GPU empty. Each looks after a pause of its own.
_STAGGER_SECONDS = 3.0


class GpuUse(NamedTuple):
    processes: int
    gibibytes: int


def least_used(uses: Sequence[GpuUse], choose: Callable[[Sequence[int]], int] = random.choice) -> int:
    """The GPU with the fewest processes, then the least memory in use; a tie is drawn by lot."""
    return choose([index for index, use in enumerate(uses) if use == min(uses)])


def claim_gpu(count: int) -> int:
    """Pick one of `count` visible GPUs, and show up on it at once for the next replica to see."""
    time.sleep(random.uniform(0, _STAGGER_SECONDS))
    index = least_used(_survey(count))
    torch.zeros(1, device=torch.device("cuda", index))
    return index


def _survey(count: int) -> list[GpuUse]:
    """Ask NVML, since asking CUDA would leave a context on every GPU."""
    import pynvml

    try:
        pynvml.nvmlInit()
        # NVML ignores CUDA_VISIBLE_DEVICES, so its numbers are not torch's.
        names = [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(count)]
        return [
            GpuUse(
                len(pynvml.nvmlDeviceGetComputeRunningProcesses(handle)),
                pynvml.nvmlDeviceGetMemoryInfo(handle).used // 2**30,
            )
            for handle in map(pynvml.nvmlDeviceGetHandleByUUID, names)
        ]
    except pynvml.NVMLError as error:
        log.warning("cannot tell which GPU is least used (%s); taking one at random", error)
        return [GpuUse(0, 0)] * count
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()
