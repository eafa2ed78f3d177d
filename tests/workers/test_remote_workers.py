"""The durable queue in front of somebody else's server."""

import time

import httpx
import numpy as np
import pytest

import busload
from busload.store import keys
from tests.support import fake_backend as fake
from tests.support.fake_vllm import FakeVllm
from tests.support.gateway import start_gateway
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def backend():
    with fake.FakeBackend() as backend:
        yield backend


def test_callers_share_a_remote_call_and_a_429_is_waited_out(stack, client, backend):
    stack.worker(embed="theirs", backend_url=backend.url, max_batch_size=3, max_wait_ms=3_600_000)
    backend.loaded()
    backend.script.append(fake.status(429, **{"Retry-After": "0"}))
    for text, handle in [(text, client.embed(text)) for text in "abc"]:
        assert np.array_equal(handle.result(60).vectors[0], fake.vector_of(text))
    assert [body["input"] for body in backend.bodies] == [["a", "b", "c"]] * 2


def test_a_cancel_closes_the_remote_stream_and_a_crash_fails_only_one_that_was_read(stack, client, backend):
    settings = {"generate": "theirs", "backend_url": backend.url, "lease": 1}
    worker = stack.worker(**settings)
    assert client.generate("one two").result(60).text == "one two "

    backend.script.extend([fake.stream(fake.word("begun"), then=fake.hold)] * 3)
    cancelled = client.generate("a")
    assert next(cancelled.stream(timeout=60)).text == "begun"
    cancelled.cancel()
    assert backend.hung_up.wait(60)

    stream = client.generate("b").stream(timeout=60)
    assert next(stream).text == "begun"
    unseen = client.generate("one two")
    wait_until(lambda: stack.redis.client.exists(keys.STREAM + unseen.id))
    worker.kill()
    stack.worker(**settings)
    with pytest.raises(busload.RequestFailed) as failure:
        list(stream)
    assert failure.value.code == "stream_interrupted"
    assert unseen.result(60).text == "one two "


def readiness(worker):
    return httpx.get(f"{worker.metrics_url}/ready").status_code


def test_requests_wait_in_redis_while_a_backend_is_down_and_another_worker_takes_them(stack, client, backend):
    def slow_to_refuse(call):
        time.sleep(0.3)
        call.reply(503, {})

    worker = stack.worker(rerank="theirs", backend_url=backend.url, batch_timeout=0.1)
    backend.down = slow_to_refuse
    handles = [client.rerank(query, ["a", "b"]) for query in "xyz"]
    worker.wait_for(
        lambda: readiness(worker) == 503 and {handle.status() for handle in handles} == {"queued"}
    )
    (described,) = wait_until(lambda: [w for w in stack.survey().workers if w.state == "loading"])
    assert described.engine == f"waiting for {backend.url}: the backend answered 503"

    with fake.FakeBackend() as other:
        stack.worker(rerank="theirs", backend_url=other.url)
        for query, handle in zip("xyz", handles, strict=True):
            assert handle.result(60).scores == [fake.score_of(query, text) for text in "ab"]
    backend.down = None
    worker.wait_for(lambda: readiness(worker) == 200)
    assert worker.log.count("its requests stay in line") == 1


def test_a_request_that_keeps_crashing_the_backend_fails_alone(stack, client, backend):
    def restarts(call):
        backend.down = None
        fake.cut(call)

    def fragile(call):
        if "poison" not in call.body["input"]:
            return fake.usual(call)
        backend.down = restarts
        return fake.cut(call)

    stack.worker(embed="theirs", backend_url=backend.url)
    backend.otherwise = fragile
    poison, innocent = client.embed("poison"), client.embed("cup")
    assert np.array_equal(innocent.result(60).vectors[0], fake.vector_of("cup"))
    with pytest.raises(busload.RequestFailed, match="went down three times") as failure:
        poison.result(60)
    assert failure.value.code == "poison"


def test_a_stream_goes_on_after_the_backend_dies_and_after_the_worker_does(stack, client):
    with FakeVllm("Hm", "m.", b"</think>", "One", " two", " three") as backend:

        def dies(call):
            backend.down = fake.cut
            fake.cut(call)

        settings = {"generate": "theirs", "backend_url": backend.url, "lease": 1}
        worker = stack.worker(**settings)
        backend.loaded()
        backend.script.extend([backend.breaks_at(1, then=dies), backend.breaks_at(4, then=fake.hold)])
        handle = client.generate(messages=[{"role": "user", "content": "Count"}])
        worker.wait_for(lambda: readiness(worker) == 503 and handle.status() == "queued")
        backend.down = None
        next(chunk for chunk in handle.stream(timeout=60) if chunk.text)
        worker.kill()
        stack.worker(**settings)
        chunks, result = list(handle.stream(timeout=60)), handle.result(60)
    assert result.reasoning == "".join(chunk.reasoning for chunk in chunks) == "Hmm."
    assert result.text == "".join(chunk.text for chunk in chunks) == "One two three"
    assert result.usage.completion_tokens == 7


def test_reasoning_reaches_openais_client_and_may_be_sent_back_as_history(stack, backend):
    stack.worker(generate="theirs", backend_url=backend.url)
    backend.otherwise = fake.stream(fake.thought("Hm", "reasoning_content"), fake.word("Yes"), fake.finish())
    chat = start_gateway(stack).openai.chat.completions
    question = {"role": "user", "content": "Well?"}
    reply = chat.create(model="theirs", messages=[question]).choices[0].message
    assert (reply.reasoning, reply.content) == ("Hm", "Yes")
    chunks = chat.create(model="theirs", messages=[question, reply, question], stream=True)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    assert deltas[1:3] == [{"reasoning": "Hm"}, {"content": "Yes"}]
