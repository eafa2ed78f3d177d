"""How any job goes on: segments run side by side, and land in order in files that a checkpoint covers."""

import asyncio
import json
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from pydantic import BaseModel, Field

from busload.errors import JobError

VERSION = 2
CHECKPOINT = "checkpoint.json"
# Enough to keep dozens of workers busy, and a small part of what a lane holds.
USUAL_ITEMS_IN_FLIGHT: dict[str, int] = {"embed": 8192, "classify": 8192, "generate": 1024, "task": 1024}
MAX_BYTES_IN_FLIGHT = 64 * 2**20
_COMMIT_SECONDS = 1.0
_TICK_SECONDS = 0.25
_SEGMENTS_BETWEEN_PAUSES = 16

# What a remote model made of fixed texts: a vector of little-endian float32 in base64, or greedy answers.
Probe = str | list[str] | None


class JobIdentity(BaseModel):
    """What must be the same for a job to go on. A refusal calls each field by its title."""

    files_sha256: str | None = Field(default=None, title="the set of files")  # of their names
    input_sha256: str | None = Field(default=None, title="the input")
    chunks: dict[str, int] | None = Field(default=None, title="the chunk size or overlap")
    template: str | None = Field(default=None, title="the template")
    keep: list[str] = Field(default=[], title="the list of kept columns")
    input_layout: dict[str, Any] | None = Field(default=None, title="the way the input is read")
    kind: str | None = Field(default=None, title="the command or its options")
    options: dict[str, Any] = Field(default={}, title="the command or its options")
    chat: bool | None = Field(default=None, title="whether rows are sent as chats")  # the model may decide
    default_model: str | None = None  # for the lines of a Batch that name none


class ChunkPlace(NamedTuple):
    """How far a job that splits its rows has come."""

    row: int = 0  # of the input, from 0
    chunks: int = 0  # how many of that row's are done
    end: int = 0  # of the last of them


class JobCheckpoint(BaseModel):
    v: int = VERSION
    has_old_rules: bool = False  # it goes on as it began: it truncates by default, and chunks ignore headings
    identity: JobIdentity = JobIdentity()
    fingerprints: dict[str, str] = {}  # by model
    aliases: dict[str, str] = {}  # the models that its aliases first stood for
    probe: Probe = None
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()  # by file
    place: ChunkPlace | None = None
    finished: bool = False  # only moving the files into place is left

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / CHECKPOINT
        try:
            stored = json.loads(path.read_bytes())
            if stored["v"] > VERSION:
                raise JobError(f"{path} is from a newer busload; upgrade, or pass --restart to begin again")
            return cls.model_validate(_upgraded(stored))
        except FileNotFoundError:
            return cls()
        except (ValueError, LookupError, TypeError, AttributeError):
            raise JobError(f"{path} is damaged; pass --restart to begin again") from None


