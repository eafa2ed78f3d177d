import functools

import pytest
from sentence_transformers import CrossEncoder
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from busload.errors import InvalidRequest, ModelLoadError
from busload.kinds.rerank import RerankBody
from busload.workers.engines.encoder import rerank
from tests.support.cheap import sigmoid
from tests.support.encoders import (
    OUR_LAYERS,
    OUR_LINEARS,
    STOCK_LAYERS,
    TINY_TEXTS,
    load,
    passages,
    save_tiny_transformer,
    shared,
)

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How do I check that a condition holds?"
DOCUMENTS = [*passages(5), "Tea", "assert " * 600]


def scores(engine, query, documents):
    return engine.run(engine.prepare(RerankBody(query=query, documents=documents))).values


def predict(model, query, documents):
    pairs = [(query, document) for document in documents]
    return CrossEncoder(str(model), device="cpu").predict(pairs, batch_size=1).tolist()


@functools.cache
def expected():
    return predict(MODEL, QUERY, DOCUMENTS)


def save_tiny_reranker(folder, model_type, **settings):
    auto = AutoModelForSequenceClassification
    return save_tiny_transformer(folder, model_type, auto=auto, **{"num_labels": 1, **settings})


@pytest.fixture
def engine():
    return shared(MODEL, engine=rerank)


@pytest.mark.parametrize(
    ("options", "description", "tolerance"),
    [
        ({}, f"{OUR_LAYERS}, float32, cpu", 1e-4),
        ({"path": STOCK_LAYERS}, f"{STOCK_LAYERS}, float32, cpu", 1e-4),
        ({"dtype": "int8"}, f"{OUR_LAYERS}, int8, cpu", 0.2),
    ],
)
def test_scores_equal_the_cross_encoders(options, description, tolerance):
    engine = shared(MODEL, engine=rerank, **options)
    found = scores(engine, QUERY, DOCUMENTS)
    assert engine.info.current_description() == description
    assert {type(score) for score in found} == {float}
    assert found == pytest.approx(expected(), abs=tolerance)


def test_a_reranker_whose_head_comes_before_its_layers_loads_in_half_precision(tmp_path):
    save_tiny_reranker(tmp_path, "xlm-roberta")
    engine = load(tmp_path, engine=rerank, dtype="float16")
    assert engine.info.ladder.rung == f"{OUR_LAYERS}, float16"
    assert scores(engine, "a", ["b c", "d"]) == pytest.approx(predict(tmp_path, "a", ["b c", "d"]), abs=0.01)


@pytest.mark.parametrize(
    ("model_type", "settings", "path"),
    [
        ("xlm-roberta", {}, OUR_LAYERS),
        ("albert", {}, STOCK_LAYERS),
        ("distilbert", {"hidden_dim": 64}, OUR_LAYERS),
        ("modernbert", {"classifier_pooling": "cls"}, STOCK_LAYERS),
        ("modernbert", {"classifier_pooling": "mean"}, OUR_LINEARS),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 8}, OUR_LINEARS),
    ],
)
def test_other_classifiers_keep_their_own_head_and_activation(tmp_path, model_type, settings, path):
    folder = save_tiny_reranker(tmp_path, model_type, **settings)
    engine = load(folder, engine=rerank)
    assert engine.info.description == f"{path}, float32, cpu"
    assert scores(engine, "a b", TINY_TEXTS) == pytest.approx(predict(folder, "a b", TINY_TEXTS), abs=1e-4)


def test_an_empty_or_overlong_document_fails_alone(engine):
    body = RerankBody(query="tea", documents=["pot", "", "word " * 600], truncate=False)
    fine, empty, long = engine.prepare(body)
    assert (fine.tokens, empty.code, long.code) == (5, "empty_input", "input_too_long")
    assert "604 tokens and the model takes 512" in long.message


def test_a_huge_query_and_document_are_both_cut(engine):
    (pair,) = engine.prepare(RerankBody(query="tea " * 50_000, documents=["pot " * 50_000]))
    assert (pair.tokens, pair.truncated) == (512, True)


def test_an_empty_query_fails_the_request(engine):
    with pytest.raises(InvalidRequest, match="query is empty"):
        engine.prepare(RerankBody(query="", documents=["pot"]))


def test_a_pairs_identity_includes_its_query(engine):
    (first, again), (other, _) = (engine.prepare(RerankBody(query=q, documents=["c", "c"])) for q in "ab")
    assert first.identity == again.identity != other.identity


def test_a_model_with_no_trained_classifier_is_refused(tmp_path):
    with pytest.raises(ModelLoadError, match="--embed"):
        load(save_tiny_transformer(tmp_path, "bert"), engine=rerank)


def test_a_model_with_several_labels_is_refused(tmp_path):
    with pytest.raises(ModelLoadError, match="3 scores a pair"):
        load(save_tiny_reranker(tmp_path, "bert", num_labels=3), engine=rerank)


def test_one_batch_gives_each_request_its_own_activation_and_never_a_sigmoid_twice(tmp_path):
    folder = save_tiny_reranker(tmp_path, "bert")  # with no activation named, a model's own is the sigmoid
    engine = load(folder, engine=rerank)
    bodies = [RerankBody(query="a", documents=["b c"], activation=name) for name in (None, "sigmoid", "none")]
    items = [engine.prepare(body)[0] for body in bodies]
    own, squashed, logit = engine.run(items).values
    assert len({item.identity for item in items}) == 3
    assert [own, squashed, sigmoid(logit)] == pytest.approx(predict(folder, "a", ["b c"]) * 3, abs=1e-5)


@pytest.mark.parametrize("tail", [" and more", " and more" * 20_000])
def test_max_tokens_per_doc_keeps_each_documents_first_tokens(engine, tail):
    def prepare(*documents, **fields):
        return engine.prepare(RerankBody(query="tea", documents=list(documents), **fields))

    cut, whole = prepare("A kettle boils" + tail, "A tea pot", max_tokens_per_doc=3)
    assert cut.payload.text.ids == prepare("A kettle boil")[0].payload.text.ids  # it loses "##s"
    assert (cut.truncated, whole.truncated, whole.tokens) == (True, False, 7)


def test_a_text_cut_from_the_left_has_the_tokens_that_transformers_gives_it(engine):
    document = " ".join(map(str, range(5000)))
    left, right = (
        engine.prepare(RerankBody(query="tea", documents=[document], truncation_direction=side))[0]
        for side in ("left", "right")
    )
    for item, side in ((left, "left"), (right, "right")):
        stock = AutoTokenizer.from_pretrained(MODEL, truncation_side=side)
        assert list(item.payload.text.ids) == stock("tea", document, truncation=True)["input_ids"]
