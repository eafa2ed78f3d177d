"""Tells a backend that is down from a call that failed, and notices when it is back."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from busload.errors import ItemError, TransientError
from busload.workers.engines.protocol import Outage
from busload.workers.engines.remote import faults
from busload.workers.engines.remote.backend import Backend

log = logging.getLogger(__name__)

RECHECK_SECONDS = 1.0
IDLE_CHECK_SECONDS = 5.0


class BackendHealth:
    """The backend is down for as long as it fails `probe`, the call that it passed at start."""

    def __init__(self, backend: Backend, probe: Callable[[], Awaitable[object]]) -> None:
        self.outage: str | None = None
        self._backend = backend
        self._probe = probe
        self._probing: asyncio.Task[None] | None = None
        self._pause = 0.0
        backend.start(self._watch())

    def require_up(self) -> None:
        if outage := self.outage:
            raise Outage(outage)

    async def diagnose(self, error: TransientError, *, blameless: bool = False) -> None:
        """Raise `Outage` if a call failed with `error` because the backend is down."""
        if isinstance(error, faults.Throttled):
            return
        if not self.outage:
            await self._check()
        if outage := self.outage:
            raise Outage(outage, suspect=not (blameless or isinstance(error, faults.Unreachable)))

    async def _watch(self) -> None:
        idle_for = 0.0
        while True:
            await asyncio.sleep(RECHECK_SECONDS)
            idle_for = idle_for + RECHECK_SECONDS if self._backend.silence.idle else 0.0
            if self.outage:
                await asyncio.sleep(self._pause)
                await self._check()
            elif idle_for >= IDLE_CHECK_SECONDS:
                idle_for = 0.0
                if not await self._backend.seems_up():
                    await self._check()

    async def _check(self) -> None:
        """Calls that fail together share one probe, which goes on even if they are cancelled."""
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._run_probe())
        await asyncio.shield(self._probing)

    async def _run_probe(self) -> None:
        try:
            await self._probe()
        except faults.Throttled:
            self._note(None)
        except (ItemError, TransientError) as error:
            self._pause = getattr(error, "retry_after", None) or 0.0
            self._note(f"waiting for {self._backend.address}: {error.message}")
        except Exception as error:
            self._note(f"waiting for {self._backend.address}: the call failed ({type(error).__name__})")
        else:
            self._note(None)

    def _note(self, outage: str | None) -> None:
        if outage and not self.outage:
            log.warning("%s; its requests stay in line", outage)
        elif self.outage and not outage:
            log.info("the backend at %s is back", self._backend.address)
        self.outage = outage