def _upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Any release's checkpoint, in today's form."""
    if stored["v"] == 1:
        facts = stored["identity"]
        options = facts.get("the command or its options", {})
        stored["identity"] = JobIdentity(
            input_sha256=facts.get("the input"),
            input_layout=facts.get("the way the input is read"),
            kind=options.pop("kind", None),
            options=options,
            chat=facts.get("whether rows are sent as chats"),
            default_model=facts.get("default model"),
        )
    return {"has_old_rules": stored.get("counts", {}).get("rows", 0) > 0} | stored | {"v": VERSION}


class JournalEntry(NamedTuple):
    """What some rows add to a job."""

    additions: dict[str, bytes]  # by file
    counts: Counter[str]  # "rows", and whatever else the job counts
    line: int  # how far into the input they reach
    place: ChunkPlace | None = None


class Segment(NamedTuple):
    """Neighbouring rows that travel together."""

    items: int
    size: int  # in bytes, the expected result included
    run: Callable[[], Coroutine[Any, Any, JournalEntry]]


class Journal:
    """A job's growing files. Opening cuts them at the checkpoint, so a row is there once or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkpoint = JobCheckpoint.read(folder)  # with all that has been appended since
        self.counts = self.checkpoint.counts
        self.committed_counts = self.counts.copy()
        self.line = 0
        self._files: dict[str, IO[bytes]] = {}
        self._committed_at = time.monotonic()
        self._disk = ThreadPoolExecutor(1, "busload-commit")
        self._committing: Future[None] | None = None

    @property
    def has_answers(self) -> bool:
        return self.counts["rows"] > self.counts["failed"]

    def open(self, *names: str) -> None:
        for name in names:
            file = self._files[name] = (self.folder / name).open("ab")
            if file.tell() < self.checkpoint.sizes[name]:
                raise JobError(f"{self.folder / name} has lost rows; pass --restart to begin again")
            file.truncate(self.checkpoint.sizes[name])

    async def run(
        self, segments: Iterator[Segment], max_items: int, tick: Callable[[], None], *, slow: bool = False
    ) -> None:
        """Append each segment's entry. However it ends, it cancels the rest and commits what it wrote.

        `tick` is called at least four times a second, and may raise to stop the job. Segments that are `slow`
        to make are made on a thread, so that those in flight go on meanwhile.
        """
        running: deque[tuple[Segment, asyncio.Task[JournalEntry]]] = deque()
        items = size = 0
        upcoming = await _next(segments, slow)
        try:
            while upcoming or running:
                tick()
                self._commit_if_due()
                while upcoming:
                    is_full = items + upcoming.items > max_items or size + upcoming.size > MAX_BYTES_IN_FLIGHT
                    if running and is_full:
                        break
                    running.append((upcoming, asyncio.create_task(upcoming.run())))
                    items += upcoming.items
                    size += upcoming.size
                    upcoming = await _next(segments, slow)
                    if running[0][1].done():
                        break
                    if len(running) % _SEGMENTS_BETWEEN_PAUSES == 1:
                        await asyncio.sleep(0)  # let the workers start on these
                await asyncio.wait([running[0][1]], timeout=_TICK_SECONDS)
                while running and running[0][1].done():
                    segment, task = running.popleft()
                    self.append(task.result())
                    items -= segment.items
                    size -= segment.size
        except BaseException:
            with suppress(OSError):
                self.commit()
            raise
        finally:
            for _, task in running:
                task.cancel()
            await asyncio.gather(*(task for _, task in running), return_exceptions=True)
        self.commit()

    def append(self, entry: JournalEntry) -> None:
        for name, addition in entry.additions.items():
            self._files[name].write(addition)
        # Only now: if the disk filled above, none of this entry counts.
        self.checkpoint.sizes.update({name: len(addition) for name, addition in entry.additions.items()})
        self.counts.update(entry.counts)
        self.line, self.checkpoint.place = entry.line, entry.place

    def commit(self) -> None:
        self._await_commit()
        self._store(self._flush())

    def _commit_if_due(self) -> None:
        """On a thread: a fast job writes 200 MB between two commits, and must go on while that is synced."""
        if self._committing and not self._committing.done():
            return
        self._await_commit()
        if time.monotonic() - self._committed_at >= _COMMIT_SECONDS and self.counts != self.committed_counts:
            try:
                self._committing = self._disk.submit(self._store, self._flush())
            except RuntimeError:  # no executor takes work once the main thread has ended
                self.commit()

    def _await_commit(self) -> None:
        committing, self._committing = self._committing, None
        if committing:
            committing.result()

    def _flush(self) -> JobCheckpoint:
        for file in self._files.values():
            file.flush()
        return self.checkpoint.model_copy(deep=True)

    def _store(self, checkpoint: JobCheckpoint) -> None:
        for file in self._files.values():
            os.fsync(file.fileno())
        write_atomically(self.folder / CHECKPOINT, checkpoint.model_dump_json().encode())
        self.committed_counts, self._committed_at = checkpoint.counts, time.monotonic()

    def close(self) -> None:
        self._disk.shutdown()
        for file in self._files.values():
            with suppress(OSError):  # what could not be flushed was never committed
                file.close()


async def _next(segments: Iterator[Segment], on_thread: bool) -> Segment | None:
    if not on_thread:
        return next(segments, None)
    taking = asyncio.create_task(asyncio.to_thread(next, segments, None))
    try:
        return await asyncio.shield(taking)
    finally:  # a thread cannot be cancelled, and the input may be read anew after this run
        await asyncio.wait([taking])


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(path.name + ".new")
    draft.write_bytes(content)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    """Put a file, or the names in a folder, safely on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
