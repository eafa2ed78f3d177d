"""The encoders' checks and audits, against faulty kernels; and their precision."""

import logging
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import AutoModelForSequenceClassification

from busload.errors import ConfigurationError
from busload.kinds.classify import ClassifyBody
from busload.kinds.embed import EmbedBody
from busload.kinds.rerank import RerankBody
from busload.workers.engines.encoder import classify, embed, precision, rerank, rungs
from busload.workers.engines.encoder.tokens import DirectTokenizer
from busload.workers.engines.hardware import devices
from busload.workers.engines.ladder import NoSafePath
from busload.workers.engines.ops.reference import TorchOps
from tests.support.encoders import (
    MINILM,
    OUR_LAYERS,
    OUR_LINEARS,
    PADDED,
    STOCK_LAYERS,
    TINY_TEXTS,
    load,
    passages,
    save_tiny_embedder,
    save_tiny_transformer,
    stock_model,
    vectors,
)
from tests.support.faulty import audit_every_batch, break_every_model
from tests.support.faulty_encoder import break_attention

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
BODIES = {
    embed: lambda texts: EmbedBody(input=texts),
    rerank: lambda texts: RerankBody(query="a b", documents=texts),
    classify: lambda texts: ClassifyBody.parse({"input": texts}),
}


@pytest.fixture(autouse=True)
def audited(monkeypatch):
    audit_every_batch(monkeypatch.setattr)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    auto = AutoModelForSequenceClassification
    return save_tiny_transformer(tmp_path_factory.mktemp("scorer"), "bert", auto=auto, num_labels=1)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(rungs, "open_ops", lambda device, dtype, cores, graphs: TorchOps(device, dtype))
    for module in (precision, rungs):
        monkeypatch.setattr(
            module,
            "encoder_dtypes",
            lambda asked, device: [getattr(torch, asked)] if asked else [torch.float16, torch.bfloat16],
        )


def answers(engine, kind, texts=TINY_TEXTS):
    values = engine.run(engine.prepare(BODIES[kind](texts))).values
    return np.array([[label.score for label in value] if kind is classify else value for value in values])


@pytest.mark.parametrize(
    "is_wrong",
    [
        lambda lengths: max(lengths) > 1000,
        lambda lengths: len(lengths) == 2,
        lambda lengths: len(lengths) > 32,
    ],
    ids=["past 1,000 tokens", "with 2 items", "with many"],
)
def test_a_kernel_that_is_wrong_only_at_some_shapes_is_caught_at_load(embedder, monkeypatch, is_wrong):
    break_attention(monkeypatch.setattr, is_wrong)
    assert load(embedder).info.description == f"{OUR_LINEARS}, float32, cpu"


@pytest.mark.parametrize("kind", BODIES, ids=lambda kind: kind.__name__.rpartition(".")[2])
def test_a_batch_that_fails_its_audit_is_redone_on_a_safer_path(embedder, scorer, monkeypatch, caplog, kind):
    broken = False
    break_attention(monkeypatch.setattr, lambda lengths: broken)
    engine = load(embedder if kind is embed else scorer, engine=kind)
    right = answers(engine, kind)
    assert engine.info.current_description() == f"{OUR_LAYERS}, float32, cpu"
    broken = True
    with caplog.at_level(logging.INFO, "busload"):
        caplog.clear()
        np.testing.assert_allclose(answers(engine, kind), right, atol=1e-4)
    assert engine.info.current_description() == f"{OUR_LINEARS}, float32, cpu"
    assert engine.info.ladder.audits == {"passed": 2, "failed": 1}
    assert sum("failed an audit" in line for line in caplog.messages) == 1


def test_the_probe_takes_the_prompt_of_a_batch_whose_pooling_skips_it(tmp_path):
    prompts = {"prompts": {"query": "a b c ", "document": "h "}, "default_prompt_name": "document"}
    engine = load(save_tiny_embedder(tmp_path, pooling=Pooling(32, include_prompt=False), prompts=prompts))
    for name in ("query", "document"):
        vectors(engine, TINY_TEXTS, prompt_name=name)
    assert engine.info.ladder.audits == {"passed": 2, "failed": 0}


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_with_no_safe_path_left_no_answer_is_given(embedder, monkeypatch, dtype):
    broken = False
    break_attention(monkeypatch.setattr, lambda lengths: broken)
    engine = load(embedder, dtype=dtype)
    broken = True
    with break_every_model(lambda: True), pytest.raises(NoSafePath, match="failed an audit"):
        answers(engine, embed)


def test_int8_never_falls_back_to_a_path_with_another_fingerprint(embedder):
    with pytest.raises(NoSafePath):
        load(embedder, dtype="int8").info.ladder.descend()


@pytest.mark.parametrize(("capability", "wider"), [((9, 0), torch.bfloat16), ((7, 5), torch.float32)])
def test_a_gpu_tries_float16_first_unless_a_dtype_is_named(monkeypatch, capability, wider):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert devices.encoder_dtypes(None, torch.device("cuda")) == [torch.float16, wider]
    assert devices.encoder_dtypes("bfloat16", torch.device("cuda")) == [torch.bfloat16]


