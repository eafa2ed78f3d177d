"""Real encoder workers on tiny models: long texts by each way in, and the rules of TEI's routes."""

import json

import numpy as np
import openai
import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Normalize
from transformers import AutoModelForSequenceClassification

from busload import Client, ItemError
from tests.support.encoders import TINY_LIMIT, save_tiny_embedder, save_tiny_transformer, stock_model
from tests.support.gateway import error_of, start_gateway
from tests.support.stock import stock_celery
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

LONG = "a b " * TINY_LIMIT
ADVICE = r"--chunk-tokens.*truncate=true"
PROMPTS = {"prompts": {"query": "h g "}, "default_prompt_name": "query"}
both_kinds = pytest.mark.parametrize("kind", ["embed", "classify"])


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("embedder"), after=[Normalize()], prompts=PROMPTS)


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scorer")
    bare = save_tiny_transformer(
        folder / "bare", "bert", auto=AutoModelForSequenceClassification, num_labels=1
    )
    CrossEncoder(str(bare), device="cpu", **PROMPTS).save(str(folder / "model"), create_model_card=False)
    return folder / "model"


@pytest.fixture(scope="module")
def gateway(shared_stack, embedder, scorer):
    options = {"device": "cpu", "dtype": "float32", "threads": 1, "wait": False}
    workers = [
        shared_stack.worker(embed=embedder, name="strict", prompt="title=c d ", **options),
        shared_stack.worker(embed=embedder, name="cutting", truncate=True, **options),
        shared_stack.worker(classify=scorer, name="labels", **options),
        shared_stack.worker(rerank=scorer, name="ranks", **options),
    ]
    gateway = start_gateway(shared_stack)
    for worker in workers:
        shared_stack.ready(worker)
    return gateway


@pytest.fixture(scope="module")
def client(shared_stack, gateway):
    with Client(shared_stack.url) as client:
        yield client


def model_for(kind):
    return {"embed": "strict", "classify": "labels"}[kind]


def tei(gateway, route, **body):
    model = {"/rerank": "ranks", "/predict": "labels"}.get(route, "strict")
    return gateway.http.post(route, json=body, params={"model": model})


@both_kinds
def test_a_long_text_fails_in_python(client, kind):
    result = getattr(client, kind)(["a", LONG], model=model_for(kind)).result(timeout=60)
    with pytest.raises(ItemError, match=ADVICE):
        getattr(result, "vectors" if kind == "embed" else "labels")


@both_kinds
def test_a_long_text_is_cut_on_request(client, kind):
    result = getattr(client, kind)(LONG, model=model_for(kind), truncate=True).result(timeout=60)
    assert result.items[0].truncated


@both_kinds
def test_a_long_text_fails_from_stock_celery(shared_stack, gateway, kind):
    with stock_celery(shared_stack.url) as app:
        queue = f"busload.{kind}.{model_for(kind)}"
        result = app.send_task(f"busload.{kind}", kwargs={"input": ["a", LONG]}, queue=queue).get(timeout=60)
    assert result["items"][1]["error"]["code"] == "input_too_long"


def test_a_long_text_fails_in_openais_client(gateway):
    with pytest.raises(openai.BadRequestError, match=ADVICE):
        gateway.openai.embeddings.create(model="strict", input=LONG)


def test_a_long_text_fails_on_the_classify_route(gateway):
    reply = gateway.http.post("/v1/classify", json={"model": "labels", "input": LONG})
    assert error_of(reply, 400)["code"] == "input_too_long"


def test_a_long_text_fails_in_a_batch(gateway):
    api, url = gateway.openai, "/v1/embeddings"
    row = {"custom_id": "long", "method": "POST", "url": url, "body": {"model": "strict", "input": LONG}}
    file = api.files.create(file=("in.jsonl", json.dumps(row).encode()), purpose="batch")
    batch = api.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")
    errors = wait_until(lambda: api.batches.retrieve(batch.id).error_file_id, 120)
    assert "input_too_long" in api.files.content(errors).text


@pytest.mark.parametrize(("fields", "status"), [({}, 200), ({"truncate": False}, 400)])
def test_a_worker_with_truncate_cuts_unless_the_request_says_not_to(gateway, fields, status):
    reply = gateway.http.post("/v1/embeddings", json={"model": "cutting", "input": LONG, **fields})
    assert reply.status_code == status


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/embed", {"model": "strict", "inputs": LONG}),
        ("/similarity", {"model": "strict", "inputs": {"source_sentence": LONG, "sentences": [LONG]}}),
        ("/predict", {"model": "labels", "inputs": LONG}),
        ("/rerank", {"query": "a", "texts": [LONG]}),
        ("/v1/rerank", {"query": "a", "documents": [LONG]}),
        ("/v2/rerank", {"query": "a", "documents": [LONG]}),
    ],
)
def test_rerank_and_the_routes_of_tei_and_cohere_cut(gateway, route, body):
    assert gateway.http.post(route, json=body).status_code == 200


def test_a_prompt_from_the_workers_flag_applies(client, embedder):
    found = client.embed("a", model="strict", prompt_name="title").result(timeout=60).vectors
    np.testing.assert_allclose(found, stock_model(embedder).encode(["a"], prompt="c d "), atol=1e-4)


def test_tei_embeds_with_no_saved_default_prompt(gateway, embedder):
    expected = stock_model(embedder).encode(["a b"], prompt="")
    np.testing.assert_allclose(tei(gateway, "/embed", inputs="a b").json(), expected, atol=1e-4)


def test_tei_tokenizes_with_no_saved_default_prompt(gateway):
    (tokens,) = tei(gateway, "/tokenize", inputs="a b", add_special_tokens=False).json()
    assert [token["text"] for token in tokens] == ["a", "b"]


def test_teis_normalize_false_leaves_out_the_models_own_normalisation(gateway, embedder):
    stock = stock_model(embedder)
    del stock[-1]
    found = tei(gateway, "/embed", inputs="a b", normalize=False, prompt_name="query").json()
    np.testing.assert_allclose(found, stock.encode(["a b"]), atol=1e-4)


def logits(scorer, pairs):
    return CrossEncoder(str(scorer), device="cpu").predict(
        pairs, prompt="", activation_fn=torch.nn.Identity()
    )


@pytest.mark.parametrize(("query", "texts"), [("a", ["b c", ""]), ("", ["b c"])])
def test_tei_reranks_a_pair_with_one_empty_text(gateway, scorer, query, texts):
    ranks = tei(gateway, "/rerank", query=query, texts=texts, raw_scores=True).json()
    expected = dict(enumerate(logits(scorer, [(query, text) for text in texts])))
    assert {rank["index"]: rank["score"] for rank in ranks} == pytest.approx(expected, abs=1e-4)


def test_tei_classifies_a_pair_with_one_empty_text(gateway, scorer):
    (label,) = tei(gateway, "/predict", inputs=["a", ""], raw_scores=True).json()
    assert label["score"] == pytest.approx(logits(scorer, [("a", "")])[0], abs=1e-4)


def test_tei_refuses_a_pair_of_two_empty_texts(gateway):
    assert tei(gateway, "/rerank", query="", texts=["a", ""]).json()["error_type"] == "Empty"
