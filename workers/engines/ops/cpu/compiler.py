"""Turns a kernel into machine code, which is kept beside the models.

Numba's own cache will not do: its folder is set for the whole process, it misses a change to a function that
the kernel calls, and it runs damaged code.
"""

import contextlib
import functools
import hashlib
import logging
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from huggingface_hub import constants as hub
from llvmlite import binding
from numba import types
from numba.extending import register_jitable

from busload.workers.engines.ops import interface, sampling
from busload.workers.engines.ops.cpu import target

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

_ENTRY = "entry"
_OPTIONS = {"error_model": "numpy", "_nrt": False}  # nothing raises or allocates
_DIGEST_BYTES = 32
_lock = threading.Lock()  # LLVM's parser is not for two threads at once

# Read on import: after an upgrade, the files are no longer the code that this process would compile.
_SOURCES = [Path(interface.__file__), Path(sampling.__file__), *sorted(Path(__file__).parent.glob("*.py"))]
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()
_TOOLCHAIN = numba.__version__, llvmlite.__version__, target.TRIPLE, target.NAME, target.FEATURES


def kernel(function: Function) -> Function:
    """A function that only other kernels call, and that is compiled into them."""
    decorate = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    return cast(Function, decorate(function))


def also_in_kernels(function: Function) -> Function:
    """A Python function that kernels may call too."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def entry_point(function: Any, first: Any, second: Any) -> int:
    """The address of a C function that takes pointers to the two arguments of `function`, of these types."""
    with _lock:
        return int(_loaded(function, first, second).get_function_address(_ENTRY))


@functools.cache
def _loaded(function: Any, first: Any, second: Any) -> Any:
    name = f"{function.__module__}.{function.__name__}"
    facts = name, re.sub(r" at 0x\w+", "", f"{first} {second}"), _SOURCE_DIGEST, _TOOLCHAIN
    path = Path(hub.HF_HOME) / "busload" / "kernels" / hashlib.sha256(repr(facts).encode()).hexdigest()
    if (code := _read(path)) is None:
        log.info("compiling the kernel %s for this CPU, once", function.__name__.strip("_"))
        code = _machine().emit_object(llvm_module(function, first, second))
        _write(path, code)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def llvm_module(function: Any, first: Any, second: Any) -> Any:
    def entry(first: Any, second: Any) -> None:
        function(first[0], second[0])

    signature = types.void(types.CPointer(first), types.CPointer(second))
    compiled = numba.cfunc(signature, **_OPTIONS)(entry)
    module = binding.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = _ENTRY
    return module


def _machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    found = binding.Target.from_triple(target.TRIPLE)
    return found.create_target_machine(target.NAME, target.FEATURES, opt=3, jit=True)


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest == _digest(path, code):
            return code
    return None


def _write(path: Path, code: bytes) -> None:
    """It needs no lock: a file that is half written, or written by two at once, fails its digest."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_digest(path, code) + code)
    except OSError as error:
        log.info("cannot keep a compiled kernel (%s), so the next start compiles it again", error)


def _digest(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()
