"""Sends a job's requests until they are answered, through full lanes and a Redis that restarts or forgets."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cache
from typing import Any

from busload.errors import (
    Conflict,
    JobError,
    Overloaded,
    RedisUnavailable,
    RequestCancelled,
    RequestExpired,
    RequestFailed,
    UnknownModel,
    UnknownRequest,
)
from busload.kinds import KINDS
from busload.producers.session import Session
from busload.producers.submission import Submission
from busload.producers.tokenizer import ServedTokenizer
from busload.store.connection.address import Address
from busload.store.workers import Availability
from busload.wire.bodies import Body
from busload.wire.lanes import BULK_PRIORITY
from busload.wire.models import ModelInfo, promotion_advice
from busload.wire.results import Snapshot

# What a killed job left in the queue goes away by itself. A live job just sends it again.
_EXPIRES_SECONDS = 3600
# How long a name or a version may be missing. Workers register within seconds of finding Redis empty.
_NAME_SECONDS = 60
_VERSION_SECONDS = 2
_PAUSE_SECONDS = 0.25
_CLOSE_SECONDS = 3
# Failures that are no row's fault, and that every later row would meet too.
_MODEL_GONE = {"fingerprint_mismatch", "model_not_found", "model_load_failed"}
_BACKEND_DOWN = {"backend_misconfigured", "backend_unavailable"}


class BulkSender:
    def __init__(
        self, address: Address, tenant: str | None = None, note: Callable[[str], None] = lambda _: None
    ) -> None:
        self._note = cache(note)  # each is said once
        self._session = Session(address, tenant=tenant)
        self._full_lane = asyncio.Lock()

    async def aclose(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._session.close(), _CLOSE_SECONDS)

    async def model(
        self, kind: str, name: str | None, fingerprint: str | None = None, *, outlast_outage: bool = False
    ) -> ModelInfo:
        """`Session.model`, once the model has loaded and so has a fingerprint."""
        while True:
            try:
                if (model := await self._session.model(kind, name, fingerprint)).fingerprint is not None:
                    return model
                await self._session.wake(model)
            except RedisUnavailable:
                if not outlast_outage:
                    raise
            await asyncio.sleep(_PAUSE_SECONDS)

    async def version_to_pin(
        self, kind: str, name: str | None, *, outlast_outage: bool = False, wakes: bool = True
    ) -> ModelInfo:
        """The current version, once it is known to stay: in a rollout, the one that is current may be gone.

        Nobody knows which weights a model with no worker will come back with. So this `wakes` one with a
        small request, which an autoscaler sees; or else it makes do with the last version.
        """
        while True:
            model = await self.model(kind, name, outlast_outage=outlast_outage)
            availability = await self._availability(model)
            is_unserved = availability in ("no worker", "only standbys")
            if availability == "settled" or (is_unserved and not wakes):
                return model
            if availability in ("changing", "no worker"):
                self._note_waiting(model)
            if is_unserved:
                small = KINDS[kind].example | ({"max_tokens": 1} if KINDS[kind].streams else {})
                await self.send(KINDS[kind].body.parse(small), model.name)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def until_replaced(
        self, work: Coroutine[Any, Any, None], on_trial: Callable[[], list[ModelInfo]], *used: ModelInfo
    ) -> ModelInfo | None:
        """Do `work`; or stop it once a version `on_trial` is no longer current, and return that version.

        A version is on trial until a row is done, since its last worker may have died unnoticed.
        Afterwards, the versions that are `used` are watched only to say when they wait for a promotion.
        """
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=_PAUSE_SECONDS))[0]:
                for version in on_trial() or used:
                    availability = await self._availability(version)
                    if availability == "replaced" and version in on_trial() and not task.done():
                        return version
                    if availability == "no worker":
                        self._note_waiting(version)
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def tokenizer(self, model: ModelInfo) -> ServedTokenizer:
        return await self._session.tokenizer(model)

    async def send(self, body: Body, model: str) -> Snapshot:
        """The request, once it has succeeded or its own content has failed it."""
        while True:
            submission = Submission(
                body, model=model, priority=BULK_PRIORITY, expires=_EXPIRES_SECONDS, transient=True
            )
            try:
                snapshot = await self._until_final(submission)
                if snapshot.status != "succeeded" or snapshot.stored is None:
                    snapshot.result()  # raises what became of it
                return snapshot
            except (UnknownRequest, RequestExpired, RequestCancelled):
                continue
            except (Conflict, UnknownModel, RequestFailed) as error:
                if error.code in _BACKEND_DOWN:
                    raise JobError(f"the model's server failed: {error.message}", code=error.code) from None
                if isinstance(error, RequestFailed) and error.code not in _MODEL_GONE:
                    return snapshot
                raise JobError(f"the model changed under the job: {error.message}", code=error.code) from None
            except asyncio.CancelledError:
                self._session.abandon(submission.id)
                raise

    def _note_waiting(self, model: ModelInfo) -> None:
        self._note(f"waiting for a worker of {model.name!r} (`busload status` shows them)")

    async def _availability(self, version: ModelInfo) -> Availability:
        try:
            availability = await self._session.availability(version)
            if availability == "changing":
                await self._session.wake(version)
        except RedisUnavailable:
            return "changing"
        if availability == "only standbys":
            self._note(promotion_advice(version.name))
        return availability

    async def _until_final(self, submission: Submission) -> Snapshot:
        missing_since = None
        while True:
            try:
                await self._submit(submission)
                snapshot = await self._session.through_outages(lambda: self._session.wait(submission.id))
                self._session.release(submission.id)
                return snapshot
            except RedisUnavailable:
                missing_since = None
            except (UnknownModel, Conflict) as error:
                missing_since = missing_since or time.monotonic()
                patience = _NAME_SECONDS if isinstance(error, UnknownModel) else _VERSION_SECONDS
                if time.monotonic() - missing_since > patience:
                    raise
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _submit(self, submission: Submission) -> None:
        with suppress(Overloaded):
            if not self._full_lane.locked():
                await self._session.submit(submission)
                return
        # One request at a time retries a full lane, and the rest wait behind it.
        async with self._full_lane:
            await self._session.submit(submission, block=math.inf)
