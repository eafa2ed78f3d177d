"""What falls due with time, and the end of a queue that is no longer wanted."""

import math
from collections.abc import Iterable
from typing import Any

import orjson

from busload.errors import BusloadError, ConfigurationError, Conflict, UnknownModel
from busload.store import keys, scripts
from busload.store.catalog import edits
from busload.store.catalog.entries import Catalog
from busload.store.catalog.storage import COME_BACK_MS, edit_catalog, read_catalog
from busload.store.connection.blocking import Connection
from busload.store.scripts import Words, transaction
from busload.store.workers import Workers
from busload.wire.lanes import LANES
from busload.wire.models import ModelInfo, name_of_queue

_PURGE_MS = 60_000  # after this long, another process takes over one that was begun


def do_what_is_due(connection: Connection, gap_ms: int | None = None) -> None:
    """Run the timers, and give up the versions that have been without a worker for too long."""
    while True:
        report = orjson.loads(connection.run(scripts.TICK, [{"gap": gap_ms} if gap_ms else {}])[0])
        review_queues(connection, report)
        if not report["more"]:
            return


def review_queues(connection: Connection, report: dict[str, Any]) -> None:
    """See to the queues of which lua/tick.lua has reported that their time is up."""
    for queue in report["unwanted"]:
        name, _, fingerprint = queue.partition(keys.PIN_SEPARATOR)
        catalog = read_catalog(connection, [name])
        entry = catalog.entry(name)
        version = entry.versions.get(fingerprint)
        wait_ms = math.ceil(version.version_wait * 1000) if version else 0
        if entry.versions and not fingerprint:  # the name is in use again
            connection.query(("ZREM", keys.QUEUES, queue))
        elif version and fingerprint == entry.current:  # which is waited for without end
            connection.query(("ZADD", keys.QUEUES, catalog.now + wait_ms, queue))
        elif report["attended"] >= min(wait_ms, COME_BACK_MS):
            _give_up(connection, queue, version)


def remove_model(connection: Connection, model: ModelInfo, *, force: bool) -> None:
    if workers := Workers.read(connection).live(model.queue):
        raise ConfigurationError(f"{model.name!r} still has {len(workers)} worker(s); stop them first")
    queues = _queues_of(read_catalog(connection, [model.queue]), model)
    if not force and any(_has_open_requests(_lane_accounts(connection, queue)) for queue in queues):
        raise ConfigurationError(f"requests are waiting for {model.name!r}; pass --force to fail them")
    catalog = edit_catalog(connection, lambda catalog: edits.remove(catalog, model))
    _close(connection, queues, _removed(model.name), catalog.now)


def take_back(connection: Connection, model: ModelInfo, owner: str, cause: BusloadError) -> None:
    """Undo a worker's reservation of a model that has never loaded. What was queued fails with `cause`."""
    workers = Workers.read(connection).live(model.queue)
    if any(worker.owner != owner and worker.state != "failed" for worker in workers):
        return
    catalog = edit_catalog(connection, lambda catalog: edits.take_back(catalog, model), script=scripts.QUERY)
    if not catalog.entry(model.queue).versions:
        _close(connection, [model.queue], cause, catalog.now)


def purge(connection: Connection, **whose: Any) -> None:
    """Run lua/purge.lua over every record."""
    cursor = "0"
    while (cursor := connection.run(scripts.PURGE, {"cursor": cursor, **whose}).decode()) != "0":
        pass


def _give_up(connection: Connection, queue: str, version: ModelInfo | None) -> None:
    name, _, fingerprint = queue.partition(keys.PIN_SEPARATOR)
    catalog = edit_catalog(
        connection,
        lambda catalog: edits.drop_version(catalog, name, fingerprint),
        [name],
        script=scripts.QUERY,
    )
    entry = catalog.entry(name)
    if fingerprint in entry.versions:  # it was promoted just in time
        return
    cause: BusloadError = _removed(name_of_queue(name))
    if entry.versions:
        wait = f"{version.version_wait:g} s" if version else "too long"
        needs = f"the request needs the version {fingerprint} of {name_of_queue(name)!r}"
        message = f"{needs}, which is not current and has had no worker for {wait}"
        cause = Conflict(message, code="fingerprint_mismatch")
    _close(connection, [queue], cause, catalog.now)


def _close(connection: Connection, queues: list[str], cause: BusloadError, now: int) -> None:
    """Fail the open requests of queues that have left the catalog, and delete what the queues counted.

    Stock messages that no worker has seen stay in line, for a later worker of that name.
    """
    connection.query(*(("ZADD", keys.QUEUES, now + _PURGE_MS, queue) for queue in queues))
    if busy := [queue for queue in queues if _has_open_requests(_lane_accounts(connection, queue))]:
        purge(connection, queues=dict.fromkeys(busy, True), **cause.as_dict())
    for queue in queues:
        _sweep(connection, queue)
        accounts = _lane_accounts(connection, queue)
        if not _has_open_requests(accounts):  # or it comes due again
            shares = [keys.shares_key(queue, lane) for lane in LANES]
            delete = "DEL", keys.queue_key(queue, "totals"), keys.queue_key(queue, "usage"), *shares
            closing = transaction(delete, ("ZREM", keys.QUEUES, queue), expect=accounts)
            connection.run(scripts.QUERY, [closing])


def _sweep(connection: Connection, queue: str) -> None:
    is_first = True
    while not connection.run(scripts.SWEEP, {"queue": queue, "is_first": is_first}):
        is_first = False


def _queues_of(catalog: Catalog, model: ModelInfo) -> list[str]:
    fingerprints = filter(None, catalog.entry(model.queue).versions)
    return [model.queue, *(keys.version_queue(model.queue, fingerprint) for fingerprint in fingerprints)]


def _lane_accounts(connection: Connection, queue: str) -> list[tuple[Words, str | None]]:
    """The command that reads each, and its reply."""
    commands = [("HGET", keys.queue_key(queue, "accounts"), lane) for lane in LANES]
    replies = connection.query(*commands)
    return [(command, reply and reply.decode()) for command, reply in zip(commands, replies, strict=True)]


def _has_open_requests(accounts: Iterable[tuple[Words, str | None]]) -> bool:
    counts = (orjson.loads(account) for _, account in accounts if account)
    return any(count.keys() & {"queued", "running", "delayed"} for count in counts)


def _removed(name: str) -> UnknownModel:
    return UnknownModel(f"{name!r} was removed before the request could run")
