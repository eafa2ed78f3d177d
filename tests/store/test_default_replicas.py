"""A `sentinel://` URL with no `min_replicas`, on a primary that has one replica."""

import signal
from contextlib import suppress

import pytest

import busload
from tests.support.sentinel import SentinelStack

pytestmark = pytest.mark.slow


@pytest.fixture
def pair(tmp_path):
    with SentinelStack(tmp_path, replica_count=1) as stack:
        stack.cheap().stop()  # so that the model is known, and its requests stay in line
        stack.settle()
        yield stack


def test_it_is_waited_for_unless_the_url_opts_out(pair):
    def waits_for_a_request(url):
        pair.redis.client.config_resetstat()
        with busload.Client(url) as client:
            client.embed("a")
        return "cmdstat_wait" in pair.redis.client.info("commandstats")

    assert (waits_for_a_request(pair.url), waits_for_a_request(f"{pair.url}&min_replicas=0")) == (True, False)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_requests_are_accepted_when_the_only_replica_is_gone(pair, fate):
    with busload.Client(pair.url) as client:
        client.embed("before")
        pair.nodes[1].process.signal(fate)
        assert client.embed("after").status() == "queued"


def test_a_failover_loses_no_accepted_request_and_the_new_primary_serves_alone(pair):
    with busload.Client(pair.url) as client, busload.Client(pair.url, redis_timeout=0.3) as hasty:
        accepted = [client.embed("before").id]
        with pair.cut_off_from_replicas():
            with suppress(busload.Overloaded, busload.RedisUnavailable):
                accepted.append(hasty.embed("too late").id)
            pair.redis.kill()
            pair.wait_for_failover()
        accepted.append(client.embed("after").id)
        assert {client.handle(id).status() for id in accepted} == {"queued"}


def test_a_primary_that_froze_is_not_taken_for_its_successors_replica(pair):
    pair.redis.process.signal(signal.SIGSTOP)
    pair.wait_for_failover()
    pair.redis.client.config_resetstat()
    with busload.Client(pair.url) as client:
        client.embed("after")
    assert "cmdstat_wait" not in pair.redis.client.info("commandstats")
