"""busload's side: real processes at their default settings."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

from benchmarks.checks import DIMENSIONS
from benchmarks.machine import DEVICE, SHARED_KV_CACHE_BYTES
from tests.support.processes import Process, Stack
from tests.support.waiting import free_port

FULL_SIZE_VECTORS = {"CHEAP_DIMENSIONS": str(DIMENSIONS)}


def start_worker(stack: Stack, *arguments: str, **flags: str | None) -> Process:
    """A worker on the device where the peers are too. `stack.ready` waits for it."""
    if SHARED_KV_CACHE_BYTES and "generate" in flags:
        flags["kv_cache_bytes"] = str(SHARED_KV_CACHE_BYTES)
    return stack.worker(*arguments, device=DEVICE, wait=False, env=own_home(stack), **flags)


def own_home(stack: Stack) -> dict[str, str]:
    """Busy workers find each other under HF_HOME and divide the cores. Sides that take turns must not.

    So each has an HF_HOME of its own around the common models and compiled kernels.
    """
    home, kernels = stack.folder / f"home-{len(stack.processes)}", Path("busload", "kernels")
    (HF_HOME / kernels).mkdir(parents=True, exist_ok=True)
    (home / kernels).parent.mkdir(parents=True)
    (home / kernels).symlink_to(HF_HOME / kernels)
    return {"HF_HOME": str(home), "HF_HUB_CACHE": HF_HUB_CACHE}


def loads_so_far(stack: Stack) -> int:
    """By all workers, once their heartbeats have caught up."""
    time.sleep(1)
    return sum(worker.loads for worker in stack.survey().workers)


def dtype_flag(dtype: str) -> str | None:
    """The value of `--dtype` for one of `Plan.dtypes`."""
    return None if dtype == "default" else dtype


def start_workers(stack: Stack, dtypes: Sequence[str], **model: str) -> list[Process]:
    """One for each dtype, which serves the model under that name."""
    return [start_worker(stack, name=dtype, dtype=dtype_flag(dtype), **model) for dtype in dtypes]


def start_gateway(stack: Stack, **flags: object) -> tuple[Process, str]:
    """The process, and its OpenAI base URL."""
    port = free_port()
    process = stack.start("gateway", port=port, data_dir=stack.folder / "data", **flags)
    wait_for_http(process, f"http://127.0.0.1:{port}/ready")
    return process, f"http://127.0.0.1:{port}/v1"


def wait_for_http(process: Process, url: str) -> None:
    def answers() -> bool:
        with suppress(OSError), urlopen(url, timeout=5):
            return True
        return False

    process.wait_for(answers, timeout=300)


def redis_busy_seconds(stack: Stack) -> float:
    """The CPU time of the thread that runs Redis's commands."""
    cpu = stack.redis.client.info("cpu")
    return float(cpu["used_cpu_user_main_thread"] + cpu["used_cpu_sys_main_thread"])
