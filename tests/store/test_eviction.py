"""Workers and gateways on a Redis that may evict, as managed ones come."""

import pytest

from tests.support.gateway import start_gateway
from tests.support.processes import Stack

EVICTING = ("--maxmemory", "64mb", "--maxmemory-policy", "volatile-lru")


@pytest.fixture
def evicting(tmp_path):
    with Stack(tmp_path, *EVICTING) as stack:
        yield stack


def test_a_worker_refuses_to_start(evicting):
    refusal = evicting.run("worker", "--embed", "anything")
    assert (refusal.returncode, "--allow-eviction" in refusal.stderr) == (1, True)


def test_a_gateway_refuses_to_start(evicting):
    refusal = evicting.run("gateway", "--port", 0, "--data-dir", evicting.folder / "data", timeout=60)
    assert (refusal.returncode, "--allow-eviction" in refusal.stderr) == (1, True)


@pytest.mark.slow
def test_a_gateway_that_started_while_redis_was_away_stops_when_it_answers(evicting):
    evicting.redis.kill()
    gateway = start_gateway(evicting)
    evicting.redis.start()
    assert (gateway.wait(), "--allow-eviction" in gateway.log) == (1, True)


@pytest.mark.slow
def test_both_serve_when_eviction_is_allowed(evicting):
    evicting.cheap(allow_eviction=True)
    gateway = start_gateway(evicting, allow_eviction=True)
    assert gateway.http.post("/v1/embeddings", json={"input": "a"}).status_code == 200


@pytest.mark.slow
def test_a_worker_that_is_denied_info_starts_and_says_that_it_cannot_check(stack):
    stack.redis.client.execute_command(
        "ACL", "SETUSER", "app", "on", ">word", "~*", "&*", "+@all", "-@dangerous"
    )
    worker = stack.cheap(redis_url=stack.url.replace("//", "//app:word@"))
    assert "cannot check Redis's eviction" in worker.log
