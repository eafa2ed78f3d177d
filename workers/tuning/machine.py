"""What a bug report needs to know of this machine: its versions, its driver and its devices."""

import contextlib
import os
import platform
from importlib import metadata, util

from pydantic import BaseModel

_LIBRARIES = ("torch", "triton", "transformers", "sentence-transformers", "numpy", "numba", "celery", "redis")


class Machine(BaseModel):
    system: str
    versions: dict[str, str]
    driver: str | None = None  # NVIDIA's
    cuda: str | None = None  # the version that torch was built for, and the GPUs that it has kernels for
    devices: list[str] = []
    kernels: str | None = None  # the form of ours that this CPU gets


def describe_machine() -> Machine:
    machine = Machine(system=platform.platform(), versions={"python": platform.python_version()})
    for package in ("busload", *_LIBRARIES):
        with contextlib.suppress(metadata.PackageNotFoundError):
            machine.versions[package] = metadata.version(package)
    if util.find_spec("torch"):
        _add_devices(machine)
    if util.find_spec("numba"):
        from busload.workers.engines.ops.cpu.target import FORM

        machine.kernels = FORM
    if util.find_spec("pynvml"):
        machine.driver = _driver()
    return machine


def _add_devices(machine: Machine) -> None:
    import torch

    machine.devices.append(f"cpu: {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}")
    if torch.version.cuda:
        machine.cuda = " ".join([torch.version.cuda, *torch.cuda.get_arch_list()])
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.total_memory / 2**30:.0f} GiB"
        machine.devices.append(f"cuda:{index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {size}")


def _driver() -> str | None:
    """Asked of NVML, which answers even where the driver is too old for torch."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as session:
        pynvml.nvmlInit()
        session.callback(pynvml.nvmlShutdown)
        return str(pynvml.nvmlSystemGetDriverVersion())
    return None
