"""Which bases an adapter is served on."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from busload.errors import ModelLoadError
from tests.support.adapters import COMMIT, peft_tokens, put_in_hub_cache, save_adapter
from tests.support.generation import END, GROUPED, PROMPTS, Driver, save_tiny_model

OTHER_COMMIT = "b" * 40
_TEXT = {
    **GROUPED,
    "vocab_size": END + 9,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_TEXT |= {"initializer_range": 0.2, "eos_token_id": END}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
SEEING = {
    "gemma3": {
        "text_config": _TEXT,
        "vision_config": _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8},
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {
        "text_config": _TEXT | {"layer_types": ["full_attention"] * 2},
        "vision_config": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    },
}


def edit(path, **fields):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), "llama", **GROUPED)


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    """It has acme/Tiny, whose tag v1 is an earlier commit."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    put_in_hub_cache(tmp_path, "acme/Tiny", model, OTHER_COMMIT, "v1")
    put_in_hub_cache(tmp_path, "acme/Tiny", model)
    return tmp_path


@pytest.fixture
def made_for(model, tmp_path):
    def save(base, revision=None):
        adapter = save_adapter(tmp_path / "lora", model)
        edit(f"{adapter}/adapter_config.json", base_model_name_or_path=base, revision=revision)
        return adapter

    return save


def assert_equal_to_peft(driver, model, adapter, name=""):
    answer = driver.answer(PROMPTS[0], adapter=name)
    assert answer.tokens == peft_tokens(model, adapter, answer.prompt_tokens, 12)


@pytest.mark.parametrize("revision", [OTHER_COMMIT, "v1", "c" * 40])
def test_another_revision_of_the_base_is_refused(hub, made_for, revision):
    with pytest.raises(ModelLoadError, match=f"made for the revision {revision} of acme/Tiny, not {COMMIT}"):
        Driver("acme/Tiny", adapters={"legal": made_for("acme/Tiny", revision)})


@pytest.mark.parametrize(
    ("base", "revision", "served"),
    [
        ("acme/Tiny", "v1", OTHER_COMMIT),
        ("unsloth/Meta-tiny-bnb-4bit", "unsloth", None),
        ("unsloth/Tiny-unsloth-bnb-4bit", "c" * 40, None),
    ],
)
def test_the_same_base_under_other_names_is_served(hub, model, made_for, base, revision, served):
    adapter = made_for(base, revision)
    driver = Driver("acme/Tiny", revision=served, adapters={"legal": adapter})
    assert_equal_to_peft(driver, model, adapter, "legal")


def test_a_rounded_copy_of_another_base_is_refused(hub, made_for):
    with pytest.raises(ModelLoadError, match="was made for unsloth/Tiny-Instruct-bnb-4bit"):
        Driver("acme/Tiny", adapters={"legal": made_for("unsloth/Tiny-Instruct-bnb-4bit")})


def test_alone_an_adapter_of_a_rounded_base_is_served_on_the_original(hub, model, made_for, tmp_path):
    rounded = shutil.copytree(model, tmp_path / "rounded")
    edit(rounded / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    put_in_hub_cache(hub, "unsloth/Tiny-bnb-4bit", rounded)
    put_in_hub_cache(hub, "unsloth/Tiny", model)
    adapter = made_for("unsloth/Tiny-bnb-4bit")
    assert_equal_to_peft(Driver(adapter), model, adapter)


@pytest.mark.parametrize(
    ("model_type", "saved_as"),
    [
        ("qwen3_5", lambda key: key),
        ("gemma3", lambda key: key.replace("model.language_model", "language_model.model")),  # before 4.52
        ("gemma3", lambda key: None if "vision" in key else key),
    ],
)
def test_an_adapter_of_a_model_that_also_sees_equals_peft(tmp_path, model, model_type, saved_as):
    base, adapter = str(tmp_path / "base"), str(tmp_path / "lora")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SEEING[model_type])
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.save_pretrained(base)
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=32)
    adapted = peft.get_peft_model(transformers.AutoModelForImageTextToText.from_pretrained(base), lora)
    adapted.save_pretrained(adapter)
    path = f"{adapter}/adapter_model.safetensors"
    save_file({saved_as(key): each.clone() for key, each in load_file(path).items() if saved_as(key)}, path)

    driver = Driver(base, adapters={"legal": adapter})
    answer = driver.answer(PROMPTS[0], adapter="legal")
    ids = torch.tensor([answer.prompt_tokens])
    expected = adapted.generate(input_ids=ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :].tolist()
    assert answer.tokens == expected != driver.answer(PROMPTS[0]).tokens
