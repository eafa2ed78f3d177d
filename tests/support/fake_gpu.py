"""A Triton driver with no GPU behind it, for a process without `TRITON_INTERPRET`.

`kernel[grid](...)` takes Triton's own path, on CPU or meta tensors, and is specialised as on a GPU. But the
launch only counts, and a variant is compiled only when its binary is asked for.
"""

import contextlib
import itertools
import re
import subprocess
import time
from collections import Counter
from functools import cached_property
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.compiler import compile as compile_kernel

# The most that one block may ask for, by compute capability.
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_device_numbers = itertools.count()


class Binary(NamedTuple):
    registers: int
    spilled_bytes: int  # a thread's stack and local memory
    shared_bytes: int
    seconds: float  # that compiling took
    asm: dict  # "ttgir", "ptx", "sass"...


class Variant(CompiledKernel):
    """One specialisation of a kernel."""

    def __init__(self, gpu, src, options):
        self.gpu, self.src, self.options, self.name = gpu, src, options, src.name
        self.module = self.function = self.packed_metadata = 0  # as if it were loaded
        self._run = self._launch

    def __repr__(self):
        names, constants = self.src.fn.arg_names, self.src.constants
        arguments = (
            f"{name}={constants.get((at,), self.src.signature[name])}" for at, name in enumerate(names)
        )
        return f"{self.name}({', '.join(arguments)}) on sm_{self.gpu.capability}"

    @cached_property
    def binary(self):
        began = time.perf_counter()
        kernel = compile_kernel(self.src, self.gpu.get_current_target(), self.options)
        seconds = time.perf_counter() - began
        command = [
            triton.knobs.nvidia.cuobjdump.path,
            "-res-usage",
            kernel.metadata_group[f"{self.name}.cubin"],
        ]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        usage = {name: int(count) for name, count in re.findall(r"([A-Z]+):(\d+)", report)}
        shared_bytes = kernel.metadata.shared
        return Binary(usage["REG"], usage["STACK"] + usage["LOCAL"], shared_bytes, seconds, kernel.asm)

    def _launch(self, x, y, z, *arguments):
        if x > _GRID_LIMITS[0] or y > _GRID_LIMITS[1] or z > _GRID_LIMITS[2]:
            raise RuntimeError(f"{self.name} has a grid of {x, y, z}, which CUDA refuses")
        self.gpu.launches[self.name] += 1


class FakeGpu:
    """The part of Triton's driver that a launch uses."""

    def __init__(self, capability):
        self.capability = capability
        self.shared_bytes = SHARED_BYTES[capability]
        self.variants = []  # that a GPU would have compiled, in order
        self.launches = Counter()  # by kernel
        self._number = next(_device_numbers)  # Triton keeps variants by device, so each starts with none

    def get_current_device(self):
        return self._number

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def add_variant(self, src, target, options):
        self.variants.append(Variant(self, src, options))
        return self.variants[-1]


@contextlib.contextmanager
def fake_gpu(capability=90):
    if triton.knobs.runtime.interpret:
        raise RuntimeError("the interpreter bypasses the driver: use a process without TRITON_INTERPRET")
    gpu = FakeGpu(capability)
    with (
        mock.patch.object(triton.runtime.driver, "_active", gpu),
        mock.patch("triton.compiler.compile", gpu.add_variant),
    ):
        yield gpu
