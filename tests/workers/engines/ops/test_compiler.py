"""Compiled kernels are kept beside the models, and a cache that cannot be used is no failure."""

import logging
import re

import pytest
import torch
from huggingface_hub import constants as hub

from busload.workers.engines.ops.cpu import compiler
from busload.workers.engines.ops.cpu.backend import CpuOps
from busload.workers.engines.ops.interface import NormSpec


@pytest.fixture
def start(tmp_path, monkeypatch, caplog):
    """Norms a row with nothing loaded, as a new process would. Returns how many kernels that compiled."""
    monkeypatch.setattr(hub, "HF_HOME", str(tmp_path / "home"))
    caplog.set_level(logging.INFO, compiler.__name__)
    ops, load, loaded = CpuOps(torch.float32), compiler._loaded.__wrapped__, []
    monkeypatch.setattr(compiler, "_loaded", lambda *kernel: loaded.append(load(*kernel)) or loaded[-1])

    def run():
        caplog.clear()
        normed = ops.record(ops.norm(NormSpec(torch.ones(2), 0)))(torch.tensor([[3.0, -3.0]]))
        torch.testing.assert_close(normed, torch.tensor([[1.0, -1.0]]))
        return caplog.text.count("compiling")

    return run


def test_only_the_first_start_compiles(start):
    assert [start(), start()] == [1, 0]


@pytest.mark.parametrize(
    "damage",
    [lambda code: b"", lambda code: code[:-9], lambda code: code[:200] + bytes([code[200] ^ 1]) + code[201:]],
    ids=["emptied", "cut short", "a bit flipped"],
)
def test_a_damaged_kernel_is_compiled_again_once(start, tmp_path, damage):
    start()
    (path,) = [path for path in tmp_path.rglob("*") if path.is_file()]
    path.write_bytes(damage(path.read_bytes()))
    assert [start(), start()] == [1, 0]


def test_a_cache_that_cannot_be_written_is_no_failure(start, tmp_path):
    (tmp_path / "home").touch()  # permissions would not stop root
    assert [start(), start()] == [1, 1]


@pytest.mark.parametrize("fact", ["_SOURCE_DIGEST", "_TOOLCHAIN"])
def test_another_version_s_kernels_are_not_used(start, monkeypatch, fact):
    start()
    monkeypatch.setattr(compiler, fact, "another")
    assert start() == 1


def test_the_key_covers_every_operator_module_that_a_kernel_can_take_a_constant_from():
    text = "".join(path.read_text() for path in compiler._SOURCES)
    imported = set(re.findall(r"from busload\.workers\.engines\.ops\.(?:cpu\.)?(\w+) import", text))
    assert imported - {path.stem for path in compiler._SOURCES} == {"cpu"}
