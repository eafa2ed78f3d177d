"""Suspects and loads, either of which may kill the process."""

import math
import threading

from busload.store.claims import Claim
from busload.wire.lanes import LANES
from busload.workers.runtime.quarantine import Quarantine
from busload.workers.runtime.request import Request

SUSPECT = Request(Claim("id", 1, 0, 0.0, math.inf, b""), None)


def test_a_suspect_waits_for_a_load_without_closing_any_lane():
    quarantine = Quarantine()
    with quarantine.loading():
        quarantine.add(SUSPECT, now=0)
        assert (quarantine.next_to_run(in_hand=1), quarantine.open_lanes(now=0)) == (None, len(LANES))
    assert (quarantine.next_to_run(in_hand=1), quarantine.open_lanes(now=0)) == (SUSPECT, 0)


def test_a_load_waits_for_a_suspect():
    quarantine, began = Quarantine(), threading.Event()

    def load():
        with quarantine.loading():
            began.set()

    quarantine.add(SUSPECT, now=0)
    threading.Thread(target=load).start()
    quarantine.note_running()
    assert not began.wait(0.1)
    quarantine.drop(SUSPECT, now=0)
    assert began.wait(60)
