"""Where the weights go, and how much of a GPU the KV cache takes."""

import gc
import weakref

import pytest
import torch
import transformers

from busload.workers.engines.generation import checkpoint
from busload.workers.engines.generation.attention import cache
from busload.workers.engines.generation.attention.gather import GatherAttention
from busload.workers.engines.generation.paged import memory
from busload.workers.engines.generation.paged.decoder import layer_shapes
from busload.workers.engines.generation.paged.llama import FusedLlama
from busload.workers.engines.generation.paged.runner import ModelRunner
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


@pytest.mark.parametrize(("dtype", "rung"), [("float32", "traced"), ("int8", "int8")])
def test_no_cache_is_kept_from_a_check_at_load_or_from_a_path_that_was_left(model, monkeypatch, dtype, rung):
    storages, reserve = weakref.WeakSet(), cache._reserve

    def noted(*arguments):
        states = reserve(*arguments)
        storages.add(states.untyped_storage())
        return states

    monkeypatch.setattr(cache, "_reserve", noted)
    ladder = Driver(model, dtype=dtype).engine.info.ladder
    assert ladder.rung.endswith(rung)
    gc.collect()
    assert len(storages) == 4  # the keys and the values of two layers
    ladder.descend()
    gc.collect()
    assert len(storages) == 4


@pytest.mark.parametrize(("peak", "room"), [(100, 800), (300, 600), (700, 500), (None, 500)])
def test_a_gpus_cache_takes_what_a_largest_step_leaves_but_half_at_least(model, monkeypatch, peak, room):
    opened, stock = checkpoint.open_checkpoint(EngineOptions(model, device="cpu", dtype="float32"))
    decoder = FusedLlama(stock)
    runner = ModelRunner(decoder, layer_shapes(decoder, opened.config, opened.device), GatherAttention)
    steps = []

    def watch(_, inputs):
        tokens, positions, wanted, _ = inputs
        steps.append((len(tokens), len(wanted), positions.max() + 1))
        if peak is None:
            raise torch.OutOfMemoryError

    decoder.register_forward_pre_hook(watch)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 5000)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 5000 + peak * len(steps))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 6000))
    assert memory._room_on_gpu(opened, runner, 8, 300) == room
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
