"""What a release left in Redis, opened by today's client, commands and workers."""

import json
import signal
from types import SimpleNamespace

import pytest

import busload
from tests.compatibility.traffic import REQUESTS, lost, read, start_workers, stop_workers, submit
from tests.support.cheap import vector_of
from tests.support.waiting import wait_until

LANES = {f"lane-{n}": ("embed", {"input": f"lane {n}", "priority": n}) for n in (9, 6, 3, 0)}


def leave_waiting(url, requests, lanes):
    """With no worker running: queue requests in every way, and end two of them where they wait."""
    from tests.support.stock import stock_celery

    with busload.Client(url) as client, stock_celery(url) as app:
        for name, (method, arguments) in (requests | lanes).items():
            getattr(client, method)(**arguments, request_id=f"queued-{name}")
        for name, (_, arguments) in lanes.items():
            options = {"queue": "busload.embed.cheap", "priority": arguments["priority"]}
            app.send_task("busload.embed", [], {"input": name}, task_id=f"stock-{name}", **options)
        client.embed("never", request_id="cancelled").cancel()
        client.embed("never", request_id="expired", expires=0.001)


def listed(stack, command):
    done = stack.run(command, "list", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def stored(shared_old):
    """A Redis that only the release has touched, and what the release itself reads there."""
    old = shared_old
    # The first model of a kind is its default, until the command below says otherwise.
    first = old.cheap(name="first", max_queued_items=1)
    workers = start_workers(old)
    assert old.run("models", "default", "cheap", "--kind", "embed").returncode == 0
    finished = old.call(submit, old.url, REQUESTS)
    read(old.url, finished)
    stop_workers([first, *workers.values()])
    old.call(leave_waiting, old.url, REQUESTS, LANES)
    ids = [*finished, "cancelled", "expired"]
    outcomes = dict(zip(ids, old.call(read, old.url, ids), strict=True))
    return SimpleNamespace(outcomes=outcomes, models=listed(old, "models"))


def read_by_id(url, ids, prefix=""):
    return dict(zip(ids, read(url, [prefix + name for name in ids]), strict=True))


def test_results_errors_and_streams_read_as_they_did(shared_stack, stored):
    statuses = {outcome["status"] for outcome in stored.outcomes.values()}
    assert statuses == {"succeeded", "failed", "cancelled", "expired"}
    assert stored.outcomes["generate"]["stream"][0]["logprobs"]
    # A message may be put better. Programs match the code.
    assert lost(stored.outcomes, read_by_id(shared_stack.url, stored.outcomes), ignoring={"message"}) == []


def test_a_request_id_that_the_release_used_still_names_its_request(shared_stack, stored):
    assert submit(shared_stack.url, REQUESTS) == list(REQUESTS)
    with pytest.raises(busload.Conflict):
        submit(shared_stack.url, {"embed": ("embed", {"input": "another body"})})


def test_the_registry_keeps_its_models_their_limits_and_its_default(shared_stack, stored):
    assert {m["name"]: m["default"] for m in stored.models if m["kind"] == "embed"} == {
        "cheap": True,
        "first": False,
    }
    today = listed(shared_stack, "models")
    assert lost(stored.models, today, ignoring={"workers", "pinned"}) == []
    assert all(model["pinned"] == (model["kind"] == "embed") for model in today)
    with busload.Client(shared_stack.url) as client:
        client.embed("fills the lane", model="first")
        with pytest.raises(busload.Overloaded):
            client.embed("one too many", model="first")


def test_requests_queued_in_every_lane_get_the_answers_that_the_release_gave(shared_stack, stored):
    start_workers(shared_stack)
    expected = {name: stored.outcomes[name] for name in REQUESTS}
    # How an answer is cut into chunks depends on timing, as does the rest of these.
    unsteady = {"id", "timing", "message", "stream", "resumed stream"}
    assert lost(expected, read_by_id(shared_stack.url, REQUESTS, "queued-"), unsteady) == []
    for name, outcome in read_by_id(shared_stack.url, LANES, "queued-").items():
        assert outcome["result"]["vectors"] == [vector_of(LANES[name][1]["input"]).tolist()]
    for name in LANES:
        meta = wait_until(lambda name=name: shared_stack.redis.client.get(f"celery-task-meta-stock-{name}"))
        assert json.loads(meta)["result"]["items"][0]["embedding"] == vector_of(name).tolist()


@pytest.mark.slow
def test_a_repeat_of_the_releases_request_is_known_after_the_default_has_moved(stack, old, client):
    worker = old.cheap(name="first")
    old.call(submit, old.url, {"order": ("embed", {"input": "a bus"})})
    client.handle("order").result(60)
    worker.stop()
    stack.cheap(name="second")
    stack.run("models", "default", "second", check=True)
    assert client.embed("a bus", request_id="order").result(60).model == "first"
    with pytest.raises(busload.Conflict):
        client.embed("a bus", request_id="order", model="second")


@pytest.mark.slow
def test_dead_letters_are_listed_as_they_were_and_can_be_retried(stack, old, client):
    victim = old.cheap(lease=1)
    stack.redis.client.lpush("busload.embed.cheap", b"no message \xff")
    old.call(submit, old.url, {"poison": ("embed", {"input": "!die", "priority": 3})})
    for _ in range(2):
        assert victim.wait() == -signal.SIGKILL
        victim = old.cheap(lease=1, wait=False)
    assert victim.wait() == -signal.SIGKILL
    survivor = old.cheap(lease=1)
    with pytest.raises(busload.RequestFailed) as failed:
        client.handle("poison").result(60)
    assert failed.value.code == "poison"
    survivor.kill()

    letters = listed(old, "dead")
    assert len(letters) == 2
    assert lost(letters, listed(stack, "dead")) == []
    stack.cheap(wait=False, env={"CHEAP_HARMLESS": "1"})
    *_, retry = stack.run("dead", "retry", "poison").stdout.split()
    result = client.handle(retry).result(60)
    assert (result.retry_of, result.vectors.tolist()) == ("poison", [vector_of("!die").tolist()])
