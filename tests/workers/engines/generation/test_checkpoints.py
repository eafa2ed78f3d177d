"""A language model is served from exactly the weights that its fingerprint stands for, or not at all."""

import shutil

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from busload.errors import ModelLoadError
from busload.workers.engines.ladder import NoSafePath
from tests.support.adapters import COMMIT, put_in_hub_cache, save_adapter
from tests.support.generation import END, GROUPED, PROMPTS, Driver, save_tiny_model, stock_tokens

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def model(tmp_path):
    return save_tiny_model(tmp_path / "model", "llama", **GROUPED)


def overwrite(path):
    """With other numbers and in place, as `cp` does."""
    other = f"{path}.new"
    save_file({key: tensor.flip(0) for key, tensor in load_file(path).items()}, other, {"format": "pt"})
    shutil.copyfile(other, path)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda weights: {f"_orig_mod.{key}": each for key, each in weights.items()}, "without '_orig_mod.'"),
        (lambda weights: weights | {f"{UP}.weight_scale": torch.ones(1)}, "quantised.*up_proj.weight_scale"),
        (lambda weights: weights | {f"{UP}.bias": torch.ones(48)}, "no place for .*up_proj.bias"),
        (lambda weights: weights | {f"{UP.replace('0', '2')}.weight": torch.ones(48, 32)}, "layers.2"),
    ],
)
def test_a_weight_that_is_missing_or_left_over_is_named(model, change, complaint):
    path = f"{model}/model.safetensors"
    save_file(change({key: each.clone() for key, each in load_file(path).items()}), path, {"format": "pt"})
    with pytest.raises(ModelLoadError, match=complaint):
        Driver(model)


@pytest.mark.parametrize("setting", ["suppress_tokens", "bad_words_ids"])
def test_a_token_that_the_model_may_not_write_is_passed_over_as_in_generate(model, setting):
    free = Driver(model).answer(PROMPTS[0])
    banned = free.tokens[:1] if setting == "suppress_tokens" else [free.tokens[:1]]
    transformers.GenerationConfig(eos_token_id=END, **{setting: banned}).save_pretrained(model)
    assert (
        Driver(model).answer(PROMPTS[0]).tokens == stock_tokens(model, free.prompt_tokens, 12) != free.tokens
    )


def test_a_model_that_transformers_cannot_run_on_text_is_sent_elsewhere(model):
    transformers.AutoConfig.for_model("llava").save_pretrained(model)
    with pytest.raises(ModelLoadError, match=r"llava as a language model.*--backend-url"):
        Driver(model)


def test_a_missing_tokenizer_is_not_made_up(tmp_path):
    model = save_tiny_model(tmp_path, "qwen3", **GROUPED)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(ModelLoadError, match="tokenizer"):
        Driver(model)


def test_a_gguf_file_is_sent_to_llama_cpp(tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(b"GGUF\x03\0\0\0")
    with pytest.raises(ModelLoadError, match=r"GGUF.*llama\.cpp.*--backend-url"):
        Driver(str(path))


@pytest.mark.parametrize(
    ("model_type", "config", "dtype"),
    [
        ("llama", GROUPED, "float32"),
        ("gpt2", {}, "float32"),
        ("bloom", {}, "float32"),
        pytest.param("llama", GROUPED, "int8", marks=pytest.mark.slow),
    ],
)
def test_new_weights_in_its_folder_change_no_answer(tmp_path, model_type, config, dtype):
    spread = {"initializer_range": 0.05} if dtype == "int8" else {}  # or it loses too much
    model = save_tiny_model(tmp_path, model_type, **config, **spread)
    driver = Driver(model, dtype=dtype)
    before = driver.answer(PROMPTS[0]).tokens
    overwrite(f"{model}/model.safetensors")
    assert driver.answer(PROMPTS[0]).tokens == before


def test_nor_do_new_weights_in_an_adapters(model, tmp_path):
    adapter = save_adapter(tmp_path / "lora", model)
    driver = Driver(model, adapters={"legal": adapter})
    before = driver.answer(PROMPTS[0], adapter="legal").tokens
    overwrite(f"{adapter}/adapter_model.safetensors")
    assert driver.answer(PROMPTS[0], adapter="legal").tokens == before


def test_a_safer_path_never_loads_other_weights(model):
    ladder = Driver(model).engine.info.ladder
    overwrite(f"{model}/model.safetensors")
    with pytest.raises(NoSafePath, match="have changed"):
        ladder.descend()


def test_the_revision_is_the_commit_of_what_was_asked_for(model, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    put_in_hub_cache(tmp_path, "acme/whole", model)
    put_in_hub_cache(tmp_path, "acme/legal", save_adapter(tmp_path / "lora", model), "b" * 40)
    revisions = [Driver(each).engine.info.revision for each in (model, "acme/whole", "acme/legal")]
    assert revisions == [None, COMMIT, "b" * 40]


def test_a_folder_whose_adapter_may_or_may_not_be_merged_in_is_refused(model, tmp_path):
    shutil.copytree(save_adapter(tmp_path / "lora", model), model, dirs_exist_ok=True)
    with pytest.raises(ModelLoadError, match="both a whole model and an adapter"):
        Driver(model)


def test_an_adapter_that_was_left_beside_a_model_on_the_hub_is_not_applied(model, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    both = shutil.copytree(model, save_adapter(tmp_path / "lora", model), dirs_exist_ok=True)
    put_in_hub_cache(tmp_path, "acme/merged", both)
    assert Driver("acme/merged").answer(PROMPTS[0]).tokens == Driver(model).answer(PROMPTS[0]).tokens


def test_a_model_that_disagrees_with_itself_is_refused_in_plain_words(tmp_path):
    model = save_tiny_model(tmp_path, "roberta", is_decoder=True, max_position_embeddings=2048)
    with pytest.raises(ModelLoadError, match=r": it fails the checks at load, since .*; use another model"):
        Driver(model)


def test_a_bias_that_a_tied_output_layer_would_ignore_is_named(tmp_path):
    model = save_tiny_model(tmp_path, "llama", **GROUPED, tie_word_embeddings=True)
    path = f"{model}/model.safetensors"
    weights = {key: each.clone() for key, each in load_file(path).items()}
    save_file(weights | {"lm_head.bias": torch.ones(END + 1)}, path, {"format": "pt"})
    with pytest.raises(ModelLoadError, match=r"no place for lm_head\.bias"):
        Driver(model)
