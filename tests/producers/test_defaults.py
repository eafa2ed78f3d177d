"""Only `models default` changes which model answers a call that names none, and a wipe loses no choice."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import busload
from tests.support.gateway import error_of, start_gateway
from tests.support.waiting import wait_until


def models(stack):
    return {model["name"]: model for model in json.loads(stack.run("models", "list", "--json").stdout)}


def embed(gateway, **body):
    return gateway.http.post("/v1/embeddings", json={"input": "a bus", **body})


def wipe(stack, *workers):
    for worker in workers:
        worker.kill()
    stack.redis.client.flushall()


@pytest.fixture
def heir(stack):
    """The worker of another model, beside a default that has been removed."""
    stack.cheap(name="first").stop()
    worker = stack.cheap(name="second")
    stack.run("models", "remove", "first", check=True)
    return worker


def test_removing_the_default_leaves_none_even_when_another_model_starts(stack, client, heir):
    stack.cheap(name="third")
    with pytest.raises(busload.UnknownModel, match="busload models default"):
        client.embed("a bus")


@pytest.mark.slow
def test_a_gateway_remembers_that_there_is_no_default(stack, heir):
    gateway = start_gateway(stack)
    error_of(embed(gateway), 404)
    wipe(stack, heir)
    stack.cheap(name="second")
    assert "busload models default" in error_of(embed(gateway), 404)["message"]


@pytest.mark.slow
def test_a_first_model_that_never_loaded_does_not_keep_the_default(stack, client):
    assert stack.run("worker", "--embed", stack.folder / "no-such-folder").returncode == 1
    stack.cheap()
    assert client.embed("a bus").result(60).model == "cheap"


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [False, True])
def test_a_gateway_puts_the_default_back_whichever_worker_restarts_first(stack, client, chosen):
    workers = [stack.cheap(name=name) for name in ("first", "second")]
    gateway = start_gateway(stack)
    default, other = ("second", "first") if chosen else ("first", "second")
    if chosen:
        stack.run("models", "default", default, check=True)
    assert embed(gateway).json()["model"] == default
    wipe(stack, *workers)
    stack.cheap(name=other)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(embed, gateway)
        wait_until(lambda: stack.redis.client.llen(f"busload.embed.{default}"))
        stack.cheap(name=default)
    assert waiting.result().json()["model"] == client.embed("a bus").result(60).model == default


def test_a_gateway_puts_back_the_pinned_version_and_the_aliases_of_a_model_with_no_worker(stack):
    stack.cheap().stop()
    stack.run("models", "alias", "search", "cheap", check=True)
    gateway = start_gateway(stack)
    gateway.http.get("/ready")
    wipe(stack)
    stack.cheap(env={"CHEAP_FINGERPRINT": "cheap-2"})
    restored = wait_until(lambda: (model := models(stack)["cheap"])["aliases"] and model)
    assert (restored["fingerprint"], restored["pinned"], restored["aliases"]) == ("cheap-1", True, ["search"])


@pytest.mark.slow
def test_a_gateway_brings_back_nothing_of_a_model_that_was_removed(stack):
    stack.cheap().stop()
    stack.run("models", "alias", "search", "cheap", check=True)
    gateway = start_gateway(stack)
    gateway.http.get("/ready")
    stack.run("models", "remove", "cheap", check=True)
    gateway.http.get("/ready")
    stack.cheap(env={"CHEAP_FINGERPRINT": "cheap-2"})
    anew = models(stack)["cheap"]
    assert (anew["fingerprint"], anew["aliases"]) == ("cheap-2", [])
