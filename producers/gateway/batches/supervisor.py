"""Finds the batches that nobody is running, and runs them: on threads, never on the gateway's event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from busload.producers.gateway.batches.job import BatchJob, GatewayStopping
from busload.producers.gateway.batches.records import LOCK, cancelled_at
from busload.producers.gateway.batches.tenant_folder import TenantFolder
from busload.store.connection.address import Address
from busload.store.tenants import Roster

log = logging.getLogger(__name__)

_MAX_RUNNING = 8
_SCAN_SECONDS = 1.0
_SWEEP_SECONDS = 300
_RETRY_SECONDS = 10


class BatchSupervisor:
    """Runs each batch whose file lock it can take. The system frees the lock when a gateway dies.

    Past `_MAX_RUNNING`, a tenant with no batch running still gets one, so that it waits behind no other's.
    """

    def __init__(self, data_dir: Path, address: Address, roster: Callable[[], Roster | None]) -> None:
        self.data_dir = data_dir
        self._address = address
        self._roster = roster
        self._running: dict[str, tuple[str, threading.Thread]] = {}  # by batch, each with its tenant
        self._ended: set[str] = set()
        self._stop = threading.Event()
        self._wake = threading.Event()
        self._scanner = threading.Thread(target=self._scan_for_ever, name="batches", daemon=True)

    def start(self) -> None:
        self._scanner.start()

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        """Stop, and wait until each batch has cancelled what it had in flight, and noted how far it got."""
        self._stop.set()
        self._wake.set()
        self._scanner.join()
        for _, thread in self._running.values():
            thread.join()

    def _scan_for_ever(self) -> None:
        sweep_at = 0.0
        while not self._stop.is_set():
            self._wake.clear()
            pause: float = _SCAN_SECONDS
            try:
                folders = self._live_folders()
                self._scan(folders)
                if time.monotonic() >= sweep_at:
                    sweep_at = time.monotonic() + _SWEEP_SECONDS
                    for data in folders:
                        data.files.sweep()
                        data.batches.sweep()
            except OSError as error:
                log.warning("cannot look for batches in --data-dir: %s", error.strerror)
                pause = _SWEEP_SECONDS
            self._wake.wait(pause)

    def _live_folders(self) -> list[TenantFolder]:
        """Those of removed tenants are deleted. Until Redis has said which those are, named tenants wait."""
        if (roster := self._roster()) is None:
            return [TenantFolder(self.data_dir)]
        folders = TenantFolder.of_every_tenant(self.data_dir)
        for data in folders:
            if entry := roster.tenants.get(data.tenant):
                data.delete_if_removed(entry)
        return folders

    def _scan(self, folders: list[TenantFolder]) -> None:
        self._running = {name: run for name, run in self._running.items() if run[1].is_alive()}
        found = {batch_id: data for data in folders for batch_id in data.batches.ids()}
        self._ended &= found.keys()
        for batch_id in sorted(found.keys() - self._ended):
            data = found[batch_id]
            if (batch := data.batches.find(batch_id)) is None:
                continue
            if batch.ended_at:
                self._ended.add(batch_id)
                continue
            folder = data.batches.folder(batch_id)
            is_ending = cancelled_at(folder) or time.time() > batch.expires_at
            if batch_id not in self._running and (is_ending or self._has_room_for(data.tenant)):
                self._take(data, batch_id)

    def _has_room_for(self, tenant: str) -> bool:
        return len(self._running) < _MAX_RUNNING or all(tenant != busy for busy, _ in self._running.values())

    def _take(self, data: TenantFolder, batch_id: str) -> None:
        lock = FileLock(data.batches.folder(batch_id) / LOCK, timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            return
        thread = threading.Thread(target=self._run, args=(data, batch_id, lock), name=batch_id, daemon=True)
        self._running[batch_id] = data.tenant, thread
        thread.start()

    def _run(self, data: TenantFolder, batch_id: str, lock: FileLock) -> None:
        try:
            # Read again: its last owner may have ended it since the scan.
            if (batch := data.batches.find(batch_id)) and not batch.ended_at:
                log.info("running %s", batch_id)
                asyncio.run(BatchJob(batch, data, self._stop).run(self._address))
                log.info("%s ended as %s", batch_id, batch.status)
        except GatewayStopping:
            pass
        except OSError as error:
            log.warning("%s is held up, and will be tried again: %s", batch_id, error.strerror)
            self._stop.wait(_RETRY_SECONDS)
        except Exception:
            log.exception("%s is held up, and will be tried again", batch_id)
            self._stop.wait(_RETRY_SECONDS)
        finally:
            lock.release()
