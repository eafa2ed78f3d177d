"""Which checkpoints the encoder engines refuse, what they say of them, and which oddities are harmless."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from sentence_transformers import MultiVectorEncoder, SparseEncoder
from sentence_transformers.base.modules import Dense
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from busload.errors import ModelLoadError
from busload.workers.engines.encoder import classify, embed, rerank
from busload.workers.engines.ladder import NoSafePath
from tests.support.encoders import (
    MINILM,
    OUR_LAYERS,
    PADDED,
    STOCK_LAYERS,
    load,
    save_tiny_embedder,
    save_tiny_transformer,
    shared,
    stock_model,
    vectors,
)

TEXTS = ["a b c", "d"]
QUERY = "encoder.layer.0.attention.self.query"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("saved"), after=[Dense(32, 8)])


@pytest.fixture
def embedder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


@pytest.fixture
def scorer(tmp_path):
    return save_tiny_transformer(tmp_path, "bert", auto=AutoModelForSequenceClassification, num_labels=1)


def rewrite(folder, change):
    weights = {key: weight.clone() for key, weight in load_file(folder / "model.safetensors").items()}
    save_file(change(weights), folder / "model.safetensors", {"format": "pt"})


def without(prefix):
    return lambda weights: {key: weight for key, weight in weights.items() if not key.startswith(prefix)}


def plus(key):
    return lambda weights: {**weights, key: torch.ones(32)}


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **settings}))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (
            lambda weights: {f"_orig_mod.{key}": weight for key, weight in weights.items()},
            "without '_orig_mod.'",
        ),
        (without(f"{QUERY}.bias"), f"no weights for {QUERY}.bias"),
        (without("embeddings."), "no weights for embeddings.LayerNorm"),
        (plus("encoder.layer.2.output.dense.bias"), "no place for encoder.layer.2"),
        (plus(f"{QUERY}.lora_A.weight"), f"no place for {QUERY}.lora_A"),
        (plus(f"{QUERY}.weight_scale"), f"quantised, and {QUERY}.weight_scale .*--backend-url"),
        (plus(f"{QUERY}.weight"), rf"{QUERY}.weight has the shape \[32\]"),
    ],
)
def test_a_weight_that_is_missing_or_would_be_ignored_is_named(embedder, change, complaint):
    rewrite(embedder, change)
    with pytest.raises(ModelLoadError, match=complaint):
        load(embedder)


@pytest.mark.parametrize(
    ("change", "key"), [(without("linear.bias"), "linear.bias"), (plus("linear.scale"), "linear.scale")]
)
def test_a_later_modules_weights_are_checked_too(embedder, change, key):
    rewrite(embedder / "2_Dense", change)
    with pytest.raises(ModelLoadError, match=key):
        load(embedder)


@pytest.mark.parametrize("engine", [classify, rerank])
@pytest.mark.parametrize("part", ["classifier", "bert.pooler"])
def test_a_classifier_needs_its_whole_head(scorer, engine, part):
    rewrite(scorer, without(part))
    with pytest.raises(ModelLoadError, match=f"no weights for {part}"):
        load(scorer, engine=engine)


def test_a_head_that_would_be_skipped_is_named(scorer):
    rewrite(scorer, plus("pre_classifier.bias"))
    with pytest.raises(ModelLoadError, match=r"no place for pre_classifier\.bias"):
        load(scorer, engine=classify)


@pytest.mark.parametrize(
    ("lost", "complaint"),
    [("token*", "tokenizer's files are missing"), ("modules.json", "modules.json is missing")],
)
def test_a_folder_that_was_copied_in_part_is_refused(embedder, lost, complaint):
    for path in list(embedder.glob(lost)):
        path.unlink()
    with pytest.raises(ModelLoadError, match=complaint):
        load(embedder)


def test_a_quantisation_that_needs_a_server_says_so(embedder):
    configure(embedder, quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(ModelLoadError, match=r"it is quantised.*--backend-url"):
        load(embedder)


@pytest.mark.parametrize(
    "change", [without("pooler."), plus("cls.predictions.bias"), plus("embeddings.position_ids")]
)
def test_weights_that_cannot_change_a_vector_may_be_absent_or_left_over(embedder, change):
    expected = stock_model(embedder).encode(TEXTS)
    rewrite(embedder, change)
    np.testing.assert_allclose(vectors(load(embedder), TEXTS), expected, atol=1e-5)


def test_a_masked_language_model_embeds_without_its_head(tmp_path):
    folder = save_tiny_transformer(tmp_path, "bert", auto=AutoModelForMaskedLM)
    np.testing.assert_allclose(vectors(load(folder), TEXTS), stock_model(folder).encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize("engine", [embed, rerank, classify])
@pytest.mark.parametrize("family", [SparseEncoder, MultiVectorEncoder])
def test_a_model_whose_vectors_are_not_dense_is_refused(tmp_path, family, engine):
    bare = save_tiny_transformer(tmp_path / "bare", "bert", auto=AutoModelForMaskedLM)
    AutoTokenizer.from_pretrained(bare, mask_token="<unk>").save_pretrained(bare)
    family(str(bare), device="cpu").save(str(tmp_path / "model"), create_model_card=False)
    with pytest.raises(ModelLoadError, match=f"it is a {family.__name__}"):
        load(tmp_path / "model", engine=engine)


@pytest.mark.parametrize(
    ("model_type", "auto", "engine", "complaint"),
    [
        (
            "bert",
            AutoModelForTokenClassification,
            classify,
            "ForTokenClassification, which labels each token",
        ),
        ("bert", AutoModelForTokenClassification, embed, "ForTokenClassification, which labels each token"),
        ("bert", AutoModelForSequenceClassification, embed, "ForSequenceClassification.*with --classify"),
        ("bert", AutoModelForMaskedLM, rerank, "BertForMaskedLM.*with --embed"),
        ("llama", AutoModelForCausalLM, classify, "LlamaForCausalLM.*with --generate"),
    ],
)
def test_a_model_of_another_kind_says_what_it_is(tmp_path, model_type, auto, engine, complaint):
    with pytest.raises(ModelLoadError, match=complaint):
        load(save_tiny_transformer(tmp_path, model_type, auto=auto), engine=engine)


@pytest.mark.parametrize("given", ["model.gguf", "."])
def test_a_gguf_model_is_sent_to_llama_cpp(tmp_path, given):
    (tmp_path / "model.gguf").write_bytes(b"GGUF\3\0\0\0")
    with pytest.raises(ModelLoadError, match=r"it is a GGUF model.*llama\.cpp.*--backend-url"):
        load(tmp_path / given)


def overwrite_in_place(folder):
    """As `cp` does: the file is the same one, and its weights are others."""
    for path in folder.rglob("model.safetensors"):
        with path.open("r+b") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            file.seek(start)
            file.write(torch.rand((path.stat().st_size - start) // 4).numpy().tobytes())


@pytest.mark.parametrize("path", [OUR_LAYERS, STOCK_LAYERS, PADDED])
def test_a_loaded_model_does_not_depend_on_its_files(embedder, path):
    engine = load(embedder, path=path)
    before = vectors(engine, TEXTS)
    overwrite_in_place(embedder)
    np.testing.assert_array_equal(vectors(engine, TEXTS), before)


def test_a_safer_path_is_not_loaded_from_other_weights(embedder):
    ladder = load(embedder).info.ladder
    overwrite_in_place(embedder)
    with pytest.raises(NoSafePath, match="files have changed"):
        ladder.descend()


def test_a_safer_path_is_loaded_from_a_fresh_copy_of_the_same_weights(saved, embedder):
    engine = load(embedder)
    shutil.copytree(saved, embedder, dirs_exist_ok=True)
    engine.info.ladder.descend()
    np.testing.assert_allclose(vectors(engine, TEXTS), stock_model(saved).encode(TEXTS), atol=1e-5)


def test_a_folder_that_changes_during_the_load_is_refused(embedder):
    hook = torch.nn.modules.module.register_module_module_registration_hook(
        lambda parent, name, module: overwrite_in_place(embedder) if name == "linear" else None
    )
    with hook, pytest.raises(ModelLoadError, match="files have changed"):
        load(embedder)


def test_a_hub_model_reports_its_commit():
    assert shared(MINILM).info.revision == Path(hf_hub_download(MINILM, "config.json")).parent.name


def test_a_folder_has_no_commit(saved):
    assert load(saved, revision="main").info.revision is None
