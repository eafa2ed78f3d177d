from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from busload.batching.fairness import FairShare, VirtualClock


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
