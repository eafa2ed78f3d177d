"""Backpressure, lanes and deadlines."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import busload
from busload.producers import session
from tests.support.line import line_on
from tests.support.waiting import wait_until

RECORD = {"CHEAP_RECORD": "1"}


def lanes(stack, kind="embed"):
    return stack.survey().queues[f"busload.{kind}.cheap"].lanes


def test_the_limit_on_items_holds_under_a_race_and_is_per_lane(stack, client, unserved):
    unserved(max_queued_items=10)

    def accepted(number):
        with busload.Client(stack.url) as own:
            try:
                return own.embed([f"a {number}", f"b {number}"], priority=9)
            except busload.Overloaded as refusal:
                assert refusal.retry_after > 0

    with ThreadPoolExecutor(8) as pool:
        handles = list(filter(None, pool.map(accepted, range(24))))
    assert len(handles) == 5
    assert client.embed("urgent").status() == "queued"

    handles[2].cancel()
    assert (lanes(stack)[3].length, lanes(stack)[3].items) == (4, 8)
    assert accepted(99)


def test_the_limit_on_bytes_counts_the_expected_result(stack, client, unserved):
    unserved(max_queued_bytes="100KB", env={"CHEAP_DIMENSIONS": "4096"})
    client.embed(["a", "b", "c"])
    with pytest.raises(busload.Overloaded, match="100,000 bytes"):
        client.embed(["d", "e"])
    assert client.embed(["d", "e"], dimensions=8).status() == "queued"


def test_a_caller_can_block_until_there_is_room(stack, client, unserved):
    unserved(max_queued_items=1)
    client.embed("first")
    with pytest.raises(busload.Overloaded):
        client.embed("second", block=0.1)
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(client.embed, "second", block=True)
        stack.cheap(max_queued_items=1)
        assert blocked.result(60).result(60).vectors.shape == (1, 8)


def test_a_large_request_that_blocks_is_not_starved_by_small_ones(stack, client, monkeypatch):
    monkeypatch.setattr(session, "_HOLD_AFTER_SECONDS", 0)
    with line_on(stack, max_queued_items=10) as line, ThreadPoolExecutor() as pool:
        small = [client.embed("small") for _ in range(10)]
        large = pool.submit(client.embed, ["large"] * 4, block=30)

        def a_small_one_finds_no_room():
            """Though one has just left, whose place it would otherwise take."""
            small.pop(0).cancel()
            with suppress(busload.Overloaded):
                small.append(client.embed("small"))
            return len(small) < 10

        wait_until(a_small_one_finds_no_room)
        while len(small) > 6:
            a_small_one_finds_no_room()
        assert large.result(60).status() == "queued"
        assert stack.survey().queues[line.queue].lanes[0].items == 10


def test_retry_after_follows_the_measured_drain_rate(stack, client):
    stack.cheap(max_queued_items=50, max_batch_size=1, env={"CHEAP_CALL_MS": "20"})
    for handle in [client.embed(f"text {n}") for n in range(20)]:
        handle.result(60)
    client.embed(["!gate g"] * 200)
    with pytest.raises(busload.Overloaded) as refusal:
        client.embed(["a"] * 200)
    # At no more than 50 items a second, 200 take four seconds; with no measurement it would say one.
    assert refusal.value.retry_after > 3


def test_urgent_work_goes_first_and_bulk_work_keeps_its_share(stack, client, unserved):
    unserved()
    handles = [client.embed([f"bulk {n}-{i}" for i in range(10)], priority=9) for n in range(30)]
    handles += [client.embed([f"urgent {n}-{i}" for i in range(100)]) for n in range(9)]
    stack.cheap(env=RECORD, max_batch_size=10)
    list(client.as_completed(handles, 60))
    order = [text.split()[0] for call in stack.calls() for text in call]
    assert order[:80] == ["urgent"] * 80
    contended = list(itertools.dropwhile(lambda lane: lane == "bulk", reversed(order)))
    assert 0.08 <= contended.count("bulk") / len(contended) <= 0.2


def test_among_claimed_requests_the_nearest_deadline_goes_first(stack, client, unserved):
    unserved()
    handles = [client.embed(text, expires=expires) for text, expires in [("c", None), ("b", 900), ("a", 600)]]
    stack.cheap(env=RECORD)
    list(client.as_completed(handles, 60))
    assert stack.calls() == [["a", "b", "c"]]


def test_a_request_expires_with_no_worker_and_gives_its_quota_back(stack, client, unserved):
    unserved(max_queued_items=1)
    with pytest.raises(busload.RequestExpired):
        client.embed("awaited", expires=0.2).result(60)
    unwatched = client.embed("unwatched", expires=0.05)
    client.embed("next", block=60)
    assert unwatched.status() == "expired"
    assert (lanes(stack)[0].length, lanes(stack)[0].items) == (1, 1)


def test_a_request_expires_behind_a_long_batch_and_never_runs(stack, client):
    stack.cheap(env=RECORD)
    long = client.embed("!gate g")
    wait_until(stack.calls)
    with pytest.raises(busload.RequestExpired):
        client.embed("late", expires=0.3).result(60)
    stack.open_gate("g")
    long.result(60)
    client.embed("after").result(60)
    assert stack.calls() == [["!gate g"], ["after"]]


def test_results_expire_and_leave_no_key(stack, client):
    stack.cheap("generate", result_ttl=0.3)
    handle = client.generate("a")
    wait_until(lambda: not stack.redis.client.keys(f"*{handle.id}*"))
    with pytest.raises(busload.UnknownRequest):
        handle.status()
