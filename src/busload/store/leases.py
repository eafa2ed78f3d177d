"""The workers' side of the store: claim, fetch, settle, reconcile and renew."""

import itertools
import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import orjson

from busload.store import keys, scripts
from busload.store.claims import (
    Callback,
    Claim,
    Claimed,
    Fetched,
    Poisoned,
    Renewal,
    Reservation,
    Update,
    Verdict,
)
from busload.store.connection.blocking import Connection
from busload.store.history import Work
from busload.store.uploads import upload_ends
from busload.wire.lanes import LANES
from busload.wire.messages import LATEST_VERSION
from busload.wire.models import kind_of_queue

# As long as a stock Celery worker remembers a revoke.
_REVOKE_MEMORY_MS = 3 * 3600 * 1000
_EVENTS_PER_FETCH = 1024
_FIELDS_PER_CLAIM = 6
# The current version's pinned queue holds only what is left from its time as a standby.
_PINNED_POLL_SECONDS = 1.0
_NO_WORK = Work()


class Lease:
    """One worker's hold on one queue. Each thread has one, with its own connection and the same owner."""

    def __init__(
        self,
        connection: Connection,
        queue: str,
        owner: str,
        seconds: float,
        result_ttl: float,
        name: str = "",
    ) -> None:
        self._name = name or owner  # of the worker, for the requests' histories
        self.connection, self.queue, self.owner = connection, queue, owner
        self._lease_ms, self._ttl_ms = math.ceil(seconds * 1000), math.ceil(result_ttl * 1000)
        self._default: Any = None  # of this queue's kind, to put back if Redis loses it
        self._versions: Any = None  # likewise: its model's current version and aliases
        self._next_pinned_claim = 0.0
        self._serials = itertools.count(1)
        self._clock_offset = time.time() - time.monotonic()

    def local_time(self, unix_time: float) -> float:
        """A moment on Redis's clock, on this machine's monotonic one."""
        return unix_time - self._clock_offset

    def claim(
        self,
        room: Sequence[int],
        reserved_id: str | None = None,
        passing: Mapping[int, Collection[str]] | None = None,
        fingerprint: str | None = None,
        busy: bool = False,
    ) -> Claimed:
        """Take about `room[lane]` items from each lane. After an error, `reconcile`: it may have run.

        Pass the id of the last claim's reservation, which otherwise lapses after one lease.
        Nothing is taken from the tenants in `passing[lane]`.
        With a `fingerprint`, it takes what is pinned to that version, and the rest only if that is current.
        `busy` says that the worker holds requests of another queue, under another lease.
        """
        take = partial(self._claim_from, reserved_id=reserved_id, passing=passing, busy=busy)
        if fingerprint and time.monotonic() >= self._next_pinned_claim:
            pinned = take(keys.pinned_queue(self.queue, fingerprint), room)
            if pinned.reserved or any(claim.alone for claim in pinned.claims):
                return pinned
            if not (pinned.claims or any(pinned.left)):
                self._next_pinned_claim = time.monotonic() + _PINNED_POLL_SECONDS
            return pinned.joined(take(self.queue, pinned.room_left(room), if_current=fingerprint))
        return take(self.queue, room, if_current=fingerprint)

    def _claim_from(
        self,
        queue: str,
        room: Sequence[int],
        reserved_id: str | None,
        passing: Mapping[int, Collection[str]] | None,
        busy: bool,
        if_current: str | None = None,
    ) -> Claimed:
        serial = next(self._serials)
        arguments = {
            "queue": queue,
            "fingerprint": if_current or False,
            "version": LATEST_VERSION,
            "owner": self.owner,
            "serial": str(serial),
            "lease": self._lease_ms,
            "ttl": str(self._ttl_ms),
            "room": room,
            "passing": [dict.fromkeys((passing or {}).get(lane, ()), True) for lane in LANES],
            "reserved": reserved_id or False,
            "busy": busy,
        }
        if not (reply := self.connection.run(scripts.CLAIM, arguments)):
            self._next_pinned_claim = 0.0  # a standby has no other work
            return Claimed([], [0 for _ in LANES], None)
        encoded, *fields = reply
        summary = orjson.loads(encoded)
        self._clock_offset = offset = summary["now"] / 1000 - time.monotonic()
        claims = []
        for at in range(0, len(fields), _FIELDS_PER_CLAIM):
            key, line, items, arrived, deadline, message = fields[at : at + _FIELDS_PER_CLAIM]
            request_id, is_large = key.decode(), isinstance(message, int)
            claim = Claim(
                id=request_id,
                serial=serial,
                arrived=float(arrived) / 1000 - offset,
                deadline=float(deadline or math.inf) / 1000 - offset,
                alone="alone" in summary,
                streamed=request_id in summary["streamed"],
                message=None if is_large else message,
                items=int(items),
                size=message if is_large else len(message),
                in_pinned_queue=queue != self.queue,
                **summary["lines"][line - 1],
            )
            claims.append(claim)
        reserved = Reservation(**summary["reserved"]) if "reserved" in summary else None
        return Claimed(claims, summary["left"], reserved, summary["shared"])

    def fetch(self, claim: Claim) -> Fetched | None:
        """The part of a request that can be slow to read. None if the claim no longer counts."""
        query = {"id": claim.id, "owner": self.owner, "serial": str(claim.serial), "count": _EVENTS_PER_FETCH}
        message = claim.message or self._read_message(claim)
        events: list[bytes] = []
        while message and (reply := self.connection.run(scripts.FETCH, query | {"from": len(events)})):
            fingerprint, page = reply
            events += page
            if len(page) < _EVENTS_PER_FETCH:
                return Fetched(message, (fingerprint or b"").decode(), events)
        return None

    def settle(self, updates: Sequence[Update], fingerprint: str) -> list[Verdict]:
        """Store updates. A large result goes a piece at a time, and small ones may have to wait their turn.

        Until all of a result is stored, its verdict is "running", and the same `Update` must be passed again.
        """
        columns: dict[str, list[Any]] = {
            name: [] for name in ("id", "serial", "state", "ending", "tokens", "more")
        }
        values = []
        ends = upload_ends(updates)
        now = self._redis_ms(time.monotonic())
        for update, end in zip(updates, ends, strict=True):
            state = end == len(update.result) and update.state
            more = self._more(update, end)
            if "events" in more:
                values += update.events
            if state or "at" in more:
                values.append(update.result[update.uploaded : end])
            claim, work = update.claim, update.work or _NO_WORK
            columns["id"].append(claim.id)
            columns["serial"].append(str(claim.serial))
            columns["state"].append(state or False)
            has_ended = bool(state or (update.work and not update.events))
            columns["ending"].append(has_ended and work.ending(now, self._name))
            columns["tokens"] += (
                work.usage.prompt_tokens,
                work.usage.completion_tokens,
                work.usage.cached_tokens,
            )
            is_unusual = claim.streamed or claim.in_pinned_queue or claim.size > scripts.LARGE_BYTES
            is_plain = not (more or update.offset or is_unusual)
            columns["more"].append(False if is_plain else more)
        arguments = {"queue": self.queue, "owner": self.owner, "fingerprint": fingerprint, **columns}
        verdicts = self.connection.run(scripts.SETTLE, arguments, values)
        for update, end in zip(updates, ends, strict=True):
            if end < len(update.result):
                update.uploaded = end
        return [verdict.decode() for verdict in verdicts]

    def reconcile(
        self, in_hand: Sequence[Claim], *, leaving: bool = False, blamed: Sequence[str] = ()
    ) -> dict[str, Verdict]:
        """Hand back whatever else the lease holds, and learn which of `in_hand` are no longer ours.

        For the `blamed`, that counts as a death.
        """
        holding = {claim.id: str(claim.serial) for claim in in_hand}
        reply = self.connection.run(
            scripts.RECONCILE,
            {
                "owner": self.owner,
                "holding": holding,
                "leaving": leaving,
                "blamed": dict.fromkeys(blamed, True),
            },
        )
        return {key.decode(): verdict.decode() for key, verdict in zip(reply[::2], reply[1::2], strict=True)}

    def renew(self, worker: Mapping[str, Any], uptime: float, recent: Mapping[str, int]) -> Renewal:
        """`uptime` is Redis's, on the first call, and 0 afterwards. `recent` adds to `QueueSurvey.recent`."""
        arguments = {
            "owner": self.owner,
            "lease": self._lease_ms,
            "uptime": math.ceil(uptime * 1000),
            "worker": {**worker, "queue": self.queue},
            "recent": recent,
            "kind": kind_of_queue(self.queue),
            "default": self._default or False,
            "versions": self._versions or False,
        }
        report = orjson.loads(self.connection.run(scripts.RENEW, arguments))
        self._default = report.get("default")
        self._versions = report.get("versions")
        current = self._versions and self._versions["choice"]["fingerprint"]
        poisoned = [Poisoned(*fields) for fields in report["poisoned"]]
        return Renewal(report["registered"], report["callbacks_due"], report["redone"], poisoned, current)

    def callbacks(self, sent: Sequence[str], limit: int) -> list[Callback]:
        """Close those that were `sent` and take the next, which come due again after one lease."""
        reply = self.connection.run(
            scripts.OUTBOX, {"sent": sent, "retry_in": self._lease_ms, "limit": limit}
        )
        return [
            Callback(key.decode(), message, result, queue.decode()) for key, message, result, queue in reply
        ]

    def revoke(self, request_ids: Sequence[str]) -> None:
        """Cancel requests, even stock ones that are still unclaimed."""
        orders = [{"id": request_id, "remember": _REVOKE_MEMORY_MS} for request_id in request_ids]
        self.connection.run(scripts.CANCEL, orders)

    def _more(self, update: Update, end: int) -> dict[str, Any]:
        """The parts of an update that most have no need of. Its result is sent up to `end`."""
        more: dict[str, Any] = {}
        # A result that had to wait comes after its events, and Redis may have lost those since.
        if (update.events or (update.state and update.offset)) and not update.uploaded:
            more.update(events=len(update.events), offset=update.offset)
        if len(update.result) > scripts.LARGE_BYTES and end > update.uploaded:
            more["at"] = update.uploaded
        if update.canvas:
            more["canvas"] = True
        if update.pinned:
            more["pinned"] = update.pinned
        if update.begin_again:
            more["begin_again"] = True
        if update.dead:
            more["dead"] = update.dead
        if update.eta is not None:
            more["eta"] = self._redis_ms(update.eta)
            if update.claim.deadline < math.inf:
                more["deadline"] = self._redis_ms(update.claim.deadline)
        return more

    def _read_message(self, claim: Claim) -> bytes | None:
        """Not in a script, through which a large value takes Redis several times as long."""
        key, pieces = keys.RECORD + claim.id, list[bytes]()
        message = self.connection.read_field(key, "message")
        if not message or len(message) == claim.size:
            return message
        while piece := self.connection.read_field(key, f"{keys.PIECE}{len(pieces)}"):
            pieces.append(piece)
        return b"".join(pieces) or message

    def _redis_ms(self, moment: float) -> int:
        return math.ceil((moment + self._clock_offset) * 1000)


def notices(connection: Connection, queues: Collection[str]) -> Iterator[tuple[str, str]]:
    """Queues and their notices: "" or `TENANT_NOTICE` for work, or a held request's id when it is ended."""
    for channel, notice in connection.listen(keys.WORK + queue for queue in queues):
        yield channel.removeprefix(keys.WORK), notice.decode(errors="replace")
