"""The producers' side of the store: admit, read, cancel and release. Ids here are as they are stored."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Literal

import orjson

from busload.errors import Conflict, UnknownRequest
from busload.store import blobs, keys, scripts
from busload.store.admission import Admission
from busload.store.catalog.storage import CatalogCopy
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.connection.diagnosis import out_of_memory
from busload.store.connection.inbox import Inbox
from busload.store.connection.multiplexed import MultiplexedConnection
from busload.store.connection.outages import OutageLog
from busload.store.records import Record, parse_line, read_record, status_of
from busload.store.scripts import transaction
from busload.store.upkeep import review_queues
from busload.wire.results import Snapshot, Status, is_success
from busload.wire.tenants import own_id

Room = Callable[[int], Awaitable[None]]  # awaited with the size of a large download, before it begins

_UPLOAD_SECONDS = 60


@dataclass(slots=True)
class RequestRef:
    """A request as the scripts are told of it. They act on it only if it is that tenant's."""

    id: str
    tenant: str


class RequestStore:
    """Two connections, however many requests are in flight, and a third once one of them is large.

    They belong to one event loop. With `logs`, it says when Redis is unreachable or full, and when that ends.
    """

    def __init__(self, address: Address, patience: float, *, logs: bool = False) -> None:
        self._large = MultiplexedConnection(address, patience)
        self.connection = MultiplexedConnection(address, patience, logs=logs, beside=self._large)
        self.catalog = CatalogCopy(self.connection)
        self.inbox = Inbox(address, self._check_on)
        self._address = address
        self._full = OutageLog.of_memory() if logs else None

    async def admit(self, admission: Admission, *, watch: bool) -> Literal["accepted", "duplicate", "stale"]:
        """Queue a request. "stale" means that the catalog has changed, and nothing was queued.

        With `watch`, its news goes to our inbox from the start.
        """
        verdict = await self._send(admission, self.inbox.name if watch else None)
        match verdict:
            case b"accepted":
                if self._full:
                    self._full.note_success()
                return "accepted"
            case b"duplicate":
                return "duplicate"
            case b"stale":
                return "stale"
            case [limit, wait_ms, standing, is_shared]:
                if self._full and limit == b"memory":
                    self._full.note_failure(out_of_memory(self._address))
                raise admission.refusal(limit.decode(), wait_ms, standing, bool(is_shared))
        raise Conflict(
            f"the id {own_id(admission.id)!r} already belongs to a request with another body or model",
            param="request_id",
        )

    async def read(
        self, request_id: str, tenant: str, room: Room | None, *, watch: bool, offset: int | None = None
    ) -> Snapshot:
        query: dict[str, Any] = {"id": request_id, "tenant": tenant}
        if watch:
            query["watcher"] = self.inbox.name
        if offset is not None:
            query["offset"] = offset
        while True:
            if (reply := await self.connection.call(scripts.READ, query)) == 0:
                continue
            if not reply:
                raise unknown(own_id(request_id))
            record, again_ms, result, events = reply
            if not isinstance(result, int):
                return _snapshot(read_record(record), again_ms, result, events)
            if downloaded := await self.download(keys.RESULT + request_id, result, room):
                return _snapshot(read_record(record), again_ms, downloaded, events)

    async def collect(self, request_id: str, kind: str, size: int) -> Snapshot | None:
        """A request whose notice said that it has succeeded, with a result of this size, if that is so."""
        stored = await self.connection.call(scripts.MGET, keys.RESULT + request_id, reply_bytes=size)
        if not (stored and len(stored) == size and is_success(stored)):
            return None
        return Snapshot(own_id(request_id), "succeeded", kind, stored, [], None)

    async def record(self, request_id: str) -> Record | None:
        [stored] = await self.connection.call(scripts.COMMIT, transaction(("GET", keys.RECORD + request_id)))
        return read_record(stored) if stored else None

    async def download(self, key: str, size: int, room: Room | None = None) -> bytes | None:
        """A value, or None if it went meanwhile. In slices, so that large reads take turns."""
        is_large = size > scripts.LARGE_BYTES
        if room and is_large:
            await room(size)
        connection, parts = self._for_large() if is_large else self.connection, []
        for command, length in blobs.slices(key, size):
            parts.append(await connection.call_plain(command, reply_bytes=length))
            if len(parts[-1]) != length:
                return None
        return b"".join(parts)

    async def cancel(self, request: RequestRef) -> Status:
        state = await self.connection.call(scripts.CANCEL, request)
        if state is None:
            raise unknown(own_id(request.id))
        status: Status = state.decode()
        return status

    async def forget(self, request: RequestRef) -> bool:
        """`release`, awaited. False if the request is open or unknown."""
        return bool(await self.connection.call(scripts.RELEASE, request))

    def release(self, request: RequestRef) -> None:
        """Drop a delivered result, with the next call to Redis. If that fails, the result just expires."""
        self.connection.call_and_forget(scripts.RELEASE, request)

    def release_call(self, request_id: str) -> None:
        """`release`, at a fraction of the cost, for a request whose life is "call"."""
        self.connection.call_and_forget(scripts.UNLINK, keys.RESULT + request_id)

    def abandon(self, request: RequestRef) -> None:
        """Cancel and release a request that nobody waits for any more, without waiting either."""
        # Its admission may still be on its way over the other connection, and must not be overtaken.
        for connection in (self.connection, self._large) if self._large.busy else (self.connection,):
            for script in (scripts.CANCEL, scripts.RELEASE):
                connection.call_and_forget(script, request)

    async def close(self) -> None:
        await self.inbox.close()
        await self._large.close()
        await self.connection.close()

    def _send(self, admission: Admission, watcher: str | None) -> Awaitable[Any]:
        if admission.blobs:
            return self._upload_and_admit(admission, watcher)
        return self.connection.call(scripts.ADMIT, admission.entry(watcher), admission.message)

    async def _upload_and_admit(self, admission: Admission, watcher: str | None) -> Any:
        is_large = sum(map(len, admission.blobs)) > scripts.LARGE_BYTES
        connection = self._for_large() if is_large else self.connection
        uploads = [blobs.Upload(blob, _UPLOAD_SECONDS) for blob in admission.blobs]
        found_no_room = False
        try:
            for entry, piece in (each for upload in uploads for each in upload.pieces()):
                if not (stored := await connection.call(scripts.UPLOAD_MESSAGE, entry, piece)):
                    found_no_room = stored is None
                    _drop(connection, uploads)  # Redis is full or has lost some, as the admission will say
                    break
            request = admission.entry(watcher, [each.key for each in uploads], found_no_room=found_no_room)
            return await connection.call(scripts.ADMIT, request, b"")
        except asyncio.CancelledError:
            # No limit counts these bytes, so callers who hang up could fill Redis before they expire.
            _drop(connection, uploads)
            raise

    async def _check_on(self, request_id: str) -> bool:
        """Whether Redis still knows a request. Asked every few seconds during a wait."""
        # With no worker at all, nobody else would end a wait for a version that is gone.
        report = orjson.loads(await self.connection.call(scripts.TICK, {}))
        if report["unwanted"]:
            with suppress(RuntimeError):  # no thread starts in an atexit hook
                await asyncio.to_thread(_review_queues, self._address, report)
        [exists] = await self.connection.query(("EXISTS", keys.RECORD + request_id))
        return bool(exists)

    def _for_large(self) -> MultiplexedConnection:
        # The other's answer shows that the address is right, and so that an outage is worth waiting out.
        self._large.has_connected |= self.connection.has_connected
        return self._large


def _snapshot(record: Record, again_ms: int | None, result: bytes | None, events: list[bytes]) -> Snapshot:
    line = parse_line(record["line"]) if "line" in record else None
    return Snapshot(
        id=own_id(record["id"]),
        status="running" if again_ms == 0 else status_of(record),  # until its last events have been read
        kind=line and line.kind,
        stored=result,
        events=events,
        look_again_in=None if again_ms is None else again_ms / 1000,
        fingerprint=record.get("fingerprint"),
        model=line.model if line else "",
        writer=(record["owner"], record["serial"]) if "owner" in record else None,
        seam=record.get("seam"),
    )


def _drop(connection: MultiplexedConnection, uploads: list[blobs.Upload]) -> None:
    for upload in uploads:
        for key in upload.all_keys:
            connection.call_and_forget(scripts.UNLINK, key)


def _review_queues(address: Address, report: dict[str, Any]) -> None:
    with closing(Connection(address)) as connection:
        review_queues(connection, report)


def unknown(request_id: str) -> UnknownRequest:
    return UnknownRequest(
        f"no request has the id {request_id!r}: it was never accepted, its result has expired, "
        "or it is a stock Celery task that no worker has claimed yet"
    )
