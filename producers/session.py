"""What every producer does, on one event loop: the clients, the gateway and file jobs are built on it."""

import asyncio
import copy
import math
import random
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from datetime import date
from functools import partial
from typing import TypeVar

from busload.errors import (
    ConfigurationError,
    Conflict,
    Overloaded,
    RedisUnavailable,
    RequestTooLarge,
    UnknownModel,
)
from busload.kinds import KINDS
from busload.producers.submission import Submission
from busload.producers.tokenizer import ServedTokenizer, no_tokenizer
from busload.store import keys
from busload.store.catalog.entries import Catalog
from busload.store.connection.address import Address
from busload.store.connection.inbox import Watch
from busload.store.records import parse_line
from busload.store.requests import RequestRef, RequestStore, Room, unknown
from busload.store.tenants import RosterStore
from busload.store.tokenizers import tokenizer_key
from busload.store.usage import DailyUsage, fetch_usage
from busload.store.workers import READ_WORKERS, Availability, Workers
from busload.wire.cursor import Cursor
from busload.wire.messages import NOTE
from busload.wire.models import ModelInfo, queue_name
from busload.wire.results import Snapshot, Status
from busload.wire.tenants import Tenant, checked_name, own_id, scoped_id

T = TypeVar("T")

# Wider than the ids that we accept, since a stock Celery caller chooses its own.
_STORED_ID = re.compile(r"[ -~]{1,256}")
_TENANT_FRESH_SECONDS = 2.0
_FEW_ITEMS = 64
_HOLD_AFTER_SECONDS = 2.0  # a large request that has waited this long for room makes others wait behind it


