from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from busload.batching.fairness import FairShare, TenantShares, VirtualClock
from busload.wire.tenants import CONTENDERS, HEAD_START_TOKENS


def serve(share, costs, turns):
    served = Counter()
    for _ in range(turns):
        rank = share.choose(costs)
        share.record({rank: costs[rank]}, costs)
        served[rank] += costs[rank]
    return served


def test_the_most_urgent_rank_with_work_goes_first():
    assert FairShare(0.1).choose({3: 1, 1: 500, 2: 1}) == 1


def test_a_rank_alone_gets_every_turn():
    assert serve(FairShare(0.1), {3: 10}, 50) == {3: 500}


def test_a_share_of_zero_is_strict_priority():
    assert serve(FairShare(0), {0: 10, 3: 0}, 50) == {0: 500}


def test_an_idle_rank_saves_up_no_credit():
    share = FairShare(0.1)
    serve(share, {0: 10}, 1000)
    assert serve(share, {0: 10, 3: 10}, 8) == {0: 80}


def test_having_had_the_engine_alone_is_no_debt():
    share = FairShare(0.1)
    serve(share, {3: 10}, 1000)
    assert serve(share, {0: 10, 3: 10}, 11)[3] == 10


def test_a_forgotten_rank_starts_with_no_credit():
    share = FairShare(0.5)
    share.record({0: 10}, [0, 3])
    assert share.choose({0: 10, 3: 10}) == 3
    share.forget(3)
    assert share.choose({0: 10, 3: 10}) == 0


lanes = st.integers(0, 3)
pairs = st.tuples(lanes, st.sampled_from("ab"))


def tokens_by_rank(least, most, **size):
    return st.one_of(st.dictionaries(ranks, st.integers(least, most), **size) for ranks in (lanes, pairs))


@given(st.lists(st.dictionaries(lanes, st.integers(0, 50), min_size=1)), st.sampled_from([0, 0.1, 0.5]))
def test_credit_is_never_a_debt_nor_more_than_the_share_of_what_was_served(steps, part):
    share = FairShare(part)
    for served in steps:
        share.record(served, served)
        assert min(map(share.credit, range(4))) >= 0
    urgent = sum(served[min(served)] for served in steps)
    assert sum(map(share.credit, range(4))) <= urgent * part / (1 - part) + 1e-6


@given(tokens_by_rank(1, 50, min_size=2))
def test_room_that_the_first_rank_left_over_costs_the_others_no_later_turn(served):
    first, *lower = sorted(served)
    share = FairShare(0.5)
    share.record({rank: served[rank] for rank in lower}, served)
    share.record({first: 10 * len(lower)}, served)
    assert [share.credit(rank) for rank in lower] == [10] * len(lower)


@settings(max_examples=25, deadline=None)
@given(tokens_by_rank(5, 50, min_size=2, max_size=4), st.sampled_from([0.1, 0.25, 0.5]))
def test_the_lower_ranks_split_their_share_of_the_tokens_evenly(costs, part):
    served = serve(FairShare(part), costs, 2000)
    _, *lower = sorted(costs)
    for rank in lower:
        assert served[rank] == pytest.approx(served.total() * part / len(lower), abs=100)


weights_by_tenant = st.dictionaries(
    st.text("abcd", min_size=1, max_size=2), st.sampled_from([0.5, 1, 2, 5]), min_size=2
)


def claim(shares, costs, room, passing=(), light=()):
    """One claim of `room` requests among tenants whose backlogs never end."""
    taken = []
    for tenant in islice(shares.turns(costs.__contains__, passing, light), room):
        shares.charge(tenant, costs[tenant])
        taken.append(tenant)
    return taken


def shares_among(weights):
    shares = TenantShares(lambda tenant: weights.get(tenant, 1))
    for tenant in weights:
        shares.join(tenant)
    return shares


@settings(max_examples=50)
@given(weights_by_tenant, st.data())
def test_backlogged_tenants_are_never_further_apart_than_one_claim(weights, data):
    costs = {tenant: data.draw(st.integers(1, 500)) for tenant in weights}
    shares, served, room = shares_among(weights), Counter(), data.draw(st.integers(1, 20))
    one_claim = room * max(costs[tenant] / weights[tenant] for tenant in weights)
    for _ in range(40):
        taken = claim(shares, costs, room)
        assert len(taken) == room and len(set(taken)) <= CONTENDERS
        for tenant in taken:
            served[tenant] += costs[tenant] / weights[tenant]
        assert max(served.values()) - min(served[tenant] for tenant in weights) <= one_claim + 1e-6


@settings(max_examples=50)
@given(weights_by_tenant, st.integers(0, 50))
def test_an_idle_tenants_share_goes_to_the_others_and_it_saves_nothing_up(weights, claims):
    idle, *busy = weights
    shares = shares_among(weights)
    for _ in range(claims + len(weights)):
        assert len(claim(shares, dict.fromkeys(busy, 10), 8)) == 8
    shares.join(idle)
    assert shares.counts[idle] == min(shares.counts[tenant] for tenant in busy)


def test_a_pause_after_a_huge_request_sheds_no_debt():
    shares = shares_among({"huge": 1, "steady": 1})
    assert claim(shares, {"huge": 1000, "steady": 10}, 1) == ["huge"]
    assert claim(shares, {"steady": 10}, 50) == ["steady"] * 50
    shares.join("huge")
    assert claim(shares, {"huge": 1000, "steady": 10}, 52) == ["steady"] * 51 + ["huge"]


@given(st.integers(100, 5000), st.sampled_from([0.5, 1, 4]))
def test_a_tenant_that_is_passed_over_falls_behind_by_a_head_start_and_no_more(cost, weight):
    shares, costs = (
        shares_among({"held": 1, "light": weight, "other": 1}),
        {"held": 1, "light": cost, "other": 1},
    )
    taken = claim(shares, costs, 10**6, passing={"held"}, light={"light"})
    assert Counter(taken) == {"light": HEAD_START_TOKENS // cost + 1, "other": 1}


@given(st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), max_size=60))
def test_a_tenants_answers_keep_their_order_and_a_newcomers_is_level_with_the_first(steps):
    turns, live = VirtualClock(), {}
    for number, (tenant, ends) in enumerate(steps):
        own = [turn for (owner, _), turn in live.items() if owner == tenant]
        turn = turns.add(number, tenant, 1)
        assert turn > max(own) if own else turn == min(live.values(), default=0)
        live[tenant, number] = turn
        if ends:
            owner, first = min(live, key=live.get)
            turns.remove(first, owner)
            del live[owner, first]
