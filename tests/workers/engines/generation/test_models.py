"""Each path gives what `generate()` gives, and a model takes the paged path only where that is so."""

import pytest

from busload.errors import ConfigurationError, ModelLoadError
from busload.workers.engines.generation import rungs
from busload.workers.engines.generation.paged import stock
from busload.workers.engines.models import llama
from tests.support.generation import (
    GROUPED,
    PROMPTS,
    Driver,
    logprobs,
    save_tiny_model,
    stock_logprobs,
    stock_tokens,
)

SLIDING = {**GROUPED, "sliding_window": 7}
ALTERNATING = {**SLIDING, "layer_types": ["sliding_attention", "full_attention"]}
PAGED = {
    "gemma": GROUPED,
    "gemma2": {**ALTERNATING, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": ALTERNATING,
    "gpt_oss": {**ALTERNATING, "num_local_experts": 2, "num_experts_per_tok": 1},
    "phi": {"intermediate_size": 48},
    "phi3": SLIDING,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
}
WINDOWED = {
    "bloom": ({}, "attention cannot be replaced"),
    "lfm2": ({**GROUPED, "layer_types": ["conv", "full_attention"]}, "conv layers"),
    "llama": ({**GROUPED, "sliding_window": 30}, "as its configuration says"),
    "rwkv": ({"attention_hidden_size": 32, "intermediate_size": 48}, "equal length"),
    "mamba": ({"state_size": 4}, "layers"),
}


def assert_equal_to_generate(driver, model, prompts=PROMPTS, max_tokens=12):
    for stream in driver.staggered(prompts, max_tokens=max_tokens):
        assert stream.tokens == stock_tokens(model, stream.prompt_tokens, max_tokens)


@pytest.mark.parametrize("model_type", PAGED)
def test_stock_layers_equal_generate_with_chunked_and_shared_prompts(tmp_path, model_type):
    model = save_tiny_model(tmp_path, model_type, **PAGED[model_type])
    driver = Driver(model, max_batch_tokens=24)
    assert driver.engine.info.description.startswith("paged")
    assert [finding.outcome for finding in driver.engine.info.ladder.findings] == ["passed"]
    assert_equal_to_generate(driver, model)


@pytest.mark.parametrize("model_type", WINDOWED)
def test_other_models_run_windowed_with_a_reason_and_equal_generate(tmp_path, caplog, model_type):
    config, reason = WINDOWED[model_type]
    model = save_tiny_model(tmp_path, model_type, **config)
    driver = Driver(model)
    assert driver.engine.info.description.startswith("windowed")
    assert reason in caplog.text
    assert_equal_to_generate(driver, model)


def test_the_check_at_load_catches_a_hybrid_that_gets_past_the_list_of_layers(tmp_path, monkeypatch, caplog):
    model = save_tiny_model(tmp_path, "lfm2", **WINDOWED["lfm2"][0])
    monkeypatch.setattr(rungs, "refusal", lambda model: None)
    monkeypatch.setattr(stock, "layer_windows", lambda config: [None])
    assert_equal_to_generate(Driver(model), model)
    assert "differ from the stock forward pass" in caplog.text


def test_if_our_layers_are_wrong_the_stock_ones_take_over(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path, "llama", **GROUPED)
    monkeypatch.setattr(llama, "_rope_table", lambda *_: None)
    driver = Driver(model)
    assert driver.engine.info.ladder.rung == "paged, stock layers"
    assert_equal_to_generate(driver, model)


@pytest.mark.parametrize(
    ("device", "dtype", "path", "tolerance"),
    [
        ("cpu", "bfloat16", "layers", 0.2),
        ("cpu", "float16", "layers", 0.05),
        pytest.param("cuda", "float32", "torch's attention", 1e-3, marks=pytest.mark.gpu),
        pytest.param("cuda", "float16", "Triton and CUDA graphs", 0.05, marks=pytest.mark.gpu),
        pytest.param("cuda", "bfloat16", "Triton and CUDA graphs", 0.2, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("model_type", ["qwen2", "gemma3_text"])
def test_other_dtypes_and_devices_stay_close_to_float32(tmp_path, model_type, device, dtype, path, tolerance):
    model = save_tiny_model(
        tmp_path, model_type, **ALTERNATING | {"use_sliding_window": True, "max_position_embeddings": 1024}
    )
    driver = Driver(model, device=device, dtype=dtype, max_batch_tokens=100)
    assert path in driver.engine.info.description
    sampling = {"temperature": 1, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.1, "logprobs": 1}
    for stream in driver.staggered(["bus " * 63, *PROMPTS], **sampling):
        assert logprobs(stream) == pytest.approx(stock_logprobs(model, stream), abs=tolerance)


@pytest.mark.parametrize(
    "model",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", pytest.param("distilbert/distilgpt2", marks=pytest.mark.slow)],
)
def test_a_real_model_equals_generate_whatever_else_is_in_the_batch(model):
    driver = Driver(model, max_batch_tokens=16)
    assert driver.engine.info.description.startswith("paged")
    driver.add("Noise", temperature=1.5, max_tokens=20, ignore_eos=True)
    assert_equal_to_generate(driver, model, [*PROMPTS[:2], PROMPTS[1] + " So is the tea."], max_tokens=10)
    if "Instruct" in model:
        stream = driver.answer(messages=[{"role": "user", "content": "What is the capital of France?"}])
        assert (stream.text, stream.last.finish_reason) == ("The capital of France is Paris.", "stop")


def test_a_model_that_cannot_generate_is_refused(tmp_path):
    with pytest.raises(ModelLoadError, match="--embed"):
        Driver("sentence-transformers/all-MiniLM-L6-v2")
    with pytest.raises(ModelLoadError, match="cannot load"):
        Driver(str(tmp_path))


def test_missing_weights_are_refused_and_not_made_up(tmp_path):
    model = save_tiny_model(tmp_path, "llama", **GROUPED, tie_word_embeddings=True)
    config = tmp_path / "config.json"
    config.write_text(
        config.read_text().replace('"tie_word_embeddings": true', '"tie_word_embeddings": false')
    )
    with pytest.raises(ModelLoadError, match="no weights for lm_head"):
        Driver(model)


@pytest.mark.parametrize(("size", "complaint"), [(100, "needs at least"), (2**60, "does not fit")])
def test_an_impossible_kv_cache_is_refused(tmp_path, size, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        Driver(save_tiny_model(tmp_path, "llama", **GROUPED), kv_cache_bytes=size)
