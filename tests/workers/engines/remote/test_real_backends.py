"""Workers in front of real servers, which tests/support/real_backends.py chooses."""

from contextlib import contextmanager
from typing import Literal

import httpx
import numpy as np
import pytest
from pydantic import BaseModel

import busload
from tests.support.processes import Stack
from tests.support.real_backends import MODELS, real_backend

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CHAT = [{"role": "user", "content": "What is the capital of France?"}]
SHORT = {"messages": CHAT, "temperature": 0, "max_tokens": 32}
LONG = {"messages": [{"role": "user", "content": "Tell a long story."}], "temperature": 0, "max_tokens": 64}
TEXTS = ["A spoon stirs tea.", "A kettle boils water.", "Zürich has trams."]


class WrongCapital(BaseModel):
    city: Literal["Oslo"]


class Served:
    """A server, a worker in front of it, and a client."""

    def __init__(self, kind, server, stack, client):
        self.kind, self.server, self.stack, self.client = kind, server, stack, client
        self.start_worker()

    def start_worker(self):
        self.worker = self.stack.worker(
            **{self.kind: self.server.model}, backend_url=self.server.url, lease=5
        )

    @property
    def resumes(self):
        return "resumes streams" in self.worker.log

    def own_reply(self, route, **fields):
        url = f"{self.server.url.removesuffix('/v1')}/v1/{route}"
        return (
            httpx.post(url, json={"model": self.server.model, **fields}, timeout=120)
            .raise_for_status()
            .json()
        )

    def restart_server(self, submit):
        """Kill the server, and bring it back once what `submit` returns waits in Redis."""
        self.server.kill()
        try:
            handle = submit()
            self.worker.wait_for(lambda: self._readiness() == 503 and handle.status() == "queued")
        finally:
            self.server.start()
        self.worker.wait_for(lambda: self._readiness() == 200)
        return handle

    def _readiness(self):
        return httpx.get(f"{self.worker.metrics_url}/ready").status_code


@contextmanager
def serve(kind, folder):
    server = real_backend(kind, folder)
    server.start()
    try:
        with Stack(folder) as stack, busload.Client(stack.url) as client:
            yield Served(kind, server, stack, client)
    finally:
        server.kill()
        (folder / "model.gguf").unlink(missing_ok=True)


@pytest.fixture(scope="class")
def served(request, tmp_path_factory):
    with serve(request.cls.kind, tmp_path_factory.mktemp("backend")) as served:
        yield served


def begun(served):
    """A long answer that has sent a few chunks."""
    handle = served.client.generate(**LONG)
    next(chunk for chunk in handle.stream(timeout=120) if chunk.offset >= 3)
    return handle


def check_outcome(served, handle):
    """A broken stream goes on to the same end, or else says that it cannot."""
    if not served.resumes:
        with pytest.raises(busload.RequestFailed) as failure:
            handle.result(120)
        assert failure.value.code == "stream_interrupted"
        return
    result, chunks = handle.result(120), list(handle.stream(timeout=120))
    whole = served.client.generate(**LONG).result(120)
    assert "".join(chunk.text for chunk in chunks) == result.text == whole.text
    assert "".join(chunk.reasoning for chunk in chunks) == result.reasoning == whole.reasoning
    assert result.usage.total_tokens == whole.usage.total_tokens
    assert sum(len(chunk.token_ids) for chunk in chunks) == whole.usage.completion_tokens


