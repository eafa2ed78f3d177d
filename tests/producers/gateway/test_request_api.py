"""The request API."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from celery import Celery

from tests.support.cheap import answer_of, vector_of
from tests.support.gateway import conform, error_of, events
from tests.support.waiting import wait_until

SHOUT = """
import busload

@busload.batched()
def shout(texts):
    return [{"words": text.upper().split(), "model": "loud"} for text in texts]
"""


def submit(gateway, kind, body, **options):
    reply = gateway.http.post("/v1/requests", json={"kind": kind, "body": body, **options})
    assert reply.status_code == 202, reply.text
    assert reply.headers["location"] == f"/v1/requests/{reply.json()['id']}"
    return reply.headers["location"]


def outcome(gateway, location):
    return gateway.http.get(location, params={"wait": 50}).json()


def subscription(gateway, location, after=None):
    return gateway.http.stream("GET", f"{location}/events", headers={"last-event-id": after} if after else {})


def test_a_result_has_the_shape_that_a_celery_caller_gets(gateway, shared_stack):
    body = {"input": ["kettle", "", "spoon"]}
    reply = gateway.http.get(submit(gateway, "embed", body | {"model": "embedder"}), params={"wait": 50})
    with Celery(broker=shared_stack.url, backend=shared_stack.url, set_as_current=False) as app:
        stock = app.send_task("busload.embed", kwargs=body, queue="busload.embed.embedder").get(50)
    result = reply.json()["result"]
    assert result.pop("timing").keys() == stock.pop("timing").keys()
    assert result == stock
    assert result["items"][1]["error"]["code"] == "empty_input"
    assert result["items"][2]["embedding"] == vector_of("spoon").tolist()
    assert (reply.json()["status"], reply.headers["x-busload-fingerprint"]) == ("succeeded", "cheap-1")


def test_a_long_poll_gives_the_status_at_its_limit_and_the_result_when_it_comes(gateway, shared_stack):
    location = submit(gateway, "generate", {"prompt": "!gate poll"})
    wait_until(lambda: gateway.http.get(location).json()["status"] == "running")
    assert gateway.http.get(location, params={"wait": 0.05}).json().keys() == {"id", "status"}
    with ThreadPoolExecutor() as pool:
        polled = pool.submit(outcome, gateway, location)
        shared_stack.open_gate("poll")
        assert polled.result()["result"]["items"][0]["text"] == answer_of("!gate poll", 8)


def submit_and_wait(gateway, kind, body, wait=50, **options):
    return gateway.http.post(
        "/v1/requests", params={"wait": wait}, json={"kind": kind, "body": body, **options}
    )


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("embed", {"input": "kettle"}),
        ("embed", {"input": ""}),
        ("generate", {"prompt": "kettle"}),
        ("rerank", {"query": "a", "documents": ["a"]}),
    ],
)
def test_a_submission_that_waits_gets_what_a_poll_would(gateway, kind, body):
    reply = submit_and_wait(gateway, kind, body)
    assert (reply.status_code, reply.json()) == (200, outcome(gateway, reply.headers["location"]))


def test_a_submission_that_waits_has_its_reply_in_the_openapi_document(gateway):
    reply = submit_and_wait(gateway, "embed", {"input": "kettle"})
    conform(gateway.http.get("/openapi.json").json(), "POST /v1/requests", reply)


def test_a_submission_that_outlasts_its_wait_is_accepted_as_any_other(gateway):
    reply = submit_and_wait(gateway, "generate", {"prompt": "!gate never"}, wait=0.05)
    gateway.http.delete(reply.headers["location"])
    assert (reply.status_code, reply.json().keys()) == (202, {"id", "status"})


@pytest.mark.parametrize("wait", ["-1", "601", "nan", "soon", ""])
def test_a_bad_wait_queues_nothing(gateway, wait):
    refusal = error_of(submit_and_wait(gateway, "embed", {"input": "a"}, wait, request_id="unqueued"), 400)
    assert (refusal["param"], gateway.http.get("/v1/requests/unqueued").status_code) == ("wait", 404)


def test_a_forged_array_is_refused_before_it_is_queued(gateway):
    array = {"__array__": {"__type__": "base64", "__value__": "AA=="}, "dtype": "uint8", "shape": [2**40]}
    assert error_of(submit_and_wait(gateway, "shout", {"input": array}), 400)["param"] == "input"


def test_the_same_id_and_body_queue_nothing_and_another_body_conflicts(gateway):
    new = {"kind": "rerank", "body": {"query": "a", "documents": ["a"]}, "request_id": "twice"}
    outcome(gateway, gateway.http.post("/v1/requests", json=new).headers["location"])
    assert gateway.http.post("/v1/requests", json=new).json() == {"id": "twice", "status": "succeeded"}
    other = {"kind": "embed", "body": {"input": "a"}}
    error_of(gateway.http.post("/v1/requests", json=other, headers={"idempotency-key": "twice"}), 409)


def test_a_cancelled_request_stays_cancelled_and_a_finished_one_stays_finished(gateway):
    location = submit(gateway, "generate", {"prompt": "!gate never"})
    assert gateway.http.delete(location).json()["status"] == "cancelled"
    assert outcome(gateway, location)["error"]["code"] == "cancelled"
    outcome(gateway, location := submit(gateway, "embed", {"input": "a"}))
    assert gateway.http.delete(location).json()["status"] == "succeeded"


def test_a_request_expires_at_its_deadline(gateway):
    view = outcome(gateway, submit(gateway, "generate", {"prompt": "!gate never"}, expires=0.1))
    assert (view["status"], view["error"]["code"]) == ("expired", "expired")


def test_a_failed_request_says_why_each_item_failed(gateway):
    view = outcome(gateway, submit(gateway, "embed", {"input": ["", "!nan"]}))
    assert view["status"] == "failed"
    assert [item["code"] for item in view["error"]["items"]] == ["empty_input", "not_finite"]


def test_only_a_task_that_a_worker_serves_can_be_run(gateway, shared_stack):
    (shared_stack.folder / "shout.py").write_text(SHOUT)
    path = os.pathsep.join([str(shared_stack.folder), *sys.path])
    shared_stack.worker(task="shout:shout", name="shout", env={"PYTHONPATH": path})
    assert outcome(gateway, submit(gateway, "shout", {"input": "tea"}))["result"]["items"] == [
        {"output": {"words": ["TEA"], "model": "loud"}}
    ]
    for kind in ("os:getcwd", "celery.chord_unlock", "task"):
        reply = gateway.http.post("/v1/requests", json={"kind": kind, "body": {}})
        assert error_of(reply, 404)["code"] == "model_not_found"
    assert "shout" not in {model.id for model in gateway.openai.models.list()}


@pytest.mark.parametrize(
    "fault",
    [
        {"kind": None},
        {"body": []},
        {"priority": 10},
        {"expires": 0},
        {"request_id": ""},
        {"request_id": "a\r\nset-cookie: b"},
        {"request_id": "../models"},
        {"model": "embedder"},
    ],
    ids=str,
)
def test_a_bad_submission_is_a_400_that_names_the_field(gateway, fault):
    reply = gateway.http.post("/v1/requests", json={"kind": "embed", "body": {"input": "a"}} | fault)
    assert [error_of(reply, 400)["param"]] == list(fault)


@pytest.mark.parametrize("wait", ["-1", "nan", "1e9", "soon"])
def test_a_bad_wait_is_a_400(gateway, wait):
    assert error_of(gateway.http.get("/v1/requests/any", params={"wait": wait}), 400)["param"] == "wait"


@pytest.mark.parametrize("request_id", ["nobody", "busload:models", "*", "a%0d%0ax-evil:%201", "%ff" * 300])
def test_an_unknown_id_is_a_404_however_it_is_asked_for(gateway, request_id):
    path = f"/v1/requests/{request_id}"
    for method, url in (
        ("GET", path),
        ("GET", f"{path}?wait=50"),
        ("GET", f"{path}/events"),
        ("DELETE", path),
    ):
        reply = gateway.http.request(method, url)
        assert error_of(reply, 404)["code"] == "request_not_found"
        assert "x-evil" not in reply.headers


def test_a_reader_that_reconnects_misses_nothing_and_repeats_nothing(gateway, shared_stack):
    location = submit(gateway, "generate", {"prompt": "!gate resume"})
    with subscription(gateway, location) as reply:
        arriving = events(reply)
        assert next(arriving)["event"] == "status"
        before = list(islice((event for event in arriving if event["event"] == "chunk"), 2))
    with subscription(gateway, location, after=before[-1]["id"]) as reply:
        shared_stack.open_gate("resume")
        *after, done = (event for event in events(reply) if event["event"] != "status")
    assert [int(event["id"]) for event in (*before, *after, done)] == list(range(1, 10))
    assert "".join(event["data"]["text"] for event in before + after) == answer_of("!gate resume", 8)
    assert (done["event"], done["data"]) == ("done", gateway.http.get(location).json())

    with subscription(gateway, location, after="8") as reply:
        assert list(events(reply)) == [done]
    with subscription(gateway, location, after=done["id"]) as reply:
        assert reply.status_code == 204


def test_a_late_reader_gets_a_long_answer_whole(gateway):
    location = submit(gateway, "generate", {"prompt": "a", "max_tokens": 150, "n": 8})
    outcome(gateway, location)
    with subscription(gateway, location) as reply:
        arrived = list(events(reply))
    assert [event["event"] for event in arrived] == ["chunk"] * 1200 + ["done"]


def test_a_callers_text_cannot_forge_an_event(gateway):
    location = submit(gateway, "embed", {"input": "!raise \n\nevent: forged\ndata: {}\n\n"})
    with subscription(gateway, location) as reply:
        (done,) = (event for event in events(reply) if event["event"] != "status")
    assert (done["event"], done["data"]["status"]) == ("done", "failed")
    assert "\n\nevent: forged" in done["data"]["error"]["message"]


def test_priority_and_trace_context_ride_on_the_message(gateway, shared_stack):
    shared_stack.cheap("embed", "idle").stop()
    parent = f"00-{'a' * 32}-{'b' * 16}-01"
    body, redis = {"input": "a", "model": "idle"}, shared_stack.redis.client
    headers = {"x-busload-priority": "9", "traceparent": parent, "idempotency-key": "traced"}
    with ThreadPoolExecutor() as pool:
        call = pool.submit(gateway.http.post, "/v1/embeddings", json=body, headers=headers)
        message = json.loads(wait_until(lambda: redis.lindex("busload.embed.idle\x06\x169", 0)))
        gateway.http.delete("/v1/requests/traced")
        assert error_of(call.result(), 409)["code"] == "cancelled"
    assert message["headers"]["traceparent"] == parent

    submit(gateway, "embed", body, priority=3)
    assert redis.llen("busload.embed.idle\x06\x163") == 1
    error_of(gateway.http.post("/v1/embeddings", json=body, headers={"x-busload-priority": "high"}), 400)
