"""Share a host's cores among the workers that are busy on them.

Threads that outnumber cores wait for one another at every operator, and every worker slows to a crawl.
"""

import contextlib
import math
import os
import socket
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil
import torch

from busload.workers.engines.hardware import cgroup
from busload.workers.engines.hardware.neighbours import common_folder

# By default torch takes the physical cores, or OMP_NUM_THREADS; a share is never larger than that.
_TORCH_THREADS = torch.get_num_threads()

_THIS_WORKER = uuid.uuid4().hex  # its models take turns, so each may have the whole of its share

_POLL_SECONDS = 0.25
_BUSY_SECONDS = 2.0
_STALE_SECONDS = 3600.0


def usable_cores() -> int:
    """The cores that this process may run on, within its container's CPU quota."""
    return max(1, math.floor(min(_host_cores(), cgroup.cpu_quota())))


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class CoreShare:
    """Keeps torch's thread count at this worker's share of the cores, or at `threads` if that is given.

    A busy worker keeps touching a file, named after its container, in a folder common to those on its cores.
    torch has a count for each thread, so one engine's leaves another's alone.
    """

    def __init__(
        self,
        threads: int | None,
        *,
        worker: str = _THIS_WORKER,
        folder: Path | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.most = self.threads = threads or usable_cores()
        self._fixed = threads is not None
        self._host_cores = _host_cores()
        self._clock = clock
        self._polled_at = -math.inf
        self._others_seconds = _others_seconds()
        self._unused = self._host_cores
        folder = folder or common_folder() / f"cores-{hash(tuple(_affinity())) % 2**32:08x}"
        self._mark = folder / f"{socket.gethostname()}.{worker}"
        torch.set_num_threads(self.threads)
        weakref.finalize(self, _remove, self._mark)

    def adjust(self, *, for_torch: bool = True) -> None:
        """Call on the engine's thread before each model call.

        torch's threads spin while they wait for one that has lost its core, so they also keep off the cores
        that any other program is using, such as the gateway or Redis. Where our own kernels do the work, and
        not torch, it gets one thread.
        """
        share = self.claim()
        threads = 1 if not for_torch else share if self._fixed else min(share, self._unused)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def claim(self) -> int:
        """Show the others that this worker is busy, and return its share."""
        now = self._clock()
        if abs(now - self._polled_at) >= _POLL_SECONDS:
            before, self._others_seconds = self._others_seconds, _others_seconds()
            taken = (self._others_seconds - before) / abs(now - self._polled_at)
            self._unused = max(1, round((len(_affinity()) or self._host_cores) - taken))
            self._polled_at = now
            on_host = self._busy_workers(now)
            in_container = [mark for mark in on_host if mark.stem == self._mark.stem]
            if not self._fixed:
                self.threads = min(
                    self._share(self._host_cores, on_host), self._share(self.most, in_container)
                )
        return self.threads

    def _share(self, cores: int, among: Sequence[Path]) -> int:
        each, spare = divmod(cores, len(among))
        return max(1, each + (among.index(self._mark) < spare))

    def _busy_workers(self, now: float) -> list[Path]:
        busy = {self._mark}
        with contextlib.suppress(OSError):  # Without a folder to write in, a worker takes itself to be alone.
            self._mark.parent.mkdir(exist_ok=True)
            self._mark.touch()
            os.utime(self._mark, (now, now))
            for mark in self._mark.parent.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    idle = now - mark.stat().st_mtime
                    if idle < _BUSY_SECONDS:
                        busy.add(mark)
                    elif idle > _STALE_SECONDS:
                        mark.unlink()
        return sorted(busy)


def _others_seconds() -> float:
    """A running total of the time that other processes have had on this one's cores."""
    mine = set(_affinity())
    cores = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in mine or not mine]
    return sum(times.user + times.system for times in cores) - time.process_time()


def _host_cores() -> int:
    return min(_TORCH_THREADS, len(_affinity()) or _TORCH_THREADS)


def _affinity() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def _remove(mark: Path) -> None:
    with contextlib.suppress(OSError):
        mark.unlink()
