"""An embedding name keeps its weights until somebody promotes others, and says so while requests wait."""

import json
import shutil

import pytest

import busload

NEWER_WEIGHTS = {"CHEAP_FINGERPRINT": "cheap-2"}
PROMOTE = "`busload models promote 'my search' cheap-2`"


@pytest.fixture(scope="module")
def standby(shared_stack):
    """The only worker that is left of a name, with a request in line whose id is "waits"."""
    current = shared_stack.cheap(name="my search")
    standby = shared_stack.cheap(name="my search", env=NEWER_WEIGHTS)
    current.stop()
    with busload.Client(shared_stack.url) as client:
        client.embed("a bus", request_id="waits")
    return standby


def test_the_standby_logs_that_requests_wait_for_it(standby):
    standby.wait_for(lambda: f"switch to the standby with {PROMOTE}" in standby.log)


@pytest.mark.parametrize("command", [["status"], ["request", "waits"]])
def test_a_command_names_the_promotion(shared_stack, standby, command):
    assert PROMOTE in shared_stack.run(*command).stdout


def test_only_a_promotion_lets_other_weights_answer(stack, client, unserved):
    unserved()
    standby = stack.cheap(env=NEWER_WEIGHTS)
    handle = client.embed("a bus")
    standby.wait_for(lambda: "switch to the standby" in standby.log)
    assert client.embed("later", fingerprint="cheap-2").result(60) and handle.status() == "queued"
    stack.run("models", "promote", "cheap", "cheap-2", check=True)
    assert handle.result(60).fingerprint == "cheap-2"


def test_request_says_when_no_worker_serves_the_model(stack, client, unserved):
    unserved()
    assert "no worker serves 'cheap'" in stack.run("request", client.embed("a bus").id).stdout


@pytest.mark.slow
def test_unpin_lasts_through_restarts_and_takeovers(stack, client):
    stack.cheap().stop()
    stack.run("models", "unpin", "cheap", check=True)
    stack.redis.restart()
    for fingerprint in ("cheap-1", "cheap-2", "cheap-3"):
        worker = stack.cheap(env={"CHEAP_FINGERPRINT": fingerprint})
        assert client.embed("a bus").result(60).fingerprint == fingerprint
        worker.stop()


@pytest.mark.slow
def test_a_restarted_worker_loads_the_pinned_commit_unless_it_asks_for_other_weights(stack, client, tmp_path):
    from tests.support.encoders import save_tiny_embedder

    def publish(hub_id, seed):
        repository, commit = tmp_path / "hub" / f"models--{hub_id.replace('/', '--')}", str(seed) * 40
        shutil.copytree(save_tiny_embedder(tmp_path / commit, seed=seed), repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)

    def start(hub_id, **options):
        offline = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
        return stack.worker(embed=hub_id, name="search", threads=1, env=offline, wait=False, **options)

    publish("acme/search", 1)
    first = stack.ready(start("acme/search"))
    before = client.embed("a b c").result(60)
    first.stop()
    publish("acme/search", 2)
    publish("rival/search", 3)
    workers = [start("acme/search"), start("acme/search", revision="main"), start("rival/search")]
    for worker in workers:
        stack.ready(worker)

    (model,) = json.loads(stack.run("status", "--json").stdout)["models"]
    versions = {worker["pid"]: worker["fingerprint"] for worker in model["workers"]}
    assert (versions[workers[0].pid], len(set(versions.values()))) == (before.fingerprint, 3)
    assert client.embed("a b c").result(60).vectors == pytest.approx(before.vectors)
