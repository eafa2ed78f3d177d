"""Callers that wait: hang-ups, timeouts, overload, outages, shutdown and crowds."""

import http.client
import json
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import openai
import pytest

from tests.support.cheap import answer_of, vector_of
from tests.support.gateway import KEY, error_of, events, start_gateway
from tests.support.processes import Stack
from tests.support.stored import record_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

COMPLETIONS, EMBEDDINGS = "/v1/completions", "/v1/embeddings"


def begin(gateway, path, body, **headers):
    """A call that has been sent, and whose reply nobody has read."""
    caller = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=120)
    caller.request("POST", path, json.dumps(body), {"authorization": f"Bearer {KEY}", **headers})
    return closing(caller)


def states(stack):
    ids = [key.decode().rpartition(":")[2] for key in stack.redis.client.keys("busload:request:*")]
    return {id: record_of(stack, id).get("state") for id in ids}


def the_request(stack, state):
    """The id of the one request in this state, once there is one."""
    (request_id,) = wait_until(lambda: [key for key, now in states(stack).items() if now == state])
    return request_id


def kv_usage(worker):
    lines = httpx.get(f"{worker.metrics_url}/metrics", trust_env=False).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("busload_kv_"))


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_generation_and_frees_its_cache(gateway, shared_stack, stream):
    worker = gateway.workers["generate"]
    with begin(gateway, COMPLETIONS, {"prompt": "!gate never", "stream": stream}):
        request_id = the_request(shared_stack, "running")
        wait_until(lambda: kv_usage(worker) > 0)
    wait_until(lambda: states(shared_stack)[request_id] == "cancelled")
    wait_until(lambda: kv_usage(worker) == 0)


def hang_ups(gateway):
    lines = gateway.http.get("/metrics").text.splitlines()
    return [line for line in lines if 'status="499"' in line]


def test_a_submission_outlives_a_hang_up_during_its_wait(gateway, shared_stack):
    new, before = {"kind": "generate", "body": {"prompt": "!gate left"}}, hang_ups(gateway)
    with begin(gateway, "/v1/requests?wait=100", new):
        request_id = the_request(shared_stack, "running")
    wait_until(lambda: hang_ups(gateway) != before)
    shared_stack.open_gate("left")
    assert gateway.http.get(f"/v1/requests/{request_id}?wait=50").json()["status"] == "succeeded"


def test_a_request_under_an_idempotency_key_outlives_a_hang_up_for_the_retry(gateway, shared_stack):
    body, headers, before = {"prompt": "!gate retry"}, {"idempotency-key": "retried"}, hang_ups(gateway)
    with begin(gateway, COMPLETIONS, body, **headers):
        the_request(shared_stack, "running")
    wait_until(lambda: hang_ups(gateway) != before)
    shared_stack.open_gate("retry")
    reply = gateway.http.post(COMPLETIONS, json=body, headers=headers)
    assert reply.json()["choices"][0]["text"] == answer_of("!gate retry", 16)


@pytest.mark.parametrize("stream", [False, True])
def test_a_delivered_result_is_dropped_from_redis(gateway, shared_stack, stream):
    reply = gateway.http.post(COMPLETIONS, json={"prompt": "a", "stream": stream})
    request_id, redis = reply.headers["x-request-id"], shared_stack.redis.client
    wait_until(lambda: redis.keys(f"*{request_id}") == [f"busload:request:{request_id}".encode()])
    assert 0 < redis.ttl(f"busload:request:{request_id}") <= 60
    view = gateway.http.get(f"/v1/requests/{request_id}").json()
    assert (view["status"], view["error"]["code"]) == ("succeeded", "result_released")


def test_a_cancellation_in_mid_stream_is_raised_by_openais_client(gateway):
    messages = [{"role": "user", "content": "!gate never"}]
    stream = gateway.openai.chat.completions.create(model="writer", messages=messages, stream=True)
    gateway.http.delete(f"/v1/requests/{next(stream).id}")
    with pytest.raises(openai.APIError, match="cancelled"):
        list(stream)


def test_a_call_that_outlives_the_timeout_is_a_504_and_leaves_nothing_queued(stack):
    stack.cheap("generate").stop()
    gateway = start_gateway(stack, request_timeout=0.3)
    for stream, headers in ((False, {}), (True, {}), (False, {"idempotency-key": "slow"})):
        reply = gateway.http.post(COMPLETIONS, json={"prompt": "a", "stream": stream}, headers=headers)
        error_of(reply, 504)
        view = gateway.http.get(f"/v1/requests/{reply.headers['x-request-id']}", params={"wait": 50}).json()
        assert view["status"] in ("cancelled", "expired")
    assert stack.redis.client.llen("busload.generate.cheap") == 0


