"""What follows from the states of workers that list a model, and may not have it loaded."""

from collections import Counter

import pytest

from busload.store.catalog.entries import Entry
from busload.store.status import summarise
from busload.store.survey import LaneSurvey, QueueSurvey, Survey
from busload.store.workers import Workers, WorkerSurvey
from busload.wire import recent
from busload.wire.models import ModelInfo

MODEL = ModelInfo(kind="embed", name="m", max_queued_items=100, max_queued_bytes=2**30, result_ttl=60)
VERSIONS = {name: MODEL.model_copy(update={"fingerprint": name}) for name in ("old", "new")}


def listing(state, fingerprint=None, name="a", queue=MODEL.queue):
    facts = {"name": name, "owner": name, "host": "h", "pid": 1, "queue": queue}
    return WorkerSurvey(state=state, fingerprint=fingerprint, **facts)


def workers(*listings):
    return Workers({MODEL.queue: list(listings)}, now=0)


@pytest.mark.parametrize(
    ("state", "fingerprint", "availability"),
    [
        ("unloaded", "old", "settled"),
        ("unloaded", None, "changing"),
        ("unloaded", "new", "only standbys"),
        ("failed", "old", "no worker"),
    ],
)
def test_a_pinned_version_is_available_if_a_worker_would_load_it(state, fingerprint, availability):
    entry = Entry(versions=VERSIONS, current="old", pinned=True)
    assert workers(listing(state, fingerprint)).availability(MODEL.queue, entry, "old") == availability


@pytest.mark.parametrize(
    ("old", "new", "successor"),
    [("failed", "unloaded", "new"), ("unloaded", "ready", None), ("failed", "failed", None)],
)
def test_a_standby_takes_over_only_from_a_version_that_cannot_be_loaded(old, new, successor):
    both = workers(listing(old, "old"), listing(new, "new", name="b"))
    assert both.successor(MODEL.queue, Entry(versions=VERSIONS, current="old")) == successor


def test_no_second_worker_is_woken_while_one_is_loading():
    assert workers(listing("unloaded"), listing("loading", name="b")).to_wake(MODEL.queue) is None


def wanted(*models):
    """Each model is the names of its workers, and the parts of a minute that it ran and reloaded for."""
    queues = {}
    for number, (names, busy, reloading) in enumerate(models):
        model = MODEL.model_copy(update={"name": str(number)})
        counts = {
            recent.ARRIVED: int(busy > 0),
            recent.WORK_US: busy * 60e6,
            recent.LOAD_US: reloading * 60e6,
        }
        queues[model.queue] = QueueSurvey(
            model=model,
            entry=Entry(versions={"": model}),
            default=False,
            workers=[listing("unloaded", name=name, queue=model.queue) for name in names],
            lanes=[LaneSurvey(priority=0, length=0, items=0, bytes=0)],
            waiting={},
            running=0,
            callbacks_due=0,
            totals=Counter(),
            recent=Counter(counts),
        )
    nothing = dict.fromkeys(("delayed", "callbacks", "dead_letters", "result_bytes", "maxmemory"), 0)
    return [model.workers_wanted for model in summarise(Survey(queues, 60, **nothing)).models]


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ([("a", 0.02, 0)] * 20, [1] * 20),
        ([("ab", 0.7, 0)] * 3 + [("ab", 0, 0)], [3, 3, 3, 0]),
        ([("a", 0.2, 0.3)] * 2, [2, 2]),
        ([("a", 0.7, 0), ("b", 0.7, 0)], [1, 1]),
    ],
    ids=["light", "heavy, beside an idle one", "swapping", "on separate workers"],
)
def test_models_want_their_shared_workers_together(models, expected):
    assert wanted(*models) == expected
