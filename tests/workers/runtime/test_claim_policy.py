"""When a worker that is full of one tenant's backlog asks for the others."""

import math

from busload.store.claims import Claim, Claimed
from busload.workers.runtime.claim_policy import ClaimPolicy, Order

FULL = [0, 8, 8, 8]
BACKLOG = [1000, 0, 0, 0]


def after_a_claim_that_missed_a_newcomer():
    policy = ClaimPolicy(8, lambda lane: {"heavy"})
    policy.noticed("light", 0, busy=True)
    taken = Claim("id", 1, 0, 0.0, math.inf, b"", tenant="heavy")
    policy.note_claim(Order([1, 8, 8, 8], {}), Claimed([taken], BACKLOG, shared=True), 0, longest_pause=1)
    return policy


def test_a_newcomer_that_a_claim_missed_is_asked_for_at_once():
    assert after_a_claim_that_missed_a_newcomer().wanted(FULL, 4, 0).passing == {0: {"heavy"}}


def test_a_newcomer_is_asked_for_only_once():
    policy = after_a_claim_that_missed_a_newcomer()
    policy.note_claim(policy.wanted(FULL, 4, 0), Claimed([], BACKLOG, shared=True), 0, longest_pause=1)
    assert policy.wanted(FULL, 4, 0) is None
