"""How often a worker asks Redis for work that nobody has announced."""

import pytest

from busload.workers.runtime.claim_policy import Order
from busload.workers.runtime.feeds import Feeds
from tests.support.line import line_on


@pytest.mark.parametrize(
    ("names", "busy", "seconds"), [(1, True, 0.05), (5, False, 0.05), (5, True, 0.25), (32, False, 0.2)]
)
def test_a_busy_worker_with_adapters_polls_no_more_in_all_than_one_without(
    shared_stack, names, busy, seconds
):
    with line_on(shared_stack) as line:
        adapters = {f"a{n}": line.model.model_copy(update={"name": f"a{n}"}) for n in range(1, names)}
        feeds = Feeds({"": line.model, **adapters}, line.lease, lambda lane: set())
        feed = feeds.by_queue[line.queue]
        for _ in range(5):
            feeds.claim(feed, Order([1, 1, 1, 1], {}), 0.0, busy)
    assert feed.policy.next_poll == pytest.approx(seconds)
