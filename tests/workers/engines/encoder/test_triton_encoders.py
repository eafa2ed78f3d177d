"""Tiny encoders on the GPU's backend, where a batch is a graph."""

import gc
import logging
import weakref

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Dense, Normalize, Router
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from busload.kinds.classify import ClassifyBody
from busload.kinds.rerank import RerankBody
from busload.workers.engines.encoder import classify, precision, rerank, rungs
from busload.workers.engines.encoder.paths import OurLayers
from busload.workers.engines.hardware.devices import dtype_name
from tests.support import encoders
from tests.support.encoders import (
    OUR_LAYERS,
    PADDED,
    STOCK_LAYERS,
    TINY_LIMIT,
    save_tiny_embedder,
    save_tiny_transformer,
    stock_model,
    vectors,
)
from tests.support.faulty import audit_every_batch
from tests.support.interpreter import DEVICE, DTYPES, HAS_GPU, ON_TRITON, serve_on_triton
from tests.support.recording import note_replays

pytestmark = ON_TRITON

ITEMS, TOKENS = 3, 24  # a batch's budget
TEXTS = ["a b c", "d", "e f <pad> h a b c"]
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2}  # the interpreter takes its time
TOLERANCE = 0.03 if HAS_GPU else 1e-4


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    serve_on_triton(monkeypatch)
    if not HAS_GPU:  # its long sequences would take most of the time
        monkeypatch.setattr(rungs, "check_attention", lambda *_, **__: None)
    return note_replays(monkeypatch)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("embedder"), **SMALL)


@pytest.fixture(scope="module")
def engines():
    return {}


@pytest.fixture
def engine(embedder, engines, replays):
    """One for all the tests that leave it as it is."""
    if not engines:
        engines[embedder] = load(embedder, path=OUR_LAYERS)
    replays.clear()
    return engines[embedder]


@pytest.fixture
def attention_sign(monkeypatch):
    """What multiplies the kernel's output. It is on the device, so that a graph reads it too."""
    from busload.workers.engines.ops.cuda.attention import TritonAttention

    sign, attend = torch.ones((), device=DEVICE), TritonAttention.attend
    monkeypatch.setattr(TritonAttention, "attend", lambda *call: attend(*call) * sign)
    return sign


@pytest.fixture
def graphs(monkeypatch):
    """Those that are alive."""
    from busload.workers.engines.ops.cuda.graphs import _Graph

    alive, make = weakref.WeakSet(), _Graph.__init__
    monkeypatch.setattr(_Graph, "__init__", lambda *call, **named: alive.add(call[0]) or make(*call, **named))
    return alive


def load(folder, **options):
    usual = {"device": str(DEVICE), "dtype": dtype_name(DTYPES[0])}
    return encoders.load(folder, max_batch_size=ITEMS, max_batch_tokens=TOKENS, **usual | options)


def rung_of(engine):
    return engine.info.ladder.rung.rpartition(", ")[0]


def assert_stock(engine, folder, texts=TEXTS):
    np.testing.assert_allclose(vectors(engine, texts), stock_model(folder).encode(texts), atol=TOLERANCE)


@pytest.mark.parametrize(
    ("model_type", "settings", "mode", "path"),
    [
        ("bert", {"num_hidden_layers": 2}, "cls", OUR_LAYERS),
        ("mpnet", {}, Pooling.POOLING_MODES, OUR_LAYERS),
        ("modernbert", {"num_hidden_layers": 2, "local_attention": 8}, "mean", STOCK_LAYERS),
        ("qwen3", {"num_key_value_heads": 1, "head_dim": 16}, "lasttoken", STOCK_LAYERS),
    ],
)
def test_one_graph_gives_the_stock_models_vectors(tmp_path, replays, model_type, settings, mode, path):
    pooling = Pooling(32, mode)
    after = [Dense(pooling.get_embedding_dimension(), 12), Normalize()]
    folder = save_tiny_embedder(tmp_path, model_type, pooling=pooling, after=after, **SMALL | settings)
    engine = load(folder)
    replays.clear()
    assert_stock(engine, folder)
    assert (rung_of(engine), len(replays)) == (path, 1)


def test_one_graph_gives_the_stock_rerankers_scores(tmp_path, replays):
    save_tiny_transformer(tmp_path, "bert", auto=AutoModelForSequenceClassification, num_labels=1, **SMALL)
    engine = load(tmp_path, engine=rerank)
    replays.clear()
    found = engine.run(engine.prepare(RerankBody(query="a", documents=TEXTS[:2]))).values
    expected = CrossEncoder(str(tmp_path), device="cpu").predict([("a", text) for text in TEXTS[:2]])
    assert (found, len(replays)) == (pytest.approx(expected, abs=TOLERANCE), 1)


def test_one_graph_gives_the_stock_classifiers_scores(tmp_path, replays):
    auto = AutoModelForSequenceClassification
    save_tiny_transformer(tmp_path, "xlm-roberta", auto=auto, num_labels=3, **SMALL)
    engine = load(tmp_path, engine=classify)
    replays.clear()
    labels = engine.run(engine.prepare(ClassifyBody.parse({"input": TEXTS}))).values
    inputs = AutoTokenizer.from_pretrained(tmp_path)(TEXTS, padding=True, return_tensors="pt")
    expected = auto.from_pretrained(tmp_path)(**inputs).logits.softmax(1).tolist()
    np.testing.assert_allclose([[label.score for label in row] for row in labels], expected, atol=TOLERANCE)
    assert len(replays) == 1


