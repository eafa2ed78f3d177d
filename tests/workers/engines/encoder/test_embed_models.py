"""The embedding engine on tiny random models of many shapes, and the checks that choose its path."""

import logging
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize
from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding
from tokenizers import Tokenizer

from busload.errors import ConfigurationError, ModelLoadError
from busload.kinds.embed import EmbedBody
from busload.producers.tokenizer import ServedTokenizer
from busload.workers.engines.encoder import embed, rungs
from busload.workers.engines.ops.backends import BACKENDS
from busload.workers.engines.ops.reference import TorchOps
from tests.support.encoders import (
    OUR_LAYERS,
    OUR_LINEARS,
    PADDED,
    STOCK_LAYERS,
    TINY_LIMIT,
    TINY_TEXTS,
    UNPADDED,
    cosines,
    load,
    save_tiny_embedder,
    save_tiny_transformer,
    stock_model,
    vectors,
)
from tests.support.faulty_encoder import break_attention

MODERNBERT = {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2}
QWEN = {"num_key_value_heads": 2, "head_dim": 8}


def assert_matches_stock(engine, folder, path, **fields):
    assert engine.info.current_description() == f"{path}, float32, cpu"
    expected = stock_model(folder).encode(TINY_TEXTS, batch_size=1, **fields)
    np.testing.assert_allclose(vectors(engine, TINY_TEXTS, **fields), expected, atol=1e-4)
    published, short = ServedTokenizer(engine.info.tokenizer), TINY_TEXTS[:-1]
    counts = published.count(short, published.prompt(fields.get("prompt_name")))
    assert counts == [item.tokens for item in engine.prepare(EmbedBody(input=short, **fields))]


@pytest.mark.parametrize(
    ("model_type", "settings", "paths"),
    [
        ("bert", {}, [OUR_LAYERS, STOCK_LAYERS, OUR_LINEARS, PADDED, UNPADDED]),
        ("bert", {"hidden_act": "mish"}, [STOCK_LAYERS]),
        ("bert", {"is_decoder": True}, [STOCK_LAYERS]),
        ("xlm-roberta", {"max_position_embeddings": 8194}, [OUR_LAYERS, STOCK_LAYERS]),
        ("distilbert", {"hidden_dim": 64}, [OUR_LAYERS, STOCK_LAYERS]),
        ("electra", {"embedding_size": 16}, [OUR_LAYERS, STOCK_LAYERS]),
        ("mpnet", {}, [OUR_LAYERS, OUR_LINEARS]),
        ("modernbert", MODERNBERT, [STOCK_LAYERS]),
        ("qwen3", QWEN, [STOCK_LAYERS]),
        ("t5", {"d_kv": 8, "d_ff": 64}, [OUR_LINEARS]),
        ("convbert", {"embedding_size": 32}, [UNPADDED]),
    ],
)
def test_each_architecture_takes_its_right_paths_fastest_first(tmp_path, model_type, settings, paths):
    folder = save_tiny_embedder(tmp_path, model_type, **settings)
    engine = load(folder)
    assert_matches_stock(engine, folder, paths[0])
    for path in paths[1:]:
        engine.info.ladder.descend()
        assert_matches_stock(engine, folder, path)


def test_a_path_that_does_not_apply_is_no_warning(tmp_path, caplog):
    load(save_tiny_embedder(tmp_path, "t5", d_kv=8, d_ff=64))
    assert not [record for record in caplog.records if record.name.startswith("busload")]


def test_a_gpu_that_our_kernels_do_not_serve_pads_quietly_with_the_first_model(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(BACKENDS, "cpu", BACKENDS["cuda"])  # which refuse float32, as they do a T4
    monkeypatch.setattr(embed, "load_model", loads := Mock(wraps=embed.load_model))
    engine = load(save_tiny_embedder(tmp_path))
    warnings = [record for record in caplog.records if record.name.startswith("busload")]
    assert (engine.info.ladder.rung, loads.call_count, warnings) == (f"{PADDED}, float32", 1, [])


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bert", {"hidden_size": 18, "num_attention_heads": 3, "intermediate_size": 37}),
        ("distilbert", {"hidden_dim": 64}),
        ("electra", {"embedding_size": 16}),
        ("mpnet", {}),
    ],
)
def test_int8_takes_each_family_and_widths_that_make_no_whole_block(tmp_path, model_type, settings):
    pooling = Pooling(settings.get("hidden_size", 32), "cls")
    folder = save_tiny_embedder(tmp_path, model_type, pooling=pooling, **settings)
    found = vectors(load(folder, dtype="int8"), TINY_TEXTS)
    assert cosines(found, stock_model(folder).encode(TINY_TEXTS)).min() >= 0.998


@pytest.mark.parametrize("mode", ["cls", "max", "lasttoken", ("weightedmean", "mean_sqrt_len_tokens")])
def test_the_models_own_pooling_and_dense_layer_apply(tmp_path, mode):
    pooling = Pooling(32, mode)
    after = [Dense(pooling.get_embedding_dimension(), 12), Normalize()]
    folder = save_tiny_embedder(tmp_path, pooling=pooling, after=after)
    engine = load(folder)
    assert engine.info.dimensions == 12
    assert_matches_stock(engine, folder, OUR_LAYERS)


