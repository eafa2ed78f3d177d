"""Decode steps that are recorded once and replayed, and the grouped-query path, as rungs of the ladder."""

import contextlib
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from busload.batching.scheduler.sequences import SequenceState, TokenChunk
from busload.settings import WorkerSettings
from busload.workers.engines.generation import rungs
from busload.workers.engines.generation.attention import varlen
from busload.workers.engines.generation.attention.cache import KVCache, Unsupported
from busload.workers.engines.generation.checkpoint import open_checkpoint
from busload.workers.engines.generation.paged import graphs
from busload.workers.engines.generation.paged.decoder import StockDecoder, layer_shapes
from busload.workers.engines.generation.paged.llama import FusedLlama
from busload.workers.engines.generation.paged.runner import ModelRunner
from busload.workers.engines.protocol import EngineOptions
from busload.workers.runtime.lifecycle.engine_loader import engine_options
from tests.support.generation import GROUPED, PROMPTS, Driver, save_tiny_model, stock_tokens
from tests.support.recording import CpuRecorder
from tests.support.varlen import varlen_as_documented

CONFIG = {
    **GROUPED,
    "max_position_embeddings": 640,
    "use_sliding_window": True,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
}
CPU_OR_GPU = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3", **CONFIG)


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def options(device, monkeypatch):
    """A CPU is given a GPU's rungs, with stand-ins for the kernel and for graphs."""
    if device == "cuda":
        return {"device": device, "dtype": "float16"}
    real = rungs.fast_attentions
    gpu = {"device": torch.device("cuda"), "dtype": torch.float16}
    monkeypatch.setattr(rungs, "fast_attentions", lambda checkpoint: real(replace(checkpoint, **gpu)))
    monkeypatch.setattr(varlen, "varlen_attn", varlen_as_documented)
    monkeypatch.setattr(graphs, "CudaRecorder", CpuRecorder)
    return {"device": device, "dtype": "float32"}


def assert_runs_as(path, model, **options):
    driver = Driver(model, max_batch_size=4, **options)
    assert f"paged ({path}, KV cache" in driver.engine.info.description
    for stream in driver.staggered(["bus " * 63, *PROMPTS[:2]], max_tokens=8):
        assert stream.tokens == stock_tokens(model, stream.prompt_tokens, 8)


@pytest.mark.parametrize("device", CPU_OR_GPU)
@pytest.mark.parametrize("decoder_type", [FusedLlama, StockDecoder])
@torch.inference_mode()
def test_a_replay_on_new_inputs_equals_the_eager_step_and_padding_touches_no_live_block(
    model, options, decoder_type
):
    checkpoint, stock = open_checkpoint(EngineOptions(model, **options))
    decoder = decoder_type(stock)
    layers = layer_shapes(decoder, checkpoint.config, checkpoint.device)
    runner = ModelRunner(decoder, layers, varlen.GroupedVarlenAttention, graphs=True)
    replayed, eager = (KVCache(layers, 30, 256, checkpoint.dtype, checkpoint.device) for _ in range(2))
    pairs = list(zip(replayed.keys + replayed.values, eager.keys + eager.values, strict=True))
    torch.manual_seed(0)
    for ours, theirs in pairs:
        ours.copy_(theirs.normal_())
    live = replayed.spare_block * 256
    tolerance = {"atol": 1e-5 if checkpoint.device.type == "cpu" else 0.03, "rtol": 0}
    random = np.random.default_rng(0)
    python_calls = Mock(return_value=None)
    decoder.register_forward_hook(python_calls)
    # A smaller batch follows a larger one in the same graph, whose rows it must not inherit.
    for count, is_recorded in [
        (8, False),
        (5, True),
        (7, True),
        (4, False),
        (3, True),
        (1, False),
        (1, True),
    ]:
        chunks = []
        for blocks in random.permutation(30).reshape(-1, 3)[:count].tolist():
            end = int(random.choice([1, 256, 257, *random.integers(2, 640, 3)]))
            sequence = SequenceState(0, 0, random.integers(256, size=end).tolist(), blocks=blocks)
            chunks.append(TokenChunk(sequence, end - 1, end))
        before = [ours.clone() for ours, _ in pairs]
        python_calls.reset_mock()
        found = runner.run(replayed, chunks)
        assert python_calls.called != is_recorded
        torch.testing.assert_close(found, runner.run_eagerly(eager, chunks), **tolerance)
        for (ours, theirs), old in zip(pairs, before, strict=True):
            written = (ours != old)[:live].flatten(1).any(1).nonzero().flatten().tolist()
            assert written == sorted(replayed.new_slots(chunks))
            torch.testing.assert_close(ours[:live], theirs[:live], **tolerance)


