"""A tenant's own limits, and its part of a lane's. No worker runs, and time passes by edits to Redis."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import chain

import pytest

import busload
from busload.store import keys, tenants
from busload.store.claims import Update
from busload.store.history import Work
from busload.wire.results import Usage
from tests.support.line import line_on


@pytest.fixture
def line(shared_stack):
    shared_stack.redis.client.flushdb()
    with line_on(shared_stack, max_queued_items=100) as line:
        yield line


@pytest.fixture
def client_of(shared_stack, line):
    with ExitStack() as clients:

        def client_of(name, **settings):
            if settings:
                tenants.set_tenant(line.connection, name, **settings)
            return clients.enter_context(busload.Client(shared_stack.url, tenant=name))

        yield client_of


def accepted(client, tries, text="a bus", **options):
    handles = []
    with suppress(busload.Overloaded):
        while len(handles) < tries:
            handles.append(client.embed(text, **options))
    return handles


def refusal(client, text="a bus", **options):
    with pytest.raises(busload.Overloaded) as refused:
        client.embed(text, **options)
    return refused.value


def pass_seconds(stack, tenant, seconds):
    stack.redis.client.hincrby(keys.ALLOWANCE + tenant, "at", -1000 * seconds)


def test_the_limit_on_requests_holds_under_a_race_and_refills_evenly(shared_stack, client_of):
    racers = [client_of("a", requests_per_minute=3) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        [first, *others] = chain(*pool.map(accepted, racers, [9] * 4))
    assert len(others) == 2
    refused = refusal(racers[0])
    assert isinstance(refused, busload.RateLimited) and "3 requests a minute" in refused.message
    assert refused.limits.keys() == {"requests"} and refused.limits["requests"][:2] == (3, 0)
    assert 0 < refused.retry_after <= 20 and 40 < refused.limits["requests"].reset_after <= 60
    assert racers[0].embed("a bus", request_id=first.id).id == first.id  # a repeat is free
    assert len(accepted(client_of("b"), 9)) == 9
    pass_seconds(shared_stack, "a", 20)
    assert len(accepted(racers[0], 9)) == 1
    assert 0 < shared_stack.redis.client.ttl(keys.ALLOWANCE + "a") <= 60


def test_tokens_are_charged_in_advance_and_corrected_when_the_request_ends(line, client_of):
    client, text = client_of("a", tokens_per_minute=100), "x" * 300
    [handle] = accepted(client, 9, text)
    assert "100 tokens a minute" in refusal(client, text).message
    handle.cancel()
    for used, then_accepted in ((1, 1), (1000, 0)):
        accepted(client, 9, text)
        [claim] = line.claim([9, 0, 0, 0]).claims
        line.lease.settle([Update(claim, state="succeeded", work=Work(Usage(used, 0, used, 0)))])
        assert len(accepted(client, 9, text)) == then_accepted


def test_a_request_larger_than_the_limit_on_tokens_goes_and_leaves_a_debt(shared_stack, client_of):
    client = client_of("a", tokens_per_minute=100)
    client.embed("a bus")
    client.embed("x" * 4000)
    assert 500 < refusal(client).retry_after < 600
    pass_seconds(shared_stack, "a", 600)
    client.embed("x" * 4000)


@pytest.mark.parametrize("name", ["a", "default"])
def test_queued_items_are_counted_over_all_models_and_lanes(shared_stack, client_of, name):
    client = client_of(name, max_queued_items=5)
    with line_on(shared_stack, "other"):
        huge = client.embed(["a bus"] * 9, model="other", priority=9)
        assert refusal(client).limits["queued_items"][:2] == (5, 0)
        huge.cancel()
        client.embed(["a bus"] * 3, model="other", priority=9)
        assert len(accepted(client, 9)) == 2


def test_with_no_tenants_a_lane_fills_and_with_them_there_is_always_room_for_another(client_of):
    assert len(accepted(client_of("default"), 200)) == 100
    assert [len(accepted(client_of(name), 200)) for name in "abc"] == [16, 3, 1]
    assert [len(accepted(client_of(name), 200, priority=9)) for name in ("a", "default", "b")] == [80, 16, 3]
    refused = refusal(client_of("a"), priority=9)
    assert not isinstance(refused, busload.RateLimited) and "four fifths" in refused.message


def test_one_tenants_uncollected_results_do_not_shut_another_out(shared_stack, client_of):
    hoarder, other = client_of("a"), client_of("b")
    with line_on(shared_stack, "small", max_kept_bytes=100_000) as small:
        hoard = hoarder.embed("a bus", model="small")
        [claim] = small.claim([9, 0, 0, 0]).claims
        small.lease.settle([Update(claim, state="succeeded", result=bytes(80_000))])
    assert "kept results" in refusal(hoarder, model="small").message
    assert accepted(other, 1, model="small")
    assert shared_stack.survey().queues[small.queue].lanes[0].kept_bytes > 80_000
    assert hoard.forget() and accepted(hoarder, 1, model="small")


def test_one_tenants_bytes_do_not_shut_another_out(shared_stack, client_of):
    hoarder, other = client_of("a"), client_of("b")
    with line_on(shared_stack, "small", max_queued_bytes=100_000):
        assert len(accepted(hoarder, 99, model="small")) > len(accepted(other, 99, model="small")) > 1
        assert "bytes" in refusal(other, model="small").message


def test_a_tenant_cannot_forget_anothers_stock_result(shared_stack, line, client_of):
    redis = shared_stack.redis.client
    redis.lpush(line.queue, json.dumps({"headers": {"id": "task", "busload_tenant": "a"}}))
    line.claim([9, 0, 0, 0])  # which moves it to its tenant's line
    [claim] = line.claim([9, 0, 0, 0]).claims
    line.lease.settle([Update(claim, state="succeeded", result=b"{}")])
    assert not client_of("default").handle("task").forget()
    assert redis.get(keys.RESULT + "task") == b"{}"
