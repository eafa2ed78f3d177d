import logging
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from email.utils import formatdate

import numpy as np
import pytest

from busload.errors import ConfigurationError, InvalidRequest, ItemError, ModelLoadError, TransientError
from busload.kinds.embed import EmbedBody
from busload.workers.engines.protocol import BatchEngine, EngineOptions, Outage
from busload.workers.engines.remote import backend as connection
from busload.workers.engines.remote import silence
from busload.workers.engines.remote.embed import RemoteEmbedder
from tests.support.fake_backend import WIDTH, FakeBackend, cut, hold, status, usual, vector_of

KEY = "sk-not-for-logs"


@pytest.fixture
def backend():
    with FakeBackend() as fake:
        yield fake


@pytest.fixture
def engine(backend):
    with load(backend.url, backend_api_key=f"{KEY}\n", backend_concurrency=2) as loaded:
        backend.loaded()
        yield loaded


def load(url, **options):
    return closing(RemoteEmbedder(EngineOptions("their-model", backend_url=url, **options)))


def embed(engine, *texts, **fields):
    return engine.run(engine.prepare(EmbedBody(input=list(texts), **fields)))


def rows(*embeddings):
    return status(200, {"data": [{"index": index, "embedding": row} for index, row in enumerate(embeddings)]})


def test_a_batch_is_one_call_and_each_text_gets_its_own_vector(engine, backend):
    texts = ["kettle", "a long handled spoon", "fork"]
    output = embed(engine, *texts)
    assert isinstance(engine, BatchEngine)
    assert engine.info.dimensions == WIDTH
    np.testing.assert_array_equal(np.stack(output.values), [vector_of(text) for text in texts], strict=True)
    assert sum(output.tokens) == 6
    ((path, headers, body),) = backend.calls
    assert (path, headers["authorization"], body["model"]) == (
        "/v1/embeddings",
        f"Bearer {KEY}",
        "their-model",
    )


@pytest.mark.parametrize(
    ("suffix", "path"),
    [
        ("/", "/v1/embeddings"),
        ("/v1/", "/v1/embeddings"),
        ("/proxy", "/proxy/v1/embeddings"),
        ("/v1beta/openai?api-version=2", "/v1beta/openai/embeddings?api-version=2"),
    ],
)
def test_the_url_may_come_with_or_without_a_version(backend, suffix, path):
    with load(backend.url + suffix):
        assert backend.calls[0][0] == path


@pytest.mark.parametrize("url", ["", "127.0.0.1:{port}", "http://", "http://me:hunter2@127.0.0.1:{port}"])
def test_a_bad_url_is_refused_without_being_repeated(backend, url):
    with pytest.raises(ConfigurationError, match="--backend-url") as refusal:
        load(url.format(port=backend.server_port))
    assert "hunter2" not in refusal.value.message


def test_a_backend_without_base64_is_asked_for_floats(backend):
    backend.script.append(status(422))
    with load(backend.url) as engine:
        np.testing.assert_array_equal(embed(engine, "cup").values[0], vector_of("cup"), strict=True)
    assert backend.bodies[-1]["encoding_format"] == "float"


def test_loading_outlasts_a_backend_that_is_still_starting(backend):
    backend.script.extend([cut, status(503)])
    with load(backend.url) as engine:
        assert engine.info.dimensions == WIDTH


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        (status(401), "API_KEY"),
        (status(404), "serves this model"),
        (cut, "is up"),
        (rows(), "OpenAI's format"),
    ],
)
def test_loading_says_what_is_wrong_with_the_backend(backend, monkeypatch, reply, advice):
    monkeypatch.setattr(connection, "PROBE_ATTEMPTS", 2)
    backend.otherwise = reply
    with pytest.raises(ModelLoadError, match=advice):
        load(backend.url)


def test_an_empty_text_fails_alone(engine):
    slots = engine.prepare(EmbedBody(input=["kettle", "", "spoon"]))
    assert [getattr(slot, "code", None) for slot in slots] == [None, "empty_input", None]


@pytest.mark.parametrize("fields", [{"prompt_name": "query"}, {"truncate": False}, {"dimensions": WIDTH + 1}])
def test_what_a_backend_cannot_honour_is_refused_by_name(engine, fields):
    with pytest.raises(InvalidRequest) as refusal:
        embed(engine, "cup", **fields)
    assert [refusal.value.param] == list(fields)


def test_a_workers_prompt_goes_before_each_text(backend):
    with load(backend.url, prompts={"query": "query: "}) as engine:
        (vector,) = embed(engine, "cup", prompt_name="query").values
    np.testing.assert_array_equal(vector, vector_of("query: cup"))


