"""Queues and workers as an operator sees them. A few queues are read at a time, so no script is long."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import orjson
from pydantic import BaseModel

from busload.store import keys, scripts
from busload.store.catalog.entries import Entry
from busload.store.catalog.storage import read_catalog
from busload.store.connection.blocking import Connection
from busload.store.records import parse_line, read_record
from busload.store.upkeep import do_what_is_due
from busload.store.workers import Workers, WorkerSurvey
from busload.wire.lanes import LANES, first_priority
from busload.wire.models import ModelInfo

_PERIODS, _PERIOD_MS = 12, 5000  # of a queue's `recent` counts
_QUEUES_PER_SCRIPT = 4
_MAX_CALLBACKS = 256


class LaneSurvey(BaseModel):
    priority: int  # the lane's first: 0, 3, 6 or 9
    length: int  # requests in line
    items: int  # in open requests, running ones too; a stock message in line counts as one
    bytes: int  # charged for open requests
    kept_bytes: int = 0  # of the results of final requests
    oldest_seconds: float | None = None  # unknown when a stock message is first in line


@dataclass(frozen=True)
class QueueSurvey:
    """A name's queue, together with its versions'."""

    model: ModelInfo  # its current version
    entry: Entry
    default: bool
    workers: list[WorkerSurvey]  # those with a live lease
    lanes: list[LaneSurvey]
    waiting: dict[str, int]  # by fingerprint, the requests in line for that version alone
    running: int  # under any lease, a lapsed one too
    callbacks_due: int
    # Requests since the model was registered: accepted, refused, redone, dead_lettered, and each final state.
    totals: Counter[str]
    # Over `Survey.recent_seconds`: items `arrived` and `drained:LANE`, and whatever the workers add.
    recent: Counter[str]


@dataclass(frozen=True)
class Survey:
    queues: dict[str, QueueSurvey]
    recent_seconds: float
    delayed: int
    callbacks: int
    dead_letters: int
    result_bytes: int  # of all kept results, and of the open requests whose results are on their way
    maxmemory: int  # 0 if Redis has none, or no worker could read it
    # What workers list that is not in the catalog, such as a model that has failed at every load.
    unregistered: Sequence[WorkerSurvey] = ()

    @property
    def workers(self) -> list[WorkerSurvey]:
        return [worker for queue in self.queues.values() for worker in queue.workers]


def survey(connection: Connection) -> Survey:
    do_what_is_due(connection)
    catalog, workers = read_catalog(connection), Workers.read(connection)
    models = catalog.models.values()
    versions = {
        model.queue: {
            each: keys.version_queue(model.queue, each)
            for each in catalog.entry(model.queue).versions
            if each
        }
        for model in models
    }
    seen = _read_queues(connection, [*versions, *(q for own in versions.values() for q in own.values())])
    callbacks_due = _callbacks_due(connection, catalog.now)

    def survey_of(model: ModelInfo) -> QueueSurvey:
        named = seen[model.queue]
        by_version = {
            fingerprint: seen[queue]["lanes"] for fingerprint, queue in versions[model.queue].items()
        }
        all_lanes = [named["lanes"], *by_version.values()]
        return QueueSurvey(
            model=model,
            entry=catalog.entry(model.queue),
            default=catalog.default_of(model.kind) == model.name,
            workers=workers.live(model.queue),
            lanes=[_summed(lane, [lanes[lane] for lanes in all_lanes]) for lane in LANES],
            waiting={each: sum(lane["length"] for lane in lanes) for each, lanes in by_version.items()},
            running=sum(lane["running"] for lanes in all_lanes for lane in lanes),
            callbacks_due=callbacks_due[model.queue],
            totals=Counter(named["totals"]),
            recent=Counter(named["recent"]),
        )

    account, callbacks, dead_letters, maxmemory = connection.query(
        ("HGET", keys.ACCOUNTS, keys.FLEET_ACCOUNT),
        ("ZCARD", keys.OUTBOX),
        ("XLEN", keys.DEAD),
        ("GET", keys.MAXMEMORY),
    )
    fleet = Counter(orjson.loads(account or "{}"))
    return Survey(
        queues={model.queue: survey_of(model) for model in models},
        recent_seconds=((_PERIODS - 1) * _PERIOD_MS + catalog.now % _PERIOD_MS) / 1000,
        delayed=fleet["delayed"],
        callbacks=callbacks,
        dead_letters=dead_letters,
        result_bytes=fleet["kept"] + fleet["bytes"],
        maxmemory=int(maxmemory or 0),
        unregistered=[
            each for queue in workers.by_queue if queue not in seen for each in workers.live(queue)
        ],
    )


def _read_queues(connection: Connection, queues: list[str]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for first in range(0, len(queues), _QUEUES_PER_SCRIPT):
        some = queues[first : first + _QUEUES_PER_SCRIPT]
        reply = connection.run(scripts.SURVEY, {"queues": some, "periods": _PERIODS})
        seen.update(zip(some, orjson.loads(reply), strict=True))
    return seen


def _summed(lane: int, parts: list[dict[str, Any]]) -> LaneSurvey:
    sums = {name: sum(part[name] for part in parts) for name in ("length", "items", "bytes", "kept_bytes")}
    ages = [part["oldest_seconds"] for part in parts if "oldest_seconds" in part]
    return LaneSurvey(priority=first_priority(lane), oldest_seconds=max(ages, default=None), **sums)


def _callbacks_due(connection: Connection, now: int) -> Counter[str]:
    """By queue. Only a worker can send them."""
    due = connection.call("ZRANGE", keys.OUTBOX, "-inf", now, "BYSCORE", "LIMIT", 0, _MAX_CALLBACKS)
    records = connection.pipeline([("GET", keys.RECORD + request_id.decode()) for request_id in due])
    lines = (parse_line(read_record(record)["line"]) for record in records if record)
    return Counter(keys.name_queue(line.queue) for line in lines)
