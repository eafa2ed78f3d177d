import os
import re
from importlib import import_module
from importlib.util import find_spec

import pytest

from busload import Client
from tests.support.processes import Stack
from tests.support.waiting import wait_until

GPU_MARKS = re.compile(r"\bmark\.(gpu|triton)\b|\bON_TRITON\b")

if find_spec("hypothesis"):  # the GPU's tests run with only the worker's packages and pytest
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.load_profile("seeded")

# Tests share their cores with many processes, and there spinning threads only get in the way.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")

# Triton reads this as it is imported, and transformers may import it before any test of the kernels does.
if find_spec("triton"):
    import_module("busload.workers.engines")  # for the variables that it sets before torch is imported
    if not import_module("torch").cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"

# The tests must never find a developer's own stack.
for name in [name for name in os.environ if name.startswith("BUSLOAD_")]:
    del os.environ[name]


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` and `-m triton` import no other test, since that may need any development package."""
    if re.fullmatch(r"(gpu|triton)( or (gpu|triton))?", config.option.markexpr):
        files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
        if not any(GPU_MARKS.search(file.read_text()) for file in files if file.suffix == ".py"):
            return True
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture
def stack(tmp_path):
    """A Redis of this test's own; whatever is started through it is killed afterwards."""
    with Stack(tmp_path) as stack:
        yield stack


@pytest.fixture(scope="module")
def shared_stack(tmp_path_factory):
    """The same, for a whole module."""
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        yield stack


@pytest.fixture
def client(stack):
    with Client(stack.url) as client:
        yield client


@pytest.fixture
def unserved(stack):
    """Register a cheap model and leave it with no worker, so that its requests stay in line."""

    def register(kind="embed", **settings):
        worker = stack.cheap(kind, **settings)
        worker.stop()
        wait_until(lambda: not stack.survey().workers)

    return register
