"""Tenants' shares of a lane, through the scripts. test_lease_scripts.py holds those to the policy."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from busload.store import keys, tenant_removal, tenants
from busload.store.claims import Update
from busload.store.history import Work
from busload.store.upkeep import remove_model
from busload.store.usage import read_usage
from busload.wire.results import Usage
from busload.wire.tenants import HEAD_START_TOKENS
from tests.support.line import line_on, register
from tests.support.stored import record_of


@pytest.fixture
def redis(shared_stack):
    shared_stack.redis.client.flushdb()
    return shared_stack.redis.client


@pytest.fixture
def line(shared_stack, redis):
    with line_on(shared_stack) as line:
        yield line


def claim(line, room, passing=()):
    return line.claim([room, 0, 0, 0], passing={0: passing}).claims


def finish(line, claims, tokens_of):
    works = [Work(Usage(tokens_of(claim), 0, tokens_of(claim), 0)) for claim in claims]
    updates = [Update(c, state="succeeded", result=b"{}", work=w) for c, w in zip(claims, works, strict=True)]
    assert set(line.lease.settle(updates)) == {"succeeded"}


def push_stock(redis, line, tenant, numbers):
    ids = [f"{tenant}-{number}" for number in numbers]
    redis.lpush(line.queue, *(json.dumps({"headers": {"id": id, "busload_tenant": tenant}}) for id in ids))
    return ids


def test_tokens_are_shared_by_weight_however_wrong_the_estimates(line):
    true_tokens = {"short": 20, "long": 200, "default": 50}
    tenants.set_tenant(line.connection, "short", weight=2)
    queued = {name: line.admit(1500, tenant=name, tokens=64) for name in true_tokens}
    served = {name: [] for name in true_tokens}
    for _ in range(100):
        finish(line, claims := claim(line, 16), lambda claim: true_tokens[claim.tenant])
        for each in claims:
            served[each.tenant].append(each.id)
    tokens = {name: len(ids) * true_tokens[name] for name, ids in served.items()}
    assert tokens["short"] / 2 == pytest.approx(tokens["long"], rel=0.1)
    assert tokens["default"] == pytest.approx(tokens["long"], rel=0.1)
    assert all(ids == queued[name][: len(ids)] for name, ids in served.items())
    assert {row.tenant: row.prompt_tokens for row in read_usage(line.connection)} == tokens


weights_and_costs = st.tuples(st.sampled_from([0.5, 1, 2, 5]), st.integers(1, 500))


@settings(max_examples=10)
@given(st.dictionaries(st.sampled_from("abcdef"), weights_and_costs, min_size=2), st.integers(1, 12))
def test_backlogged_tenants_are_never_further_apart_than_one_claim(shared_stack, senders, room):
    shared_stack.redis.client.flushdb()
    step = {name: cost / weight for name, (weight, cost) in senders.items()}
    with line_on(shared_stack) as line:
        for name, (weight, cost) in senders.items():
            tenants.set_tenant(line.connection, name, weight=weight)
            line.admit(20 * room, tenant=name, tokens=cost)
        served = dict.fromkeys(senders, 0.0)
        for _ in range(20):
            claims = claim(line, room)
            assert len(claims) == room
            for each in claims:
                served[each.tenant] += step[each.tenant]
            assert max(served.values()) - min(served.values()) <= room * max(step.values()) + 1e-6


def test_an_idle_tenant_saves_nothing_up(line):
    line.admit(1, tenant="idle", tokens=10)
    line.admit(100, tenant="busy", tokens=10)
    claim(line, 50)
    line.admit(100, tenant="idle", tokens=10)
    assert Counter(each.tenant for _ in range(20) for each in claim(line, 1)) == {"busy": 10, "idle": 10}


def test_a_pause_after_a_huge_request_sheds_no_debt(line):
    line.admit(1, tenant="huge", tokens=1000)
    line.admit(200, tenant="steady", tokens=10)
    order = [each.tenant for _ in range(51) for each in claim(line, 1)]
    line.admit(1, tenant="huge", tokens=1000)
    order += [each.tenant for _ in range(51) for each in claim(line, 1)]
    assert order == ["huge", *["steady"] * 100, "huge"]


def test_a_claim_makes_no_more_calls_among_a_thousand_tenants_than_among_ten(shared_stack, redis):
    calls = []
    for number in (10, 1000):
        with line_on(shared_stack, f"among-{number}") as line:
            for tenant in range(number):
                line.admit(8, tenant=f"t{tenant}")
            claim(line, 1)  # loads the script
            redis.config_resetstat()
            assert len(claim(line, 32)) == 32
            calls.append(sum(command["calls"] for command in redis.info("commandstats").values()))
            assert shared_stack.survey().queues[line.queue].lanes[0].length == 8 * number - 33
    assert calls[1] <= calls[0]


def test_a_worker_that_is_full_of_one_tenants_work_still_gets_anothers_but_not_for_ever(line):
    line.admit(200, tenant="heavy", tokens=1000)
    claim(line, 4)
    other = line.admit(200, tenant="other", tokens=1000)
    served = [each.id for _ in range(20) for each in claim(line, 2, passing=["heavy"])]
    assert served == other[:5]


@pytest.mark.parametrize(("cost", "weight"), [(100, 4), (1000, 1), (5000, 0.5)])
def test_a_tenant_that_is_passed_over_falls_behind_by_a_head_start_and_no_more(line, cost, weight):
    tenants.set_tenant(line.connection, "other", weight=weight)
    line.admit(1, tenant="held")
    line.admit(200, tenant="other", tokens=cost)
    assert len(claim(line, 100, passing=["held"])) == HEAD_START_TOKENS // cost + 1


def test_a_stock_message_that_names_a_tenant_passes_other_tenants_backlogs(line, redis):
    tenants.set_tenant(line.connection, "light")
    backlog = line.admit(300, tokens=64)
    flood = push_stock(redis, line, "heavy", range(300))
    [light] = push_stock(redis, line, "light", [0])
    claims = [each for _ in range(3) for each in claim(line, 6)]  # each looks at 256 more
    assert light in [each.id for each in claims]
    while more := claim(line, 100):
        claims += more
    for tenant, ids in {"default": backlog, "heavy": flood, "light": [light]}.items():
        assert [each.id for each in claims if each.tenant == tenant] == ids
    finish(line, claims, lambda _: 1)
    assert {row.tenant: row.requests for row in read_usage(line.connection)} == Counter(
        c.tenant for c in claims
    )


def test_a_stock_message_finds_its_tenant_though_nobody_has_set_one_up(line, redis):
    ids = push_stock(redis, line, "search", range(3))
    assert (line.claim([9, 0, 0, 0]).claims, line.claim([0, 0, 0, 0]).left[0]) == ([], 3)
    assert [(each.id, each.tenant) for each in claim(line, 9)] == [(id, "search") for id in ids]


@pytest.mark.parametrize("name", ["", "a b", "x" * 49, 7, {"a": 1}, "default"])
def test_a_stock_message_whose_header_is_no_other_tenants_name_stays_the_default_tenants(line, redis, name):
    redis.lpush(line.queue, json.dumps({"headers": {"id": "odd", "busload_tenant": name}}))
    assert [(each.id, each.tenant) for each in claim(line, 9)] == [("odd", "default")]


def test_a_model_is_removed_with_every_tenants_work(shared_stack, line, redis):
    ids = [id for tenant in ("a", "b") for id in line.admit(3, tenant=tenant)]
    ids += push_stock(redis, line, "c", [0])
    line.claim([0, 0, 0, 0])
    remove_model(line.connection, line.model, force=True)
    assert {record_of(shared_stack, id)["state"] for id in ids} == {"failed"}
    assert not redis.keys(f"{line.queue}*") + redis.keys(keys.queue_key(line.queue, "[ls]*:*"))


def test_a_tenant_whose_last_message_was_dead_is_served_when_its_model_comes_back(line):
    line.cancel(line.admit(2, tenant="a")[1:])
    finish(line, claim(line, 1), lambda _: 1)
    remove_model(line.connection, line.model, force=False)
    register(line.connection, line.model)
    later = line.admit(1, tenant="a")
    assert [each.id for each in claim(line, 9)] == later


def test_a_request_that_comes_while_its_tenants_name_is_being_cleared_is_served(line, monkeypatch):
    late = []
    monkeypatch.setattr(tenant_removal, "purge", lambda *_, tenant: late.extend(line.admit(1, tenant=tenant)))
    tenant_removal.clear(line.connection, "a", tenant_removal.NOTICE_MS)
    assert [each.id for each in claim(line, 9)] == late != []
