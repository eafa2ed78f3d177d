"""What becomes of a request that is dropped while it waits for the check of its body."""

import math
from concurrent.futures import Future

from busload.store.claims import Claim
from busload.workers.runtime.lane_threads import LaneThreads
from busload.workers.runtime.preparer import Preparer
from busload.workers.runtime.progress import Progress
from busload.workers.runtime.request import Request


def test_a_dropped_request_gives_up_its_place_in_line_for_a_check():
    def start_check(request, fetched):
        request.check = Future()

    preparer = Preparer(start_check, Progress(patience=30), LaneThreads(), wake=lambda: None)
    dropped, wanted = (Request(Claim(id, 1, 0, 0.0, math.inf, b"{}"), None) for id in "ab")
    for request in (dropped, wanted):
        preparer.add(request)
    while preparer.has_small:
        preparer.collect()
    dropped.dropped = True
    assert preparer.collect() == []
    assert (dropped.check.cancelled(), wanted.check.cancelled()) == (True, False)
