"""text-embeddings-inference's routes and Cohere's /v2/rerank, through their own clients."""

import socket

import httpx
import numpy as np
import pytest

from busload.producers.gateway.tei.tokens import MAX_TOKENIZE_TEXT_BYTES
from busload.wire.limits import MAX_ITEMS, MAX_REQUEST_BYTES
from tests.support.cheap import sigmoid, vector_of
from tests.support.gateway import KEY, cohere_client, conform, hub_client, start_gateway
from tests.support.tenants import Caller, new_key
from tests.support.waiting import wait_until

TEI_PATHS = {"/", "/embed", "/similarity", "/rerank", "/predict", "/tokenize", "/info"}
QUERY, TEXTS = "hot tea", ["a bus", "hot tea now", "tea"]
RANKED = [(1, 2.0), (2, 1.0), (0, 0.0)]  # with their logits
LONG = "word " * 600


@pytest.fixture(scope="module")
def gateway(shared_stack):
    options = {"wait": False, "env": {"CHEAP_TOKENIZER": "1"}}
    workers = [
        shared_stack.cheap("embed", "embedder", **options),
        shared_stack.cheap("classify", "org/labeller", **options),
        shared_stack.cheap("rerank", "ranker", wait=False, max_queued_items=4),
    ]
    gateway = start_gateway(shared_stack, key=KEY)
    for worker in workers:
        shared_stack.ready(worker)
    return gateway


@pytest.fixture(scope="module")
def document(gateway):
    return gateway.http.get("/openapi.json").json()


def post(gateway, path, **body):
    reply = gateway.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def failure(reply):
    assert reply.json().keys() == {"error", "error_type"}
    return reply.status_code, reply.json()["error_type"]


def unit(text, dimensions=8):
    vector = vector_of(text, dimensions)
    return vector / np.linalg.norm(vector)


def labels(predictions):
    return [prediction["label"] for prediction in predictions]


def test_one_hub_client_embeds_compares_and_classifies_at_the_root(gateway):
    client = hub_client(gateway.url)
    assert np.allclose(client.feature_extraction(TEXTS), [unit(text) for text in TEXTS])
    options = {"normalize": False, "dimensions": 3, "truncate": True, "truncation_direction": "left"}
    assert np.array_equal(client.feature_extraction("tea", **options), [vector_of("tea", 3)])
    assert client.sentence_similarity("tea", TEXTS) == pytest.approx([unit("tea") @ unit(t) for t in TEXTS])
    assert [each.label for each in client.text_classification("a long bus")] == ["long", "bus", "a"]
    assert [each.label for each in client.text_classification("a long bus", top_k=1)] == ["long"]


def test_the_inference_apis_options_are_passed_over(gateway):
    assert np.allclose(post(gateway, "/", inputs=["tea"], options={"wait_for_model": True}), [unit("tea")])


@pytest.mark.slow  # for its import
def test_llamaindex_embeds(gateway):
    from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference

    embedder = TextEmbeddingsInference("embedder", base_url=gateway.url, auth_token=KEY)
    assert np.allclose(embedder.get_text_embedding_batch(TEXTS), [unit(text) for text in TEXTS])
    assert np.allclose(embedder.get_query_embedding(LONG), unit(LONG.strip()))


def test_coheres_client_gets_scores_from_0_to_1_and_its_own_errors(gateway):
    from cohere import BadRequestError, NotFoundError, UnauthorizedError

    body = {"model": "ranker", "query": QUERY, "documents": TEXTS}
    reply = cohere_client(gateway.url).rerank(**body, top_n=2, max_tokens_per_doc=4096, priority=500)
    assert [(one.index, one.relevance_score) for one in reply.results] == [(1, sigmoid(2)), (2, sigmoid(1))]
    assert (reply.meta.billed_units.search_units, reply.meta.tokens.input_tokens) == (1, 6)
    for error, key, change, words in [
        (UnauthorizedError, "wrong", {}, "key"),
        (NotFoundError, KEY, {"model": "rerank-v3.5"}, "'ranker'"),
        (BadRequestError, KEY, {"documents": ["a"] * (MAX_ITEMS + 1)}, "2,048"),
        (BadRequestError, KEY, {"priority": 1000}, "priority"),
        (BadRequestError, KEY, {"relevant_spans": {}}, "relevant_spans is not supported"),
    ]:
        with pytest.raises(error) as raised:
            cohere_client(gateway.url, key).rerank(**body | change)
        assert raised.value.body.keys() == {"message"} and words in raised.value.body["message"]


