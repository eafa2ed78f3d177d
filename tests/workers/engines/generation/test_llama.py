"""Our Llama against transformers', over the family's shapes, on the reference and on the CPU's kernels."""

import pytest
import torch
import transformers

from busload.workers.engines.generation import rungs
from busload.workers.engines.ops.reference import TorchOps
from tests.support.generation import GROUPED, PROMPTS, Driver, logprobs, save_tiny_model, stock_logprobs

ALTERNATING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
ORIGINAL = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHAPES = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "odd sizes": (
        "llama",
        {"hidden_size": 42, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 6},
    ),
    "wide heads": ("llama", {"num_key_value_heads": 4, "head_dim": 80, "intermediate_size": 131}),
    "another activation": ("llama", {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}),
    "a sliding window": ("mistral", {"sliding_window": 7}),
    "alternating windows": ("qwen2", ALTERNATING | {"use_sliding_window": True}),
    "normed heads": ("qwen3", {"head_dim": 24}),
    "Llama 3's rope": ("llama", {"rope_parameters": {"rope_type": "llama3", **ORIGINAL, **BANDS}}),
    "YaRN": ("qwen3", {"rope_parameters": {"rope_type": "yarn", **ORIGINAL}}),
}


@pytest.fixture(params=["reference", "kernels"], autouse=True)
def backend(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(rungs, "open_ops", lambda device, dtype, cores, graphs: TorchOps(device, dtype))


def assert_equals_transformers(model):
    driver = Driver(model, max_batch_tokens=24)
    assert driver.engine.info.ladder.rung == "paged, our layers"
    for stream in driver.staggered(PROMPTS, temperature=1, seed=1, max_tokens=8, ignore_eos=True, logprobs=0):
        assert logprobs(stream) == pytest.approx(stock_logprobs(model, stream), abs=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
def test_it_equals_transformers_with_chunked_and_shared_prompts(tmp_path, shape):
    model_type, config = SHAPES[shape]
    assert_equals_transformers(save_tiny_model(tmp_path, model_type, **GROUPED | config))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_weights_that_were_published_in_16_bits_lose_nothing(tmp_path, dtype):
    model = save_tiny_model(tmp_path, "qwen2", **GROUPED)
    transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).save_pretrained(model)
    assert_equals_transformers(model)
