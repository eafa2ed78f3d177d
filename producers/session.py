"""What every producer does, on one event loop: the clients, the gateway and file jobs are built on it."""

import asyncio
import copy
import math
import random
import re
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from datetime import date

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
from busload.store.connection.address import Address
from busload.store.connection.inbox import Waiter
from busload.store.registry import Outlook, Registry
from busload.store.requests import RequestStore, Room, unknown
from busload.store.tenants import RosterStore
from busload.store.usage import DailyUsage, fetch_usage
from busload.wire.cursor import Cursor
from busload.wire.messages import NOTE
from busload.wire.models import ModelInfo
from busload.wire.results import Snapshot, Status
from busload.wire.tenants import Tenant, checked_name, own_id, scoped_id

# Wider than the ids that we accept, since a stock Celery caller chooses its own.
_STORED_ID = re.compile(r"[ -~]{1,256}")
_TENANT_FRESH_SECONDS = 2.0
_FEW_ITEMS = 64


class Session:
    """One tenant's view of the queue: it can name no other's requests, and sees only the models allowed it.

    It holds at most three Redis connections, and coalesces concurrent calls into one.
    A call that cannot reach Redis is repeated for `patience` seconds and then raises `RedisUnavailable`.
    Waits outlast any outage unless told not to `endure`; bound them with `asyncio.timeout`.
    With `logs`, as in a server, it says when Redis is unreachable or full, and when that ends.
    """

    def __init__(
        self, address: Address, patience: float = 10.0, *, tenant: str | None = None, logs: bool = False
    ) -> None:
        self.address = address
        self.tenant = Tenant(name=checked_name(tenant))
        self._requests = RequestStore(address, patience, logs=logs)
        self.roster = RosterStore(self._requests.connection)
        self._registry = Registry({}, {})
        self._tokenizers: dict[str, tuple[str | None, ServedTokenizer]] = {}  # by queue, with its fingerprint
        self._loading_tokenizer = asyncio.Lock()
        self._tenant_fresh_until = 0.0

    def bound_to(self, tenant: Tenant, *, room: Room | None = None) -> "Session":
        """A session on the same connections, for a tenant whose settings the caller keeps up with.

        `room` is awaited with the size of each large download, before it begins.
        """
        bound = copy.copy(self)
        bound.tenant = tenant
        bound._requests = copy.copy(self._requests)
        bound._requests.room = room
        bound._registry = Registry({}, {})
        bound._tenant_fresh_until = math.inf
        return bound

    async def registry(self) -> Registry:
        """The models and tasks, read afresh."""
        await self._refresh_tenant()
        self._registry = (await self._requests.registry.read()).only(self.tenant.models)
        return self._registry

    async def keep_choices(self) -> None:
        """Until cancelled, put back the defaults, versions, pins and aliases that Redis loses."""
        await self._requests.registry.keep_choices()

    async def model(self, kind: str, name: str | None = None, fingerprint: str | None = None) -> ModelInfo:
        """The named model or the default of its kind, read afresh: its current version, or the one given.

        Raises `UnknownModel`, or `Conflict` if the model has no such version.
        """
        return (await self.registry()).find(kind, name, fingerprint)

    async def outlook(self, version: ModelInfo) -> Outlook:
        """Whether this version can be counted on to answer its model's next requests."""
        return await self._requests.outlook(version)

    async def tokenizer(self, model: ModelInfo) -> ServedTokenizer:
        """A loaded model's own tokenizer, fetched once. Raises `InvalidRequest` if it has none."""
        async with self._loading_tokenizer:
            fingerprint, tokenizer = self._tokenizers.get(model.queue, (None, None))
            if not tokenizer or fingerprint != model.fingerprint:
                if (packed := await self._requests.tokenizer(model)) is None:
                    raise no_tokenizer(model)
                tokenizer = await asyncio.to_thread(ServedTokenizer, packed)
                self._tokenizers[model.queue] = model.fingerprint, tokenizer
            return tokenizer

    async def usage(self, since: date, until: date) -> list[DailyUsage]:
        """What this tenant has used, from the first of these days to the last."""
        return await fetch_usage(self._requests.connection, self.tenant.name, since, until)

    async def submit(self, submission: Submission, *, block: float = 0) -> bool:
        """Queue a request, waiting up to `block` seconds for room. False if its id was already there."""
        give_up = time.monotonic() + block
        while True:
            try:
                return await self._submit(submission)
            except Overloaded as refusal:
                left = give_up - time.monotonic()
                if left <= 0:
                    raise
                await asyncio.sleep(min(left, min(refusal.retry_after, 1.0) * random.uniform(0.5, 1)))

    async def call(self, submission: Submission) -> Snapshot:
        """`submit` and `wait` in one, which saves a read. A transient request is released here."""
        return await self._call(submission, endure=True, brief=False, first_wait=submission.expires)

    async def call_for_http(self, submission: Submission) -> Snapshot:
        """`call`, for one who gives up in an outage, and has a timeout no later than the request's expiry.

        That needs neither a timer for the expiry, nor a result that outlasts an outage.
        """
        brief = submission.transient and _has_a_plain_result(submission)
        return await self._call(submission, endure=False, brief=brief, first_wait=None)

    async def read(self, request_id: str, offset: int | None = None) -> Snapshot:
        """A request as it is now, with its events after `offset` if given. Raises `UnknownRequest`."""
        return await self._requests.read(self._stored_id(request_id), offset=offset)

    async def wait(self, request_id: str, *, endure: bool = True) -> Snapshot:
        """A request once it is final."""
        stored_id = self._stored_id(request_id)
        parked = self._requests.inbox.unpark(stored_id)
        with parked or self._requests.inbox.waiter(stored_id) as waiter:
            if parked:
                await waiter.wait(None)
            return await self._until_final(stored_id, waiter, endure)

    async def follow(self, request_id: str, seen: int = 0) -> AsyncGenerator[Snapshot]:
        """A request now and after each change, with the events not yet seen. The last one is final.

        Raises `stream_interrupted` rather than go on with another answer than the one that was seen.
        """
        stored_id, cursor = self._stored_id(request_id), Cursor(seen)
        with self._requests.inbox.waiter(stored_id, on_events=True) as waiter:
            while True:
                snapshot = cursor.advance(await self._watch(stored_id, cursor.offset, endure=True))
                if snapshot.events or snapshot.look_again_in != 0:
                    yield snapshot
                if snapshot.final:
                    return
                await waiter.wait(snapshot.look_again_in)

    async def retained(self, request_id: str) -> bytes | None:
        """The message of a request that has a note, for as long as its result is kept."""
        return await self._requests.retained(self._stored_id(request_id))

    async def retained_size(self, request_id: str) -> int | None:
        """The bytes that `retained` would read."""
        return await self._requests.retained_size(self._stored_id(request_id))

    async def cancel(self, request_id: str) -> Status:
        """Cancel a request unless it is final already, and return its state."""
        return await self._requests.cancel(self._stored_id(request_id))

    async def forget(self, request_id: str) -> bool:
        """Drop a final request's result from Redis. False if it is open or unknown."""
        return await self._requests.forget(self._stored_id(request_id))

    def release(self, request_id: str) -> None:
        """Drop a delivered result from Redis. Its id stays taken for a minute. Does not wait."""
        self._requests.release(self._stored_id(request_id))

    def abandon(self, request_id: str) -> None:
        """`cancel` and `release`. Does not wait, so it is safe in a task that is being cancelled."""
        self._requests.abandon(self._stored_id(request_id))

    async def close(self) -> None:
        await self._requests.close()

    def _stored_id(self, request_id: str) -> str:
        """Raises `UnknownRequest` for what is no id, or is spelled like a tenant's stored one."""
        is_id = isinstance(request_id, str) and _STORED_ID.fullmatch(request_id)
        if not is_id or own_id(request_id) != request_id:
            raise unknown(str(request_id)[:100])
        return scoped_id(self.tenant.name, request_id)

    async def _refresh_tenant(self) -> None:
        if time.monotonic() < self._tenant_fresh_until:
            return
        # A Redis that has lost its data lifts no restriction.
        tenant = await self.roster.tenant(self.tenant.name) or self.tenant
        if tenant.models != self.tenant.models:
            self._registry = Registry({}, {})
        self.tenant = tenant
        self._tenant_fresh_until = time.monotonic() + _TENANT_FRESH_SECONDS

    async def _call(
        self, submission: Submission, *, endure: bool, brief: bool, first_wait: float | None
    ) -> Snapshot:
        stored_id = scoped_id(self.tenant.name, submission.id)
        with self._requests.inbox.waiter(stored_id) as waiter:
            waiter.kind = submission.body.kind
            if await self._admit(submission, watch=True, brief=brief):
                await waiter.wait(first_wait)
            snapshot = await self._until_final(stored_id, waiter, endure)
        if brief:
            self._requests.release_brief(stored_id)
        elif submission.transient:
            self._requests.release(stored_id)
        return snapshot

    async def _submit(self, submission: Submission) -> bool:
        """A session that has waited is likely to again, and watching from the start saves a read."""
        inbox = self._requests.inbox
        if not inbox.listening or submission.expires:
            return await self._admit(submission, watch=False)
        stored_id = scoped_id(self.tenant.name, submission.id)
        with inbox.waiter(stored_id) as waiter:
            waiter.kind = submission.body.kind
            accepted = await self._admit(submission, watch=True)
        if accepted:
            inbox.park(stored_id, waiter)
        return accepted

    async def _admit(self, submission: Submission, *, watch: bool, brief: bool = False) -> bool:
        await self._refresh_tenant()
        if check := submission.body.start_check(self.tenant.name):
            with suppress(ConfigurationError):  # the worker checks too
                await asyncio.wrap_future(check)
        wanted = submission.body.kind, submission.model, submission.body.fingerprint
        try:
            model = self._registry.get(*wanted) or await self.model(*wanted)
            while True:
                admission = submission.admission(model, self.tenant, standby=self._registry.stands_by(model))
                verdict = await self._requests.admit(admission, watch=watch, brief=brief)
                if verdict != "stale":
                    return verdict == "accepted"
                model = await self.model(*wanted)
        except (UnknownModel, Conflict, RequestTooLarge):
            # A repeat is the same request, whatever has become of its model, alias, default or version.
            first = await self._requests.admitted_as(scoped_id(self.tenant.name, submission.id))
            named = self._registry.get(submission.body.kind, submission.model)
            if first and submission.repeats(*first, named):
                return False
            raise

    async def _until_final(self, stored_id: str, waiter: Waiter, endure: bool) -> Snapshot:
        while True:
            if waiter.kind and waiter.result_size:
                try:
                    if snapshot := await self._requests.collect(stored_id, waiter.kind, waiter.result_size):
                        return snapshot
                except RedisUnavailable:
                    if not endure:
                        raise
            snapshot = await self._watch(stored_id, None, endure)
            if snapshot.final:
                return snapshot
            waiter.kind = snapshot.kind
            await waiter.wait(snapshot.look_again_in)

    async def _watch(self, stored_id: str, offset: int | None, endure: bool) -> Snapshot:
        while True:
            try:
                return await self._requests.read(stored_id, watch=True, offset=offset)
            except RedisUnavailable:
                if not (endure and self._requests.connection.has_connected):
                    raise


def _has_a_plain_result(submission: Submission) -> bool:
    """Whether a small value is all that the request leaves in Redis beside its record."""
    kind = KINDS[submission.body.kind]
    return submission.body.item_count <= _FEW_ITEMS and not (
        kind.streams or kind.unbounded or NOTE in submission.headers
    )
