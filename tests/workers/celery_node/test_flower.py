"""A real Flower, through its HTTP API. Each test serves a model of its own, so they share one stack."""

import ast
import base64
import json
import signal
import socket
import time

import pytest
from celery import Celery

from busload import Client
from busload.errors import InvalidRequest, ItemError, RequestCancelled, RequestFailed
from busload.kinds import KINDS
from busload.store.claims import Update
from busload.workers.celery_node.reasons import reason_for
from tests.support.flower_api import Flower
from tests.support.line import line_on
from tests.support.pretend import Pretend
from tests.support.stored import twice_killed
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

SECRET = "my-private-words"


@pytest.fixture(scope="module")
def flower(shared_stack):
    return Flower.start(shared_stack)


@pytest.fixture(scope="module")
def client(shared_stack):
    with Client(shared_stack.url) as client:
        yield client


@pytest.fixture(scope="module")
def worker(shared_stack, flower):
    """It starts after Flower."""
    worker = shared_stack.cheap()
    flower.inspected(worker.node)
    return worker


def test_a_worker_that_starts_after_flower_is_shown_with_its_queue(flower, worker):
    details = flower.inspected(worker.node)
    assert [queue["name"] for queue in details["active_queues"]] == ["busload.embed.cheap"]
    assert details["registered"] == ["busload.embed"]
    assert flower.workers()[worker.node]["status"] is True
    assert flower.queues()["busload.embed.cheap"]["consumers"] == 1


def test_a_request_is_shown_from_its_start_to_its_end(shared_stack, flower, worker, client):
    handle = client.embed("!gate shown", model="cheap")
    assert flower.task_in("STARTED", handle.id)["worker"] == worker.node
    wait_until(lambda: flower.workers()[worker.node]["active"] == 1)
    assert flower.queues()["busload.embed.cheap"]["messages_unacknowledged"] == 1
    active = wait_until(
        lambda: flower.get("/api/workers", workername=worker.node, refresh=1)[worker.node].get("active")
    )
    assert [request["id"] for request in active] == [handle.id]

    shared_stack.open_gate("shown")
    task = flower.task_in("SUCCESS", handle.id)
    assert task["name"] == "busload.embed"
    assert task["runtime"] == pytest.approx(handle.result().timing.compute_ms / 1000, abs=0.001)
    wait_until(lambda: flower.workers()[worker.node]["active"] == 0)


def test_requests_that_share_a_batch_are_each_listed_with_its_size(shared_stack, flower, client):
    worker = shared_stack.cheap(name="six", max_batch_size=6, max_wait_ms=600_000)
    handles = [client.embed(["word"] * items, model="six") for items in (1, 2, 3)]
    results = [ast.literal_eval(flower.task_in("SUCCESS", handle.id)["result"]) for handle in handles]
    assert results == [{"items": items, "batch_size": 6} for items in (1, 2, 3)]
    wait_until(lambda: flower.workers()[worker.node]["processed"] == 3)
    worker.kill()


def test_a_failure_is_shown_with_its_reason_its_model_and_its_time_in_the_queue(
    shared_stack, flower, worker, client
):
    flower.task_in("STARTED", client.embed("!gate ahead", model="cheap").id)
    handle = client.embed(f"!raise {SECRET}", model="cheap")
    time.sleep(0.2)
    shared_stack.open_gate("ahead")
    with pytest.raises(RequestFailed) as failure:
        handle.result()

    task = flower.task_in("FAILURE", handle.id)
    result = ast.literal_eval(task["result"])
    assert (task["exception"], task["kwargs"]) == (failure.value.code, "{'model': 'cheap'}")
    assert (result["reason"], result["batch_size"]) == ("the model or task raised an error (ValueError)", 1)
    assert 195 <= result["queue_ms"] <= (task["failed"] - task["sent"]) * 1000 + 1
    assert result["reason"] in flower.call("GET", f"/task/{handle.id}").text


