"""Generation on the GPU's backend: its kernels and graphs, and what takes their place when they fail."""

from unittest.mock import Mock

import pytest

from busload.batching.scheduler.sequences import TokenChunk
from busload.settings import WorkerSettings
from busload.workers.engines.ops.cuda import graphs
from busload.workers.runtime.lifecycle.engine_loader import engine_options
from tests.support.faulty import PagedKernel
from tests.support.generation import GROUPED, PROMPTS, Driver, save_tiny_model, stock_tokens
from tests.support.recording import CpuRecorder, note_replays
from tests.support.varlen import as_on_a_gpu, varlen_as_documented

CONFIG = {
    **GROUPED,
    "max_position_embeddings": 640,
    "use_sliding_window": True,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3", **CONFIG)


def assert_runs_on(backend, model, layers="our layers", **options):
    driver = Driver(model, max_batch_size=4, max_batch_tokens=100, **options)
    assert f"paged ({layers}, {backend}, KV cache" in driver.engine.info.description
    for stream in driver.staggered(["bus " * 63, *PROMPTS[:2], "bus " * 70], max_tokens=8):
        assert stream.tokens == stock_tokens(model, stream.prompt_tokens, 8)


def test_it_decodes_from_graphs_on_the_grouped_path(model, monkeypatch):
    windows = set()

    def kernel(*arguments, window_size, **others):
        windows.add(("decode" if arguments[5] == 1 else "prefill", window_size))
        return varlen_as_documented(*arguments, window_size=window_size, **others)

    as_on_a_gpu(monkeypatch, kernel)
    assert_runs_on("grouped varlen attention and CUDA graphs", model)
    assert windows == {("decode", (-1, -1)), ("decode", (6, 0)), ("prefill", (-1, 0)), ("prefill", (6, 0))}


def test_stock_layers_decode_from_graphs_too(tmp_path, monkeypatch):
    as_on_a_gpu(monkeypatch)
    model = save_tiny_model(tmp_path, "gemma3_text", **CONFIG)
    assert_runs_on("grouped varlen attention and CUDA graphs", model, "stock layers")


def test_without_flash_attention_it_gathers_and_does_not_warn(model, monkeypatch, caplog):
    as_on_a_gpu(monkeypatch, flash=False)
    assert_runs_on("gather attention", model)
    assert "cannot be used" not in caplog.text


def test_capped_scores_are_gathered(tmp_path, monkeypatch):
    as_on_a_gpu(monkeypatch)
    model = save_tiny_model(tmp_path, "gemma2", **CONFIG, attn_logit_softcapping=0.5)
    assert_runs_on("gather attention", model, "stock layers")


def test_forced_tokens_ride_in_graphs_while_there_are_rows_for_them(model, monkeypatch):
    def answers(driver):
        pattern = "([ab]--[cd]){3}[ef]-{15}[gh]"
        constrained = driver.add("A bus", structured_outputs={"regex": pattern}, max_tokens=40, logprobs=0)
        free = driver.add("Z", max_tokens=12)
        driver.finish()
        return free.tokens, [entry["logprob"] for delta in constrained.deltas for entry in delta.logprobs]

    as_on_a_gpu(monkeypatch)
    driver = Driver(model, max_batch_size=4)
    replayed = note_replays(monkeypatch)
    free, logprobs = answers(driver)
    assert replayed == [step.tokens for step in driver.steps[1:] if step.tokens <= 16]
    assert max(replayed) > 2
    assert max(step.tokens for step in driver.steps) > 16
    assert free == stock_tokens(model, driver.prepare(prompt="Z")[0].payload.tokens, 12)
    monkeypatch.setattr(TokenChunk, "is_decode", property(lambda chunk: chunk.size == 1))
    assert logprobs == pytest.approx(answers(driver)[1], abs=1e-4)


def test_the_flag_turns_graphs_off(model, monkeypatch):
    as_on_a_gpu(monkeypatch)
    monkeypatch.setenv("BUSLOAD_NO_CUDA_GRAPHS", "1")
    flag = engine_options(WorkerSettings(generate=model)).no_cuda_graphs
    assert_runs_on("grouped varlen attention", model, no_cuda_graphs=flag)


def test_a_failed_capture_falls_back_to_eager_with_a_warning(model, monkeypatch, caplog):
    as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(CpuRecorder, "record", Mock(side_effect=NotImplementedError("it waits")))
    assert_runs_on("grouped varlen attention", model)
    assert "CUDA graphs cannot be used, so steps run on grouped varlen attention: it waits" in caplog.text


def test_a_graph_that_keeps_its_first_block_table_falls_back_to_eager(model, monkeypatch, caplog):
    arrays = graphs._arrays
    as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(
        graphs, "_arrays", lambda *given: [*(a := arrays(*given))[:2], *(t[:, :0] for t in a[2:])]
    )
    assert_runs_on("grouped varlen attention", model)
    assert "differs from an eager step" in caplog.text


@pytest.mark.parametrize("context", [128, 1000])
def test_the_split_kv_bug_is_caught_even_past_what_the_model_is_probed_on(
    model, monkeypatch, caplog, context
):
    as_on_a_gpu(monkeypatch, PagedKernel(splits=context))
    assert_runs_on("gather attention", model)
    assert "on decoding 2 sequences" in caplog.text


def test_a_wrong_grouped_path_costs_only_that_path(model, monkeypatch):
    as_on_a_gpu(monkeypatch, PagedKernel(splits=128, grouped_only=True))
    assert_runs_on("varlen attention and CUDA graphs", model)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_gpu_passes_the_checks_of_its_fastest_way(model, dtype):
    driver = Driver(model, device="cuda", dtype=dtype)
    assert "our layers, grouped varlen attention and CUDA graphs" in driver.engine.info.description
    streams = driver.staggered(["bus " * 63, *PROMPTS], ignore_eos=True)
    assert [stream.last.completion_tokens for stream in streams] == [12] * 6
