"""The number of workers wanted, from the arithmetic alone and through what simulated workers report."""

import itertools
import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from busload.store.catalog.entries import Entry
from busload.store.claims import Claim
from busload.store.sizing import Demand, workers_wanted
from busload.store.status import summarise
from busload.store.survey import LaneSurvey, QueueSurvey, Survey
from busload.store.workers import WorkerSurvey
from busload.wire import recent
from busload.wire.messages import Message
from busload.wire.models import ModelInfo
from busload.workers.engines.protocol import EngineInfo
from busload.workers.monitoring.recent_counts import RecentCounts
from busload.workers.runtime.observer import Call
from busload.workers.runtime.request import Request, Spent

MODEL = ModelInfo(kind="embed", name="m", max_queued_items=10**6, max_queued_bytes=2**30, result_ttl=60)
LIMIT = 64


@pytest.mark.parametrize(
    ("demand", "wanted"),
    [
        (Demand(), 0),
        (Demand(service_rate=100, load=0.5), 0),
        (Demand(waiting=1), 1),
        (Demand(in_hand=1), 1),
        (Demand(arrival_rate=0.01, service_rate=100), 1),
        (Demand(arrival_rate=79, service_rate=100), 1),
        (Demand(arrival_rate=81, service_rate=100), 2),
        (Demand(arrival_rate=395, service_rate=100), 5),
        (Demand(waiting=1000, waiting_items=17_000, service_rate=100), 3),
        (Demand(waiting=2, waiting_items=4096, service_rate=1), 2),
        (Demand(in_hand=48, load=3.0), 4),
    ],
)
def test_workers_are_wanted_to_keep_up_with_room_to_spare_and_to_clear_the_backlog(demand, wanted):
    assert workers_wanted(demand) == wanted


amounts, counts = st.floats(0, 1e6), st.integers(0, 10**6)
demands = st.builds(Demand, counts, amounts, counts, amounts, st.none() | st.floats(1e-3, 1e6), amounts)


@given(demands, st.sampled_from(["waiting", "waiting_items", "in_hand", "arrival_rate", "load"]), counts)
def test_more_work_never_wants_fewer_workers(demand, field, more):
    assert workers_wanted(replace(demand, **{field: getattr(demand, field) + more})) >= workers_wanted(demand)


@given(st.lists(st.floats(1e-4, 1e5), min_size=1), st.sampled_from([50, 90, 99]))
def test_a_percentile_is_within_five_percent_of_the_true_one(latencies, percent):
    buckets = Counter(recent.latency_name(recent.latency_bucket(seconds)) for seconds in latencies)
    exact = np.percentile(latencies, percent, method="inverted_cdf")
    assert recent.latency_percentile({**buckets, "newer": 7}, percent) == pytest.approx(exact, rel=0.05)


def one_minute(rate, per_batch, per_item, seed):
    """What a worker reports that takes whatever has arrived as its next batch, and what it leaves waiting."""
    gaps = random.Random(seed)
    arrivals = list(itertools.accumulate(gaps.expovariate(rate) for _ in range(round(rate * 60))))
    counter = RecentCounts(EngineInfo("f", LIMIT, 2**20))
    claim, message = (
        Claim("id", 1, 0, 0.0, math.inf, b""),
        Message({"busload": 1}, {}, [], {}, {}),
    )
    model = ModelInfo(kind="embed", name="e", max_queued_items=1, max_queued_bytes=1, result_ttl=1)
    request = Request(claim, model, message=message, items=[None], spent=Spent(started=0.0))
    now, done = 0.0, 0
    while done < len(arrivals) and now < 60:
        now = max(now, arrivals[done])
        size = sum(arrived <= now for arrived in arrivals[done : done + LIMIT])
        seconds = per_batch + per_item * size
        counter.called(Call("id", [], size, size, now, seconds, "size" if size == LIMIT else "time"))
        counter.settled([(request, "succeeded")] * size)
        now, done = now + seconds, done + size
    return Counter(counter.take()) + Counter(arrived=len(arrivals)), len(arrivals) - done


def wanted_of(workers, rate, per_batch, per_item):
    minutes = [one_minute(rate / workers, per_batch, per_item, seed) for seed in range(workers)]
    waiting = sum(left for _, left in minutes)
    queue = QueueSurvey(
        model=MODEL,
        entry=Entry(versions={"": MODEL}),
        default=True,
        workers=[WorkerSurvey(name="w", state="ready", pid=1, host="h", queue=MODEL.queue)] * workers,
        lanes=[LaneSurvey(priority=0, length=waiting, items=waiting, bytes=0)],
        waiting={},
        running=0,
        callbacks_due=0,
        totals=Counter(),
        recent=sum((counts for counts, _ in minutes), Counter()),
    )
    nothing = dict.fromkeys(("delayed", "callbacks", "dead_letters", "result_bytes", "maxmemory"), 0)
    seen = Survey(queues={MODEL.queue: queue}, recent_seconds=60, **nothing)
    return summarise(seen).models[0].workers_wanted


@pytest.mark.parametrize(
    ("per_batch", "per_item"), [(0.001, 0.02), (0.6, 0.001)], ids=["like a CPU", "like a GPU"]
)
@pytest.mark.parametrize(("load", "enough"), [(0.3, 1), (2.0, 3)])
@pytest.mark.parametrize("workers", [1, 8])
def test_an_autoscaler_that_follows_the_figure_settles_on_just_enough(
    workers, load, enough, per_batch, per_item
):
    rate = load * LIMIT / (per_batch + per_item * LIMIT)
    history = []
    for _ in range(4):
        history.append(workers := wanted_of(workers, rate, per_batch, per_item))
    assert history[-2:] == [enough, enough]
