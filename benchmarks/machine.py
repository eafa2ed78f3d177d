"""The hardware and the software that a figure was taken on."""

import os
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

from benchmarks.plan import chosen

DEVICE = chosen("device", "cpu")
ON_GPU = DEVICE != "cpu"
# A generator would take most of a GPU, and the other sides need room there too.
SHARED_KV_CACHE_BYTES = 2 * 2**30 if ON_GPU else None

_PACKAGES = ("torch", "triton", "transformers", "sentence-transformers", "numba", "celery", "fastapi")
_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_bf16")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware() -> str:
    return f"{_gpu().name}, beside {processor()}" if ON_GPU else processor()


def processor() -> str:
    facts = _cpu_facts()
    name = re.search(r"model name\s*: (.*)", facts)
    features = ", ".join(feature for feature in _FEATURES if feature in facts.split())
    cpu = (name[1] if name else platform.machine()) + (f" ({features})" if features else "")
    return f"{cores()} cores of {cpu}, {psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}"


def versions() -> dict[str, str]:
    server = shutil.which("redis-server") or shutil.which("valkey-server")
    banner = subprocess.check_output([server, "--version"], text=True) if server else ""
    redis = re.search(r"v=(\S+)", banner)
    packages = {}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            packages[name] = version(name)
    return {
        "busload": commit(),
        "Python": platform.python_version(),
        "Redis": redis[1] if redis else "missing",
        **packages,
    }


def fast_float() -> str:
    """bfloat16 where the device has it. busload's default may then use it, and is held to its tolerances."""
    if ON_GPU:
        return "bfloat16" if _gpu().major >= 8 else "float16"
    return "bfloat16" if {"avx512_bf16", "amx_bf16"} & set(_cpu_facts().split()) else "float32"


def has_vnni() -> bool:
    return "vnni" in _cpu_facts()


def float_dtypes() -> list[str]:
    """Those that might be a peer's best."""
    return list(dict.fromkeys(("float16" if ON_GPU else "float32", fast_float())))


def cpu_seconds(pid: int) -> float:
    """User and system time of a process and of its live children."""
    parent = psutil.Process(pid)
    return sum(sum(process.cpu_times()[:2]) for process in (parent, *parent.children(recursive=True)))


def _gpu() -> Any:
    import torch

    return torch.cuda.get_device_properties(DEVICE)


def _cpu_facts() -> str:
    return Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""


def commit() -> str:
    describe = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(describe, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return "outside git"
