"""Files and batches under --data-dir, a folder for each. Gateways may share it. All of it blocks."""

import hashlib
import math
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Generic, Literal, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError

from busload.errors import BusloadError
from busload.producers.gateway.openai.schemas import ResponseUsage
from busload.producers.jobs.journal import sync, write_atomically

VERSION = 1
KEEP_SECONDS = 30 * 86400
# A folder without a record is an upload in progress, or one that a dead gateway left.
_ORPHAN_SECONDS = 86400
_RECORD = "record.json"

CONTENT = "content"  # in a file's folder
# In a batch's folder. Only the lock's holder writes the record, so a cancel is a file of its own.
INPUT, LOCK, CANCEL, WORK = "input", "lock", "cancel", "work"

BatchEndpoint = Literal["/v1/embeddings", "/v1/chat/completions", "/v1/completions", "/v1/responses"]
Ending = Literal["completed", "failed", "expired", "cancelled"]
_Purpose = Literal["batch", "batch_output"]


class StoredRecord(BaseModel):
    id: str
    created_at: int

    def kept_until(self) -> float:
        raise NotImplementedError


R = TypeVar("R", bound=StoredRecord)


class _Stored(BaseModel, Generic[R]):
    v: int = Field(VERSION, le=VERSION)
    record: R


class Page(BaseModel, Generic[R]):
    object: Literal["list"] = "list"
    data: list[R]
    first_id: str | None
    last_id: str | None
    has_more: bool

    @classmethod
    def of(cls, records: Iterator[R], limit: int) -> "Page[R]":
        data = list(islice(records, limit))
        first, last = (data[0].id, data[-1].id) if data else (None, None)
        return cls(data=data, first_id=first, last_id=last, has_more=next(records, None) is not None)


class ExpiresAfter(BaseModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(KEEP_SECONDS, ge=3600, le=KEEP_SECONDS)


class File(StoredRecord):
    object: Literal["file"] = "file"
    bytes: int
    expires_at: int
    filename: str
    purpose: _Purpose
    status: Literal["processed"] = "processed"

    @classmethod
    def new(cls, id: str, name: str, purpose: _Purpose, *, size: int, keep_seconds: int) -> Self:
        now = int(time.time())
        expires_at = now + keep_seconds
        return cls(id=id, created_at=now, expires_at=expires_at, bytes=size, filename=name, purpose=purpose)

    def kept_until(self) -> float:
        return self.expires_at


class BatchError(BaseModel):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class BatchErrors(BaseModel):
    object: Literal["list"] = "list"
    data: list[BatchError]


class RequestCounts(BaseModel):
    total: int = 0
    completed: int = 0
    failed: int = 0


# In busload's words a job, with a request on each line.
class Batch(StoredRecord):
    object: Literal["batch"] = "batch"
    endpoint: BatchEndpoint
    input_file_id: str
    completion_window: str
    expires_at: int
    output_expires_after: ExpiresAfter
    metadata: dict[str, str] | None = None
    status: Literal["validating", "in_progress", "finalizing", "cancelling", Ending] = "validating"
    request_counts: RequestCounts = RequestCounts()
    usage: ResponseUsage | None = None
    errors: BatchErrors | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    cancelling_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelled_at: int | None = None

    @property
    def ended_at(self) -> int | None:
        return self.completed_at or self.failed_at or self.expired_at or self.cancelled_at

    def kept_until(self) -> float:
        return math.inf if self.ended_at is None else self.ended_at + KEEP_SECONDS

    def enter(self, status: Literal["in_progress", "finalizing", Ending]) -> None:
        self.status = status
        setattr(self, f"{status}_at", int(time.time()))

    def count(self, counts: Mapping[str, int]) -> None:
        counts = Counter(counts)
        self.request_counts.failed = counts["failed"]
        self.request_counts.completed = counts["rows"] - counts["failed"]
        self.usage = ResponseUsage.of(counts)


class RecordStore(Generic[R]):
    """The records of one type. Paths are made only of ids, and ids only here. They sort by age."""

    def __init__(self, root: Path, prefix: str, shape: type[R], noun: str) -> None:
        self._root = root
        self._prefix = prefix
        self._noun = noun
        self._id = re.compile(re.escape(prefix) + "[0-9a-f]{32}")
        self._stored: type[_Stored[R]] = _Stored[shape]  # type: ignore[valid-type]

    def new_id(self) -> str:
        return f"{self._prefix}{time.time_ns():016x}{os.urandom(8).hex()}"

    def derived_id(self, other_id: str, role: str) -> str:
        """An id as old as another, and always the same for one `role`."""
        age = other_id[-32:-16]
        return self._prefix + age + hashlib.sha256(f"{other_id}{role}".encode()).hexdigest()[:16]

    def has_any_after(self, milliseconds: int) -> bool:
        return any(int(record_id[-32:-16], 16) > milliseconds * 10**6 for record_id in self.ids())

    def folder(self, record_id: str) -> Path:
        if not self._id.fullmatch(record_id):
            raise self.unknown(record_id)
        return self._root / record_id

    def make_folder(self, record_id: str) -> Path:
        self._root.mkdir(parents=True, exist_ok=True)
        self.folder(record_id).mkdir(mode=0o700, exist_ok=True)
        sync(self._root)
        return self.folder(record_id)

    def put(self, record: R) -> None:
        content = self._stored(record=record).model_dump_json().encode()
        write_atomically(self.folder(record.id) / _RECORD, content)

    def get(self, record_id: str) -> R:
        record = self.find(record_id)
        if record is None or record.kept_until() < time.time():
            raise self.unknown(record_id)
        return record

    def find(self, record_id: str) -> R | None:
        """The record even if it has expired; None if there is none that this release can read."""
        try:
            return self._stored.model_validate_json((self.folder(record_id) / _RECORD).read_bytes()).record
        except (FileNotFoundError, ValidationError):
            return None

    def ids(self) -> list[str]:
        try:
            return sorted(path.name for path in self._root.iterdir() if self._id.fullmatch(path.name))
        except FileNotFoundError:
            return []

    def records(self, after: str | None, *, newest_first: bool = True) -> Iterator[R]:
        for record_id in reversed(self.ids()) if newest_first else self.ids():
            if not after or (record_id < after if newest_first else record_id > after):
                with suppress(BusloadError):
                    yield self.get(record_id)

    def remove(self, record_id: str) -> None:
        (self.folder(record_id) / _RECORD).unlink(missing_ok=True)
        shutil.rmtree(self.folder(record_id), ignore_errors=True)

    def sweep(self) -> None:
        """Remove what has expired."""
        for record_id in self.ids():
            folder = self.folder(record_id)
            with suppress(FileNotFoundError):  # another gateway got there first
                if record := self.find(record_id):
                    due = record.kept_until()
                elif not (folder / _RECORD).exists():
                    due = max(path.stat().st_mtime for path in (folder, *folder.iterdir())) + _ORPHAN_SECONDS
                else:
                    continue
                if due < time.time():
                    self.remove(record_id)

    def unknown(self, record_id: str) -> BusloadError:
        message = f"there is no {self._noun} with the id {record_id[:100]!r}; it may have expired"
        return BusloadError(message, code="not_found")


def cancel(folder: Path) -> None:
    (folder / CANCEL).touch()
    sync(folder)


def cancelled_at(folder: Path) -> int | None:
    try:
        return int((folder / CANCEL).stat().st_mtime)
    except FileNotFoundError:
        return None


def link_or_copy(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)
        sync(target)
