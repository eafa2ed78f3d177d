"""Each thing that Triton needs of a host is taken away in turn, and its real error must get a remedy."""

import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest.mock import Mock

import pytest

from busload.workers.engines.ladder import Ladder, NoSafePath, Rung

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


def build_from_c():
    from triton.runtime.build import compile_module_from_src

    compile_module_from_src("#include <Python.h>", "cuda_utils")


def reason_for(build):
    with pytest.raises(NoSafePath) as refused:
        Ladder("model", [Rung("on Triton", build)])
    return refused.value.findings[0].reason


def test_with_no_triton(monkeypatch):
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    monkeypatch.setattr(sys, "path", [])
    assert "CUDA builds of torch bring it" in reason_for(lambda: __import__("triton"))


def test_with_no_compiler(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    assert "apt install gcc" in reason_for(build_from_c)


def test_with_no_python_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    assert "python3-dev" in reason_for(build_from_c)


def test_with_no_driver_on_the_library_path(monkeypatch):
    from triton.backends.nvidia.driver import libcuda_dirs

    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.setattr(subprocess, "check_output", lambda command: b"")
    assert "LD_LIBRARY_PATH" in reason_for(libcuda_dirs.__wrapped__)


def test_with_a_cache_that_cannot_be_written():
    read_only = Mock(side_effect=OSError(30, "Read-only file system", str(Path.home() / ".triton")))
    assert "TRITON_CACHE_DIR" in reason_for(read_only)