def test_a_request_that_killed_its_workers_is_shown_under_its_own_model(shared_stack, flower, worker, client):
    with line_on(shared_stack, "fatal") as line:
        handle = twice_killed(shared_stack, client.embed("word", model="fatal"))
        doomed = Pretend(line, line.model.fingerprint, lease_seconds=1)
        doomed.renew()
        [claim] = doomed.claim()
        assert doomed.lease.settle([Update(claim, alone=True)]) == ["running"]

    task = flower.task_in("FAILURE", handle.id)
    result = ast.literal_eval(task["result"])
    assert (task["name"], task["kwargs"], task["exception"]) == (
        "busload.embed",
        "{'model': 'fatal'}",
        "poison",
    )
    assert result["reason"].startswith("three workers died")
    assert result["queue_ms"] >= 200


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (InvalidRequest(SECRET, param="dimensions"), "the request is malformed (dimensions)"),
        (InvalidRequest(SECRET, param=SECRET), "the request is malformed"),
        (ItemError(f"KeyError: {SECRET}"), "the model or task raised an error (KeyError)"),
        (ItemError(f"PrivateWordsError: {SECRET}"), "the model or task raised an error"),
        (ItemError(SECRET, code="its_own"), "the request failed; its caller has the message"),
    ],
)
def test_a_reason_names_only_what_comes_from_code(error, reason):
    assert reason_for(error, KINDS["embed"]) == reason


def test_no_event_carries_a_callers_text(shared_stack, flower, worker, client):
    with shared_stack.redis.client.pubsub() as wire, Celery(broker=shared_stack.url) as stock:
        wire.psubscribe("/0.celeryev/*")
        wait_until(wire.get_message)
        queue = "busload.embed.cheap"
        states = {
            client.embed(SECRET, model="cheap").id: "SUCCESS",
            client.embed(f"!raise {SECRET}", model="cheap").id: "FAILURE",
            stock.send_task("busload.embed", kwargs={"input": SECRET}, queue=queue).id: "SUCCESS",
            stock.send_task("busload.embed", kwargs={SECRET: SECRET}, queue=queue).id: "FAILURE",
        }
        for request_id, state in states.items():
            flower.task_in(state, request_id)
        sent = "".join(map(_body, iter(lambda: wire.get_message(timeout=0.2), None)))
    assert all(request_id in sent for request_id in states)
    assert SECRET not in sent + str(flower.tasks()) + flower.process.log


def _body(message):
    return base64.b64decode(json.loads(message["data"])["body"]).decode()


def test_revoke_cancels_a_running_generation_and_no_other(shared_stack, flower, client):
    worker = shared_stack.cheap("generate")
    doomed, spared = (client.generate(prompt="!gate revoke", max_tokens=5) for _ in range(2))
    for handle in (doomed, spared):
        flower.task_in("STARTED", handle.id)
    # What the Terminate button sends.
    flower.post("/api/task/revoke", doomed.id, params={"terminate": "true"}).raise_for_status()
    with pytest.raises(RequestCancelled):
        doomed.result(timeout=60)
    flower.task_in("REVOKED", doomed.id)

    shared_stack.open_gate("revoke")
    flower.task_in("SUCCESS", spared.id)
    flower.post("/api/task/revoke", spared.id).raise_for_status()
    assert spared.status() == "succeeded"
    worker.kill()


def test_shutdown_stops_one_replica_and_the_other_goes_on(shared_stack, flower, client):
    replicas = [shared_stack.cheap(name="twins", wait=False) for _ in range(2)]
    stopped, kept = map(shared_stack.ready, replicas)
    for replica in replicas:
        flower.inspected(replica.node)
    assert flower.queues()["busload.embed.twins"]["consumers"] == 2

    flower.post("/api/worker/shutdown", stopped.node).raise_for_status()
    assert stopped.wait() == 0
    wait_until(lambda: not flower.workers()[stopped.node]["status"])
    assert flower.task_in("SUCCESS", client.embed("word", model="twins").id)["worker"] == kept.node
    assert flower.queues()["busload.embed.twins"]["consumers"] == 1
    kept.kill()


def test_a_request_that_a_stopping_worker_hands_back_is_shown_so(shared_stack, flower, client):
    worker = shared_stack.cheap(name="patient", max_wait_ms=600_000)
    handle = client.embed("word", model="patient")
    flower.task_in("RECEIVED", handle.id)
    worker.stop()
    assert flower.task_in("RETRY", handle.id)["exception"] == "handed back"
    assert handle.status() == "queued"


@pytest.mark.parametrize("command", ["queue/add-consumer", "queue/cancel-consumer", "pool/grow"])
def test_controls_for_celerys_own_consumer_are_refused(flower, worker, command):
    def refused():  # Flower gives a worker only a second to answer
        reply = flower.post(f"/api/worker/{command}", worker.node, params={"queue": "busload.embed.cheap"})
        assert reply.status_code == 403
        return "serves the models that it lists" in reply.text

    wait_until(refused)