class TestGenerate:
    kind = "generate"

    @pytest.mark.parametrize(
        ("route", "source"),
        [("chat/completions", {"messages": CHAT}), ("completions", {"prompt": "One, two,"})],
    )
    def test_an_answer_equals_the_servers_own(self, served, route, source):
        fields = {**source, "temperature": 0, "max_tokens": 6}
        own = served.own_reply(route, **fields)
        (choice,) = own["choices"]
        message = choice.get("message") or {"content": choice["text"]}
        result = served.client.generate(**fields).result(120)
        assert result.text == (message["content"] or "")
        assert result.reasoning == (message.get("reasoning") or message.get("reasoning_content") or "")
        assert result.text or result.reasoning
        assert result.finish_reason == choice["finish_reason"]
        assert result.usage.prompt_tokens == own["usage"]["prompt_tokens"]
        assert result.usage.completion_tokens == own["usage"]["completion_tokens"]

    def test_no_part_of_a_stop_string_is_sent(self, served):
        result = served.client.generate("1, 2, 3,", temperature=0, max_tokens=16, stop="5, 6").result(120)
        assert (result.text, result.finish_reason) == (" 4, ", "stop")

    @pytest.mark.parametrize("source", [{"messages": CHAT}, {"prompt": "One, two,"}])
    def test_each_token_has_its_logprobs(self, served, source):
        (answer,) = (
            served.client.generate(**source, temperature=0, max_tokens=3, logprobs=2).result(120).items
        )
        assert "".join(entry["token"] for entry in answer.logprobs) == answer.reasoning + answer.text
        assert [len(entry["top_logprobs"]) for entry in answer.logprobs] == [2] * 3

    def test_a_schema_overrules_what_the_model_would_say(self, served):
        result = served.client.generate(**SHORT, response_format=WrongCapital).result(120)
        assert result.parsed == WrongCapital(city="Oslo")

    def test_a_choice_fails_only_where_the_server_ignores_it(self, served):
        fields = {**SHORT, "structured_outputs": {"choice": ["Oslo"]}}
        (own,) = served.own_reply("chat/completions", **fields)["choices"]
        handle = served.client.generate(**fields)
        if own["message"]["content"] == "Oslo":
            assert handle.result(120).text == "Oslo"
        else:  # llama.cpp does not know the field
            with pytest.raises(busload.RequestFailed) as failure:
                handle.result(120)
            assert failure.value.code == "constraint_ignored"

    def test_a_prompt_past_the_context_fails_by_that_name(self, served):
        with pytest.raises(busload.RequestFailed) as failure:
            served.client.generate("word " * 150_000, max_tokens=1).result(120)
        assert failure.value.code == "prompt_too_long"

    def test_a_stream_whose_worker_is_killed_goes_on_if_the_server_takes_token_ids(self, served):
        handle = begun(served)
        served.worker.kill()
        assert handle.status() == "running"
        served.start_worker()
        check_outcome(served, handle)

    def test_a_stream_whose_server_is_killed_does_too_and_new_requests_wait(self, served):
        handle = begun(served)

        def submit():
            assert handle.status() != "succeeded"
            return served.client.generate("1, 2, 3,", temperature=0, max_tokens=3)

        assert served.restart_server(submit).result(120).text == " 4,"
        check_outcome(served, handle)


class TestEmbed:
    kind = "embed"

    def test_vectors_equal_the_servers_own_and_the_models(self, served):
        from sentence_transformers import SentenceTransformer

        vectors = served.client.embed(TEXTS).result(120).vectors
        own = [row["embedding"] for row in served.own_reply("embeddings", input=TEXTS)["data"]]
        np.testing.assert_allclose(vectors, own, atol=2e-3)
        if served.server.model == MODELS["embed"]:
            stock = SentenceTransformer(served.server.model, device="cpu").encode(TEXTS)
            assert (vectors * stock).sum(axis=1).min() > 0.999

    def test_a_text_that_is_too_long_fails_alone(self, served):
        short, long = served.client.embed(["cup", "word " * 9000]).result(120).items
        assert len(short.vector) > 1
        assert long.code == "input_too_long"

    def test_a_request_outlasts_the_servers_restart(self, served):
        before = served.client.embed(TEXTS).result(120).vectors
        after = served.restart_server(lambda: served.client.embed(TEXTS)).result(120).vectors
        np.testing.assert_allclose(after, before, atol=2e-3)


class TestRerank:
    kind = "rerank"

    def test_the_document_that_answers_the_query_ranks_first(self, served):
        queries = ["What stirs tea?", "What boils water?", "Which city has trams?"]
        handles = [served.client.rerank(query, TEXTS, top_n=1) for query in queries]
        assert [handle.result(120).ranking for handle in handles] == [[0], [1], [2]]

    def test_every_document_of_a_long_list_gets_its_own_score(self, served):
        documents = [f"{text} ({number})" for number in range(15) for text in TEXTS]
        scores = served.client.rerank("What boils water?", documents).result(120).scores
        assert min(scores[1::3]) > max(scores[0::3] + scores[2::3])
