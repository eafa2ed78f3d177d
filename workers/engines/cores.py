"""Share a host's cores among the workers that are busy on them.

Threads that outnumber cores wait for one another at every operator, and every worker slows to a crawl.
"""

import contextlib
import math
import os
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path

import torch

from busload.workers.engines import cgroup

# By default torch takes the physical cores, or OMP_NUM_THREADS; a share is never larger than that.
_TORCH_THREADS = torch.get_num_threads()

_LOOK_EVERY = 0.25
_BUSY_FOR = 2.0
_FORGET_AFTER = 3600.0


def usable_cores() -> int:
    """The cores that this process may run on, within its container's CPU quota."""
    return max(1, math.floor(min(_TORCH_THREADS, len(_affinity()) or math.inf, cgroup.cpu_quota())))


class CoreShare:
    """Keeps torch's thread count at this worker's share of the cores, or at `threads` if that is given.

    A busy worker keeps touching a file in a folder that is common to all the workers on the same cores.
    """

    def __init__(
        self, threads: int | None, *, folder: Path | None = None, clock: Callable[[], float] = time.time
    ) -> None:
        self.most = self.threads = threads or usable_cores()
        self._fixed = threads is not None
        self._clock = clock
        self._looked = -math.inf
        self._mark = (folder or _common_folder()) / uuid.uuid4().hex
        torch.set_num_threads(self.threads)
        weakref.finalize(self, _remove, self._mark)

    def adjust(self) -> None:
        """Call on the engine's thread before each model call."""
        if self.claim() != torch.get_num_threads():
            torch.set_num_threads(self.threads)

    def claim(self) -> int:
        """Show the others that this worker is busy, and return its share."""
        now = self._clock()
        if abs(now - self._looked) >= _LOOK_EVERY:
            self._looked = now
            busy = self._busy_workers(now)
            each, spare = divmod(self.most, len(busy))
            self.threads = self.most if self._fixed else max(1, each + (busy.index(self._mark) < spare))
        return self.threads

    def _busy_workers(self, now: float) -> list[Path]:
        busy = {self._mark}
        with contextlib.suppress(OSError):  # Without a folder to write in, a worker takes itself to be alone.
            self._mark.parent.mkdir(mode=0o700, exist_ok=True)
            self._mark.touch()
            os.utime(self._mark, (now, now))
            for mark in self._mark.parent.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    idle = now - mark.stat().st_mtime
                    if idle < _BUSY_FOR:
                        busy.add(mark)
                    elif idle > _FORGET_AFTER:
                        mark.unlink()
        return sorted(busy)


def _affinity() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def _common_folder() -> Path:
    cores = hash(tuple(_affinity())) % 2**32
    return Path(tempfile.gettempdir()) / f"busload-cores-{os.getuid()}-{cores:08x}"


def _remove(mark: Path) -> None:
    with contextlib.suppress(OSError):
        mark.unlink()
