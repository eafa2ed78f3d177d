"""Generation on the whole of a GPU's backend: Triton's kernels, a graph for each step, and running ahead."""

import json
import shutil
from unittest.mock import Mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from busload.settings import WorkerSettings
from busload.workers.engines.snapshot import Snapshot
from busload.workers.runtime.lifecycle.engine_loader import engine_options
from tests.support.faulty import audit_every_batch
from tests.support.generation import GROUPED, PROMPTS, Driver, save_tiny_model, stock_logits, stock_tokens
from tests.support.interpreter import DEVICE, DTYPES, ON_TRITON, serve_on_triton
from tests.support.recording import note_replays
from tests.sweep.tiny import save_checkpoint

pytestmark = ON_TRITON

FASTEST = "Triton and CUDA graphs"
ONE_LAYER = GROUPED | {"num_hidden_layers": 1}
WINDOWED = GROUPED | {
    "use_sliding_window": True,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
}


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    serve_on_triton(monkeypatch)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3", **ONE_LAYER)


def load(model, **options):
    limits = {"max_batch_size": 3, "max_batch_tokens": 12, "kv_cache_bytes": 2**16}
    return Driver(model, device=str(DEVICE), dtype=str(DTYPES[0]).removeprefix("torch."), **limits | options)


def assert_stock(model, stream):
    """In half precision, a near tie may go the other way."""
    if DTYPES[0] == torch.float32:
        assert stream.tokens == stock_tokens(model, stream.prompt_tokens, len(stream.tokens))
    logits = stock_logits(model, stream.prompt_tokens + stream.tokens[:-1])[-len(stream.tokens) :]
    assert (logits.amax(1) - logits[range(len(logits)), stream.tokens]).max() < 0.05


def assert_every_step_was_a_graph(driver, replayed):
    assert len(replayed) >= sum(bool(step.tokens) for step in driver.steps) > 0
    assert FASTEST in driver.engine.info.current_description()


def save_adapter(folder, model):
    """Returns it, and a copy of the model with it merged in. peft may not be installed beside a GPU."""
    shutil.copytree(model, merged := folder / "merged")
    (adapter := folder / "adapter").mkdir()
    weights, halves, random = load_file(merged / "model.safetensors"), {}, torch.Generator().manual_seed(1)
    targets = ["q_proj", "v_proj", "up_proj", "down_proj"]
    for name, weight in weights.items():
        if (layer := name.removesuffix(".weight")).endswith(tuple(targets)):
            up, down = (0.3 * torch.randn(size, 3, generator=random) for size in weight.shape)
            halves[f"base_model.model.{layer}.lora_A.weight"] = down.T.contiguous()
            halves[f"base_model.model.{layer}.lora_B.weight"] = up
            weight += up @ down.T
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    save_file(halves, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 3, "target_modules": targets}
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": model}))
    return str(adapter), str(merged)


def test_graphs_give_the_stock_tokens_with_shared_prefixes_preemption_and_an_adapter(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "base", "qwen3", **WINDOWED)
    adapter, merged = save_adapter(tmp_path, model)
    driver = load(model, adapters={"tuned": adapter}, kv_cache_bytes=4 * 1024 * DTYPES[0].itemsize)
    replayed, body = note_replays(monkeypatch), {"max_tokens": 9, "ignore_eos": True}
    streams = [driver.add(f"The kettle is on, and {it}", **body) for it in ("so on", "it is hot")]
    tuned = driver.add("Seven stops on", adapter="tuned", **body)
    driver.finish()
    assert_stock(merged, tuned)
    for stream in streams:
        assert_stock(model, stream)
    assert tuned.tokens != stock_tokens(model, tuned.prompt_tokens, 9)
    assert streams[1].last.cached_tokens >= 16
    assert sum(step.preemptions for step in driver.steps) > 0
    assert_every_step_was_a_graph(driver, replayed)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("gemma2", WINDOWED | {"attn_logit_softcapping": 0.5}),
        ("gpt2", {"num_hidden_layers": 1, "max_position_embeddings": 128}),
    ],
    ids=["windows and a cap", "a pad token"],
)
def test_stock_layers_take_our_attention_and_graphs(tmp_path, monkeypatch, model_type, config):
    model = save_tiny_model(tmp_path, model_type, **config)
    driver, replayed = load(model), note_replays(monkeypatch)
    for stream in driver.staggered([PROMPTS[0], PROMPTS[4][:20]], max_tokens=4):
        assert_stock(model, stream)
    assert "stock layers" in driver.engine.info.description
    assert_every_step_was_a_graph(driver, replayed)


