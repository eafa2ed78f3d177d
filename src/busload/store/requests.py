"""The producers' side of the store: admit, read, cancel and release."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from busload.errors import Allowance, Conflict, Overloaded, RateLimited, UnknownRequest
from busload.store import keys, scripts
from busload.store.choices import RegistryStore
from busload.store.connection.address import Address
from busload.store.connection.diagnosis import out_of_memory
from busload.store.connection.inbox import Inbox
from busload.store.connection.multiplexed import MultiplexedConnection
from busload.store.connection.outages import OutageLog
from busload.store.registry import Outlook, tokenizer_name
from busload.wire.messages import FIRST_VERSION_WITH_PIECES, encode_stub
from busload.wire.models import ModelInfo, kind_of_queue, name_of_queue, queue_name
from busload.wire.results import Snapshot, Status, is_success
from busload.wire.tenants import DEFAULT_TENANT, own_id

Room = Callable[[int], Awaitable[None]]

_SLICE_BYTES = 2**20
_TOKENIZER_BYTES = 8 * 2**20  # a large one, packed; this sets the time allowed for reading any
# A message goes in pieces once it would hold up Redis for more than a few milliseconds.
_PIECE_BYTES = 256 * 2**10
_MAX_WHOLE_BYTES = 2**20

_FULL = {
    b"items": "the queue of {name!r} is at its limit of {model.max_queued_items:,} items in this lane",
    b"bytes": "the queue of {name!r} is at its limit of {model.max_queued_bytes:,} bytes in this lane",
    b"results": "{name!r} is at its limit on kept results in this lane (--max-kept-bytes), "
    "so delete those that you have collected, or wait until they expire",
    b"memory": "Redis is out of memory",
}
_SHARED = " (a tenant may have four fifths of what the others leave)"
_LIMITS = {"requests": "requests a minute", "tokens": "tokens a minute", "queued_items": "queued items"}


@dataclass(slots=True)
class Admission:
    id: str  # as it is stored, so scoped by its tenant
    model: ModelInfo
    as_default: bool  # the caller named no model
    lane: int
    later_fields: Mapping[str, int]  # those that it uses, each with its format version
    digest: str
    items: int
    result_bytes: int
    expires: float | None
    transient: bool  # its caller drops the result on delivery
    message: bytes
    retain: bool = False  # a copy of its message is kept for as long as its result
    tenant: str = DEFAULT_TENANT
    tokens: int = 0  # an estimate, which stands until the request ends
    alias: str | None = None  # by which the caller named the model
    standby: bool = False  # it is pinned to a version that is not current


class RequestStore:
    """Two connections, however many requests are in flight, and a third once one of them is large.

    They belong to one event loop. With `logs`, it says when Redis is unreachable or full, and when that ends.
    """

    def __init__(self, address: Address, patience: float, *, logs: bool = False) -> None:
        self._large = MultiplexedConnection(address, patience)
        self.connection = MultiplexedConnection(address, patience, logs=logs, beside=self._large)
        self.registry = RegistryStore(self.connection)
        self.inbox = Inbox(address, self._is_known)
        self.room: Room | None = None
        self._address = address
        self._full = OutageLog.of_memory() if logs else None

    async def outlook(self, version: ModelInfo) -> Outlook:
        query = {"queue": version.queue, "fingerprint": version.fingerprint}
        outlook: Outlook = (await self.connection.call(scripts.OUTLOOK, query)).decode()
        return outlook

    async def tokenizer(self, model: ModelInfo) -> bytes | None:
        """A model's packed tokenizer, if a worker has published one."""
        reply = self._for_large().call(
            scripts.TOKENIZERS, tokenizer_name(model), reply_bytes=_TOKENIZER_BYTES
        )
        packed: bytes | None = await reply
        return packed

    async def admit(
        self, admission: Admission, *, watch: bool, brief: bool = False
    ) -> Literal["accepted", "duplicate", "stale"]:
        """Queue a request. "stale" means that the registry has changed, and nothing was queued.

        A `brief` request is forgotten a minute after it ends, so that `release_brief` is all that it needs.
        """
        model = admission.model
        entry: dict[str, Any] = {
            "id": admission.id,
            "queue": model.queue,
            "fingerprint": model.fingerprint,
            "lane": admission.lane,
            "digest": admission.digest,
            "items": admission.items,
            "tokens": admission.tokens,
            # The message stands in its lane and in its record, and once more if it is retained.
            "bytes": (2 + admission.retain) * len(admission.message) + admission.result_bytes,
        }
        if admission.tenant != DEFAULT_TENANT:
            entry["tenant"] = admission.tenant
        if admission.later_fields:
            entry["version"] = max(admission.later_fields.values())
        if admission.as_default:
            entry["default"] = model.kind, model.name
        if admission.alias is not None:
            entry["alias"] = queue_name(model.kind, admission.alias)
        if admission.standby:
            entry.update(queue=keys.pinned_queue(model.queue, model.fingerprint or ""), standby=True)
        if admission.expires is not None:
            entry["expires"] = math.ceil(admission.expires * 1000)
        if admission.transient:
            entry["transient"] = True
        if admission.retain:
            entry["retain"] = True
        if brief:
            entry["brief"] = True
        if watch:
            entry["watcher"] = self.inbox.channel
        match await self._send(entry, admission.message):
            case b"accepted":
                if self._full:
                    self._full.note_success()
                return "accepted"
            case b"duplicate":
                return "duplicate"
            case b"stale":
                return "stale"
            case [b"limited", what, milliseconds, standing]:
                raise _rate_limited(admission.tenant, what.decode(), milliseconds / 1000, standing)
            case [b"overloaded", what, milliseconds, shared]:
                if self._full and what == b"memory":
                    self._full.note_failure(out_of_memory(self._address))
                cause = _FULL[what].format(name=model.name, model=model)
                if shared and what != b"memory":
                    cause += _SHARED
                seconds = milliseconds / 1000
                raise Overloaded(f"{cause}; try again in {seconds:.2g} s", retry_after=seconds)
        raise Conflict(
            f"the id {own_id(admission.id)!r} already belongs to a request with another body or model",
            param="request_id",
        )

    async def read(self, request_id: str, *, watch: bool = False, offset: int | None = None) -> Snapshot:
        query = _naming(request_id)
        if watch:
            query["watcher"] = self.inbox.channel
        if offset is not None:
            query["offset"] = offset
        if not (reply := await self._read(query)):
            raise unknown(own_id(request_id))
        state, queue, again, stored, events, fingerprint, writer, seam = reply
        if isinstance(stored, int) and (stored := await self._download(request_id, stored)) is None:
            return await self.read(request_id, watch=watch, offset=offset)
        kind = kind_of_queue(queue.decode()) if queue else None
        look_again_in = None if again < 0 else again / 1000
        snapshot = Snapshot(own_id(request_id), state.decode(), kind, stored, events, look_again_in)
        snapshot.fingerprint = fingerprint and fingerprint.decode()
        snapshot.model = name_of_queue(queue.decode().partition(keys.PIN_SEPARATOR)[0]) if queue else ""
        snapshot.writer, snapshot.seam = writer, seam and int(seam)
        return snapshot

    async def admitted_as(self, request_id: str) -> tuple[str, str] | None:
        """A request's digest and its model's queue, if a busload client submitted it."""
        digest, queue = await self.connection.call(scripts.DIGESTS, request_id)
        return (
            (digest.decode(), queue.decode().partition(keys.PIN_SEPARATOR)[0]) if digest and queue else None
        )

    async def retained_size(self, request_id: str) -> int | None:
        size: int | None = await self.connection.call(scripts.RETAINED, {"id": request_id, "most": 0})
        return size

    async def collect(self, request_id: str, kind: str, size: int) -> Snapshot | None:
        """A request whose notice said that it has succeeded, with a result of this size, if that is so."""
        stored = await self.connection.call(scripts.GET, keys.RESULT + request_id, reply_bytes=size)
        if not (stored and len(stored) == size and is_success(stored)):
            return None
        return Snapshot(own_id(request_id), "succeeded", kind, stored, [], None)

    async def retained(self, request_id: str) -> bytes | None:
        """A request's message, if it was to be retained and has not gone with the result."""
        found: bytes | int | None = scripts.LARGE_BYTES
        while isinstance(found, int):
            if self.room and found > scripts.LARGE_BYTES:
                await self.room(found)
            connection = self._for_large() if found > scripts.LARGE_BYTES else self.connection
            query = {"id": request_id, "most": found}
            found = await connection.call(scripts.RETAINED, query, reply_bytes=found)
        return found

    async def cancel(self, request_id: str) -> Status:
        state = await self.connection.call(scripts.CANCEL, _naming(request_id))
        if state is None:
            raise unknown(own_id(request_id))
        status: Status = state.decode()
        return status

    async def forget(self, request_id: str) -> bool:
        """`release`, awaited. False if the request is open or unknown."""
        return bool(await self.connection.call(scripts.RELEASE, request_id))

    def release(self, request_id: str) -> None:
        """Drop a delivered result, with the next call to Redis. If that fails, the result just expires."""
        self.connection.call_and_forget(scripts.RELEASE, request_id)

    def release_brief(self, request_id: str) -> None:
        """`release`, at a fraction of the cost, for a brief request that has ended and has no events."""
        self.connection.call_and_forget(scripts.UNLINK, keys.RESULT + request_id)

    def abandon(self, request_id: str) -> None:
        """Cancel and release a request that nobody waits for any more, without waiting either."""
        # Its admission may still be on its way over the other connection, and must not be overtaken.
        for connection in (self.connection, self._large) if self._large.busy else (self.connection,):
            connection.call_and_forget(scripts.CANCEL, {"id": request_id})
            connection.call_and_forget(scripts.RELEASE, request_id)

    async def close(self) -> None:
        await self.inbox.close()
        await self._large.close()
        await self.connection.close()

    async def _send(self, entry: dict[str, Any], message: bytes) -> Any:
        """The admit script's verdict. A huge message goes in pieces."""
        if len(message) > _MAX_WHOLE_BYTES:
            return await self._send_in_pieces(entry, message)
        connection = self._for_large() if len(message) > scripts.LARGE_BYTES else self.connection
        return await connection.call(scripts.ADMIT, entry, message)

    async def _send_in_pieces(self, entry: dict[str, Any], message: bytes) -> Any:
        connection = self._for_large()
        name, starts = os.urandom(16).hex(), range(0, len(message), _PIECE_BYTES)
        upload = {"name": name, "pieces": len(starts), "size": len(message)}
        try:
            for number, start in enumerate(starts):
                piece = message[start : start + _PIECE_BYTES]
                if not await connection.call(scripts.UPLOAD, {"upload": name, "number": number}, piece):
                    break
            in_pieces = entry | {"version": FIRST_VERSION_WITH_PIECES, "upload": upload}
            return await connection.call(scripts.ADMIT, in_pieces, encode_stub(entry["id"]))
        except asyncio.CancelledError:
            # No limit counts these bytes, so callers who hang up could fill Redis before they expire.
            connection.call_and_forget(scripts.UNLINK, keys.PIECES + name)
            raise

    async def _read(self, query: dict[str, Any]) -> Any:
        while (reply := await self.connection.call(scripts.READ, query)) == 0:
            pass
        return reply

    async def _is_known(self, request_id: str) -> bool:
        """Asked every few seconds during a wait."""
        # With no worker at all, nobody else would end a wait for a version that is gone.
        self.connection.call_and_forget(scripts.GIVE_UP, 0)
        return bool(await self._read({"id": request_id}))

    async def _download(self, request_id: str, size: int) -> bytes | None:
        """A large result, or None if it went meanwhile. In slices, so that large reads take turns."""
        if self.room:
            await self.room(size)
        slices = []
        for start in range(0, size, _SLICE_BYTES):
            length = min(_SLICE_BYTES, size - start)
            # The last asks for a byte too many, which is there only if a longer result has taken its place.
            last_byte = size if start + length == size else start + length - 1
            span = keys.RESULT + request_id, start, last_byte
            piece = await self._for_large().call(scripts.SLICE, span, reply_bytes=length)
            if len(piece) != length:
                return None
            slices.append(piece)
        return b"".join(slices)

    def _for_large(self) -> MultiplexedConnection:
        # The other's answer shows that the address is right, and so that an outage is worth waiting out.
        self._large.has_connected |= self.connection.has_connected
        return self._large


def _rate_limited(tenant: str, what: str, seconds: float, standing: list[list[Any]]) -> RateLimited:
    limits = {name.decode(): Allowance(limit, left, reset / 1000) for name, limit, left, reset in standing}
    cause = f"the tenant {tenant!r} is at its limit of {limits[what].limit:,} {_LIMITS[what]}"
    return RateLimited(f"{cause}; try again in {seconds:.3g} s", retry_after=seconds, limits=limits)


def _naming(request_id: str) -> dict[str, Any]:
    """A scoped id can only be its tenant's own. Any other may be that of some tenant's stock Celery task."""
    return {"id": request_id, "for_default": True} if own_id(request_id) == request_id else {"id": request_id}


def unknown(request_id: str) -> UnknownRequest:
    return UnknownRequest(
        f"no request has the id {request_id!r}: it was never accepted, its result has expired, "
        "or it is a stock Celery task that no worker has claimed yet"
    )
