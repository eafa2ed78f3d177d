"""What became of a request, without its caller's text. Its record keeps this for a minute after its result.

A final record's `ending` is words: the time in milliseconds and the error's code, or "-". A worker that had
the request adds its queue_ms, compute_ms, batch size, prompt tokens, completion tokens, and its own name.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import orjson
from pydantic import BaseModel

from busload.store import scripts
from busload.store.connection.blocking import Connection
from busload.wire.lanes import first_priority
from busload.wire.models import kind_of_queue, name_of_queue
from busload.wire.results import Status, Timing, Usage
from busload.wire.tenants import DEFAULT_TENANT, own_id, scoped_id

_NO_ERROR = "-"
_WORK = ("queue_ms", "compute_ms", "batch_size", "prompt_tokens", "completion_tokens", "worker")


@dataclass(frozen=True, slots=True)
class Work:
    """What a worker spent on a request, however that ended."""

    usage: Usage = Usage(0, 0, 0, 0)  # noqa: RUF009
    timing: Timing = Timing(0, 0, 0)  # noqa: RUF009
    error: str | None = None  # its code

    def ending(self, at_ms: int, worker: str) -> str:
        # A task can give its errors any code.
        error = "_".join(self.error[:64].split()).encode("ascii", "replace").decode() if self.error else ""
        usage, timing = self.usage, self.timing
        return (
            f"{at_ms} {error or _NO_ERROR} {timing.queue_ms} {timing.compute_ms} {timing.batch_size} "
            f"{usage.prompt_tokens} {usage.completion_tokens} {worker}"
        )


class History(BaseModel):
    """None stands for what has not happened yet, or is not known."""

    id: str  # as its own tenant knows it
    status: Status
    tenant: str | None = None  # None, like the next five, for an id that was revoked before anyone saw it
    kind: str | None = None
    model: str | None = None
    priority: int | None = None  # its lane's first
    items: int | None = None  # for a stock message, a guess from its size
    arrived: datetime | None = None
    attempts: int = 0  # handing a request back is no attempt
    worker: str | None = None  # the last to hold it
    ended: datetime | None = None
    error: str | None = None  # its code
    queue_ms: float | None = None
    compute_ms: float | None = None
    batch_size: int | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


def read_history(connection: Connection, stored_id: str) -> History | None:
    return _decode(stored_id, connection.run(scripts.HISTORY, [stored_id])[0])


def find_histories(connection: Connection, request_id: str) -> list[History]:
    """Of every tenant's request that has this id, as the tenant knows it or as it is stored."""
    tenants = [DEFAULT_TENANT, *map(bytes.decode, connection.run(scripts.TENANTS_SEEN, 0))]
    stored_ids = [scoped_id(tenant, request_id) for tenant in tenants]
    replies = connection.run(scripts.HISTORY, stored_ids)
    return [history for history in map(_decode, stored_ids, replies) if history]


def _decode(stored_id: str, reply: bytes | None) -> History | None:
    if reply is None:
        return None
    record = {name: value for name, value in orjson.loads(reply).items() if value is not False}
    facts: dict[str, Any] = {"worker": record.get("worker")}
    if queue := record.get("queue"):
        facts |= {"kind": kind_of_queue(queue), "model": name_of_queue(queue), "tenant": record["tenant"]}
        facts |= {"priority": first_priority(record["lane"]), "items": record["items"]}
        facts["arrived"] = _moment(record["arrived"])
    if "ending" in record:
        ended, error, *work = record["ending"].split(" ", len(_WORK) + 1)
        facts |= {"ended": _moment(ended), "error": None if error == _NO_ERROR else error}
        facts |= zip(_WORK, work, strict=False)
    if "used" in record:
        facts["prompt_tokens"], facts["completion_tokens"], _ = orjson.loads(record["used"])
    # Each death ended an attempt, and there was one more if a worker has the request or reported on it.
    deaths = int(record.get("deaths", 0))
    one_more = record["state"] in ("running", "succeeded", "failed") or "queue_ms" in facts
    attempts = deaths + ("claimed" in record and one_more and facts.get("error") != "poison")
    return History(id=own_id(stored_id), status=record["state"], attempts=attempts, **facts)


def _moment(milliseconds: str) -> datetime:
    return datetime.fromtimestamp(float(milliseconds) / 1000, UTC)
