"""What became of a request, without its caller's text. Its record outlasts a dropped result by a minute."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel

from busload.store import keys, scripts
from busload.store.connection.blocking import Connection
from busload.store.records import Record, parse_line, read_record, status_of
from busload.store.workers import worker_name
from busload.wire.lanes import first_priority
from busload.wire.results import Status, Timing, Usage
from busload.wire.tenants import DEFAULT_TENANT, own_id, scoped_id

_WORK = ("queue_ms", "compute_ms", "batch_size", "worker")  # the words of a record's `work`
_IDS_PER_READ = 256


@dataclass(slots=True)
class Work:
    """What a worker spent on a request, however that ended."""

    usage: Usage = Usage(0, 0, 0, 0)  # noqa: RUF009
    timing: Timing = Timing(0, 0, 0)  # noqa: RUF009
    error: str | None = None  # its code

    def fields(self, worker: str, *, has_ended: bool) -> dict[str, Any]:
        """What a record keeps of it."""
        usage, timing = self.usage, self.timing
        fields: dict[str, Any] = {}
        if usage.total_tokens:
            fields["prompt"] = usage.prompt_tokens
        if usage.completion_tokens or usage.cached_tokens:
            fields.update(completion=usage.completion_tokens, cached=usage.cached_tokens)
        if has_ended:
            fields["work"] = f"{timing.queue_ms} {timing.compute_ms} {timing.batch_size} {worker}"
        if self.error:  # a task can give its errors any code
            fields["error"] = "_".join(self.error[:64].split()).encode("ascii", "replace").decode()
        return fields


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


def find_histories(connection: Connection, request_id: str) -> list[History]:
    """Of every tenant's request that has this id, as the tenant knows it or as it is stored."""
    [seen] = connection.query(("SMEMBERS", keys.TENANTS_SEEN))
    queries = [{"id": scoped_id(tenant, request_id)} for tenant in [DEFAULT_TENANT, *map(bytes.decode, seen)]]
    histories = []
    while queries:
        asked, queries = queries[:_IDS_PER_READ], queries[_IDS_PER_READ:]
        for query, reply in zip(asked, connection.run(scripts.READ, asked), strict=True):
            if reply == 0:
                queries.append(query)
            elif reply:
                histories.append(_history(connection, read_record(reply[0])))
    return histories


def _history(connection: Connection, record: Record) -> History:
    facts: dict[str, Any] = {"error": record.get("error"), "ended": _moment(record.get("ended"))}
    if "line" in record:
        line = parse_line(record["line"])
        facts |= {"kind": line.kind, "model": line.model, "tenant": line.tenant, "items": record["items"]}
        facts |= {"priority": first_priority(line.lane), "arrived": _moment(record["arrived"])}
    if "work" in record:
        facts |= zip(_WORK, record["work"].split(" ", len(_WORK) - 1), strict=True)
    elif "owner" in record:
        facts["worker"] = worker_name(connection, record["owner"])
    if "work" in record or "prompt" in record:
        facts |= {"prompt_tokens": record.get("prompt", 0), "completion_tokens": record.get("completion", 0)}
    # Each death ended an attempt, and there was one more if a worker has the request or reported on it.
    one_more = record["state"] == "running" or ("work" in record and record.get("error") != "poison")
    attempts = record.get("deaths", 0) + one_more
    return History(id=own_id(record["id"]), status=status_of(record), attempts=attempts, **facts)


def _moment(milliseconds: int | None) -> datetime | None:
    return None if milliseconds is None else datetime.fromtimestamp(milliseconds / 1000, UTC)
