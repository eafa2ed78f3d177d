"""Each path gives what `generate()` gives, and a model takes the paged path only where that is so."""

import pytest
import torch

from busload.errors import ConfigurationError, ModelLoadError
from busload.workers.engines.generation import rungs
from busload.workers.engines.generation.attention import varlen
from busload.workers.engines.generation.paged import decoder, llama
from busload.workers.engines.hardware.linear import HalfWeightLinear, halve_weights
from tests.support.generation import GROUPED, PROMPTS, Driver, save_tiny_model, stock_logits, stock_tokens
from tests.support.varlen import varlen_as_documented

SLIDING = {**GROUPED, "sliding_window": 7}
ALTERNATING = {**SLIDING, "layer_types": ["sliding_attention", "full_attention"]}
PAGED = {
    "llama": {**GROUPED, "attention_bias": True, "mlp_bias": True},
    "mistral": SLIDING,
    "qwen2": {**ALTERNATING, "use_sliding_window": True},
    "qwen3": GROUPED,
    "gemma": GROUPED,
    "gemma2": {**ALTERNATING, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": ALTERNATING,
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
    "gpt_oss": ({**ALTERNATING, "num_local_experts": 2, "num_experts_per_tok": 1}, "sinks"),
}


def assert_equal_to_generate(driver, model, prompts=PROMPTS, max_tokens=12):
    for stream in driver.staggered(prompts, max_tokens=max_tokens):
        assert stream.tokens == stock_tokens(model, stream.prompt_tokens, max_tokens)


@pytest.mark.parametrize("model_type", PAGED)
def test_the_paged_path_equals_generate_with_chunked_and_shared_prompts(tmp_path, model_type):
    model = save_tiny_model(tmp_path, model_type, **PAGED[model_type])
    driver = Driver(model, max_batch_tokens=24)
    assert driver.engine.info.description.startswith("paged")
    finding = driver.engine.info.ladder.findings[-1]
    assert "tuned layers" in finding.name
    assert ("traced" in finding.name) == (model_type in ("llama", "mistral", "qwen2", "qwen3"))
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
    monkeypatch.setattr(rungs, "refuse_unknown_layers", lambda model: None)
    monkeypatch.setattr(decoder, "layer_windows", lambda config: [None])
    assert_equal_to_generate(Driver(model), model)
    assert "differ from the stock forward pass" in caplog.text


def test_a_wrong_fused_forward_pass_gives_way_to_the_stock_one(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path, "llama", **GROUPED)
    monkeypatch.setattr(llama, "_rotate", lambda heads, turn: None)
    driver = Driver(model)
    assert driver.engine.info.description.startswith("paged")
    assert_equal_to_generate(driver, model)


def test_a_traced_step_calls_no_layer_from_python_and_without_a_tracer_steps_are_eager(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path, "llama", **GROUPED)
    traced = Driver(model)
    monkeypatch.delattr(torch.jit, "trace")
    eager = Driver(model)
    assert [finding.outcome for finding in eager.engine.info.ladder.findings] == ["unavailable", "passed"]
    assert_equal_to_generate(eager, model)
    streams = traced.add_all(PROMPTS[:3])
    traced.step()
    monkeypatch.delattr(llama, "_rotate")
    traced.finish()
    assert [s.tokens for s in streams] == [stock_tokens(model, s.prompt_tokens, 12) for s in streams]


def test_the_cuda_paths_page_tables_and_windows_give_generates_output(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path, "qwen2", **{**PAGED["qwen2"], "max_position_embeddings": 1024})
    monkeypatch.setattr(rungs, "fast_attentions", lambda checkpoint: [(varlen.VarlenAttention, False)])
    monkeypatch.setattr(varlen, "varlen_attn", varlen_as_documented)
    driver = Driver(model, max_batch_tokens=100)
    assert "varlen" in driver.engine.info.description
    assert_equal_to_generate(driver, model, ["bus " * 63, *PROMPTS, "bus " * 140])


def test_where_the_cuda_kernel_cannot_run_attention_gathers_instead(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path, "mistral", **SLIDING)
    monkeypatch.setattr(rungs, "fast_attentions", lambda checkpoint: [(varlen.VarlenAttention, False)])
    driver = Driver(model, max_batch_tokens=24)
    assert "gather" in driver.engine.info.description
    assert_equal_to_generate(driver, model)


@pytest.mark.parametrize(
    ("device", "dtype", "attention", "tolerance"),
    [
        ("cpu", "bfloat16", "gather", 0.2),
        pytest.param("cuda", "float32", "gather", 1e-3, marks=pytest.mark.gpu),
        pytest.param("cuda", "float16", "varlen", 0.05, marks=pytest.mark.gpu),
        pytest.param("cuda", "bfloat16", "varlen", 0.2, marks=pytest.mark.gpu),
    ],
)
def test_other_dtypes_and_devices_stay_close_to_float32(tmp_path, device, dtype, attention, tolerance):
    model = save_tiny_model(tmp_path, "qwen2", **{**PAGED["qwen2"], "max_position_embeddings": 1024})
    driver = Driver(model, device=device, dtype=dtype, max_batch_tokens=100)
    assert attention in driver.engine.info.description
    sampling = {"temperature": 1, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.1, "logprobs": 1}
    for stream in driver.staggered(["bus " * 63, *PROMPTS], **sampling):
        logits = stock_logits(model, stream.prompt_tokens + stream.tokens[:-1])[-len(stream.tokens) :]
        expected = logits.log_softmax(-1)[range(len(logits)), stream.tokens].tolist()
        found = [delta.logprobs[0]["logprob"] for delta in stream.deltas]
        assert found == pytest.approx(expected, abs=tolerance)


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


def test_an_encoder_decoder_model_equals_generate_and_resumes():
    model, prompt = "google/flan-t5-small", "Translate to German: The bus leaves when it is full."
    driver = Driver(model)
    assert_equal_to_generate(driver, model, [PROMPTS[0], prompt, PROMPTS[1]], max_tokens=8)
    whole = driver.answer(prompt, max_tokens=8)
    resumed = driver.add(prompt, max_tokens=8, progress=whole.progress(3))
    assert driver.answer(prompt, max_tokens=8).text == whole.text == whole.progress(3).text + resumed.text
    assert resumed.tokens == whole.tokens[3:]


def test_weights_are_kept_in_16_bits_only_where_that_loses_nothing():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))).requires_grad_(False)
    model[0].weight.copy_(model[0].weight.bfloat16())
    model[2].weight.copy_(model[2].weight.bfloat16() * 2**30)  # past float16's range
    rows = torch.randn(5, 64)
    expected = model[0](rows)
    halve_weights(model)
    has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
    assert [isinstance(layer, HalfWeightLinear) for layer in model] == [has_fbgemm, False, False]
    torch.testing.assert_close(model[0](rows), expected)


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


@pytest.mark.parametrize(("size", "complaint"), [(100, "at least 1,024 bytes"), (2**60, "does not fit")])
def test_an_impossible_kv_cache_is_refused(tmp_path, size, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        Driver(save_tiny_model(tmp_path, "llama", **GROUPED), kv_cache_bytes=size)