def test_each_route_and_each_prompt_left_out_gets_its_own_vectors_from_a_graph(tmp_path, replays):
    folder = save_tiny_embedder(
        tmp_path,
        pooling=Pooling(32, include_prompt=False),
        after=[Router.for_query_document([Dense(32, 8)], [Dense(32, 8)])],
        prompts={"prompts": {"query": "a b ", "document": "h "}},
        **SMALL,
    )
    engine, stock, texts = load(folder), stock_model(folder), TEXTS[:2]
    replays.clear()
    found = [vectors(engine, texts, prompt_name=name) for name in ("query", "document", None)]
    expected = [encode(texts) for encode in (stock.encode_query, stock.encode_document, stock.encode)]
    np.testing.assert_allclose(found, expected, atol=TOLERANCE)
    assert len(replays) == 3


def batch_of(items, tokens):
    """A text has two tokens more than it has words, and only the first is long."""
    return ["a " * (tokens - 3 * items + 1), *"bcd"[: items - 1]]


def test_every_batch_within_the_budget_is_one_replay(engine, replays):
    shapes = [(items, tokens) for items in range(1, ITEMS + 1) for tokens in range(3 * items, TOKENS + 1)]
    for shape in shapes:
        vectors(engine, batch_of(*shape))
    assert len(replays) == len(shapes)


def test_every_audits_probe_rides_in_the_graph_of_a_full_batch(engine, replays, monkeypatch):
    audit_every_batch(monkeypatch.setattr)
    before = engine.info.ladder.audits["passed"]
    for _ in range(5):  # the probes take turns
        vectors(engine, batch_of(ITEMS, TOKENS))
    assert len(replays) == engine.info.ladder.audits["passed"] - before == 5


def test_a_text_gets_the_same_bits_after_another_batch(engine):
    first = vectors(engine, TEXTS)
    vectors(engine, batch_of(ITEMS, TOKENS))
    assert np.array_equal(vectors(engine, TEXTS), first)


def test_a_batch_that_no_graph_holds_runs_eagerly(engine, embedder, replays):
    assert_stock(engine, embedder, ["a b " * TINY_LIMIT] * 2)
    assert not replays


def test_no_cuda_graphs_keeps_the_kernels(embedder, replays):
    engine = load(embedder, no_cuda_graphs=True)
    assert_stock(engine, embedder)
    assert (rung_of(engine), replays) == (OUR_LAYERS, [])


def test_out_of_memory_in_the_warm_up_costs_only_its_graph(embedder, replays, monkeypatch, caplog):
    failures, call = [torch.OutOfMemoryError()], OurLayers.__call__

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return call(*arguments)

    monkeypatch.setattr(OurLayers, "__call__", fail_once)
    engine = load(embedder)
    replays.clear()
    assert_stock(engine, embedder)
    assert (rung_of(engine), len(replays)) == (OUR_LAYERS, 1)
    assert "--max-batch-tokens" in caplog.text


def test_a_wrong_kernel_is_caught_at_load(embedder, attention_sign, caplog):
    attention_sign.fill_(-1)
    with caplog.at_level(logging.WARNING):
        engine = load(embedder)
    assert (rung_of(engine), caplog.text.count("differ from")) == (PADDED, 2)


def test_a_graph_that_goes_wrong_is_caught_by_an_audit(embedder, attention_sign, graphs, monkeypatch):
    engine = load(embedder)
    assert graphs
    attention_sign.fill_(-1)
    audit_every_batch(monkeypatch.setattr)
    assert_stock(engine, embedder)
    gc.collect()
    assert (rung_of(engine), len(graphs)) == (PADDED, 0)


def test_an_overflow_replaces_the_graphs_with_wider_ones(embedder, tmp_path, graphs, replays, monkeypatch):
    dtypes = [torch.float16, torch.bfloat16 if HAS_GPU else torch.float32]
    for module in (precision, rungs):
        monkeypatch.setattr(
            module, "encoder_dtypes", lambda asked, _: [getattr(torch, asked)] if asked else dtypes
        )
    model = stock_model(embedder)
    rare = model.tokenizer.convert_tokens_to_ids("h")  # in no probe
    model.transformers_model.embeddings.word_embeddings.weight.data[rare, 0] = 100_000
    model.save(str(tmp_path), create_model_card=False)
    engine = load(tmp_path, dtype=None)
    narrow = weakref.WeakSet(graphs)
    count = len(narrow)
    np.testing.assert_allclose(vectors(engine, TEXTS), model.encode(TEXTS), atol=0.15)
    assert engine.info.ladder.rung == f"{OUR_LAYERS}, {dtype_name(dtypes[1])}"
    assert len(graphs) == count > len(narrow) == 0


def test_a_reloaded_encoder_has_its_graphs_again(embedder, replays):
    first = load(embedder, reload_cache_bytes=2**30)
    path = first.info.ladder.path
    first.close()
    engine = load(embedder, reload_cache_bytes=2**30)
    replays.clear()
    assert_stock(engine, embedder)
    assert engine.info.ladder.path is path
    assert replays
