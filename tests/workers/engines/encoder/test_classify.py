import functools

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from busload.errors import ModelLoadError
from busload.kinds.classify import Classify, ClassifyBody
from busload.workers.engines.encoder import classify
from tests.support.encoders import OUR_LAYERS, STOCK_LAYERS, TINY_TEXTS, load, passages, save_tiny_transformer

INPUT = [
    *passages(2),
    "Lovely tea",
    {"text": "Was it good?", "text_pair": "Dreadful."},
    "so very dull " * 200,
]
TINY_INPUT = [*TINY_TEXTS, *({"text": "a b", "text_pair": text} for text in TINY_TEXTS)]
QWEN = {"num_key_value_heads": 2, "head_dim": 8}


def assert_scores_equal(engine, items, expected, tolerance=1e-4):
    values = engine.run(engine.prepare(ClassifyBody(input=items))).values
    for labels, theirs in zip(values, expected, strict=True):
        assert {label.label: label.score for label in labels} == pytest.approx(theirs, abs=tolerance)


def pipelines_scores(model, items):
    stock = pipeline("text-classification", str(model), device="cpu", top_k=None, truncation=True)
    return [{entry["label"]: entry["score"] for entry in labels} for labels in stock(items)]


@functools.cache
def expected():
    return pipelines_scores(Classify.default_model, INPUT)


def save_tiny_classifier(folder, model_type, **settings):
    return save_tiny_transformer(folder, model_type, auto=AutoModelForSequenceClassification, **settings)


@pytest.mark.parametrize("path", [OUR_LAYERS, STOCK_LAYERS])
def test_texts_and_pairs_in_one_batch_get_the_pipelines_scores(path):
    engine = load(Classify.default_model, engine=classify, path=path)
    assert_scores_equal(engine, INPUT, expected())


@pytest.mark.parametrize(
    ("model_type", "head"),
    [
        ("bert", {"num_labels": 4, "problem_type": "multi_label_classification"}),
        ("xlm-roberta", {"num_labels": 3}),
        ("bert", {"num_labels": 1}),
        ("bert", {"num_labels": 2, "problem_type": "regression"}),
    ],
)
def test_each_type_of_head_gets_the_pipelines_scores(tmp_path, model_type, head):
    folder = save_tiny_classifier(tmp_path, model_type, **head)
    engine = load(folder, engine=classify)
    assert engine.info.description.startswith("packed")
    assert_scores_equal(engine, TINY_INPUT, pipelines_scores(folder, TINY_INPUT))


def test_a_classifier_that_was_a_chat_model_ignores_its_template(tmp_path):
    folder = save_tiny_classifier(tmp_path, "qwen3", num_labels=3, **QWEN)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = "{% for message in messages %}h h {{ message.content }} g{% endfor %}"
    tokenizer.save_pretrained(folder)
    assert_scores_equal(load(folder, engine=classify), TINY_INPUT, pipelines_scores(folder, TINY_INPUT))


def test_a_model_with_no_trained_classifier_is_refused(tmp_path):
    with pytest.raises(ModelLoadError, match="no trained classifier"):
        load(save_tiny_transformer(tmp_path, "bert"), engine=classify)


def test_a_language_model_is_refused():
    with pytest.raises(ModelLoadError, match="not a sequence classifier"):
        load("HuggingFaceTB/SmolLM2-135M-Instruct", engine=classify)


@pytest.mark.slow
def test_int8_scores_stay_near_the_pipelines():
    engine = load(Classify.default_model, engine=classify, dtype="int8")
    assert engine.info.description == f"{OUR_LAYERS}, int8, cpu"
    assert_scores_equal(engine, INPUT, expected(), tolerance=0.05)