def test_a_worker_decodes_from_graphs_on_the_grouped_path_and_equals_generate(model, options, monkeypatch):
    windows = set()

    def kernel(*arguments, window_size, **others):
        windows.add(("decode" if arguments[5] == 1 else "prefill", window_size))
        return varlen_as_documented(*arguments, window_size=window_size, **others)

    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    assert_runs_as("grouped varlen attention, CUDA graphs", model, **options)
    assert windows == {("decode", (-1, -1)), ("decode", (6, 0)), ("prefill", (-1, 0)), ("prefill", (6, 0))}


def test_forced_tokens_ride_in_graphs_while_there_are_rows_for_them(model, options, monkeypatch):
    def answers(driver):
        pattern = "([ab]--[cd]){3}[ef]-{15}[gh]"
        constrained = driver.add("A bus", structured_outputs={"regex": pattern}, max_tokens=40, logprobs=0)
        free = driver.add("Z", max_tokens=12)
        driver.finish()
        return free.tokens, [entry["logprob"] for delta in constrained.deltas for entry in delta.logprobs]

    driver = Driver(model, max_batch_size=4, **options)
    eager_steps, run_eagerly = [], ModelRunner.run_eagerly

    def noted(runner, cache, chunks):
        eager_steps.append(chunks[0].size)
        return run_eagerly(runner, cache, chunks)

    monkeypatch.setattr(ModelRunner, "run_eagerly", noted)
    free, logprobs = answers(driver)
    assert eager_steps == [len("A bus"), 16]
    assert free == stock_tokens(model, driver.prepare(prompt="Z")[0].payload.tokens, 12)
    monkeypatch.setattr(TokenChunk, "is_decode", property(lambda chunk: chunk.size == 1))
    assert logprobs == pytest.approx(answers(driver)[1], abs=1e-4)


def test_the_flag_turns_graphs_off(model, options, monkeypatch):
    monkeypatch.setenv("BUSLOAD_NO_CUDA_GRAPHS", "1")
    flag = engine_options(WorkerSettings(generate=model)).no_cuda_graphs
    assert_runs_as("grouped varlen attention", model, no_cuda_graphs=flag, **options)


def test_a_failed_capture_falls_back_to_eager(model, options, monkeypatch):
    monkeypatch.setattr(CpuRecorder, "record", Mock(side_effect=Unsupported("a step cannot be captured")))
    assert_runs_as("grouped varlen attention", model, **options)


def test_a_graph_that_keeps_its_first_page_table_falls_back_to_eager(model, options, monkeypatch):
    monkeypatch.setattr(varlen.VarlenAttention, "point_at", lambda self, chunks: None)
    assert_runs_as("grouped varlen attention", model, **options)


def test_a_wrong_grouped_path_is_not_taken_and_graphs_still_are(model, options, monkeypatch):
    def kernel(*arguments, **others):
        output = varlen_as_documented(*arguments, **others)
        return output.roll(1, 1) if others["window_size"] == (-1, -1) else output

    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    assert_runs_as("varlen attention, CUDA graphs", model, **options)


@pytest.mark.parametrize("is_broken", [False, True], ids=["the capture", "the device"])
def test_a_cuda_error_in_a_capture_is_fatal_only_if_the_device_is_broken(monkeypatch, is_broken):
    error = torch.AcceleratorError("CUDA error: operation failed due to a previous error during capture")
    cuda = Mock(graph=Mock(side_effect=error), stream=contextlib.nullcontext)
    cuda.synchronize.side_effect = [None, error if is_broken else None]
    monkeypatch.setattr(graphs, "torch", Mock(cuda=cuda))
    with pytest.raises(torch.AcceleratorError if is_broken else Unsupported):
        graphs.CudaRecorder(torch.device("cuda")).record(lambda: None)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_gpu_passes_the_checks_of_the_fastest_rung(model, dtype):
    driver = Driver(model, device="cuda", dtype=dtype)
    assert "grouped varlen attention, CUDA graphs" in driver.engine.info.description
    streams = driver.staggered(["bus " * 63, *PROMPTS], ignore_eos=True)
    assert [stream.last.completion_tokens for stream in streams] == [12] * 6


@pytest.mark.gpu
def test_a_gpu_goes_on_working_after_a_capture_that_breaks_off():
    recorder, numbers = graphs.CudaRecorder(torch.device("cuda")), torch.ones(4, device="cuda")
    with pytest.raises(Unsupported):
        recorder.record(lambda: torch.cuda.is_current_stream_capturing() and numbers.sum().item())
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert (numbers + 1).tolist() == [2] * 4
