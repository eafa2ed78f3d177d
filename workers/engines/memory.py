"""Measures this process's memory, and gives back what is free. It never imports torch itself."""

import contextlib
import ctypes
import gc
import sys
from typing import Any

from busload.workers.engines.locks import DEVICE


def return_freed_memory() -> None:
    """glibc would keep what has been freed, which after a load can be more than what stays."""
    with contextlib.suppress(AttributeError, OSError):  # any other C library
        ctypes.CDLL(None).malloc_trim(0)


def release_memory(*, collect: bool = True) -> None:
    """Free what only cycles hold, which stops every thread for a moment, and give back all that is free."""
    if collect:
        gc.collect()
    if cuda := _cuda():
        with DEVICE:
            cuda.empty_cache()
    return_freed_memory()


def bytes_in_use() -> tuple[int, int]:
    """On the GPU and on the host, less what the allocators only keep for later."""
    import psutil  # a task with no setup does without

    return_freed_memory()
    cuda = _cuda()
    return cuda.memory_allocated() if cuda else 0, psutil.Process().memory_info().rss


def _cuda() -> Any:
    """`torch.cuda`, if it is in use. Another thread may be halfway through importing it."""
    cuda: Any = sys.modules.get("torch.cuda")
    return cuda if hasattr(cuda, "memory_allocated") and cuda.is_initialized() else None
