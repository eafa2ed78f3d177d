"""Workers that die, freeze, hang or are told to stop."""

import json
import signal

import httpx
import numpy as np
import pytest

import busload
from tests.support.cheap import answer_of, vector_of
from tests.support.stored import record_of
from tests.support.waiting import wait_until

RECORD = {"CHEAP_RECORD": "1"}


def counters(stack, kind="embed"):
    return stack.survey().queues[f"busload.{kind}.cheap"].totals


def test_a_killed_workers_requests_go_back_to_the_front_of_their_own_lane(stack, client):
    victim = stack.cheap(env=RECORD, lease=1, max_batch_size=1)
    stack.cheap("generate", lease=1)  # any worker recovers them
    handles = [client.embed(text, priority=6) for text in ("!gate g", "second", "third")]
    wait_until(lambda: stack.calls() and handles[1].status() == "running")
    victim.kill()
    wait_until(lambda: handles[0].status() == "queued")
    assert [lane.length for lane in stack.survey().queues["busload.embed.cheap"].lanes] == [0, 0, 3, 0]

    stack.open_gate("g")
    stack.cheap(env=RECORD, max_batch_size=1)
    list(client.as_completed(handles, 60))
    assert stack.calls() == [["!gate g"], ["!gate g"], ["second"], ["third"]]


def test_a_frozen_worker_cannot_overwrite_a_result(stack, client):
    frozen = stack.cheap(env=RECORD | {"CHEAP_FINGERPRINT": "frozen"}, lease=1)
    stack.run("models", "unpin", "cheap", check=True)
    handle = client.embed("!gate g")
    wait_until(stack.calls)
    frozen.signal(signal.SIGSTOP)
    stack.open_gate("g")
    heir = stack.cheap(lease=1)
    assert handle.result(60).fingerprint == "cheap-1"
    stored = stack.redis.client.get(f"celery-task-meta-{handle.id}")

    heir.stop()
    frozen.signal(signal.SIGCONT)
    assert client.embed("it still works").result(60).fingerprint == "frozen"
    assert stack.redis.client.get(f"celery-task-meta-{handle.id}") == stored
    assert counters(stack)["succeeded"] == 2


def test_work_that_outlasts_the_lease_runs_once(stack, client):
    for worker in [stack.cheap(env=RECORD, lease=2, wait=False) for _ in range(2)]:
        stack.ready(worker)
    client.embed("!sleep 4").result(60)
    assert stack.calls() == [["!sleep 4"]]


def test_sigterm_finishes_what_runs_and_hands_back_the_rest(stack, client):
    worker = stack.cheap(env=RECORD, max_batch_size=1, grace_period=60)
    running, claimed = client.embed("!gate g"), client.embed("claimed")
    wait_until(lambda: stack.calls() and claimed.status() == "running")
    worker.signal(signal.SIGTERM)
    wait_until(lambda: claimed.status() == "queued")
    assert httpx.get(f"{worker.metrics_url}/ready").status_code == 503
    stack.open_gate("g")
    assert worker.wait() == 0
    assert (running.status(), claimed.status()) == ("succeeded", "queued")
    assert not stack.survey().workers


@pytest.mark.slow
def test_handing_back_is_not_an_attempt(stack, client):
    for stops in range(1, 4):
        worker = stack.cheap(env=RECORD, grace_period=0)
        handle = client.embed("!gate g", request_id="patient")
        wait_until(lambda stops=stops: len(stack.calls()) == stops)
        assert worker.stop() == 0
        assert handle.status() == "queued"
    assert "deaths" not in record_of(stack, "patient")


def test_a_request_that_kills_workers_fails_alone_and_can_be_retried(stack, client, unserved):
    unserved()
    innocent, poison, other = (
        client.embed("before"),
        client.embed(["!die", "b"], priority=1),
        client.embed("after"),
    )
    for _ in range(3):
        assert stack.cheap(env=RECORD, lease=1, wait=False).wait() == -signal.SIGKILL
    survivor = stack.cheap(lease=1)
    with pytest.raises(busload.RequestFailed) as failure:
        poison.result(60)
    assert failure.value.code == "poison"
    assert np.array_equal(innocent.result(60).vectors[0], vector_of("before"))
    assert np.array_equal(other.result(60).vectors[0], vector_of("after"))
    assert stack.calls()[-1] == ["!die", "b"]

    (letter,) = json.loads(stack.run("dead", "list", "--json").stdout)
    assert (letter["id"], letter["reason"]) == (poison.id, "poison")
    survivor.stop()
    old, _, new = stack.run("dead", "retry", poison.id).stdout.split()
    stack.cheap(env={"CHEAP_HARMLESS": "1"})
    assert client.handle(new).result(60).retry_of == old == poison.id
    assert poison.status() == "failed"
    assert stack.survey().dead_letters == 0


@pytest.mark.parametrize("kind", ["embed", "generate"])
def test_a_hung_model_call_ends_the_worker_and_counts_against_its_request(stack, client, kind):
    stack.cheap("rerank", lease=4)
    worker = stack.cheap(kind, batch_timeout=0.5, lease=4)
    handle = getattr(client, kind)("!hang")
    assert worker.wait() == 1
    assert "--batch-timeout" in worker.log
    wait_until(lambda: handle.status() == "queued")
    assert record_of(stack, handle.id)["deaths"] == 1


def test_a_dead_drain_thread_ends_the_worker(stack, client):
    worker = stack.cheap()
    client.embed("!exit-while-preparing")
    assert worker.wait() == 1
    assert "the drain thread died" in worker.log


def test_a_stream_goes_on_from_where_its_worker_died(stack, client):
    victim = stack.cheap("generate", lease=1)
    handle = client.generate(["!gate g", "quick"], max_tokens=10)
    stream = handle.stream(timeout=60)
    chunks = [next(stream) for _ in range(13)]
    victim.kill()
    stack.open_gate("g")
    stack.cheap("generate", lease=1, env=RECORD)
    chunks += stream
    texts = ["".join(chunk.text for chunk in chunks if chunk.index == index) for index in (0, 1)]
    assert (
        texts
        == [item.text for item in handle.result().items]
        == [answer_of("!gate g", 10), answer_of("quick", 10)]
    )
    assert stack.calls() == [["!gate g"]] * 7


def test_a_stream_is_never_continued_by_another_model(stack, client):
    victim = stack.cheap("generate", grace_period=0, version_wait=1)
    stream = client.generate("!gate g").stream(timeout=60)
    next(stream)
    victim.stop()
    stack.cheap("generate", env={"CHEAP_FINGERPRINT": "new weights"})
    with pytest.raises(busload.RequestFailed) as failure:
        list(stream)
    assert failure.value.code == "fingerprint_mismatch"


def test_a_worker_that_is_stopped_closes_its_engine(stack):
    worker = stack.cheap(env=RECORD)
    assert not (stack.folder / "closed").exists()
    worker.stop()
    assert (stack.folder / "closed").exists()
