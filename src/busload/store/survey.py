"""Queues and workers as an operator sees them, read from Redis alone."""

from typing import Literal

import orjson
from pydantic import BaseModel, Field

from busload.kinds import KINDS
from busload.store import scripts
from busload.store.connection.blocking import Connection
from busload.wire.models import ModelInfo, kind_of_queue

_RECENT_BUCKETS = 12  # of five seconds each


class LaneSurvey(BaseModel):
    priority: int  # the lane's first: 0, 3, 6 or 9
    length: int  # requests in line
    items: int  # in open requests, running ones too; a stock message in line counts as one
    bytes: int  # charged for open requests
    kept_bytes: int = 0  # of the results of final requests
    oldest_seconds: float | None = None  # unknown when a stock message is first in line


class VersionSurvey(BaseModel):
    model: ModelInfo
    waiting: int  # requests in its pinned queue


class QueueSurvey(BaseModel):
    model: ModelInfo  # its current version
    default: bool
    lanes: list[LaneSurvey]  # its versions' pinned queues included
    pinned: bool = False  # no standby is promoted unasked
    versions: dict[str, VersionSurvey] = {}  # by fingerprint
    aliases: dict[str, str] = {}  # by the queue that each would have
    unattended: int = 0  # requests in no lane that need a worker: a due eta or callback, or a lapsed lease
    # Requests since the model was registered: accepted, refused, redone, dead_lettered, and each final state.
    counters: dict[str, int]
    # Over `Survey.recent_seconds`: items `arrived` and `drained:LANE`, and whatever the workers add.
    recent: dict[str, int]


class WorkerSurvey(BaseModel):
    name: str
    queue: str = Field(exclude=True)  # `busload status` lists a worker under its model
    state: Literal["loading", "ready", "stopping"]
    host: str
    pid: int
    engine: str = ""
    fingerprint: str | None = None  # unknown while it loads
    failed_audits: int = 0
    metrics_port: int | None = None
    held: int


class Survey(BaseModel):
    queues: dict[str, QueueSurvey]
    workers: dict[str, WorkerSurvey]  # those with a live lease, by owner token
    recent_seconds: float
    delayed: int
    callbacks: int
    dead_letters: int


def survey(connection: Connection) -> Survey:
    seen = orjson.loads(connection.run(scripts.SURVEY, {"buckets": _RECENT_BUCKETS}))
    # Skip the kinds of later releases.
    seen["queues"] = {name: queue for name, queue in seen["queues"].items() if kind_of_queue(name) in KINDS}
    return Survey.model_validate(seen)