def test_a_t5s_encoder_and_decoder_are_a_graph_each(tmp_path, monkeypatch):
    shape = {"num_layers": 1, "num_decoder_layers": 1, "num_heads": 2, "n_positions": 24}
    save_checkpoint(tmp_path, "t5", transformers.AutoModelForSeq2SeqLM, **shape)
    dtype = "bfloat16" if DEVICE.type == "cuda" else "float32"  # its rows outgrow float16
    limits = {"max_batch_size": 2, "max_batch_tokens": 12, "kv_cache_bytes": 2**16}
    driver = Driver(str(tmp_path), device=str(DEVICE), dtype=dtype, **limits)
    replayed = note_replays(monkeypatch)
    stream = driver.answer("A bus", max_tokens=3, ignore_eos=True)
    assert replayed == [len(stream.prompt_tokens), 1, 1, 1]
    assert dtype == "bfloat16" or stream.tokens == stock_tokens(str(tmp_path), stream.prompt_tokens, 3)


def test_forced_tokens_drafts_and_audits_all_ride_in_graphs(model, monkeypatch):
    audit_every_batch(monkeypatch.setattr)
    driver, replayed = load(model), note_replays(monkeypatch)
    forced = driver.add("Z", structured_outputs={"regex": "([ab]---){2}"})
    copying = driver.add("aaaaaa", max_tokens=8, logit_bias={ord("a") - ord("!"): 100})
    driver.finish()
    assert (len(forced.text), copying.text) == (8, "a" * 8)
    assert sum(step.accepted for step in driver.steps) > 0
    assert driver.engine.info.ladder.audits["passed"] > 0
    assert_every_step_was_a_graph(driver, replayed)


def test_the_flag_turns_graphs_off(model, monkeypatch):
    monkeypatch.setenv("BUSLOAD_NO_CUDA_GRAPHS", "1")
    settings = WorkerSettings(generate=model)
    driver = load(model, no_cuda_graphs=engine_options(settings, settings.served()[0]).no_cuda_graphs)
    assert "our layers, Triton, KV cache" in driver.engine.info.description
    assert_stock(model, driver.answer("A bus", max_tokens=3))


def test_graphs_that_go_stale_fail_an_audit_and_the_answer_goes_on(model, monkeypatch):
    audit_every_batch(monkeypatch.setattr)
    driver = load(model)
    stream = driver.add("A bus", max_tokens=4, ignore_eos=True)
    driver.step()
    for buckets in driver.engine.info.ladder.path._runner.ops._graphs._buckets.values():
        for graph in buckets._graphs:
            graph._replay = lambda: None
    driver.finish()
    assert_stock(model, stream)
    assert [finding.outcome for finding in driver.engine.info.ladder.findings] == ["wrong", "passed"]


def test_a_kernel_that_cannot_be_compiled_gives_way_to_torchs_attention_loudly(model, monkeypatch, caplog):
    from busload.workers.engines.ops.cuda.attention import TritonAttention

    monkeypatch.setattr(TritonAttention, "attend", Mock(side_effect=RuntimeError("ptxas failed")))
    driver = load(model)
    assert "our layers, torch's attention" in driver.engine.info.description
    assert "does not run as paged, our layers: RuntimeError: ptxas failed" in caplog.text
    assert_stock(model, driver.answer("A bus", max_tokens=3))


def test_a_reloaded_model_has_its_graphs_again(model, monkeypatch):
    small = {"max_batch_size": 1, "max_batch_tokens": 2, "reload_cache_bytes": 2**30}
    load(model, **small).engine.close()
    monkeypatch.delattr(Snapshot, "load")
    driver, replayed = load(model, **small), note_replays(monkeypatch)
    assert_stock(model, driver.answer("Z", max_tokens=3))
    assert_every_step_was_a_graph(driver, replayed)