class Session:
    """One tenant's view of the queue: it can name no other's requests, and sees only the models allowed it.

    It holds at most three Redis connections, and coalesces concurrent calls into one.
    A call that cannot reach Redis is repeated for `patience` seconds and then raises `RedisUnavailable`.
    Waits have no limit of their own; bound them with `asyncio.timeout`.
    With `logs`, as in a server, it says when Redis is unreachable or full, and when that ends.
    """

    def __init__(
        self, address: Address, patience: float = 10.0, *, tenant: str | None = None, logs: bool = False
    ) -> None:
        self.address = address
        self.tenant = Tenant(name=checked_name(tenant))
        self._requests = RequestStore(address, patience, logs=logs)
        self.roster = RosterStore(self._requests.connection)
        self._room: Room | None = None
        self._tokenizers: dict[str, tuple[str | None, ServedTokenizer]] = {}  # by queue, with its fingerprint
        self._loading_tokenizer = asyncio.Lock()
        self._tenant_fresh_until = 0.0

    def bound_to(self, tenant: Tenant, *, room: Room | None = None) -> "Session":
        """A session on the same connections, for a tenant whose settings the caller keeps up with.

        `room` is awaited with the size of each large download, before it begins.
        """
        bound = copy.copy(self)
        bound.tenant, bound._room, bound._tenant_fresh_until = tenant, room, math.inf
        return bound

    async def catalog(self) -> Catalog:
        """The models and tasks, as they are now."""
        await self._refresh_tenant()
        return (await self._requests.catalog.refresh()).only(self.tenant.models)

    async def keep_choices(self) -> None:
        """Until cancelled, put back the models, defaults, pins and aliases that Redis loses."""
        await self._requests.catalog.keep_restoring()

    async def model(self, kind: str, name: str | None = None, fingerprint: str | None = None) -> ModelInfo:
        """The named model or the default of its kind, as it is now: its current version, or the one given.

        Raises `UnknownModel`, or `Conflict` if the model has no such version.
        """
        catalog = await self.catalog()
        await self._refuse_if_failed(catalog, kind, name)
        return catalog.find(kind, name, fingerprint)

    async def workers(self) -> Workers:
        return Workers.decode(await self._requests.connection.query(*READ_WORKERS))

    async def wake(self, model: ModelInfo) -> None:
        """Have a worker load a model that it never has, for a caller who queues nothing until then."""
        if worker := (await self.workers()).to_wake(model.queue):
            await self._requests.connection.query(worker.order("wake"))

    async def availability(self, version: ModelInfo) -> Availability:
        """Whether this version can be counted on to answer its model's next requests."""
        workers = await self.workers()
        entry = (await self.catalog()).entry(version.queue)
        return workers.availability(version.queue, entry, version.fingerprint)

    async def tokenizer(self, model: ModelInfo) -> ServedTokenizer:
        """A loaded model's own tokenizer, fetched once. Raises `InvalidRequest` if it has none."""
        async with self._loading_tokenizer:
            fingerprint, tokenizer = self._tokenizers.get(model.queue, (None, None))
            if not tokenizer or fingerprint != model.fingerprint:
                [size] = await self._requests.connection.query(("STRLEN", tokenizer_key(model)))
                if not (packed := await self._requests.download(tokenizer_key(model), size)):
                    await self.wake(model)
                    raise no_tokenizer(model)
                tokenizer = await asyncio.to_thread(ServedTokenizer, packed)
                self._tokenizers[model.queue] = model.fingerprint, tokenizer
            return tokenizer

    async def usage(self, since: date, until: date) -> list[DailyUsage]:
        """What this tenant has used, from the first of these days to the last."""
        return await fetch_usage(self._requests.connection, self.tenant.name, since, until)

    async def submit(self, submission: Submission, *, block: float = 0) -> bool:
        """Queue a request, waiting up to `block` seconds for room. False if its id was already there."""
        began, may_hold = time.monotonic(), False
        while True:
            try:
                return await self._submit_for_later(submission, may_hold)
            except Overloaded as refusal:
                if (waited := time.monotonic() - began) >= block:
                    raise
                may_hold = waited >= _HOLD_AFTER_SECONDS
                await asyncio.sleep(
                    min(block - waited, min(refusal.retry_after, 1.0) * random.uniform(0.5, 1))
                )

    async def call(self, submission: Submission) -> Snapshot:
        """`submit` and `wait`, for one who waits no longer than the request's expiry.

        A transient request is released here.
        """
        is_call = submission.transient and _has_a_plain_result(submission)
        stored_id = scoped_id(self.tenant.name, submission.id)
        with self._requests.inbox.watch(stored_id) as watch:
            await self._admit_watched(submission, watch, is_call=is_call)
            snapshot = await self._until_final(watch)
        if is_call:
            self._requests.release_call(stored_id)
        elif submission.transient:
            self._requests.release(RequestRef(stored_id, self.tenant.name))
        return snapshot

    async def read(self, request_id: str, offset: int | None = None) -> Snapshot:
        """A request as it is now, with its events after `offset` if given. Raises `UnknownRequest`."""
        return await self._read(self._stored_id(request_id), watch=False, offset=offset)

    async def wait(self, request_id: str) -> Snapshot:
        """A request once it is final."""
        with self._requests.inbox.resume(self._stored_id(request_id)) as watch:
            return await self._until_final(watch)

    async def follow(self, request_id: str, seen: int = 0) -> AsyncGenerator[Snapshot]:
        """A request now and after each change, with the events not yet seen. The last one is final.

        It outlasts outages, and raises `stream_interrupted` rather than go on with another answer.
        """
        stored_id, cursor = self._stored_id(request_id), Cursor(seen)
        with self._requests.inbox.watch(stored_id, on_events=True) as watch:
            while True:
                read = partial(self._read, stored_id, watch=True, offset=cursor.offset)
                snapshot = cursor.advance(await self.through_outages(read))
                if snapshot.events or snapshot.look_again_in != 0:
                    yield snapshot
                if snapshot.final:
                    return
                watch.look_again_in(snapshot.look_again_in)
                await watch.changed()

    async def through_outages(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat a read or a wait for as long as Redis is away, unless it has never answered."""
        while True:
            try:
                return await attempt()
            except RedisUnavailable:
                if not self._requests.connection.has_connected:
                    raise

    async def retained(self, request_id: str) -> bytes | None:
        """The message of a request that has a note, for as long as its result is kept."""
        size = await self.retained_size(request_id)
        blob = keys.blob_key(self._stored_id(request_id), 1)
        return await self._requests.download(blob, size, self._room) if size else None

    async def retained_size(self, request_id: str) -> int | None:
        """The bytes that `retained` would read."""
        record = await self._requests.record(self._stored_id(request_id))
        return record["size"] if record and record.get("retains") else None

    async def cancel(self, request_id: str) -> Status:
        """Cancel a request unless it is final already, and return its state."""
        return await self._requests.cancel(self._ref(request_id))

    async def forget(self, request_id: str) -> bool:
        """Drop a final request's result from Redis. False if it is open or unknown."""
        return await self._requests.forget(self._ref(request_id))

    def release(self, request_id: str) -> None:
        """Drop a delivered result from Redis. Its id stays taken for a minute. Does not wait."""
        self._requests.release(self._ref(request_id))

    def abandon(self, request_id: str) -> None:
        """`cancel` and `release`. Does not wait, so it is safe in a task that is being cancelled."""
        self._requests.abandon(self._ref(request_id))

    async def close(self) -> None:
        await self._requests.close()

    def _stored_id(self, request_id: str) -> str:
        """Raises `UnknownRequest` for what is no id, or is spelled like a tenant's stored one."""
        is_id = isinstance(request_id, str) and _STORED_ID.fullmatch(request_id)
        if not is_id or own_id(request_id) != request_id:
            raise unknown(str(request_id)[:100])
        return scoped_id(self.tenant.name, request_id)

    def _ref(self, request_id: str) -> RequestRef:
        return RequestRef(self._stored_id(request_id), self.tenant.name)

    async def _refresh_tenant(self) -> None:
        if time.monotonic() < self._tenant_fresh_until:
            return
        # A Redis that has lost its data lifts no restriction.
        self.tenant = await self.roster.tenant(self.tenant.name) or self.tenant
        self._tenant_fresh_until = time.monotonic() + _TENANT_FRESH_SECONDS

    async def _submit_for_later(self, submission: Submission, may_hold: bool) -> bool:
        """A session that has waited is likely to again, and watching from the start saves a read."""
        inbox = self._requests.inbox
        if not inbox.listening:
            return await self._admit(submission, watch=False, may_hold=may_hold)
        with inbox.watch(scoped_id(self.tenant.name, submission.id)) as watch:
            is_new = await self._admit_watched(submission, watch, may_hold=may_hold)
        if is_new:
            inbox.park(watch)
        return is_new

    async def _admit_watched(self, submission: Submission, watch: Watch, **options: bool) -> bool:
        """The watch hears of a new request from its start. A repeat has a past, so it must be read."""
        watch.kind = submission.body.kind
        if is_new := await self._admit(submission, watch=True, **options):
            watch.look_again_in(submission.expires)
        else:
            watch.wake()
        return is_new

    async def _admit(
        self, submission: Submission, *, watch: bool, is_call: bool = False, may_hold: bool = False
    ) -> bool:
        await self._refresh_tenant()
        if check := submission.body.start_check(self.tenant.name):
            with suppress(ConfigurationError):  # the worker checks too
                await asyncio.wrap_future(check)
        catalog, is_fresh = self._requests.catalog.latest.only(self.tenant.models), False
        while True:
            try:
                admission = submission.admission(catalog, self.tenant)
                admission.may_hold, admission.life = may_hold, "call" if is_call else admission.life
                if (verdict := await self._requests.admit(admission, watch=watch)) != "stale":
                    return verdict == "accepted"
            except (UnknownModel, Conflict, RequestTooLarge):
                if is_fresh and await self._is_a_repeat(submission, catalog):
                    return False
                if is_fresh:
                    await self._refuse_if_failed(catalog, submission.body.kind, submission.model)
                    raise
            catalog, is_fresh = await self.catalog(), True

    async def _refuse_if_failed(self, catalog: Catalog, kind: str, name: str | None) -> None:
        """A model whose first load fails leaves the catalog, and then only its worker knows why."""
        if name and not catalog.get(kind, name) and self.tenant.models is None:
            for worker in (await self.workers()).live(queue_name(kind, name)):
                if worker.state == "failed":
                    raise UnknownModel(f"{name!r} has failed: {worker.engine}", param="model") from None

    async def _is_a_repeat(self, submission: Submission, catalog: Catalog) -> bool:
        """A repeat is the same request, whatever has become of its model, alias, default or version."""
        first = await self._requests.record(scoped_id(self.tenant.name, submission.id))
        if not (first and first.get("digest")):
            return False
        queue = keys.name_queue(parse_line(first["line"]).queue)
        return submission.repeats(first["digest"], queue, catalog.get(submission.body.kind, submission.model))

    async def _until_final(self, watch: Watch) -> Snapshot:
        while True:
            await watch.changed()
            if watch.kind and watch.result_size:
                collected = await self._requests.collect(watch.request_id, watch.kind, watch.result_size)
                if collected:
                    return collected
            snapshot = await self._read(watch.request_id, watch=True)
            if snapshot.final:
                return snapshot
            watch.kind = snapshot.kind
            watch.look_again_in(snapshot.look_again_in)

    async def _read(self, stored_id: str, *, watch: bool, offset: int | None = None) -> Snapshot:
        return await self._requests.read(stored_id, self.tenant.name, self._room, watch=watch, offset=offset)


def _has_a_plain_result(submission: Submission) -> bool:
    """Whether a small value is all that the request leaves in Redis beside its record."""
    kind = KINDS[submission.body.kind]
    return submission.body.item_count <= _FEW_ITEMS and not (
        kind.streams or kind.unbounded or NOTE in submission.headers
    )