def test_v1_rerank_keeps_the_models_scores_unless_asked(gateway):
    def best(**options):
        return post(gateway, "/v1/rerank", query=QUERY, documents=TEXTS, **options)["results"][0]

    assert (best()["relevance_score"], best(activation="sigmoid")["relevance_score"]) == (2, sigmoid(2))


@pytest.mark.parametrize("path", ["/rerank", "/"])
def test_rerank_gives_0_to_1_or_logits_best_first(gateway, path):
    assert post(gateway, path, query=QUERY, texts=TEXTS, truncation_direction="Right") == [
        {"index": index, "score": sigmoid(logit)} for index, logit in RANKED
    ]
    assert post(gateway, path, query=QUERY, texts=TEXTS, raw_scores=True, return_text=True) == [
        {"index": index, "score": logit, "text": TEXTS[index]} for index, logit in RANKED
    ]


def test_predict_reads_two_strings_as_a_pair_and_only_lists_as_a_batch(gateway):
    assert post(gateway, "/predict", inputs="a bus") == [
        {"label": "bus", "score": 3},
        {"label": "a", "score": 1},
    ]
    assert labels(post(gateway, "/predict", inputs=["a", "bus"])) == ["bus", "a"]
    assert [labels(one) for one in post(gateway, "/predict", inputs=[["a"], ["a", "bus"]])] == [
        ["a"],
        ["bus", "a"],
    ]
    assert [labels(one) for one in post(gateway, "/predict", inputs=["a", "bus"], parameters={})] == [
        ["a"],
        ["bus"],
    ]


def test_a_model_is_named_in_the_url_or_the_body_and_decides_what_the_root_does(gateway):
    assert np.allclose(post(gateway, "/", inputs="bus"), [unit("bus")])
    assert labels(post(gateway, "/?model=org/labeller", inputs="bus", model="embedder")) == ["bus"]
    assert labels(post(gateway, "/", inputs="bus", model="org/labeller")) == ["bus"]
    assert np.allclose(post(gateway, "/?model=embedder", inputs="bus", parameters={}), [unit("bus")])


def test_tokenize_counts_bytes_and_includes_the_prompt(gateway):
    def token(number, text, start, stop):
        return {"id": number, "text": text, "special": start is None, "start": start, "stop": stop}

    opening = token(0, "[CLS]", None, None)
    assert post(gateway, "/tokenize", inputs=["thé bus", ""]) == [
        [opening, token(1, "thé", 0, 4), token(2, "bus", 5, 8)],
        [opening],
    ]
    (prompted,) = post(gateway, "/tokenize", inputs="bus", prompt_name="query", add_special_tokens=False)
    assert [each["text"] for each in prompted] == ["search", "for:", "bus"]
    (many,) = post(gateway, "/tokenize", inputs="bus " * 5000)
    assert (len(many), many[-1]) == (5001, token(2, "bus", 19_996, 19_999))


def test_info_describes_the_default_embedder_or_the_named_model(gateway, document):
    default, named = gateway.http.get("/info"), gateway.http.get("/info?model=ranker")
    assert (default.json()["model_id"], default.json()["max_input_length"]) == ("embedder", 512)
    assert [list(reply.json()["model_type"]) for reply in (default, named)] == [["embedding"], ["reranker"]]
    conform(document, "GET /info", named)


