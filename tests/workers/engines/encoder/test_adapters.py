"""An encoder that is a PEFT adapter, whose answers also depend on a base in another place."""

import numpy as np
import peft
import pytest
import torch
from huggingface_hub import constants
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from busload.errors import ConfigurationError, ModelLoadError
from busload.workers.engines.encoder import classify
from busload.workers.engines.ladder import NoSafePath
from tests.support.adapters import put_in_hub_cache
from tests.support.encoders import load, save_tiny_transformer, stock_model, vectors

TEXTS = ["a b c", "d"]
OLD, NEW = "1" * 40, "2" * 40


@pytest.fixture
def base(tmp_path):
    return save_tiny_transformer(tmp_path / "base", "bert")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path


def save_adapted(folder, base, *, seed=0, **config):
    transformer = Transformer(str(base))
    torch.manual_seed(seed)
    transformer.model.add_adapter(
        peft.LoraConfig(target_modules=["query"], init_lora_weights=False, **config)
    )
    model = SentenceTransformer(modules=[transformer, Pooling(32)], device="cpu")
    model.save(str(folder), create_model_card=False)
    return folder


def test_new_weights_for_its_base_give_it_a_new_fingerprint(tmp_path, base):
    adapted = save_adapted(tmp_path / "lora", base)
    before = load(adapted).info.fingerprint
    save_tiny_transformer(base, "bert", seed=1)
    assert load(adapted).info.fingerprint != before


def test_a_safer_path_is_not_loaded_on_another_base(tmp_path, base):
    ladder = load(save_adapted(tmp_path / "lora", base)).info.ladder
    save_tiny_transformer(base, "bert", seed=1)
    with pytest.raises(NoSafePath, match="base has changed"):
        ladder.descend()


def test_the_revision_that_was_asked_for_is_served(hub, base):
    old = save_adapted(hub / "old", base)
    put_in_hub_cache(hub, "acme/lora", old, OLD, ref="v1")
    put_in_hub_cache(hub, "acme/lora", save_adapted(hub / "new", base, seed=1), NEW)
    (known_missing := hub / "models--acme--lora" / ".no_exist" / OLD).mkdir(parents=True)
    (known_missing / "config.json").touch()
    found = vectors(load("acme/lora", revision="v1"), TEXTS)
    np.testing.assert_allclose(found, stock_model(old).encode(TEXTS), atol=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_one_for_an_earlier_revision_of_its_base_is_refused(hub, base):
    put_in_hub_cache(hub, "acme/base", base, OLD, ref="v1")
    put_in_hub_cache(hub, "acme/base", base, NEW)
    with pytest.raises(ModelLoadError, match="revision v1 of acme/base"):
        load(save_adapted(hub / "lora", "acme/base", revision="v1"))


@pytest.fixture
def saved_by_peft(tmp_path, base):
    Transformer(str(base)).tokenizer.save_pretrained(tmp_path / "lora")
    config = peft.LoraConfig(target_modules=["query"], init_lora_weights=False)
    peft.get_peft_model(Transformer(str(base)).model, config).save_pretrained(tmp_path / "lora")
    return tmp_path / "lora"


def test_one_that_only_peft_saved_embeds(saved_by_peft):
    found = vectors(load(saved_by_peft), TEXTS)
    np.testing.assert_allclose(found, stock_model(saved_by_peft).encode(TEXTS), atol=1e-5)


def test_one_that_only_peft_saved_must_be_merged_to_classify(saved_by_peft):
    with pytest.raises(ModelLoadError, match="merge_and_unload"):
        load(saved_by_peft, engine=classify)


def test_int8_says_that_it_is_an_adapter(tmp_path, base):
    with pytest.raises(ConfigurationError, match="it is an adapter"):
        load(save_adapted(tmp_path / "lora", base), dtype="int8")
