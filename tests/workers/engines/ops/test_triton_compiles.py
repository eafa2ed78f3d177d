"""The kernels as a GPU would compile them, for real models' shapes. None of them runs here."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.support import compiling
from tests.support.generation import GROUPED, save_tiny_model
from tests.support.gpu_shapes import SHAPES

pytestmark = pytest.mark.slow

# Triton makes a variant for an integer that is 1, and for one that is a multiple of 16.
STEPS = [[1], [16], [17], [1] * 16, [1] * 17, [1] * 256, [3, 1, 333], [2048, 2048], [1] * 31 + [4001]]


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    """Calls a function in a process of its own, since other tests put this one on the interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
            pool.submit(int).result()  # starts it
        yield lambda *call: pool.submit(*call).result()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("capability", [80, 89, 90], ids="sm_{}".format)
@pytest.mark.parametrize("name", SHAPES)
def test_every_variant_fits_in_registers_and_shared_memory(compiler, name, capability, dtype):
    assert compiler(compiling.variants_that_do_not_fit, name, capability, dtype) == []


def test_the_shapes_reach_every_kernel(compiler):
    assert compiler(compiling.kernels_never_reached) == []


@pytest.mark.parametrize("name", ["Qwen3-4B with adapters", "bge-large"])
def test_rows_are_loaded_in_vectors(compiler, name):
    assert compiler(compiling.variants_with_narrow_loads, name) == []


@pytest.mark.parametrize("name", SHAPES)
def test_nothing_compiles_after_the_first_step(compiler, name):
    assert compiler(compiling.variants_after_warm_up, name, STEPS) == []


@pytest.mark.parametrize(
    ("name", "launches"), [("bge-large", 8), ("Qwen3-4B", 10), ("Qwen3-4B with adapters", 18)]
)
def test_a_layer_takes_few_launches(compiler, name, launches):
    assert compiler(compiling.launches_per_layer, name) == launches


@pytest.mark.parametrize("adapter", ["", "tuned"])
def test_a_step_is_one_graph_one_kernel_to_sample_and_one_read(compiler, tmp_path, adapter):
    body = {
        "adapter": adapter,
        "temperature": 1,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "logit_bias": {1: 1},
    }
    for work in compiler(compiling.work_in_steps, save_tiny_model(tmp_path, "qwen3", **GROUPED), body):
        assert (work["graphs"], work["kernels"], work["reads"]) == (1, 1, 1)
        assert work["operators"] <= 10  # copies, for the most part
