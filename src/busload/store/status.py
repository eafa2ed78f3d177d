"""A survey, summed up by model and by worker. Its JSON is the public format of `busload status --json`."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from contextlib import closing

from pydantic import BaseModel

from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.connection.replication import Replication
from busload.store.scripts import KEPT_PARTS
from busload.store.sizing import Demand, workers_wanted
from busload.store.stranded import StrandedList, find_stranded
from busload.store.survey import LaneSurvey, QueueSurvey, Survey, survey
from busload.store.workers import State, WorkerSurvey
from busload.wire import recent
from busload.wire.lanes import lane_of
from busload.wire.models import ModelInfo, kind_of_queue, name_of_queue
from busload.wire.results import FINAL_STATES

_TOTALS = ("accepted", "refused", "redone", "dead_lettered", *FINAL_STATES)
_OF_A_WORKER = ("name", "host", "pid", "model_memory", "models_file_error")


class LaneStatus(LaneSurvey):
    usage: float  # the part of its limit, in items or in bytes, whichever is larger
    kept_usage: float | None  # the part of its limit on kept results, with those on their way


class Activity(BaseModel):
    """The last minute. None stands for what it gave no chance to measure."""

    arrived_items_per_second: float
    items_per_second: float
    requests_per_second: float
    failed_requests_per_second: float
    worker_capacity: float | None  # items a second from one worker whose batches are full
    busy_workers: float
    reloading_workers: float
    batch_size: float | None
    batch_fill: float | None
    p50_ms: float | None
    p90_ms: float | None
    p99_ms: float | None


class VersionStatus(BaseModel):
    fingerprint: str
    current: bool
    workers: int  # that are ready, or have unloaded it
    waiting: int  # pinned requests that are in line for it alone
    dimensions: int | None
    max_tokens: int | None


class ModelStatus(BaseModel):
    kind: str
    name: str
    base: str | None = None  # of an adapter
    default: bool
    fingerprint: str | None  # of the current version
    pinned: bool
    awaits_promotion: str | None  # a ready standby's fingerprint, while the pinned version has no worker
    versions: list[VersionStatus]  # the current one first
    aliases: list[str]
    max_kept_bytes: int | None  # for each lane; without one, all models share a part of Redis's memory
    workers_wanted: int
    workers: list[WorkerSurvey]
    lanes: list[LaneStatus]
    in_hand: int  # requests, counted with the lanes; a worker's own `held` is as old as its heartbeat
    recent: Activity
    totals: dict[str, int]

    def state_of(self, worker: WorkerSurvey) -> str:
        """A worker's state, or "standby" if it could answer but its version is not current."""
        stands_by = worker.is_proven and worker.fingerprint != self.fingerprint
        return "standby" if stands_by else worker.state


class ListedModel(BaseModel):
    kind: str
    name: str
    state: State
    keep_loaded: bool
    no_room: bool
    error: str | None  # why it has failed


class WorkerStatus(BaseModel):
    name: str
    host: str
    pid: int
    memory_bytes: int  # of its loaded models
    model_memory: int | None  # its budget for them
    models_file_error: str | None  # why it refused the last change to its --models file
    models: list[ListedModel]  # even those that are not in the catalog


class Memory(BaseModel):
    """Redis's, in bytes."""

    used: int
    limit: int | None


class FleetStatus(BaseModel):
    version: int = 1
    recent_seconds: float
    memory: Memory | None = None  # unknown if INFO is denied
    replication: Replication | None = None  # None for a Redis that stands alone
    models: list[ModelStatus]
    workers: list[WorkerStatus]
    delayed: int
    callbacks: int
    dead_letters: int
    stranded: int
    stranded_lists: list[StrandedList]


def read_status(address: Address, timeout: float = 5.0, search_seconds: float = 0.02) -> FleetStatus:
    """`search_seconds` is the most that it spends on searching Redis's keys for stranded lists."""
    with closing(Connection(address, timeout)) as connection:
        seen = survey(connection)
        models = [queue.model for queue in seen.queues.values()]
        status = summarise(seen, find_stranded(connection, models, search_seconds))
        info = connection.info()
    status.memory, status.replication = _memory(info), Replication.of(address, info)
    return status


def summarise(seen: Survey, stranded: Sequence[StrandedList] = ()) -> FleetStatus:
    wanted = _workers_wanted(seen)
    return FleetStatus(
        recent_seconds=seen.recent_seconds,
        models=[_model(queue, seen, wanted[name]) for name, queue in seen.queues.items()],
        workers=_workers([*seen.workers, *seen.unregistered]),
        delayed=seen.delayed,
        callbacks=seen.callbacks,
        dead_letters=seen.dead_letters,
        stranded=sum(each.messages for each in stranded),
        stranded_lists=list(stranded),
    )


def _workers(listings: list[WorkerSurvey]) -> list[WorkerStatus]:
    by_owner: dict[str, WorkerStatus] = {}
    for each in sorted(listings, key=lambda each: (each.name, each.queue)):
        facts = {name: getattr(each, name) for name in _OF_A_WORKER}
        worker = by_owner.setdefault(each.owner, WorkerStatus(**facts, memory_bytes=0, models=[]))
        worker.memory_bytes += each.loaded_bytes
        worker.models.append(_listed(each))
    return list(by_owner.values())


def _listed(worker: WorkerSurvey) -> ListedModel:
    return ListedModel(
        kind=kind_of_queue(worker.queue),
        name=name_of_queue(worker.queue),
        state=worker.state,
        keep_loaded=worker.keep_loaded,
        no_room=worker.no_room,
        error=worker.engine if worker.state == "failed" else None,
    )


