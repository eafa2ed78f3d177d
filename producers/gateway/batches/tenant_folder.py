"""Each tenant's part of --data-dir, and its deletion once the tenant is removed. All of it blocks."""

import errno
import math
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from busload.producers.gateway.batches.records import LOCK, Batch, File, RecordStore, cancel, cancelled_at
from busload.store.tenant_removal import NOTICE_MS
from busload.store.tenants import TenantEntry
from busload.wire.shares import SHARE
from busload.wire.tenants import DEFAULT_TENANT, TENANT_NAME, Tenant

_TENANTS = "tenants"
_FOLDER_NAME = re.compile(f"({TENANT_NAME.pattern})(?:~([0-9]+))?")  # a tenant's name and generation


class TenantFolder:
    """The default tenant's is the top of --data-dir."""

    def __init__(self, path: Path, tenant: str = DEFAULT_TENANT, generation: int = 0) -> None:
        disk = path
        if tenant != DEFAULT_TENANT:
            # Capitals are marked, since some file systems would give "Search" the folder of "search".
            name = re.sub("[A-Z]", r"+\g<0>", tenant)
            path = path / _TENANTS / (f"{name}~{generation}" if generation else name)
        self.path, self.tenant, self.generation = path, tenant, generation
        self.files = RecordStore(path / "files", "file-", File, "file")
        self.batches = RecordStore(path / "batches", "batch_", Batch, "batch")
        self._disk, self._spared = disk, math.inf  # the free bytes that it must leave to others

    @classmethod
    def of(cls, path: Path, tenant: Tenant) -> Self:
        if not isinstance(tenant, TenantEntry):
            return cls(path, tenant.name)
        # A tenant that was set up again after Redis lost its data has lost its generation too.
        earlier = [made for name, made in _tenants_in(path) if name == tenant.name and made <= tenant.updated]
        return cls(path, tenant.name, max([tenant.generation, *earlier]))

    @classmethod
    def of_every_tenant(cls, path: Path) -> list[Self]:
        return [cls(path), *(cls(path, name, generation) for name, generation in _tenants_in(path))]

    def check_room(self, more: int) -> None:
        """Raises `OSError`, as a full disk would, if this many more bytes are past the tenant's share."""
        disk = shutil.disk_usage(self._disk)
        # Its own writes do not move that mark, so its files are added up only when it seems to be reached.
        if disk.free - more < min(self._spared, (1 - SHARE) * disk.total):
            self._spared = (1 - SHARE) * (self._bytes_held() + disk.free)
            if disk.free - more < self._spared:
                message = "a tenant may fill four fifths of the space that others leave; delete some files"
                raise OSError(errno.EDQUOT, message)

    def _bytes_held(self) -> int:
        sizes = {}  # by inode, since a batch links to its files
        for store in self.files, self.batches:
            for record_id in store.ids():
                with suppress(FileNotFoundError):
                    for stat in map(Path.stat, store.folder(record_id).rglob("*")):
                        sizes[stat.st_ino] = stat.st_blocks * 512
        return sum(sizes.values())

    def delete_if_removed(self, entry: TenantEntry) -> None:
        """Going by the roster's entry for its name. Call it again while one of its batches still runs."""
        removed_at = entry.updated if entry.removed else entry.generation
        if self.tenant == DEFAULT_TENANT or self.generation >= removed_at:
            return
        batches = [self.batches.folder(batch_id) for batch_id in self.batches.ids()]
        with suppress(Timeout, FileNotFoundError):  # another gateway may be deleting it too
            for batch in batches:
                if not cancelled_at(batch):
                    cancel(batch)
            # Someone has used it since, so the roster is behind, as when Redis is restored from a backup.
            if any(store.has_any_after(removed_at + NOTICE_MS) for store in (self.files, self.batches)):
                return
            for batch in batches:  # its gateway must have let go, or it would write there again
                with FileLock(batch / LOCK, timeout=0):
                    pass
            shutil.rmtree(self.path, ignore_errors=True)


def _tenants_in(path: Path) -> list[tuple[str, int]]:
    names = (_FOLDER_NAME.fullmatch(folder.name.replace("+", "")) for folder in (path / _TENANTS).glob("*"))
    return [(found[1], int(found[2] or 0)) for found in names if found]
