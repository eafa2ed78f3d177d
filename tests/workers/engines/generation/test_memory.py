"""Where the weights go, how much of a GPU the KV cache takes, and what closing gives back."""

import gc
import multiprocessing
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch
import transformers

from busload.batching.scheduler.drafts import DraftBudget
from busload.workers.engines import loading
from busload.workers.engines.generation import checkpoint
from busload.workers.engines.generation.paged import memory
from busload.workers.engines.generation.paged.limits import StepLimits
from busload.workers.engines.generation.paged.runner import LlamaRunner
from busload.workers.engines.models.layers import LayerMaker
from busload.workers.engines.ops.cpu.backend import CpuOps
from busload.workers.engines.ops.sdpa import SdpaOps
from busload.workers.engines.protocol import EngineOptions
from tests.support.generation import GROUPED, Driver, save_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3", **GROUPED)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_weights_are_on_the_device_as_soon_as_they_are_loaded(model, monkeypatch, device):
    monkeypatch.setattr(checkpoint, "pick_device", lambda name, dtype: torch.device(name))
    monkeypatch.setattr(transformers.PreTrainedModel, "to", lambda self, device: self)
    _, loaded = checkpoint.open_checkpoint(EngineOptions(model, device=device, dtype="float16"))
    assert {tensor.device for tensor in (*loaded.parameters(), *loaded.buffers())} == {torch.device(device)}


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_no_cache_is_kept_from_a_check_at_load_or_from_a_path_that_was_left(model, monkeypatch, dtype):
    caches, make = [], CpuOps.cache

    def noted(*arguments):
        caches.append(weakref.ref(cache := make(*arguments)))
        return cache

    def alive():
        gc.collect()
        return [cache() is not None for cache in caches]

    monkeypatch.setattr(CpuOps, "cache", noted)
    ladder = Driver(model, dtype=dtype).engine.info.ladder
    assert alive() == [False] * (len(caches) - 1) + [True]
    ladder.descend()
    assert alive() == [False] * (len(caches) - 1) + [True]


def closed_after_use(model, **options):
    driver = Driver(model, threads=2, **options)
    driver.add("A bus", structured_outputs={"regex": "[a-z]+"})
    driver.step()
    driver.engine.close()
    gc.collect()
    return driver


@pytest.mark.parametrize(
    "model_type", ["llama", "gemma", "bloom"], ids=["our layers", "stock layers", "windowed"]
)
def test_a_closed_engine_holds_no_thread(tmp_path, model_type):
    model = save_tiny_model(tmp_path, model_type, **GROUPED if model_type != "bloom" else {})
    before = set(threading.enumerate())
    driver = closed_after_use(model)
    assert set(threading.enumerate()) <= before, driver


def left_by_closed_engines(model):
    """The growth in memory over three more of them, and the model's files that are still mapped."""
    process, drivers, sizes = psutil.Process(), [], []
    for _ in range(4):
        drivers.append(closed_after_use(model))
        loading.return_freed_memory()
        sizes.append(process.memory_info().rss)
    return sizes[-1] - sizes[0], [each.path for each in process.memory_maps() if each.path.startswith(model)]


@pytest.fixture(scope="module")
def fresh_process():
    """The heap that other tests leave in this one grows and shrinks by tens of megabytes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("model_type", ["llama", "gemma"], ids=["our layers", "stock layers"])
def test_closed_engines_hold_no_memory(tmp_path, fresh_process, model_type):
    model = save_tiny_model(tmp_path, model_type, **GROUPED | {"hidden_size": 256, "intermediate_size": 8192})
    growth, mapped = fresh_process.submit(left_by_closed_engines, model).result()
    assert growth < (tmp_path / "model.safetensors").stat().st_size / 2
    assert not mapped


@pytest.mark.parametrize(
    ("peak", "granted", "room"),
    [
        (50, None, 800),
        (150, None, 600),
        (300, None, 500),
        (None, None, 500),
        (50, 5000, 800),
        (50, 4600, 500),
        (250, 4600, 300),
    ],
)
def test_a_gpus_cache_takes_what_two_largest_steps_leave_but_half_at_least(
    model, monkeypatch, peak, granted, room
):
    opened, stock = checkpoint.open_checkpoint(EngineOptions(model, device="cpu", dtype="float32"))
    ops = SdpaOps(opened.device, opened.dtype)
    runner, steps = LlamaRunner(opened, LayerMaker(ops, stock), stock), []

    def watched(cache, chunks):
        steps.append((sum(chunk.size for chunk in chunks), len(chunks), max(chunk.end for chunk in chunks)))
        if peak is None:
            raise torch.OutOfMemoryError
        return LlamaRunner.run(runner, cache, chunks)

    runner.run = watched
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 5000)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 5000 + peak * len(steps))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 6000))
    on_gpu = replace(
        opened, device=torch.device("cuda"), options=replace(opened.options, memory_bytes=granted)
    )
    monkeypatch.setattr(memory, "held_bytes", lambda runner, device: 4000)
    assert (
        memory._usual_blocks(on_gpu, runner, StepLimits(8, 300, DraftBudget()), block_bytes=20) == room // 20
    )
    assert steps == [(300, 8, opened.context)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_full_steps_fit_beside_the_default_cache(tmp_path, dtype):
    # So many heads that the memory bounds the cache, and not the context.
    wide = {"num_attention_heads": 64, "num_key_value_heads": 64, "head_dim": 128, "num_hidden_layers": 8}
    model = save_tiny_model(tmp_path, "qwen3", **GROUPED | wide | {"max_position_embeddings": 8192})
    driver = Driver(model, device="cuda", dtype=dtype)
    prompts = [f"{at} {'bus ' * 20}" for at in range(driver.engine.info.max_batch_size)]
    streams = driver.add_all(prompts, temperature=1, top_p=0.9, repetition_penalty=1.1, logprobs=20)
    driver.finish()
    assert not any(stream.last.error for stream in streams)
    assert not any(step.retries for step in driver.steps)
