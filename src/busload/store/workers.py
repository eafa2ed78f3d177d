"""The workers, as they describe themselves in their heartbeats, and what follows for a model's versions."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal, Self

import orjson
from pydantic import BaseModel, Field

from busload.store import keys
from busload.store.catalog.entries import Entry
from busload.store.connection.blocking import Connection
from busload.store.scripts import Words, as_dict, milliseconds
from busload.wire.models import ModelInfo

# Whether a version will answer its model's next requests. It is current and has a worker; another is current;
# a worker is loading, silent or about to be promoted; the name is pinned, and has no worker but standbys; or
# it has none at all.
Availability = Literal["settled", "replaced", "changing", "only standbys", "no worker"]

State = Literal["unloaded", "loading", "ready", "failed", "stopping"]
# Load a model and keep it; end that, and unload it; or load it once, if it has never been loaded.
Order = Literal["load", "unload", "wake"]

READ_WORKERS = ("TIME",), ("HGETALL", keys.WORKERS), ("ZRANGE", keys.LEASES, 0, -1, "WITHSCORES")


class WorkerSurvey(BaseModel):
    """A worker of one name. It has one of these for each model, adapter and task that it lists."""

    name: str
    state: State
    host: str
    pid: int
    engine: str = ""  # or why it has failed
    fingerprint: str | None = None  # unknown until its first load
    failed_audits: int = 0
    metrics_port: int | None = None
    held: int = 0
    keep_loaded: bool = False
    resident: bool = Field(False, exclude=True)  # it takes no memory, and so is never unloaded
    no_room: bool = False  # it does not fit beside the models that are kept loaded
    memory_bytes: int = 0  # as of its last load
    loads: int = 0  # tries that have ended, well or badly
    load_seconds: float | None = None
    model_memory: int | None = Field(None, exclude=True)  # the budget for all of the worker's models
    is_ready: bool = Field(False, exclude=True)  # as its /ready says
    models_file_error: str | None = Field(None, exclude=True)
    queue: str = Field("", exclude=True)  # `busload status` lists a worker under its model
    owner: str = Field("", exclude=True)
    has_lapsed: bool = Field(False, exclude=True)  # which may only show an outage of Redis
    is_silent: bool = Field(False, exclude=True)  # it has missed a few heartbeats, and may be dead

    @property
    def serves(self) -> bool:
        """Whether it will take the name's next requests, even if it must load the model first."""
        return self.state not in ("failed", "stopping")

    @property
    def is_proven(self) -> bool:
        """Whether it serves, and has shown that it can load its version."""
        return self.state in ("ready", "unloaded") and self.fingerprint is not None

    @property
    def loaded_bytes(self) -> int:
        return 0 if self.state in ("unloaded", "failed") else self.memory_bytes

    def order(self, verb: Order) -> Words:
        """The command that sends it. Its reply is 0 if the worker was not listening."""
        return "PUBLISH", keys.ORDERS + self.owner, f"{verb} {self.queue}"


@dataclass(frozen=True)
class Workers:
    by_queue: dict[str, list[WorkerSurvey]]  # all that are not known to be dead
    now: int

    @classmethod
    def read(cls, connection: Connection) -> Self:
        return cls.decode(connection.query(*READ_WORKERS))

    @classmethod
    def decode(cls, replies: list[Any]) -> Self:
        now, descriptions, leases = milliseconds(replies[0]), as_dict(replies[1]), as_dict(replies[2])
        by_queue = defaultdict(list)
        for owner, description in descriptions.items():
            worker = orjson.loads(description)
            worker["owner"] = owner.decode()
            worker["has_lapsed"] = float(leases.get(owner, 0)) < now
            worker["is_silent"] = now - worker["renewed"] > worker["lease"] / 5
            for queue, standing in worker["serves"].items():
                by_queue[queue].append(WorkerSurvey.model_validate(worker | standing | {"queue": queue}))
        return cls(dict(by_queue), now)

    def live(self, queue: str) -> list[WorkerSurvey]:
        live = (worker for worker in self.by_queue.get(queue, ()) if not worker.has_lapsed)
        return sorted(live, key=lambda worker: worker.name)

    def is_loaded(self, version: ModelInfo) -> bool:
        ready = (worker for worker in self.live(version.queue) if worker.state == "ready")
        return any(worker.fingerprint == version.fingerprint for worker in ready)

    def to_wake(self, queue: str) -> WorkerSurvey | None:
        """A worker that has never loaded the model, unless one is loading it already."""
        unknown = [each for each in self.live(queue) if not (each.fingerprint or each.is_silent)]
        if any(worker.state == "loading" for worker in unknown):
            return None
        return next((worker for worker in unknown if worker.state == "unloaded" and not worker.no_room), None)

    def availability(self, queue: str, entry: Entry, fingerprint: str | None) -> Availability:
        if not entry.current:
            return "changing"
        if entry.current != fingerprint:
            return "replaced"
        staying = [worker for worker in self.live(queue) if worker.serves]
        if any(worker.fingerprint == fingerprint and not worker.is_silent for worker in staying):
            return "settled"
        if not staying:
            return "no worker"
        may_come = not entry.pinned or any(worker.fingerprint in (fingerprint, None) for worker in staying)
        return "changing" if may_come else "only standbys"

    def successor(self, queue: str, entry: Entry) -> str | None:
        """The version to promote, if the current one has no worker: the last to have started a ready one."""
        staying = [worker for worker in self.by_queue.get(queue, ()) if worker.serves]
        is_served = any(worker.fingerprint == entry.current for worker in staying)
        if is_served or entry.pinned or self.now < entry.safe_until:
            return None
        ready = {worker.fingerprint for worker in staying if worker.is_proven}
        candidates = [version for fingerprint, version in entry.versions.items() if fingerprint in ready]
        return max(candidates, key=lambda version: version.created).fingerprint if candidates else None


def worker_name(connection: Connection, owner: str) -> str | None:
    """None once it has gone."""
    [description] = connection.query(("HGET", keys.WORKERS, owner))
    return orjson.loads(description)["name"] if description else None