def test_prompts_count_in_the_fingerprint(engine, backend):
    with load(backend.url, prompts={"query": "query: "}) as prompted:
        assert prompted.info.fingerprint != engine.info.fingerprint


def test_unit_vectors_are_not_passed_off_as_unnormalised(backend):
    backend.otherwise = rows([0.6, 0.8])
    with load(backend.url) as engine, pytest.raises(InvalidRequest, match="normalize=false"):
        embed(engine, "cup", normalize=False)


def test_dimensions_are_passed_on_and_keep_batches_apart(engine):
    assert embed(engine, "cup", dimensions=4).values[0].shape == (4,)
    keys = [engine.prepare(EmbedBody(input=["cup"], dimensions=width))[0].key for width in (4, WIDTH, None)]
    assert keys[0] != keys[1] == keys[2]


def test_a_backend_that_ignores_dimensions_is_caught(engine, backend):
    backend.script.append(rows([1.0] * WIDTH))
    (error,) = embed(engine, "cup", dimensions=4).values
    assert (error.code, error.param) == ("unsupported_parameter", "dimensions")


@pytest.mark.parametrize("bad", [[None] * WIDTH, [float("nan")] * WIDTH, [1.0]])
def test_a_bad_vector_fails_its_item_alone(engine, backend, bad):
    backend.script.append(rows(bad, [1.0] * WIDTH))
    first, second = embed(engine, "cup", "mug").values
    assert isinstance(first, ItemError)
    assert second.tolist() == [1.0] * WIDTH


@pytest.mark.parametrize("reply", [rows([1.0] * WIDTH), rows("?", "?"), rows([], []), status(200, "<html>")])
def test_a_reply_that_does_not_match_the_batch_is_never_used(engine, backend, reply):
    backend.script.append(reply)
    with pytest.raises(ItemError) as failure:
        embed(engine, "cup", "mug")
    assert failure.value.code == "backend_bad_reply"


@pytest.mark.parametrize(
    ("reply", "retry_after"),
    [
        (status(429, retry_after="7"), 7),
        (status(429, retry_after="999999"), 120),
        (status(429, retry_after="soon"), None),
        (status(503, retry_after=formatdate(0, usegmt=True)), 0),
        (status(503, retry_after=formatdate(time.time() + 86400, usegmt=True)), 120),
        (status(500), None),
        (status(424), None),
        (cut, None),
    ],
)
def test_a_passing_fault_is_transient_and_carries_retry_after(engine, backend, reply, retry_after):
    backend.script.append(reply)
    with pytest.raises(TransientError) as failure:
        embed(engine, "cup")
    assert (failure.value.retry_after, isinstance(failure.value, Outage)) == (retry_after, False)
    assert len(embed(engine, "cup").values[0]) == WIDTH


def test_a_silent_backend_times_out(backend, monkeypatch):
    monkeypatch.setattr(silence, "SILENCE_SECONDS", 0.5)
    with load(backend.url) as engine, pytest.raises(TransientError, match="silent"):
        backend.script.append(hold)
        embed(engine, "cup")


@pytest.mark.parametrize("code", [500, 424])
def test_a_crash_splits_the_batch_only_if_the_backend_is_otherwise_well(engine, backend, code):
    backend.script.append(status(code))
    with pytest.raises(ItemError):
        embed(engine, "poison", "cup")
    backend.down = status(code)
    with pytest.raises(Outage):
        embed(engine, "mug", "cup")


def test_a_revoked_key_fails_the_batch_without_splitting_it(engine, backend):
    backend.otherwise = status(401)
    assert [error.code for error in embed(engine, "cup", "mug").values] == ["backend_misconfigured"] * 2


@pytest.mark.parametrize("code", [400, 500])
def test_a_complaint_is_understood_but_never_quoted(engine, backend, caplog, code):
    caplog.set_level(logging.DEBUG)
    backend.script.append(status(code, {"error": f"'my diary' is over the context length of {KEY}"}))
    with pytest.raises(ItemError) as failure:
        embed(engine, "my diary")
    assert failure.value.code == "input_too_long"
    shown = failure.value.message + caplog.text + engine.info.description
    assert "diary" not in shown
    assert KEY not in shown


def test_calls_overlap_but_use_no_more_connections_than_the_concurrency(engine, backend):
    pair, ports = threading.Barrier(2), set()

    def in_pairs(call):
        ports.add(call.client_address)
        pair.wait(30)
        usual(call)

    backend.otherwise = in_pairs
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda text: embed(engine, text), "abcd"))
    assert len(ports) == engine.info.concurrency == 2


def test_the_remote_engines_need_no_torch():
    check = (
        "import sys; from busload.workers.engines.remote import embed, generate, rerank; "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
