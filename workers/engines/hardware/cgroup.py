"""The limits that a container, or any other control group, puts on this process."""

import math
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def cpu_quota() -> float:
    """How many cores' worth of time this process may use; infinite without a quota."""
    # Not `joblib.cpu_count`, which reads only the root group's quota, and rounds it up.
    quotas = [math.inf]
    for group in _groups("cpu"):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                quotas.append(int(quota) / int(period))
    return min(quotas)


def memory_left() -> float:
    """The bytes left under the tightest memory limit; infinite without one."""
    left = [math.inf]
    for group in _groups("memory"):
        version_2 = _words(group / "memory.max", group / "memory.current")
        match version_2 or _words(group / "memory.limit_in_bytes", group / "memory.usage_in_bytes"):
            case [limit, used] if limit.isdigit():
                left.append(max(0, int(limit) - int(used) + _page_cache(group)))
    return min(left)


def _page_cache(group: Path) -> int:
    """Cached files count as used, but the kernel gives these up before it kills anything."""
    words = _words(group / "memory.stat")
    stats = dict(zip(words[::2], words[1::2], strict=False))
    lists = ("inactive_file", "active_file")  # a file that is read twice, as for a reload, is in the second
    return sum(int(stats.get(f"total_{name}") or stats.get(name) or 0) for name in lists)


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and those above it, since a limit on any of them binds it."""
    for line in _words(MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (MOUNT / controllers / group for group in (own, *own.parents))


def _words(*files: Path) -> list[str]:
    try:
        return [word for file in files for word in file.read_text().split()]
    except OSError:
        return []
