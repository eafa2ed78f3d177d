"""Requests that end in the middle of a long lane."""

import json
import random

import pytest

from busload.errors import ConfigurationError
from busload.store import keys
from busload.store.claims import Update
from busload.store.upkeep import do_what_is_due, remove_model
from tests.support.line import line_on
from tests.support.stored import record_of


@pytest.fixture
def line(stack):
    with line_on(stack) as line:
        yield line


def depth(stack, line):
    lane = stack.survey().queues[line.queue].lanes[0]
    assert lane.items == lane.length
    return lane.length


def claim_all(line):
    ids = []
    while (claimed := line.claim([500, 0, 0, 0])).claims or claimed.left[0]:
        ids += [claim.id for claim in claimed.claims]
    return ids


def test_a_cancel_or_an_expiry_walks_no_long_lane_and_the_rest_keep_their_order(stack, line):
    ids, redis = line.admit(1000), stack.redis.client
    cancelled, expired = [*ids[::5], ids[-1]], ids[1::5]
    redis.config_resetstat()
    line.cancel(cancelled)
    for id in expired:
        redis.set(keys.RECORD + id, json.dumps(record_of(stack, id) | {"deadline": 1}))
    redis.zadd(keys.queue_key(line.queue, "timers"), {f"expire {id}": 1 for id in expired})
    redis.zadd(keys.ALARMS, {line.queue: 1})
    do_what_is_due(line.connection)
    assert not {"cmdstat_lrem", "cmdstat_lrange", "cmdstat_lset"} & redis.info("commandstats").keys()

    left = [id for id in ids if id not in {*cancelled, *expired}]
    assert depth(stack, line) == len(left)
    assert claim_all(line) == left
    assert all(redis.ttl(keys.RECORD + id) > 0 for id in cancelled + expired)
    assert not redis.exists(line.queue)


def test_with_no_worker_a_lane_that_is_all_cancelled_is_emptied(stack, line):
    ids = line.admit(600)
    random.Random(1).shuffle(ids)
    for id in ids:
        line.cancel([id])
    assert depth(stack, line) == 0
    assert not stack.redis.client.exists(line.queue)


def test_dead_messages_between_live_ones_take_bounded_memory(stack, line):
    live = line.admit(1500)
    for _ in range(60):
        large = line.admit(8, "x" * 40_000)
        live += line.admit(1)
        line.cancel(large)
        # In all, they come to 25 MB.
        assert stack.redis.client.memory_usage(line.queue, samples=0) < 8 * 2**20
    assert depth(stack, line) == len(live)
    assert claim_all(line) == live


def test_a_dead_message_does_not_run_once_its_record_has_expired(stack, line):
    ids = line.admit(300)
    line.cancel([middle := ids.pop(150)])
    stack.redis.client.delete(keys.RECORD + middle, keys.RESULT + middle)
    assert claim_all(line) == ids


def test_a_model_is_removed_a_page_at_a_time_and_only_stock_messages_stay(stack, line):
    redis = stack.redis.client
    stock = [json.dumps({"headers": {"id": f"stock-{n}"}, "body": ""}).encode() for n in range(1500)]
    redis.lpush(line.queue, *stock)
    ids = line.admit(1500)
    line.cancel(ids[::3])
    with pytest.raises(ConfigurationError, match="requests are waiting"):
        remove_model(line.connection, line.model, force=False)
    remove_model(line.connection, line.model, force=True)

    assert redis.lrange(line.queue, 0, -1) == stock[::-1]
    assert [record_of(stack, id)["state"] for id in ids] == ["cancelled", "failed", "failed"] * 500
    assert all(redis.ttl(keys.RECORD + id) > 0 for id in ids)
    assert stack.survey().result_bytes == sum(record_of(stack, id)["kept"] for id in ids)


def test_a_cancel_after_a_purge_by_hand_drops_no_stock_message(stack, line):
    purged = line.admit(2)
    stack.redis.client.delete(line.queue)
    stack.redis.client.lpush(line.queue, stock := b'{"headers": {"id": "stock"}, "body": ""}')
    line.cancel(purged)
    assert stack.redis.client.lrange(line.queue, 0, -1) == [stock]


def test_removing_a_model_fails_its_delayed_requests(stack, line):
    stack.redis.client.lpush(line.queue, b'{"headers": {"id": "later"}, "body": ""}')
    [claim] = line.claim([1, 0, 0, 0]).claims
    line.lease.settle([Update(claim, eta=claim.arrived + 3600)])
    remove_model(line.connection, line.model, force=True)
    assert record_of(stack, "later")["state"] == "failed"