def test_the_request_of_a_gateway_that_dies_has_a_deadline(gateway, shared_stack):
    doomed = start_gateway(shared_stack, request_timeout=100)
    with begin(doomed, COMPLETIONS, {"prompt": "!gate never"}):
        request_id = the_request(shared_stack, "running")
        doomed.kill()
    record = record_of(shared_stack, request_id)
    assert 100_000 <= record["deadline"] - record["arrived"] <= 101_000
    assert gateway.http.delete(f"/v1/requests/{request_id}").json()["status"] == "cancelled"


def test_shutdown_sends_subscribers_away_and_finishes_synchronous_calls(gateway, shared_stack):
    leaving = start_gateway(shared_stack)
    with begin(leaving, COMPLETIONS, {"prompt": "!gate leave"}) as caller:
        path = f"/v1/requests/{the_request(shared_stack, 'running')}/events"
        with leaving.http.stream("GET", path) as reply:
            leaving.signal(signal.SIGTERM)
            *_, last = events(reply)
        assert (last["event"], last["data"]["error"]["code"]) == ("error", "shutting_down")
        shared_stack.open_gate("leave")
        assert json.load(caller.getresponse())["choices"][0]["text"] == answer_of("!gate leave", 16)
    assert leaving.wait() == 0


def test_a_full_queue_is_a_503_with_retry_after(gateway, shared_stack):
    shared_stack.cheap("generate", "narrow", max_queued_items=1).stop()
    body = {"prompt": "a", "model": "narrow"}
    new = {"kind": "generate", "body": body}
    queued = gateway.http.post("/v1/requests", json=new)
    for path, sent in ((COMPLETIONS, body), (COMPLETIONS, body | {"stream": True}), ("/v1/requests", new)):
        reply = gateway.http.post(path, json=sent)
        assert error_of(reply, 503)["code"] == "overloaded"
        assert int(reply.headers["retry-after"]) >= 1
    assert gateway.http.delete(queued.headers["location"]).is_success


def test_a_frozen_or_dead_redis_is_a_503_until_it_is_back(stack):
    stack.cheap(wait=False)
    gateway = start_gateway(stack)
    calls = [
        ("GET", "/ready", None),
        ("POST", EMBEDDINGS, {"input": "a"}),
        ("POST", COMPLETIONS, {"prompt": "a", "stream": True}),
        ("POST", "/v1/requests", {"kind": "embed", "body": {"input": "a"}}),
        ("GET", "/v1/requests/any?wait=50", None),
        ("GET", "/v1/requests/any/events", None),
    ]
    frozen = stack.redis.process
    outages = [
        (lambda: frozen.signal(signal.SIGSTOP), lambda: frozen.signal(signal.SIGCONT)),
        (stack.redis.kill, stack.redis.start),
    ]
    for fail, recover in outages:
        wait_until(lambda: gateway.http.post(EMBEDDINGS, json={"input": "a"}).is_success)
        fail()
        with ThreadPoolExecutor(len(calls)) as pool:
            for reply in pool.map(lambda call: gateway.http.request(*call[:2], json=call[2]), calls):
                assert error_of(reply, 503)["code"] == "redis_unavailable"
                assert reply.headers["retry-after"] == "1"
        assert gateway.http.get("/health").is_success
        recover()
        wait_until(lambda: gateway.http.get("/ready").is_success)


def test_when_redis_dies_a_waiting_call_is_a_503_and_a_stream_waits_for_its_return(tmp_path):
    with Stack(tmp_path, fsync="always") as stack:
        stack.cheap("generate", wait=False)
        gateway, body = start_gateway(stack), {"prompt": "!gate outage"}
        wait_until(lambda: gateway.http.get("/v1/models").json()["data"])
        with (
            gateway.http.stream("POST", COMPLETIONS, json=body | {"stream": True}) as stream,
            begin(gateway, COMPLETIONS, body) as caller,
        ):
            wait_until(lambda: len(states(stack)) == 2)
            stack.redis.kill()
            assert caller.getresponse().status == 503
            stack.redis.start()
            stack.open_gate("outage")
            *chunks, done = (event["data"] for event in events(stream))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == answer_of("!gate outage", 16)
    assert done == "[DONE]"


def test_2000_callers_wait_on_two_redis_connections_and_leave_no_result_behind(stack):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))
    stack.cheap().stop()
    gateway, redis = start_gateway(stack), stack.redis.client
    with ExitStack() as held:
        callers = [held.enter_context(begin(gateway, EMBEDDINGS, {"input": f"t{n}"})) for n in range(2000)]
        wait_until(lambda: redis.llen("busload.embed.cheap") == 2000)
        assert len(redis.client_list()) == 2 + 1  # and this test's own
        stack.cheap(wait=False)
        vectors = [json.load(caller.getresponse())["data"][0]["embedding"] for caller in callers]
    assert vectors == [vector_of(f"t{n}").tolist() for n in range(2000)]
    wait_until(lambda: not redis.keys("celery-task-meta-*"))
