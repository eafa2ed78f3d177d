"""What `doctor` says when a worker would serve, but not as fast as the GPU allows."""

from unittest.mock import Mock

import pytest

from busload.kinds import MODEL_KINDS
from busload.workers.engines.encoder import rungs
from busload.workers.engines.hardware.devices import dtype_name
from busload.workers.engines.protocol import EngineOptions
from busload.workers.tuning import doctor
from busload.workers.tuning.machine import Machine
from tests.support.encoders import save_tiny_embedder
from tests.support.interpreter import DEVICE, DTYPES, ON_TRITON, serve_on_triton

pytestmark = ON_TRITON

CUDA = "busload.workers.engines.ops.cuda"


@pytest.fixture
def diagnose(monkeypatch, tmp_path):
    serve_on_triton(monkeypatch)
    # The interpreter would spend minutes on these.
    monkeypatch.setattr(rungs, "check_attention", lambda *_, **__: None)
    monkeypatch.setattr(doctor, "_rate", lambda work: 1.0)
    model = save_tiny_embedder(tmp_path, num_hidden_layers=1, num_attention_heads=2)
    options = EngineOptions(str(model), device=str(DEVICE), dtype=dtype_name(DTYPES[0]), max_batch_tokens=24)
    machine = Machine(system="", versions={})
    return lambda: doctor.diagnose(machine, doctor.examine(MODEL_KINDS["embed"], options), None)


def test_a_capture_that_fails_is_a_problem(diagnose, monkeypatch):
    monkeypatch.setattr(f"{CUDA}.graphs.CudaRecorder.record", Mock(side_effect=RuntimeError("no capture")))
    assert diagnose().problems == ["CUDA graphs cannot be used, so steps are much slower: no capture"]


def test_a_missing_compiler_is_one_problem_with_its_remedy(diagnose, monkeypatch):
    launch = Mock(side_effect=RuntimeError("Failed to find C compiler. Please specify via CC"))
    monkeypatch.setattr("triton.runtime.jit.KernelInterface.__getitem__", launch)
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.__getitem__", launch)
    diagnosis = diagnose()
    (problem,) = diagnosis.problems
    assert (diagnosis.verdict, "apt install gcc" in problem) == ("degraded", True)
