import asyncio
import getpass
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu import commands
from benchmarks.gpu.commands import ROOT, run_module
from benchmarks.gpu.document import anonymous, section_of_tests
from benchmarks.gpu.testing import PASSED_ALONE, Outcome, run_tests
from tests.support.waiting import wait_until

# As if only the worker's packages and pytest were installed.
ONLY_A_WORKER = """
import sys
absent = "aiohttp fastapi flower httptools hypothesis matplotlib openai peft pyarrow starlette uvicorn uvloop"
sys.modules.update(dict.fromkeys(absent.split()))
"""

TROUBLED = """
import os, pathlib

wedged = []

def test_passes(): pass
def test_wedges():
    wedged.append(True)
    assert False, "a broken capture"
def test_after_a_failure(): assert not wedged
def test_crashes(): os._exit(9)
def test_after_a_crash(): pass
def test_fails_once():
    seen = pathlib.Path(__file__).with_name("seen")
    assert seen.exists() or seen.touch()
"""


@pytest.fixture
def outcomes_of(monkeypatch, tmp_path):
    monkeypatch.setattr(commands, "ROOT", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run(source, seconds=120):
        (tmp_path / "test_some.py").write_text(source)
        found = asyncio.run(run_tests([], 2, time.monotonic() + seconds))
        return {test.rpartition("::")[2]: outcome.word for test, outcome in found.items()}

    return run


@pytest.fixture
def bare(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ONLY_A_WORKER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")


def report(tmp_path, *flags):
    command = [sys.executable, "-m", "benchmarks.gpu", f"--output={tmp_path / 'report.md'}", *flags]
    status = subprocess.run(command, cwd=ROOT).returncode
    return status, (tmp_path / "report.md").read_text()


@pytest.mark.slow
def test_a_report_on_a_cpu_has_every_part(bare, tmp_path):
    status, text = report(tmp_path, "--device=cpu")
    assert status == 0, text
    for words in ("1 skipped", "Verdict: healthy", "lowest cosine", "of the bandwidth", "float32's choice"):
        assert words in text


@pytest.mark.slow
def test_a_machine_with_no_gpu_is_told_so(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, text = report(tmp_path)
    assert (status, "There is no GPU here" in text) == (1, True)


@pytest.mark.slow
def test_the_tests_for_a_gpu_need_no_development_package(bare):
    collect = ("pytest", "-m", "gpu or triton", "--collect-only", "-q")
    ended = asyncio.run(
        run_module(*collect, deadline=time.monotonic() + 200, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    )
    assert ended.status == 0, ended.output


@pytest.mark.slow
def test_a_test_that_fails_or_crashes_harms_no_other(outcomes_of):
    assert outcomes_of(TROUBLED) == {
        "test_passes": "passed",
        "test_wedges": "failed",
        "test_after_a_failure": "passed",
        "test_crashes": "crashed",
        "test_after_a_crash": "passed",
        "test_fails_once": PASSED_ALONE,
    }


@pytest.mark.slow
def test_a_test_that_hangs_is_named(outcomes_of):
    source = "import time\ndef test_hangs(): time.sleep(600)\ndef test_behind_it(): pass"
    assert outcomes_of(source, seconds=10) == {"test_hangs": "cut short", "test_behind_it": "not run"}


def test_nothing_that_a_part_started_outlives_it(tmp_path):
    (tmp_path / "careless.py").write_text("import subprocess; print(subprocess.Popen(['sleep', '600']).pid)")
    ended = asyncio.run(run_module("careless", deadline=time.monotonic() + 60, PYTHONPATH=str(tmp_path)))
    wait_until(lambda: _is_over(int(ended.output)))


def _is_over(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("word", ["failed", "cut short", "not run", "not collected", PASSED_ALONE])
def test_only_tests_that_pass_or_skip_are_good(word):
    fine = {"a.py::one": Outcome("passed"), "a.py::two": Outcome("skipped")}
    assert section_of_tests(fine).is_good
    assert not section_of_tests(fine | {"b.py::three": Outcome(word)}).is_good


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f'File "{ROOT}/workers/engines/ladder.py"', 'File "workers/engines/ladder.py"'),
        ("/srv/secret/torch/cuda.py:12: in init", "…/cuda.py:12: in init"),
        ("../../secret/venv/torch/cuda.py:12", "…/cuda.py:12"),
        ("--embed /home/A Lovelace/secret/model", "--embed …/model"),
        ("ada on engine-7", "… on …"),
        ("BAAI/bge-large-en-v1.5 at 3 GB/s", "BAAI/bge-large-en-v1.5 at 3 GB/s"),
    ],
)
def test_a_report_names_no_user_host_or_private_folder(monkeypatch, text, shown):
    monkeypatch.setattr(Path, "home", lambda: Path("/home/A Lovelace"))
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "engine-7")
    assert anonymous(text) == shown
