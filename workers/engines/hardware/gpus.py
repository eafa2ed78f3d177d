"""Spread replicas with identical settings over a host's GPUs.

The driver's own view of each GPU is the record of claims, so a dead replica leaves none behind.
"""

import contextlib
import functools
import logging
import random
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from filelock import FileLock

from busload.workers.engines.hardware.neighbours import common_folder

log = logging.getLogger(__name__)

_LOCK_SECONDS = 60
_MEMORY_STEP = 2**27  # finer than one CUDA context, and coarser than the differences between idle GPUs

_claiming = threading.Lock()


class GpuUse(NamedTuple):
    processes: int
    memory_steps: int


def least_used(uses: Sequence[GpuUse]) -> int:
    """The GPU with the fewest processes, then the least memory in use; a tie is drawn by lot."""
    return random.choice([index for index, use in enumerate(uses) if use == min(uses)])


def own_gpu(count: int) -> int:
    """The GPU that was least used when this process first asked. All of its models share that one."""
    with _claiming:
        return _claim_once(count)


def claim_gpu(count: int) -> int:
    """Pick one of `count` visible GPUs. Replicas take turns, or all would find the same one empty."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            held.enter_context(FileLock(common_folder() / "gpus.lock", timeout=_LOCK_SECONDS))
        index = least_used(_survey(count))
        _occupy(index)
    return index


_claim_once = functools.cache(claim_gpu)


def _occupy(index: int) -> None:
    torch.zeros(1, device=torch.device("cuda", index))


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
                pynvml.nvmlDeviceGetMemoryInfo(handle).used // _MEMORY_STEP,
            )
            for handle in map(pynvml.nvmlDeviceGetHandleByUUID, names)
        ]
    except pynvml.NVMLError as error:
        log.warning("cannot tell which GPU is least used (%s); taking one at random", error)
        return [GpuUse(0, 0)] * count
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()
