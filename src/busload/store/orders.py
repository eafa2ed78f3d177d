"""An operator's order to load or unload a model, followed through the workers' heartbeats."""

import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from busload.store.connection.blocking import Connection
from busload.store.workers import Workers, WorkerSurvey

_POLL_SECONDS = 0.1

Verb = Literal["load", "unload"]
# "reloaded" follows an unload while requests wait, and "pending" is what the time ran out on.
Result = Literal["loaded", "unloaded", "reloaded", "resident", "failed", "no room", "gone", "pending"]


class Outcome(NamedTuple):
    worker: WorkerSurvey  # as it was last seen
    result: Result


def give_order(
    connection: Connection, verb: Verb, workers: Sequence[WorkerSurvey], timeout: float
) -> Iterator[Outcome]:
    """Each worker's outcome, as it comes. They are all workers of one name."""
    give_up = time.monotonic() + timeout
    pending, has_heard = {worker.owner: worker for worker in workers}, set[str]()
    while pending:
        for owner in pending.keys() - has_heard:
            if connection.query(pending[owner].order(verb)) != [0]:
                has_heard.add(owner)
        time.sleep(_POLL_SECONDS)
        latest = {worker.owner: worker for worker in Workers.read(connection).live(workers[0].queue)}
        for owner, before in list(pending.items()):
            result = _result(verb, before, latest.get(owner))
            if (
                result == "no room" and not before.keep_loaded
            ):  # or it would load, unasked, at some later time
                connection.query(before.order("unload"))
            if result != "pending" or time.monotonic() > give_up:
                del pending[owner]
                yield Outcome(latest.get(owner, before), result)


def _result(verb: Verb, before: WorkerSurvey, now: WorkerSurvey | None) -> Result:
    if not now or now.state == "stopping":
        return "gone"
    if now.resident and now.state == "ready":
        return "resident"
    if now.keep_loaded != (verb == "load"):  # the heartbeat is older than the order
        return "pending"
    tries = now.loads - before.loads
    if verb == "unload":
        if now.state in ("unloaded", "failed"):
            return "unloaded"
        under_way = int(before.state == "loading")
        return "reloaded" if tries > under_way else "pending"
    if now.state == "failed" and (tries or before.state != "failed"):
        return "failed"
    if now.no_room:
        return "no room"
    return "loaded" if now.state == "ready" else "pending"