def test_event_detail_is_a_setting(shared_stack, flower, client):
    workers = [shared_stack.cheap(name=level, events=level, wait=False) for level in ("full", "final", "off")]
    handles = {}
    for level, worker in zip(("full", "final", "off"), map(shared_stack.ready, workers), strict=True):
        flower.inspected(worker.node)
        handles[level] = client.embed("word", model=level)
        handles[level].result()
        wait_until(lambda node=worker.node: flower.workers()[node]["processed"] == 1)
    for worker in workers:
        worker.signal(signal.SIGTERM)  # it sends what it has buffered
    assert [worker.wait() for worker in workers] == [0, 0, 0]

    assert flower.task_in("SUCCESS", handles["final"].id)["name"] == "busload.embed"
    flower.task_in("SUCCESS", handles["full"].id)
    heard = [{key for key in flower.workers()[w.node] if key.startswith("task-")} for w in workers]
    assert heard == [{"task-received", "task-started", "task-succeeded"}, {"task-succeeded"}, set()]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/", "{node}"),
        ("/tasks", "Result"),
        ("/broker", "busload.embed.cheap"),
        ("/worker/{node}", "busload.embed.cheap"),
        ("/task/{id}", "batch_size"),
    ],
)
def test_every_page_renders(flower, worker, client, path, expected):
    handle = client.embed("word", model="cheap")
    flower.task_in("SUCCESS", handle.id)
    page = flower.call("GET", path.format(node=worker.node, id=handle.id))
    assert page.status_code == 200
    assert expected.format(node=worker.node) in page.text


def test_other_web_sites_can_neither_read_nor_call_the_api(flower, worker):
    assert "access-control-allow-origin" not in flower.call("GET", "/api/tasks").headers
    for headers in ({"Sec-Fetch-Site": "cross-site"}, {"Origin": "https://example.com"}):
        assert flower.post("/api/worker/shutdown", worker.node, headers=headers).status_code == 403
    for headers in ({"Sec-Fetch-Site": "same-origin"}, {"Origin": flower.url}):
        assert flower.post("/api/task/revoke", "no-such-request", headers=headers).status_code == 200


def test_with_no_worker_at_all_queues_are_shown_and_revoke_works(stack):
    stack.cheap(name="org/idle").stop()
    flower = Flower.start(stack)
    with Client(stack.url) as client:
        handles = [client.embed("word", priority=priority) for priority in (0, 0, 3, 6, 9)]
        queue = flower.queues()["busload.embed.org/idle"]
        assert (queue["messages"], queue["consumers"]) == (5, 0)
        assert "busload.embed.org/idle" in flower.call("GET", "/broker").text

        flower.post("/api/task/revoke", handles[0].id).raise_for_status()
        assert [handle.status() for handle in handles] == ["cancelled"] + ["queued"] * 4
    assert flower.process.stop() == 0


def test_flower_lists_only_the_latest_requests_and_outlives_a_redis_restart(stack):
    worker, flower = stack.cheap(), Flower.start(stack, max_tasks=3)
    flower.inspected(worker.node)
    stack.redis.kill()
    assert flower.call("GET", "/api/queues/length").status_code == 503
    assert flower.post("/api/worker/shutdown", worker.node).status_code == 503
    assert flower.post("/api/task/revoke", "some-request").status_code == 503
    stack.redis.start()

    with Client(stack.url) as client:
        wait_until(lambda: client.embed("is anyone listening").result() and flower.tasks())
        ids = [handle.id for _ in range(5) if (handle := client.embed("word")).result()]
    flower.task_in("SUCCESS", ids[-1])
    assert set(flower.tasks()) == set(ids[-3:])


def test_a_login_guards_all_but_the_health_check(stack):
    flower = Flower.start(stack, ("admin", "a:b,c"), flower_login="admin:a:b,c")
    for path in ("/", "/tasks", "/api/tasks", "/api/queues/length"):
        assert flower.call("GET", path).status_code == 200
        for auth in (None, ("admin", "wrong"), ("admin", "pässword")):
            assert flower.call("GET", path, auth=auth).status_code == 401
    assert flower.call("GET", "/healthcheck", auth=None).status_code == 200


def test_a_bad_start_gives_one_clear_line(shared_stack):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, complaint in [
            (["--host", "0.0.0.0"], "BUSLOAD_FLOWER_LOGIN"),
            (["--flower-login", "no-colon"], "USER:PASSWORD"),
            ([], "pass another --host or --port"),
            (["--redis-url", "http://127.0.0.1"], "the Redis URL cannot be read"),
        ]:
            done = shared_stack.run("flower", "--port", taken.getsockname()[1], *flags)
            assert done.returncode == 1
            assert complaint in done.stderr
            assert len(done.stderr.splitlines()) == 1
