"""The kernels' threads: they share the work, sleep when there is none, and end with their backend."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from busload.workers.engines.ops.cpu import threads as pool
from busload.workers.engines.ops.cpu.backend import CpuOps
from busload.workers.engines.ops.interface import AttentionSpec, LinearSpec, NormSpec, Segment
from tests.support.waiting import wait_until

ROWS = torch.randn(70, 200, generator=torch.Generator().manual_seed(0))


def chain(threads):
    """A backend, its threads, and a long chain of small operators, each of which needs all of the last."""
    before = set(threading.enumerate())
    cores = SimpleNamespace(most=threads, claim=lambda: cores.share, share=threads)
    ops = CpuOps(torch.float32, cores)
    weight = torch.randn(200, 200, generator=torch.Generator().manual_seed(1))
    linear, norm = ops.linear(LinearSpec(weight)), ops.norm(NormSpec(torch.ones(200), 1e-6))

    def forward(rows):
        for _ in range(40):
            rows = linear(norm(rows), None, rows)
        return rows

    helpers = set(threading.enumerate()) - before
    return SimpleNamespace(ops=ops, cores=cores, helpers=helpers, run=ops.record(forward))


def is_asleep(thread):
    return psutil.Process(thread.native_id).status() == psutil.STATUS_SLEEPING


@pytest.mark.parametrize("threads", [2, 7])
def test_any_number_of_threads_gives_one_thread_s_bits(threads):
    expected, shared = chain(1).run(ROWS), chain(threads)
    for step in range(300):
        shared.cores.share, count = 1 + step % threads, 1 + step % len(ROWS)
        assert torch.equal(shared.run(ROWS[:count]), expected[:count])


def test_calls_from_two_threads_take_turns():
    shared, counts = chain(2), range(1, len(ROWS))
    expected = shared.run(ROWS)
    with ThreadPoolExecutor(2) as callers:
        found = list(callers.map(shared.run, (ROWS[:count] for count in counts)))
    assert all(torch.equal(rows, expected[:count]) for rows, count in zip(found, counts, strict=True))


def test_a_closed_backend_still_answers():
    shared = chain(3)
    expected = shared.run(ROWS)
    shared.ops.close()
    assert torch.equal(shared.run(ROWS), expected)


def test_a_helper_takes_part():
    shared = chain(2)
    (helper,) = shared.helpers

    def has_worked():
        shared.run(ROWS)
        return (
            next(each for each in psutil.Process().threads() if each.id == helper.native_id).user_time > 0.02
        )

    wait_until(has_worked)


def test_helpers_sleep_once_there_is_no_work():
    shared = chain(3)
    shared.run(ROWS)
    assert len(shared.helpers) == 2
    wait_until(lambda: all(is_asleep(helper) for helper in shared.helpers for _ in range(50)))


def test_helpers_sleep_after_an_interrupt_that_came_as_they_were_woken(monkeypatch):
    shared, wake = chain(2), pool._wake
    (helper,) = shared.helpers

    def interrupted(wakeups):
        wake(wakeups)
        wait_until(lambda: all(wakeup.locked() for wakeup in wakeups))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pool, "_wake", interrupted)
        shared.run(ROWS)
    wait_until(lambda: all(is_asleep(helper) for _ in range(500)))


def test_closing_ends_the_helpers():
    shared = chain(3)
    shared.run(ROWS)
    shared.ops.close()
    assert [helper.is_alive() for helper in shared.helpers] == [False, False]


def test_a_backend_that_is_dropped_ends_its_helpers():
    helpers = chain(3).helpers
    gc.collect()
    assert [helper.is_alive() for helper in helpers] == [False, False]


def test_a_recording_that_is_dropped_frees_its_weights_with_no_collection():
    def used_once():
        ops, spec = CpuOps(torch.float32), AttentionSpec(1, 1, 2, 2, scale=1, rope=torch.ones(1, 2))
        ops.record(ops.attention(spec).store)(torch.ones(1, 6), ops.plan([Segment(range(1), range(1))]))
        return weakref.ref(spec.rope)

    used_once()  # compiling leaves cycles of its own
    gc.disable()
    try:
        assert used_once()() is None
    finally:
        gc.enable()
