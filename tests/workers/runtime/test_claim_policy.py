"""How often a worker asks Redis for work that nobody has announced."""

import pytest

from busload.store.claims import Claimed, Reservation
from busload.workers.runtime.claim_policy import ClaimPolicy, Order


@pytest.mark.parametrize(
    ("queues", "busy", "reserved", "seconds"),
    [
        (1, True, None, 0.05),
        (5, False, None, 0.05),
        (5, True, None, 0.25),
        (32, False, None, 0.2),
        (5, True, Reservation("a-suspect", 1), 0.05),
    ],
)
def test_a_busy_worker_with_adapters_polls_no_more_in_all_than_one_without(queues, busy, reserved, seconds):
    policy = ClaimPolicy(16, lambda lane: set(), queues)
    for _ in range(5):
        policy.note_claim(Order([1, 1, 1], {}), Claimed([], [0, 0, 0], reserved), 0.0, busy)
    assert policy.next_poll == pytest.approx(seconds)
