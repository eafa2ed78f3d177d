"""A text past a remote model's limit, on servers that each treat it in their own way."""

from contextlib import closing, contextmanager

import numpy as np
import pytest

from busload.errors import ItemError
from busload.kinds.embed import EmbedBody
from busload.workers.engines.protocol import EngineOptions
from busload.workers.engines.remote.embed import RemoteEmbedder
from tests.support.fake_backend import FakeBackend, usual, vector_of

LIMIT = 100  # words
LONG, FITTING = " ".join(["word"] * (LIMIT + 1)), " ".join(["word"] * (LIMIT - 1))


def cut(text):
    return " ".join(text.split()[:LIMIT])


def is_too_long(texts):
    return any(len(text.split()) > LIMIT for text in texts)


def proxy(call):
    """It cuts in silence, and has only OpenAI's route."""
    if call.path != "/v1/embeddings":
        return call.reply(404, {})
    call.body["input"] = list(map(cut, call.body["input"]))
    return usual(call)


def vllm(call):
    if is_too_long(call.body["input"]) and call.body.get("truncate_prompt_tokens") != -1:
        return call.reply(
            400, {"error": {"message": f"This model's maximum context length is {LIMIT} tokens"}}
        )
    return proxy(call)


def openai(call):
    return call.reply(400, {}) if "truncate_prompt_tokens" in call.body else vllm(call)


def tei(call):
    if call.path != "/embed":
        return proxy(call)
    texts = call.body["inputs"]
    if is_too_long(texts) and call.body.get("truncate") is False:
        return call.reply(422, {"error": f"`inputs` must have less than {LIMIT} tokens"})
    tokens = {"x-compute-tokens": sum(len(cut(text).split()) for text in texts)}
    return call.reply(200, [vector_of(cut(text)).tolist() for text in texts], tokens)


def ollama(call):
    if call.path != "/api/embed":
        return proxy(call)
    texts = call.body["input"]
    if is_too_long(texts) and call.body.get("truncate") is False:
        return call.reply(400, {"error": "the input length exceeds the context length"})
    tokens = sum(len(cut(text).split()) for text in texts)
    vectors = [vector_of(cut(text)).tolist() for text in texts]
    return call.reply(200, {"embeddings": vectors, "prompt_eval_count": tokens})


def uncounting(call):
    """It cuts in silence, and its count of tokens means nothing."""
    data = [{"embedding": vector_of(cut(text)).tolist()} for text in call.body.get("input", ())]
    call.reply(200 if call.path == "/v1/embeddings" else 404, {"data": data, "usage": {"prompt_tokens": 1}})


@contextmanager
def served(server, **options):
    with FakeBackend() as backend:
        backend.otherwise = server
        with closing(RemoteEmbedder(EngineOptions("theirs", backend_url=backend.url, **options))) as engine:
            yield engine


def outcome(engine, text, **fields):
    """Its error's code, or else its vector and whether it was cut."""
    (item,) = engine.prepare(EmbedBody(input=[text], **fields))
    try:
        (value,) = engine.run([item]).values
    except ItemError as error:
        value = error
    return value.code if isinstance(value, ItemError) else (value.tolist(), item.truncated)


@pytest.mark.parametrize("server", [vllm, openai, tei, ollama, proxy, uncounting])
def test_a_long_text_fails_by_default(server):
    with served(server) as engine:
        assert outcome(engine, LONG) == "input_too_long"


@pytest.mark.parametrize("server", [vllm, openai, tei, ollama, proxy])
def test_texts_that_fit_get_their_vectors_and_the_servers_count(server):
    texts = ["cup", FITTING, "a mug"]
    with served(server) as engine:
        output = engine.run(engine.prepare(EmbedBody(input=texts)))
    np.testing.assert_array_equal(output.values, list(map(vector_of, texts)))
    assert sum(output.tokens) == LIMIT + 2


@pytest.mark.parametrize(
    ("server", "truncated"), [(vllm, False), (tei, False), (ollama, False), (proxy, None), (uncounting, None)]
)
def test_a_text_is_called_whole_only_if_the_server_would_have_refused_it(server, truncated):
    with served(server) as engine:
        assert outcome(engine, FITTING) == (vector_of(FITTING).tolist(), truncated)


@pytest.mark.parametrize("server", [vllm, tei, ollama, proxy, uncounting])
@pytest.mark.parametrize(("worker", "asked"), [(True, None), (False, True)])
def test_a_text_is_cut_if_the_request_or_else_the_worker_says_so(server, worker, asked):
    with served(server, truncate=worker) as engine:
        assert outcome(engine, LONG, truncate=asked) == (vector_of(cut(LONG)).tolist(), None)


def test_a_request_may_overrule_a_worker_that_cuts():
    with served(ollama, truncate=True) as engine:
        assert outcome(engine, LONG, truncate=False) == "input_too_long"
