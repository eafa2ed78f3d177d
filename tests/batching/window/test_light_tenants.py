"""How a window treats a tenant with little to ask, beside another's backlog."""

import pytest

from busload.batching.window.line import FEW_ITEMS, SLICES_PER_BATCH, Ticket
from busload.batching.window.pace import AdaptivePace, CostModel
from busload.batching.window.window import Window

BUDGET = 1200


def batches_beside_a_backlog(per_batch, per_token, queries=1, every=4):
    """Each batch's tenants and tokens, once the cost is known. The queries come before every few batches."""
    pace = AdaptivePace(1000, BUDGET)
    window, now, batches = Window(pace), 0.0, []
    for number in range(208):
        for _ in range(queries if number % every == 0 else 0):
            window.add(Ticket("light", [10], arrived=now, tenant="light"), now)
        while window.room(now)[0]:
            window.add(Ticket("heavy", [20], tenant="heavy", backlog=True), now)
        batch = window.take(now)
        seconds = per_batch + per_token * batch.tokens
        now += seconds
        pace.ran(now, batch.size, batch.tokens, seconds, batch.oldest)
        batches.append(([span.ticket.request for span in batch.spans], batch.tokens))
    return batches[8:]


def test_where_tokens_are_the_cost_a_backlog_runs_in_slices():
    batches = batches_beside_a_backlog(per_batch=0.0045, per_token=0.00015)
    sizes = {tokens for tenants, tokens in batches if "light" not in tenants}
    assert sizes == {BUDGET // SLICES_PER_BATCH}


@pytest.mark.parametrize("queries", [1, 3])
def test_where_tokens_are_the_cost_a_light_tenants_queries_run_by_themselves(queries):
    batches = batches_beside_a_backlog(per_batch=0.0015, per_token=0.00015, queries=queries)
    assert all(tenants == ["light"] * queries for tenants, _ in batches[::4])


def test_a_light_tenant_that_never_pauses_leaves_the_backlog_every_other_batch():
    batches = batches_beside_a_backlog(per_batch=0.0015, per_token=0.00015, every=1)
    assert sum("heavy" in tenants for tenants, _ in batches) == len(batches) // 2


def test_where_the_batch_is_the_cost_a_light_tenant_rides_in_whole_batches():
    batches = batches_beside_a_backlog(per_batch=0.02, per_token=0)
    assert all(tenants[0] == "light" for tenants, _ in batches[::4])
    assert sum(tokens for _, tokens in batches) >= 0.95 * BUDGET * len(batches)


@pytest.mark.parametrize(
    ("queries", "tenants"), [(FEW_ITEMS - 1, {"heavy"}), (FEW_ITEMS, {"heavy", "light"})]
)
def test_a_light_tenant_has_enough_in_the_window_only_after_a_few_items(queries, tenants):
    window = Window(AdaptivePace(1000, BUDGET))
    window.add(Ticket("heavy", [BUDGET], tenant="heavy", backlog=True), 0)
    for _ in range(queries):
        window.add(Ticket("light", [10], tenant="light"), 0)
    assert window.tenants(0) == tenants


def test_one_stall_does_not_hide_a_batchs_fixed_cost():
    cost = CostModel()
    for tokens in [10, BUDGET] * 20:
        cost.observe(tokens, 0.05)
    cost.observe(BUDGET, 30)
    assert cost.break_even_tokens > BUDGET


def test_a_host_that_slows_down_does_not_look_like_a_fixed_cost():
    cost = CostModel()
    for tokens, slowness in [(10, 1), *[(BUDGET, 1)] * 50, *[(200, 2)] * 20]:
        cost.observe(tokens, slowness * (0.0015 + 0.00015 * tokens))
    assert cost.break_even_tokens < 30