@pytest.mark.parametrize("path", [OUR_LAYERS, PADDED])
@pytest.mark.parametrize("pooled", [True, False])
def test_prompts_apply_and_split_batches_only_if_pooling_skips_them(tmp_path, path, pooled):
    prompts = {"prompts": {"query": "a b c ", "document": "h "}, "default_prompt_name": "document"}
    pooling = Pooling(32, include_prompt=pooled)
    folder = save_tiny_embedder(tmp_path, pooling=pooling, prompts=prompts)
    engine = load(folder, path=path)
    assert_matches_stock(engine, folder, path)
    assert_matches_stock(engine, folder, path, prompt_name="query")
    (query,), (plain,) = (engine.prepare(EmbedBody(input="d", prompt_name=name)) for name in ("query", None))
    assert query.identity != plain.identity
    assert (query.key == plain.key) is pooled


def test_a_model_that_does_not_normalise_is_only_cut_to_fewer_dimensions(tmp_path):
    engine = load(save_tiny_embedder(tmp_path))
    assert np.array_equal(vectors(engine, "a b", dimensions=5), vectors(engine, "a b")[:, :5])


def test_a_saved_truncate_dim_keeps_a_normalising_models_vectors_of_unit_length(tmp_path):
    folder = save_tiny_embedder(tmp_path, after=[Normalize()], prompts={"truncate_dim": 8})
    expected = stock_model(folder).encode(["a b"], normalize_embeddings=True)
    assert expected.shape == (1, 8)
    np.testing.assert_allclose(vectors(load(folder), "a b"), expected, atol=1e-5)


def test_a_model_without_a_transformer_runs(tmp_path):
    rust = Tokenizer.from_file(str(save_tiny_transformer(tmp_path / "bare", "bert") / "tokenizer.json"))
    model = SentenceTransformer(modules=[StaticEmbedding(rust, embedding_dim=8)], device="cpu")
    model.save(str(tmp_path / "static"), create_model_card=False)
    assert_matches_stock(load(tmp_path / "static"), tmp_path / "static", PADDED)


def test_a_model_with_a_chat_template_keeps_its_own_preprocessing(tmp_path):
    folder = save_tiny_transformer(tmp_path, "qwen3", **QWEN)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}h g {{ m.content }}{% endfor %}")
    engine = load(folder)
    assert_matches_stock(engine, folder, OUR_LINEARS)
    (long,) = engine.prepare(EmbedBody(input="a " * 100, truncate=False))
    assert f"102 tokens and the model takes {TINY_LIMIT}" in long.message


def test_a_fast_path_that_answers_wrongly_is_dropped_with_the_reason(tmp_path, monkeypatch, caplog):
    folder = save_tiny_embedder(tmp_path)
    break_attention(monkeypatch.setattr, lambda lengths: True)
    with caplog.at_level(logging.WARNING):
        engine = load(folder)
    assert "our layers, float32: on a batch of 1 with up to 1100 tokens, its kernel's" in caplog.text
    assert_matches_stock(engine, folder, OUR_LINEARS)
    assert engine.run(engine.prepare(EmbedBody(input=["a", "a b c"]))).padding == 2


def test_linear_layers_that_break_the_model_are_put_back(tmp_path, monkeypatch):
    class Broken(TorchOps):
        has_faster_linear = True

        def linear(self, spec):
            return super().linear(replace(spec, weight=-spec.weight))

    folder = save_tiny_embedder(tmp_path)
    monkeypatch.setattr(rungs, "open_ops", lambda device, dtype, cores, graphs: Broken(device, dtype))
    assert_matches_stock(load(folder), folder, PADDED)


def test_a_folders_fingerprint_follows_its_content_and_not_its_place(tmp_path):
    folder = save_tiny_embedder(tmp_path / "first")
    moved = shutil.copytree(folder, tmp_path / "moved")
    (moved / "README.md").write_text("A model card.")
    others = [
        save_tiny_embedder(tmp_path / "retrained", seed=1),
        save_tiny_embedder(tmp_path / "repooled", pooling=Pooling(32, "cls")),
    ]
    first, same, *different = (load(model).info.fingerprint for model in (folder, moved, *others))
    assert first == same
    assert len({first, *different}) == 3


def test_explicit_budgets_win(tmp_path):
    info = load(save_tiny_embedder(tmp_path), max_batch_size=3, max_batch_tokens=48).info
    assert (info.max_batch_size, info.max_batch_tokens, info.max_tokens) == (3, 48, TINY_LIMIT)


@pytest.mark.parametrize(
    ("options", "advice"),
    [({}, "drop --dtype int8"), ({"device": "cuda"}, "CPU only")],
)
def test_int8_is_refused_at_once_and_never_quietly_replaced(tmp_path, monkeypatch, options, advice):
    monkeypatch.setattr(
        rungs.EncoderRungs, "_linear_inputs", lambda *_: pytest.fail("a large model would take minutes")
    )
    with pytest.raises(ConfigurationError, match=advice):
        load(save_tiny_embedder(tmp_path, "qwen3", **QWEN), dtype="int8", **options)


@pytest.mark.parametrize("damage", ["no folder", "empty folder", "torn weights", "no such name"])
def test_a_model_that_cannot_load_gives_one_line(tmp_path, damage):
    model = {"no folder": tmp_path / "missing", "no such name": "not a/valid/name"}.get(damage, tmp_path)
    if damage == "torn weights":
        model = save_tiny_embedder(tmp_path)
        (model / "model.safetensors").write_bytes(b"torn")
    with pytest.raises(ModelLoadError) as failure:
        load(model)
    assert failure.value.message.startswith(f"cannot load {model}: ")
    assert "\n" not in failure.value.message
