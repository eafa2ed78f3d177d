"""The rule by which tenants share a limit."""

import asyncio
from functools import partial

from busload.wire.shares import Pool


def take_all(pool, tenant):
    taken = 0
    while pool.fits(tenant, 1):
        taken += 1
        pool.hold(tenant, tenant, taken)
    return taken


def line_up(pool, *holders):
    """Those served so far, in order. A holder's first letter is its tenant."""
    served = []
    for holder in holders:
        pool.enqueue(holder, holder[0], 1, partial(served.append, holder))
    return served


def test_each_tenant_may_take_four_fifths_of_what_the_others_leave():
    pool = Pool(1000)
    assert [take_all(pool, tenant) for tenant in "abc"] == [800, 160, 32]


def test_callers_without_tenants_may_take_it_all():
    assert take_all(Pool(1000), None) == 1000


def test_a_tenant_that_holds_nothing_may_take_more_than_its_share():
    pool = Pool(1000)
    take_all(pool, "a")
    assert pool.fits("b", 500)


def test_tenants_that_wait_take_turns():
    pool = Pool(1)
    served = line_up(pool, "a1", "a2", "a3", "b1", "b2", "c1")
    for holder in served:
        pool.leave(holder, holder[0])
    assert served == ["a1", "b1", "c1", "a2", "b2", "a3"]


def test_holders_that_all_want_more_go_first_without_waiting_for_each_other():
    pool, served = Pool(10), []
    for holder, amount in [("x", 5), ("y", 5), ("newcomer", 5), ("x", 8), ("y", 8)]:
        pool.enqueue(holder, None, amount, partial(served.append, (holder, amount)))
    pool.leave("y", None)
    assert served[2:] == [("y", 8), ("x", 8)]


def test_a_long_line_may_leave_as_fast_as_it_is_served():
    pool = Pool(1)
    pool.hold("first", "a", 1)
    for holder in range(5000):
        pool.enqueue(holder, "a", 1, partial(pool.leave, holder, "a"))
    pool.leave("first", "a")
    assert (pool.total, pool.lines) == (0, {})


async def test_a_wait_that_is_cancelled_as_it_is_served_keeps_nothing():
    pool = Pool(1)
    pool.hold("first", "a", 1)
    waiting = asyncio.create_task(pool.acquire("second", "a", 1))
    await asyncio.sleep(0)
    waiting.cancel()
    pool.leave("first", "a")
    await asyncio.wait([waiting])
    assert pool.total == 0