def test_float16_is_taken_only_by_a_model_that_has_room_in_it(embedder, tmp_path, as_on_a_gpu):
    assert load(embedder, dtype=None).info.description == f"{OUR_LAYERS}, float16, cpu"
    model = stock_model(embedder)
    model.transformers_model.encoder.layer[0].output.dense.bias.data[0] = 30_000
    model.save(str(tmp_path), create_model_card=False)
    assert load(tmp_path, dtype=None).info.description == f"{OUR_LAYERS}, bfloat16, cpu"


@pytest.fixture
def overflowing(embedder, tmp_path, as_on_a_gpu):
    model = stock_model(embedder)
    rare = model.tokenizer.convert_tokens_to_ids("h")  # in no probe
    model.transformers_model.embeddings.word_embeddings.weight.data[rare, 0] = 100_000
    model.save(str(tmp_path), create_model_card=False)
    return model


def test_a_text_that_overflows_float16_is_answered_in_a_wider_dtype(overflowing, tmp_path):
    engine = load(tmp_path, dtype=None)
    assert engine.info.description == f"{OUR_LAYERS}, float16, cpu"
    np.testing.assert_allclose(vectors(engine, ["a h", "b"]), overflowing.encode(["a h", "b"]), atol=0.15)
    assert engine.info.current_description() == f"{OUR_LAYERS}, bfloat16, cpu"


def test_where_no_wider_dtype_fits_an_overflow_spoils_only_its_own_text(overflowing, tmp_path, monkeypatch):
    def open_float16_only(model_class, snapshot, options):
        if options.dtype == "bfloat16":
            raise torch.OutOfMemoryError
        return precision.load_model(model_class, snapshot, options)

    monkeypatch.setattr(embed, "load_model", open_float16_only)
    engine = load(tmp_path, dtype=None)
    tried = []
    for _ in range(2):
        assert np.isfinite(vectors(engine, ["a h", "b"])).all(1).tolist() == [False, True]
        tried.append(len(engine.info.ladder.findings))
    assert engine.info.current_description() == f"{OUR_LAYERS}, float16, cpu"
    assert tried[0] == tried[1]


def test_a_setting_that_fails_only_after_loading_ends_the_worker_and_not_each_request(embedder, monkeypatch):
    engine = load(embedder, path=STOCK_LAYERS)
    monkeypatch.setattr(embed, "load_model", Mock(side_effect=ConfigurationError("there is no cuda:0")))
    with break_every_model(lambda: True), pytest.raises(NoSafePath, match="there is no cuda:0"):
        answers(engine, embed)


def test_a_model_that_does_its_own_preprocessing_is_not_held_twice(embedder, monkeypatch):
    monkeypatch.setattr(DirectTokenizer, "__init__", Mock(side_effect=NotImplementedError))
    first = stock_model(embedder)
    monkeypatch.setattr(embed, "load_model", Mock(side_effect=[first, stock_model(embedder)]))
    engine = load(embedder)
    right = answers(engine, embed)
    engine.info.ladder.descend()
    assert all(weight.is_meta for weight in first.parameters())
    np.testing.assert_allclose(answers(engine, embed), right, atol=1e-4)


@pytest.mark.parametrize("path", [OUR_LAYERS, STOCK_LAYERS, OUR_LINEARS, PADDED])
def test_in_half_precision_a_head_keeps_apart_scores_that_would_tie(scorer, tmp_path, path):
    model = AutoModelForSequenceClassification.from_pretrained(scorer)
    model.classifier.bias.data += 9  # where bfloat16 moves in steps of 0.06
    model.classifier.weight.data *= 0.01
    save_tiny_transformer(tmp_path, "bert")
    model.save_pretrained(tmp_path)
    engine = load(tmp_path, engine=rerank, dtype="bfloat16", path=path)
    engine._activation = torch.nn.Identity()
    logits = answers(engine, rerank, TINY_TEXTS[:3])
    assert len(set(logits)) == 3
    assert np.ptp(logits) < 0.06


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("model", "kind"), [(MINILM, embed), (RERANKER, rerank)], ids=["embed", "rerank"])
def test_half_precision_raises_no_false_alarm(monkeypatch, model, kind, dtype):
    engine = load(model, engine=kind, dtype=dtype)
    ladder, distances = engine.info.ladder, []
    judge = ladder.passes_audit
    monkeypatch.setattr(ladder, "passes_audit", lambda found: distances.append(found) or judge(found))
    texts = iter(passages(100))
    for size in [1, 2, 5, 1] * 5:
        answers(engine, kind, [next(texts) for _ in range(size)])
    print(f"{ladder.description}: {ladder.findings[-1].distance:.2%} at load, {max(distances):.2%} in audits")
    assert ladder.audits == {"passed": 20, "failed": 0}
