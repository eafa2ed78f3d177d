"""A model's memory: as estimated before a load, as granted, and as reported afterwards."""

from unittest import mock

import pytest
import transformers
from huggingface_hub import constants

from busload.workers.engines.hardware import devices, weight_files
from busload.workers.engines.hardware.footprint import device_budget, weights_bytes
from busload.workers.engines.protocol import EngineOptions
from tests.support import encoders
from tests.support.adapters import put_in_hub_cache, save_adapter
from tests.support.generation import GROUPED, Driver, save_tiny_model

CONTEXT = 4096
TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, their size, float32


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = GROUPED | {"max_position_embeddings": CONTEXT, "vocab_size": 30_000}
    return save_tiny_model(tmp_path_factory.mktemp("llama"), "llama", **sizes)


@pytest.fixture(scope="module", autouse=True)
def one_copy_of_the_weights():
    """On some CPUs, oneDNN has another."""
    with mock.patch("busload.workers.engines.ops.cpu.backend.onednn_wins", return_value=False):
        yield


@pytest.fixture(scope="module")
def stock(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model)


def estimate(model, **options):
    return weights_bytes(EngineOptions(str(model), **{"device": "cpu", "dtype": "float32", **options}))


@pytest.mark.parametrize(("dtype", "width"), [("float32", 4), ("bfloat16", 2), ("int8", 1)])
def test_weights_are_counted_in_the_dtype_that_they_will_run_in(model, stock, dtype, width):
    assert estimate(model, dtype=dtype) == stock.num_parameters() * width


def test_every_shard_of_a_cached_model_is_counted_without_asking_the_hub(stock, tmp_path, monkeypatch):
    stock.save_pretrained(tmp_path / "shards", max_shard_size="4MB")
    put_in_hub_cache(tmp_path, "depot/bus", tmp_path / "shards")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(weight_files, "hf_hub_download", lambda *_, **__: pytest.fail("it asked the hub"))
    assert estimate("depot/bus") == stock.num_parameters() * 4


def test_an_adapter_counts_with_its_base_however_it_is_given(model, tmp_path):
    adapter = save_adapter(tmp_path, model)
    assert estimate(adapter) == estimate(model, adapters={"tuned": adapter}) > estimate(model)


def test_a_damaged_file_has_no_estimate(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    assert estimate(tmp_path) == 0


def test_a_cpus_budget_leaves_a_fifth_of_the_free_memory(monkeypatch):
    monkeypatch.setattr(devices, "free_memory", lambda device: 1000)
    assert device_budget(EngineOptions("any", device="cpu")) == 800


@pytest.mark.parametrize("path", [encoders.OUR_LAYERS, encoders.STOCK_LAYERS, "padded"])
def test_an_encoder_reports_its_weights_on_any_path(tmp_path, path):
    model = encoders.save_tiny_embedder(tmp_path, vocab_size=200_000)
    engine = encoders.load(model, path=path)
    assert engine.info.memory_bytes == pytest.approx(estimate(model), rel=0.2)


def capacity(driver):
    return driver.engine.info.ladder.path.capacity


@pytest.fixture(scope="module")
def granted_twice_its_weights(model):
    return Driver(model, memory_bytes=2 * estimate(model))


def test_a_cache_takes_what_the_weights_leave_of_a_grant(model, granted_twice_its_weights):
    assert capacity(granted_twice_its_weights) * TOKEN_BYTES == pytest.approx(estimate(model), rel=0.2)


def test_a_generator_reports_its_weights_and_its_cache(model, granted_twice_its_weights):
    both = estimate(model) + capacity(granted_twice_its_weights) * TOKEN_BYTES
    assert both < granted_twice_its_weights.engine.info.memory_bytes < 1.4 * both


def test_a_whole_devices_grant_changes_nothing(model):
    granted = device_budget(EngineOptions(model, device="cpu"))
    assert capacity(Driver(model, memory_bytes=granted)) == capacity(Driver(model)) == 16 * CONTEXT


def test_a_stated_cache_overrules_the_grant(model):
    assert capacity(Driver(model, memory_bytes=1, kv_cache_bytes=3200 * TOKEN_BYTES)) == 3200


def test_a_grant_with_no_room_for_the_context_is_warned_of(model, caplog):
    Driver(model, memory_bytes=1)
    assert f"takes only 2048 of its {CONTEXT} tokens of context" in caplog.text
