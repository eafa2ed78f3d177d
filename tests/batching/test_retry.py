import random

import pytest

from busload.batching.retry import RetryBudget


def budget(**settings):
    return RetryBudget(rng=random.Random(0), **settings)


@pytest.mark.parametrize(("failures", "backoff"), [(1, 1), (2, 2), (3, 4), (4, 5), (9, 5)])
def test_delays_double_up_to_a_ceiling_and_are_jittered(failures, backoff):
    retries = budget(first_delay=1, max_delay=5)
    delays = {retries.delay(failures, now) for now in range(20)}
    assert len(delays) == 20
    assert backoff / 2 <= min(delays) < max(delays) <= backoff


def test_a_call_is_given_up_after_its_last_attempt():
    retries = budget(attempts=3)
    assert [retries.delay(failures, 0) is None for failures in (1, 2, 3)] == [False, False, True]


def test_retry_after_is_a_floor_even_above_the_ceiling():
    assert budget(max_delay=1).delay(1, 0, retry_after=60) == 60
    assert budget(first_delay=1).delay(1, 0, retry_after=0.01) >= 0.5


def test_past_the_burst_retries_queue_for_the_trickle():
    retries = budget(first_delay=0, burst=2, per_second=4)
    assert [retries.delay(1, 100) for _ in range(5)] == [0, 0, 0.25, 0.5, 0.75]


def test_successes_earn_retries_but_never_more_than_the_burst():
    retries = budget(first_delay=0, burst=1, per_success=0.5, per_second=1)
    retries.delay(1, 0)
    for _ in range(100):
        retries.succeeded()
    assert [retries.delay(1, 0) for _ in range(2)] == [0, 1]


def test_time_earns_retries_but_never_more_than_the_burst():
    retries = budget(first_delay=0, burst=1, per_second=1)
    retries.delay(1, 0)
    assert [retries.delay(1, 1000) for _ in range(2)] == [0, 1]
