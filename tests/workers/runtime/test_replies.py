"""What a worker does about results that it cannot store at once."""

import math

import pytest

from busload.errors import ItemError
from busload.store.claims import Claim
from busload.wire.models import ModelInfo
from busload.workers.runtime.lane_threads import LaneThreads
from busload.workers.runtime.progress import Progress
from busload.workers.runtime.replies import Replies
from busload.workers.runtime.request import Request

MODEL = ModelInfo(kind="embed", name="wide", max_queued_items=1, max_queued_bytes=1, result_ttl=1)


@pytest.fixture
def replies():
    return Replies(Progress(patience=30), LaneThreads())


def done(count, **fields):
    return [Request(Claim(str(n), 1, 3, 0.0, math.inf, b""), MODEL, **fields) for n in range(count)]


def test_a_lane_with_many_results_to_encode_is_not_claimed_from_and_the_others_are(replies):
    requests = done(64, expected_bytes=2**20)
    replies.add(requests)
    while replies.ready:
        assert not replies.collect()
    assert replies.room([8] * 4) == [8, 8, 8, 0]
    replies.drop(requests[0])
    assert replies.room([8] * 4) == [8] * 4


def test_many_results_never_make_one_long_settle(replies):
    replies.add(done(400, error=ItemError("x" * 20_000)))
    sizes = []
    while replies.ready:
        updates = replies.collect()
        sizes.append(sum(len(update.result) for update in updates.values()))
        for request in updates:
            replies.drop(request)
    assert sum(sizes) > 3 * 2**20
    assert max(sizes) < 1.1 * 2**20
