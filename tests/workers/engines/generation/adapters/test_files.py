"""What is read from an adapter's folder, and what is refused by name."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from busload.errors import ModelLoadError
from busload.workers.engines import generation
from busload.workers.engines.generation.adapters.adapter import Adapter
from busload.workers.engines.generation.checkpoint import open_checkpoint
from busload.workers.engines.protocol import EngineOptions
from tests.support.adapters import COMMIT, put_in_hub_cache, save_adapter
from tests.support.generation import GROUPED, save_tiny_model

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), "llama", **GROUPED)


@pytest.fixture(scope="module")
def stock(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("lora"), model, r=4, target_modules=["q_proj", "v_proj"])


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "lora")


def configure(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def opened(folder):
    return Adapter.open("legal", EngineOptions(str(folder)))


def assert_refused(folder, stock, complaint):
    with pytest.raises(ModelLoadError, match=rf"^cannot load the adapter legal \(.*lora\): .*{complaint}"):
        opened(folder).read(stock)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"use_dora": True}, r"DoRA \(use_dora\).*merge_and_unload"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "lora_only"}, "trained biases"),
        ({"lora_bias": True}, "lora_bias"),
        ({"alora_invocation_tokens": [3]}, "activated LoRA"),
        ({"use_next_years_lora": True}, "use_next_years_lora"),
        ({"init_lora_weights": "pissa"}, "pissa.*path_initial_model"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"r": 0}, "bad r"),
        ({"r": 8}, "the rank 8, and its weights 4"),
        ({"lora_alpha": float("nan")}, "bad lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "bad rank_pattern"),
        ({"layers_to_transform": [1], "layers_pattern": "layers"}, "layers.0.*does not target"),
        (
            {"target_modules": ["q_proj", "k_proj", "v_proj"]},
            "no weights for model.layers.0.self_attn.k_proj",
        ),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(folder, stock, fields, complaint):
    configure(folder, **fields)
    assert_refused(folder, stock, complaint)


@pytest.mark.parametrize(
    ("tensors", "complaint"),
    [
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 64)}, "another base: .*q_proj maps 64 to 32.* 32 to 32"),
        ({f"{QUERY.replace('.0.', '.7.')}.lora_A.weight": torch.ones(4, 32)}, "layers.7.*another base"),
        ({f"{QUERY}.lora_B.weight": torch.full((32, 4), torch.nan)}, "NaN"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(32)}, "lora_magnitude_vector"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4, 257)}, "lora_embedding_A"),
        ({"base_model.model.lm_head.weight": torch.ones(260, 32)}, "lm_head.weight"),
    ],
)
def test_so_is_a_weight(folder, stock, tensors, complaint):
    path = folder / "adapter_model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(path).items()} | tensors, path)
    assert_refused(folder, stock, complaint)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("adapter_config.json", None, "no adapter_config.json"),
        ("adapter_config.json", "{", "not JSON"),
        ("adapter_config.json", "[]", "not a JSON object"),
        ("adapter_model.safetensors", None, "no adapter_model.safetensors"),
        ("adapter_model.safetensors", "version https://git-lfs", "damaged"),
    ],
)
def test_so_is_a_missing_or_damaged_file(folder, stock, name, content, complaint):
    (folder / name).unlink()
    if content:
        (folder / name).write_text(content)
    assert_refused(folder, stock, complaint)


def test_the_fingerprint_follows_only_what_decides_answers(saved, folder, stock):
    first = opened(saved).fingerprint("base", stock)
    (folder / "trainer_state.json").write_text("{}")
    configure(folder, lora_dropout=0.5, a_later_setting=16)
    assert opened(folder).fingerprint("base", stock) == first != opened(folder).fingerprint("other", stock)
    configure(folder, lora_alpha=9)
    assert opened(folder).fingerprint("base", stock) != first


def test_an_older_pefts_pickle_is_read(saved, folder, stock):
    torch.save(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    torch.testing.assert_close(opened(folder).read(stock), opened(saved).read(stock))


def test_weights_that_change_under_a_worker_are_not_served_under_the_old_fingerprint(folder, stock):
    adapter = opened(folder)
    save_file({}, folder / "adapter_model.safetensors")
    with pytest.raises(ModelLoadError, match="changed since"):
        adapter.read(stock)


def test_another_base_of_the_same_shapes_is_refused_and_a_copy_is_not(model, saved, tmp_path):
    opened(saved).check_base(EngineOptions(str(shutil.copytree(model, tmp_path / "copy"))))
    other = save_tiny_model(tmp_path / "other", "llama", **GROUPED, initializer_range=0.1)
    with pytest.raises(ModelLoadError, match=f"legal .* was made for {model}, not {other}"):
        generation.load(EngineOptions(other, adapters={"legal": saved}))


@pytest.mark.parametrize(
    ("stated", "verdict"),
    [
        ("a-mirror/smollm2-135m", "same"),
        ("/trainer/SmolLM2-135M", "same"),
        (f"{SMOL}-Instruct", "another"),
        ("/hub/models--HuggingFaceTB--SmolLM2-360M/snapshots/0a1b", "another"),
        ("/trainer/base", "unknown"),
        (None, "unknown"),
    ],
)
def test_a_base_on_the_hub_is_known_by_its_name(folder, caplog, stated, verdict):
    configure(folder, base_model_name_or_path=stated)
    if verdict == "another":
        with pytest.raises(ModelLoadError, match="was made for"):
            opened(folder).check_base(EngineOptions(SMOL))
    else:
        opened(folder).check_base(EngineOptions(SMOL))
    assert ("cannot tell" in caplog.text) == (verdict == "unknown")


def test_a_hub_id_opens_as_its_folder_does_or_says_that_it_was_not_fetched(
    model, saved, tmp_path, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    put_in_hub_cache(tmp_path, "acme/legal", saved)
    assert opened("acme/legal").digest == opened(saved).digest
    with pytest.raises(ModelLoadError, match=r"legal \(acme/other\): it is not in the cache"):
        opened("acme/other")
    put_in_hub_cache(tmp_path, "acme/whole", model)
    (known_missing := tmp_path / "models--acme--whole" / ".no_exist" / COMMIT).mkdir(parents=True)
    (known_missing / "adapter_config.json").touch()
    with pytest.raises(ModelLoadError, match=r"it has no adapter_config\.json"):
        opened("acme/whole")


def test_as_the_model_an_adapter_has_its_own_chat_template(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, chat_template="{{ messages[0].content }}!")
    tokenizer.save_pretrained(folder)
    shutil.copy(f"{model}/config.json", folder)  # as some trainers do
    checkpoint, _ = open_checkpoint(EngineOptions(str(folder)))
    assert checkpoint.tokenizer.chat_template == tokenizer.chat_template


@pytest.mark.parametrize("stated", ["/trainer/base", None])
def test_as_the_model_an_adapter_whose_base_is_not_here_says_what_to_do(folder, stated):
    configure(folder, base_model_name_or_path=stated)
    with pytest.raises(ModelLoadError, match=f"--generate BASE --adapter NAME={folder}"):
        generation.load(EngineOptions(str(folder)))
