"""What a model call's exception means: out of memory, fatal to the process, or neither."""

import re
import sys

TOO_LARGE = "it does not fit in memory; use a smaller model or --dtype"

_CUDA_ERROR_MEMORY_ALLOCATION = 2
# torch has no type for the errors of its CPU allocator or of cuBLAS: they are plain RuntimeErrors.
_NO_MEMORY = re.compile(r"can't allocate memory|CUDA error: out of memory|CU[A-Z]+_STATUS_ALLOC_FAILED")
# A library that refuses a call's arguments has run nothing on the device.
_DEVICE_FAULT = re.compile(r"CUDA error(?!: CU[A-Z]+_STATUS_(NOT_SUPPORTED|INVALID_VALUE))")
# Triton's errors for what it needs of the host do not say what to do. A failed build quotes its command.
_TRITON_NEEDS = {
    "No module named 'triton'": "Triton is not installed; CUDA builds of torch bring it, so install one",
    "Failed to find C compiler": "Triton needs a C compiler; install one, as by `apt install gcc libc6-dev`",
    r"(cuda_utils|__triton_launcher)\.c\b": (
        "Triton's C code did not compile; install the headers, as by `apt install libc6-dev python3-dev`"
    ),
    r"libcuda\.so cannot found": "Triton cannot find libcuda.so.1; put its folder in LD_LIBRARY_PATH",
    r"(Permission denied|Read-only file system).*triton": (
        "Triton cannot write its cache; set TRITON_CACHE_DIR to a folder that this user can write"
    ),
}


class EngineBroken(Exception):
    """The engine knows that it cannot go on, and that no request is to blame."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller batch might succeed."""
    if isinstance(error, MemoryError) or _is_torch_error(error, "OutOfMemoryError"):
        return True
    if _is_torch_error(error, "AcceleratorError") and hasattr(error, "error_code"):
        return bool(error.error_code == _CUDA_ERROR_MEMORY_ALLOCATION)
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


def is_fatal(error: BaseException) -> bool:
    """Whether the engine or its device is broken: every later call fails, and only a new process helps."""
    if isinstance(error, EngineBroken):
        return True
    in_library = type(error) is RuntimeError and bool(_DEVICE_FAULT.match(str(error)))
    return (in_library or _is_torch_error(error, "AcceleratorError")) and not is_out_of_memory(error)


def triton_remedy(error: BaseException) -> str | None:
    """What this host lacks for Triton, if that is the error's cause."""
    return next((remedy for sign, remedy in _TRITON_NEEDS.items() if re.search(sign, str(error))), None)


def first_line(error: BaseException) -> str:
    """With the next, if it only introduces that one."""
    return re.sub(r":\n\s*", ": ", str(error).strip()).partition("\n")[0] or type(error).__name__


def _is_torch_error(error: BaseException, name: str) -> bool:
    # A worker may have no torch, and one that never imported it cannot meet its errors.
    return isinstance(error, getattr(sys.modules.get("torch"), name, ()))
