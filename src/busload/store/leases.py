"""The workers' side of the store: claim, fetch, settle, reconcile and renew."""

import itertools
import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import orjson

from busload.store import keys, scripts
from busload.store.blobs import Upload
from busload.store.claims import (
    Callback,
    Claim,
    Claimed,
    Fetched,
    Notice,
    Poisoned,
    Renewal,
    Topic,
    Update,
    Verdict,
)
from busload.store.connection.blocking import Connection
from busload.store.records import DEATHS_OF_A_SUSPECT, Record, parse_line, read_record
from busload.wire.lanes import LANES

# As long as a stock Celery worker remembers a revoke.
_REVOKE_MEMORY_MS = 3 * 3600 * 1000
_EVENTS_PER_FETCH = 1024
_OPTIONAL_FIELDS = ("upload", "callbacks", "unreadable", "pass_to", "begin_again", "alone")


class Lease:
    """A worker's hold on its requests. Each thread has one, with its own connection and the same owner."""

    def __init__(
        self, connection: Connection, owner: str, seconds: float, result_ttl: float, name: str = ""
    ) -> None:
        self.connection, self.owner = connection, owner
        self.lease_ms, self._ttl_ms = math.ceil(seconds * 1000), math.ceil(result_ttl * 1000)
        self.name = name or owner  # of the worker, for the requests' histories
        self._serials = itertools.count(1)
        self._clock_offset = time.time() - time.monotonic()

    def local_time(self, unix_time: float) -> float:
        """A moment on Redis's clock, on this machine's monotonic one."""
        return unix_time - self._clock_offset

    def claim(
        self,
        queue: str,
        generation: str,
        room: Sequence[int],
        passing: Mapping[int, Collection[str]] | None = None,
        result_ttl: float | None = None,
    ) -> Claimed | None:
        """Take about `room[lane]` items from each lane, and none from the tenants in `passing[lane]`.

        None if the catalog has another generation by now. After an error, `reconcile`: it may have run.
        """
        serial = next(self._serials)
        arguments = {
            "queue": queue,
            "generation": generation,
            "owner": self.owner,
            "serial": serial,
            "lease": self.lease_ms,
            "ttl": math.ceil(result_ttl * 1000) if result_ttl else self._ttl_ms,
            "room": room,
            "passing": [dict.fromkeys((passing or {}).get(lane, ()), True) for lane in LANES],
        }
        if not (reply := self.connection.run(scripts.CLAIM, arguments)):
            return None
        summary = orjson.loads(reply[0])
        self._clock_offset = summary["now"] / 1000 - time.monotonic()
        taken = zip(map(read_record, reply[1::2]), reply[2::2], strict=True)
        claims = [
            self._claim_of(record, message, summary["lines"][record["line"]]) for record, message in taken
        ]
        return Claimed(claims, summary["left"], summary["shared"])

    def fetch(self, claim: Claim) -> Fetched | None:
        """The parts of a request that can be slow to read. None if the claim no longer counts."""
        call, events = self.connection.call, list[bytes]()
        message = claim.message or call("GET", keys.blob_key(claim.id, 1))
        attachments = [call("GET", keys.blob_key(claim.id, 2 + n)) for n in range(claim.attachments)]
        while claim.streamed_by:
            page = call("LRANGE", keys.STREAM + claim.id, len(events), len(events) + _EVENTS_PER_FETCH - 1)
            events += page
            if len(page) < _EVENTS_PER_FETCH:
                break
        # Last, to show that all of that was read under this claim.
        record = read_record(call("GET", keys.RECORD + claim.id) or b"{}")
        holder = record.get("state"), record.get("owner"), record.get("serial")
        is_ours = holder == ("running", self.owner, claim.serial)
        return Fetched(message, attachments, events) if is_ours and message and all(attachments) else None

    def upload(self, upload: Upload) -> bool:
        """Send a large result ahead of its settle. False if Redis lost a part of it meanwhile."""
        run = self.connection.run
        return all(run(scripts.UPLOAD_RESULT, [entry], [piece])[0] for entry, piece in upload.pieces())

    def settle(self, updates: Sequence[Update]) -> list[Verdict]:
        values: list[bytes] = []
        for update in updates:
            values += update.events
            if update.state and not update.upload:
                values.append(update.result)
        arguments = {"owner": self.owner, "updates": list(map(self._encode, updates))}
        return [verdict.decode() for verdict in self.connection.run(scripts.SETTLE, arguments, values)]

    def reconcile(
        self, in_hand: Sequence[Claim], *, leaving: bool = False, blamed: Sequence[str] = ()
    ) -> dict[str, Verdict]:
        """Hand back whatever else the lease holds, and learn which of `in_hand` are no longer ours.

        For the `blamed`, that counts as a death.
        """
        arguments = {
            "owner": self.owner,
            "holding": {claim.id: claim.serial for claim in in_hand},
            "leaving": leaving,
            "blamed": dict.fromkeys(blamed, True),
        }
        reply = self.connection.run(scripts.RECONCILE, arguments)
        return {key.decode(): verdict.decode() for key, verdict in zip(reply[::2], reply[1::2], strict=True)}

    def renew(self, **heartbeat: Any) -> Renewal:
        """Takes the arguments of lua/heartbeat.lua, but for the owner and the lease."""
        arguments = {"owner": self.owner, "lease": self.lease_ms, **heartbeat}
        report = orjson.loads(self.connection.run(scripts.HEARTBEAT, arguments))
        poisoned = [
            Poisoned(record["id"], _name_queue(record), record["arrived"] / 1000)
            for record in report["poisoned"]
        ]
        return Renewal(report["generation"], report["callbacks_due"], report["redone"], poisoned)

    def callbacks(self, sent: Sequence[str], limit: int) -> list[Callback]:
        """Close those that were `sent` and take the next, which come due again after one lease."""
        due = self.connection.run(scripts.OUTBOX, {"sent": sent, "retry_in": self.lease_ms, "limit": limit})
        callbacks = []
        for record in map(read_record, due):
            blobs = keys.blob_key(record["id"], 1), keys.blob_key(record["id"], 2)
            message, result = self.connection.call("MGET", *blobs)
            callbacks.append(Callback(record["id"], message or b"", result or b"", _name_queue(record)))
        return callbacks

    def revoke(self, request_ids: Sequence[str]) -> None:
        """Cancel requests, even stock ones that are still unclaimed."""
        orders = [{"id": request_id, "remember": _REVOKE_MEMORY_MS} for request_id in request_ids]
        self.connection.run(scripts.CANCEL, orders)

    def notices(self, queues: Collection[str]) -> Iterator[Notice]:
        subjects: dict[str, tuple[Topic, str]] = {keys.WORK + queue: ("work", queue) for queue in queues}
        subjects |= {keys.ENDED + self.owner: ("ended", ""), keys.ORDERS + self.owner: ("order", "")}
        for channel, text in self.connection.listen(subjects):
            yield Notice(*subjects[channel], text.decode(errors="replace"))

    def _claim_of(self, record: Record, message: bytes | None, tenancy: dict[str, Any]) -> Claim:
        lane, tenant, _ = parse_line(record["line"])
        arrived = record["arrived"] / 1000 - self._clock_offset
        deadline = record.get("deadline", math.inf) / 1000 - self._clock_offset
        return Claim(
            record["id"],
            record["serial"],
            lane,
            arrived,
            deadline,
            message,
            record["size"],
            record["items"],
            tenant,
            tenancy["weight"],
            tenancy.get("generation", 0),
            tenancy["backlog"],
            record.get("deaths", 0) >= DEATHS_OF_A_SUSPECT,
            record.get("fingerprint"),
            record.get("blobs", 1) - 1,
        )

    def _encode(self, update: Update) -> dict[str, Any]:
        """Only what is set, since Lua is slow to build tables."""
        claim, work = update.claim, update.work
        fields: dict[str, Any] = {"id": claim.id, "serial": claim.serial}
        if update.state:
            fields["state"] = update.state
        # A result may come after its events, and Redis may have lost those since.
        if update.events or (update.state and update.offset):
            fields.update(events=len(update.events), offset=update.offset, fingerprint=update.fingerprint)
        if work:
            fields.update(work.fields(self.name, has_ended=bool(update.state or not update.events)))
        if update.eta is not None:
            fields["eta"] = self._redis_ms(update.eta)
            if claim.deadline < math.inf:
                fields["deadline"] = self._redis_ms(claim.deadline)
        for name in _OPTIONAL_FIELDS:
            if value := getattr(update, name):
                fields[name] = value
        return fields

    def _redis_ms(self, moment: float) -> int:
        return math.ceil((moment + self._clock_offset) * 1000)


def _name_queue(record: Record) -> str:
    return keys.name_queue(parse_line(record["line"]).queue)