def _model(queue: QueueSurvey, seen: Survey, wanted: int) -> ModelStatus:
    model = queue.model
    return ModelStatus(
        kind=model.kind,
        name=model.name,
        base=model.base,
        default=queue.default,
        fingerprint=model.fingerprint,
        pinned=queue.entry.pinned,
        awaits_promotion=_awaited_standby(queue),
        versions=_versions(queue),
        aliases=queue.entry.aliases,
        max_kept_bytes=model.max_kept_bytes,
        workers_wanted=wanted,
        workers=queue.workers,
        lanes=[_lane(lane, model, seen) for lane in queue.lanes],
        in_hand=queue.running,
        recent=_activity(queue.recent, seen.recent_seconds),
        totals={name: queue.totals[name] for name in _TOTALS},
    )


def _awaited_standby(queue: QueueSurvey) -> str | None:
    staying = [worker for worker in queue.workers if worker.serves]
    # A worker has no fingerprint until its first load, and may turn out to have the pinned one.
    may_be_served = any(worker.fingerprint in (None, queue.entry.current) for worker in staying)
    if may_be_served or not queue.entry.pinned:
        return None
    return next((worker.fingerprint for worker in staying if worker.is_proven), None)


def _versions(queue: QueueSurvey) -> list[VersionStatus]:
    ready = Counter(worker.fingerprint for worker in queue.workers if worker.is_proven)
    versions = [
        VersionStatus(
            fingerprint=fingerprint,
            current=fingerprint == queue.entry.current,
            workers=ready[fingerprint],
            waiting=waiting,
            dimensions=queue.entry.versions[fingerprint].dimensions,
            max_tokens=queue.entry.versions[fingerprint].max_tokens,
        )
        for fingerprint, waiting in queue.waiting.items()
    ]
    return sorted(versions, key=lambda version: (not version.current, version.fingerprint))


def _lane(lane: LaneSurvey, model: ModelInfo, seen: Survey) -> LaneStatus:
    if model.max_kept_bytes:
        kept, may_keep = lane.kept_bytes + lane.bytes, float(model.max_kept_bytes)
    else:
        kept, may_keep = seen.result_bytes, seen.maxmemory * KEPT_PARTS[lane_of(lane.priority)]
    return LaneStatus(
        **lane.model_dump(),
        usage=max(lane.items / model.max_queued_items, lane.bytes / model.max_queued_bytes),
        kept_usage=kept / may_keep if may_keep else None,
    )


def _memory(info: dict[str, str]) -> Memory | None:
    if "used_memory" not in info:
        return None
    # Redis leaves its log's and its replicas' buffers out when it decides whether it is full.
    used = int(info["used_memory"]) - int(info.get("mem_not_counted_for_evict", 0))
    return Memory(used=used, limit=int(info.get("maxmemory", 0)) or None)


def _activity(counts: Counter[str], seconds: float) -> Activity:
    def ratio(amount: float, per: float) -> float | None:
        return amount / per if amount and per else None

    def milliseconds(percent: int) -> float | None:
        latency = recent.latency_percentile(counts, percent)
        return None if latency is None else round(latency * 1000, 2)

    return Activity(
        arrived_items_per_second=counts[recent.ARRIVED] / seconds,
        items_per_second=counts[recent.ITEMS] / seconds,
        requests_per_second=counts[recent.REQUESTS] / seconds,
        failed_requests_per_second=counts[recent.FAILED] / seconds,
        worker_capacity=ratio(counts[recent.ITEMS], counts[recent.WORK_US] / 1e6),
        busy_workers=counts[recent.BUSY_US] / 1e6 / seconds,
        reloading_workers=counts[recent.LOAD_US] / 1e6 / seconds,
        batch_size=ratio(counts[recent.BATCH_ITEMS], counts[recent.BATCHES]),
        batch_fill=ratio(counts[recent.FILL_PPM] / 1e6, counts[recent.BATCHES]),
        p50_ms=milliseconds(50),
        p90_ms=milliseconds(90),
        p99_ms=milliseconds(99),
    )


def _workers_wanted(seen: Survey) -> dict[str, int]:
    """By queue. Models that the same workers list want them together, and an idle one wants none."""
    pools = defaultdict[Hashable, dict[str, Demand]](dict)
    for name, queue in seen.queues.items():
        owners = frozenset(worker.owner for worker in queue.workers)
        # A remote model's calls take no time from a worker's other models.
        pool = owners if owners and not queue.model.remote else name
        pools[pool][name] = _demand(queue, seen.recent_seconds)
    wanted: dict[str, int] = {}
    for demands in pools.values():
        together = workers_wanted(*demands.values())
        wanted |= {name: 0 if demand.is_idle else together for name, demand in demands.items()}
    return wanted


def _demand(queue: QueueSurvey, seconds: float) -> Demand:
    activity = _activity(queue.recent, seconds)
    waiting, in_hand = sum(lane.length for lane in queue.lanes) + queue.callbacks_due, queue.running
    # Redis counts the items of all open requests together, so the waiting ones get their share.
    items = sum(lane.items for lane in queue.lanes) * waiting / max(waiting + in_hand, 1)
    # A call is counted when it ends, so one that took minutes would pass for several workers.
    load = min(queue.recent[recent.WORK_US] / 1e6 / seconds, len(queue.workers))
    reloading = min(activity.reloading_workers, len(queue.workers))
    rates = activity.arrived_items_per_second, activity.worker_capacity
    return Demand(waiting, items, in_hand, *rates, load, reloading)
