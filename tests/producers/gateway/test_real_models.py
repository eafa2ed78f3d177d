"""The gateway before real models, through the clients that people use."""

import base64

import numpy as np
import openai
import pytest
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

from busload.kinds import DEFAULT_MODELS
from busload.kinds.classify import Classify
from tests.support.gateway import KEY, cohere_client, error_of, hub_client, start_gateway

pytestmark = pytest.mark.slow

EMBEDDER, WRITER, RANKER = (DEFAULT_MODELS[kind] for kind in ("embed", "generate", "rerank"))
LABELLER = Classify.default_model
TEXTS = ["A kettle boils water.", "A spoon stirs tea.", "Berlin is the capital of Germany."]
QUESTION = "Name three fruits, each with its emoji."


@pytest.fixture(scope="module")
def gateway(shared_stack):
    options = {"device": "cpu", "threads": 1, "wait": False}
    workers = [
        shared_stack.worker(embed=EMBEDDER, dtype="bfloat16", **options),
        shared_stack.worker(generate=WRITER, dtype="float32", **options),
        shared_stack.worker(rerank=RANKER, dtype="float32", **options),
        shared_stack.worker(classify=LABELLER, dtype="float32", **options),
    ]
    gateway = start_gateway(shared_stack, key=KEY)
    for worker in workers:
        shared_stack.ready(worker)
    return gateway


def chat(gateway, content=QUESTION, **options):
    messages = [{"role": "user", "content": content}]
    options = {"temperature": 0, "max_completion_tokens": 12, **options}
    return gateway.openai.chat.completions.create(model=WRITER, messages=messages, **options)


def test_base64_from_a_bfloat16_model_is_float32_and_equals_the_floats(gateway):
    floats, packed = (
        gateway.http.post("/v1/embeddings", json={"input": TEXTS[0], "encoding_format": form}).json()
        for form in ("float", "base64")
    )
    vector = np.frombuffer(base64.b64decode(packed["data"][0]["embedding"]), "<f4")
    assert vector.shape == (384,)
    assert np.array_equal(vector, np.float32(floats["data"][0]["embedding"]))
    assert floats["usage"]["prompt_tokens"] == 8  # [CLS] a kettle boil ##s water . [SEP]


def test_3000_words_are_cut_to_the_models_limit_or_refused_with_that_limit(gateway):
    body = {"input": ["tea", "tea " * 3000]}
    assert gateway.http.post("/v1/embeddings", json=body | {"truncate": True}).json()["data"][1]["truncated"]
    error = error_of(gateway.http.post("/v1/embeddings", json=body), 400)
    assert error["param"] == "input[1]"
    assert "the model takes 256" in error["message"]


def test_rerank_scores_equal_the_cross_encoders(gateway):
    from sentence_transformers import CrossEncoder

    query = "What boils water?"
    expected = CrossEncoder(RANKER, device="cpu").rank(query, TEXTS)
    results = gateway.http.post("/v1/rerank", json={"query": query, "documents": TEXTS}).json()["results"]
    assert [entry["index"] for entry in results] == [entry["corpus_id"] for entry in expected]
    scores = [float(entry["score"]) for entry in expected]
    assert [entry["relevance_score"] for entry in results] == pytest.approx(scores, abs=1e-4)


def test_a_streamed_chat_equals_the_unstreamed_one_and_finds_its_prompt_cached(gateway):
    whole = chat(gateway, logprobs=True, top_logprobs=2)
    *chunks, last = chat(gateway, stream=True, stream_options={"include_usage": True})
    (choice,) = whole.choices
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content != ""
    assert all(token.logprob == token.top_logprobs[0].logprob for token in choice.logprobs.content)
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert 0 < last.usage.prompt_tokens_details.cached_tokens < last.usage.prompt_tokens
    assert last.system_fingerprint == whole.system_fingerprint


def test_a_prompt_that_could_never_fit_is_a_400_even_when_streamed(gateway):
    with pytest.raises(openai.BadRequestError, match="8192"):
        chat(gateway, "tea " * 9000, stream=True)


def test_langchain_embeds_and_chats(gateway):
    connection = {"base_url": f"{gateway.url}/v1", "api_key": KEY, "max_retries": 0}
    embeddings = OpenAIEmbeddings(model=EMBEDDER, check_embedding_ctx_length=False, **connection)
    likeness = np.dot(embeddings.embed_documents(TEXTS), embeddings.embed_query("a city in Europe"))
    assert likeness.argmax() == 2

    model = ChatOpenAI(model=WRITER, temperature=0, max_tokens=6, **connection)
    answer = model.invoke(QUESTION)
    assert answer.usage_metadata["output_tokens"] == 6
    assert "".join(chunk.content for chunk in model.stream(QUESTION)) == answer.content


def test_teis_and_coheres_clients_get_the_answers_of_sentence_transformers(gateway):
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from torch import nn

    hub, embedder = hub_client(gateway.url), SentenceTransformer(EMBEDDER, device="cpu")
    vectors = embedder.encode(TEXTS)
    assert np.sum(hub.feature_extraction(TEXTS) * vectors, axis=1).min() > 0.999
    assert hub.sentence_similarity(TEXTS[0], TEXTS) == pytest.approx(vectors @ vectors[0], abs=0.02)

    query = "What boils water?"
    pairs = [(query, text) for text in TEXTS]
    scores = CrossEncoder(RANKER, device="cpu").predict(pairs, activation_fn=nn.Sigmoid())
    expected = pytest.approx(dict(enumerate(scores.tolist())), rel=1e-3)
    cohere = cohere_client(gateway.url).rerank(model=RANKER, query=query, documents=TEXTS)
    assert {one.index: one.relevance_score for one in cohere.results} == expected
    tei = gateway.http.post("/rerank", json={"query": query, "texts": TEXTS}).json()
    assert {one["index"]: one["score"] for one in tei} == expected

    likely = {one.label: one.score for one in hub.text_classification(TEXTS[0])}
    raw = gateway.http.post("/predict", json={"inputs": TEXTS[0], "raw_scores": True}).json()
    odds = np.exp(raw[0]["score"] - raw[1]["score"])
    assert likely[raw[0]["label"]] == pytest.approx(odds / (1 + odds), abs=1e-4)

    (tokens,) = gateway.http.post("/tokenize", json={"inputs": "Thé boils"}).json()
    assert [token["id"] for token in tokens] == embedder.tokenizer("Thé boils")["input_ids"]
    assert [token["text"] for token in tokens] == ["[CLS]", "Thé", "boil", "s", "[SEP]"]
    info, named = (gateway.http.get("/info", params={"model": name}).json() for name in ("", LABELLER))
    assert (info["model_dtype"], info["model_type"]) == ("bfloat16", {"embedding": {"pooling": "mean"}})
    assert named["model_type"]["classifier"]["label2id"] == {"NEGATIVE": 0, "POSITIVE": 1}