@pytest.mark.parametrize(
    ("path", "body", "expected", "words"),
    [
        ("/embed", {"inputs": []}, (400, "Empty"), "inputs"),
        ("/embed", {"inputs": ["a", ""]}, (400, "Empty"), "inputs[1]"),
        ("/embed", {"inputs": LONG, "truncate": False}, (422, "Validation"), "512"),
        ("/embed", {"inputs": ["a"] * (MAX_ITEMS + 1)}, (413, "Validation"), "inputs"),
        ("/embed", {"inputs": [[1, 2]]}, (422, "Validation"), "token ids"),
        ("/embed", {"inputs": "a", "colour": 1}, (422, "Validation"), "colour is not supported"),
        (
            "/embed",
            {"inputs": "a", "truncation_direction": "up"},
            (422, "Validation"),
            "truncation_direction",
        ),
        ("/embed", {"inputs": "!raise"}, (424, "Backend"), "inputs[0]"),
        ("/embed?model=ranker", {"inputs": "a"}, (424, "Backend"), "'embedder'"),
        ("/", [], (422, "Validation"), "object"),
        ("/", {"inputs": {"source_sentence": "a", "sentences": [""]}}, (400, "Empty"), "sentences[0]"),
        ("/rerank", {"query": "a", "texts": []}, (400, "Empty"), "texts"),
        ("/predict", {"inputs": ["a", "b", "c"]}, (422, "Validation"), "inputs"),
        ("/tokenize?model=ranker", {"inputs": "a"}, (422, "Tokenizer"), "ranker"),
        ("/tokenize", {"inputs": ["a" * MAX_TOKENIZE_TEXT_BYTES] * 5}, (413, "Validation"), "a call"),
        ("/tokenize", {"inputs": ["a", "é" * MAX_TOKENIZE_TEXT_BYTES]}, (413, "Validation"), "inputs[1]"),
    ],
)
def test_an_error_has_teis_status_and_form_and_names_the_callers_field(
    gateway, document, path, body, expected, words
):
    reply = gateway.http.post(path, json=body)
    assert failure(reply) == expected and words in reply.json()["error"]
    conform(document, f"POST {path.partition('?')[0]}", reply)


def test_the_guards_refusals_have_teis_form_on_each_of_its_routes(gateway, document):
    tag = ["text-embeddings-inference"]
    assert {
        path for path, methods in document["paths"].items() if next(iter(methods.values())).get("tags") == tag
    } == TEI_PATHS
    with httpx.Client(base_url=gateway.url, trust_env=False) as stranger:
        assert {failure(stranger.post(path)) for path in TEI_PATHS} == {(401, "Validation")}
    assert failure(gateway.http.post("/info")) == (405, "Validation")
    for header, status in [(f"content-length: {MAX_REQUEST_BYTES + 1}\r\n", 413), ("a: b\r\n" * 300, 431)]:
        with socket.create_connection(("127.0.0.1", gateway.port), timeout=30) as caller:
            head = f"POST /embed?model=a HTTP/1.1\r\nconnection: close\r\nauthorization: Bearer {KEY}\r\n"
            caller.sendall(f"{head}{header}\r\n".encode())
            answer = caller.makefile("rb").read()
        assert answer.startswith(b"HTTP/1.1 %d" % status) and answer.endswith(b'"error_type":"Validation"}')


def test_a_full_queue_is_a_429_to_tei_and_a_503_to_cohere(gateway, shared_stack):
    body = {"query": "a", "documents": ["!gate full"] * 4}
    location = gateway.http.post("/v1/requests", json={"kind": "rerank", "body": body}).headers["location"]
    try:
        tei = gateway.http.post("/rerank", json={"query": "a", "texts": ["b"]})
        cohere = gateway.http.post("/v2/rerank", json=body)
    finally:
        shared_stack.open_gate("full")
        wait_until(lambda: gateway.http.get(location).json()["status"] == "succeeded")
    assert failure(tei) == (429, "Overloaded") and tei.headers["retry-after"]
    assert (cohere.status_code, list(cohere.json())) == (503, ["message"])


def test_a_tenant_reaches_only_its_own_models(gateway, shared_stack):
    caller = Caller(gateway, new_key(shared_stack, "support", models=["org/labeller"]))
    assert caller.http.get("/info").json()["model_id"] == "org/labeller"
    assert labels(post(caller, "/", inputs="bus")) == ["bus"]
    for path in ("/embed", "/tokenize?model=embedder"):
        assert failure(caller.http.post(path, json={"inputs": "bus"})) == (424, "Backend")


@pytest.mark.parametrize("path", [*sorted(TEI_PATHS - {"/info"}), "/v2/rerank"])
def test_each_example_in_the_openapi_document_runs_and_is_answered_as_described(gateway, document, path):
    name = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    (example,) = document["components"]["schemas"][name.rpartition("/")[2]]["examples"]
    reply = gateway.http.post(path, json=example)
    assert reply.status_code == 200
    conform(document, f"POST {path}", reply)
