"""How any job goes on: segments run side by side, and land in order in files that a checkpoint covers."""

import asyncio
import json
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from pydantic import BaseModel

from busload.errors import JobError

VERSION = 2
CHECKPOINT = "checkpoint.json"
_COMMIT_SECONDS = 1.0
# Enough to keep dozens of workers busy, and a small part of what a lane holds.
USUAL_ITEMS_IN_FLIGHT: dict[str, int] = {"embed": 8192, "classify": 8192, "generate": 1024}
_MAX_BYTES = 64 * 2**20
_TICK_SECONDS = 0.25
_SEGMENTS_BETWEEN_PAUSES = 16
# What a refusal to resume calls each field of a `JobIdentity`.
_IDENTITY_WORDING = {
    "files_sha256": "the set of files",
    "input_sha256": "the input",
    "chunks": "the chunk size or overlap",
    "template": "the template",
    "keep": "the list of kept columns",
    "input_layout": "the way the input is read",
    "kind": "the command or its options",
    "options": "the command or its options",
    "chat": "whether rows are sent as chats",
}


# What a remote model made of fixed texts: a vector of little-endian float32 in base64, or greedy answers.
Probe = str | list[str] | None


class JobIdentity(BaseModel):
    """What must be the same for a job to go on."""

    files_sha256: str | None = None  # of their names, for a folder or a glob
    input_sha256: str | None = None
    input_layout: dict[str, Any] | None = None
    template: str | None = None
    keep: list[str] = []
    chunks: dict[str, int] | None = None
    kind: str | None = None
    options: dict[str, Any] = {}
    chat: bool | None = None  # whether rows are sent as chats, which the model may decide
    default_model: str | None = None  # for the lines of a Batch that name none

    def difference_from(self, other: Self) -> str | None:
        """The first, in words."""
        differing = (name for name in _IDENTITY_WORDING if getattr(self, name) != getattr(other, name))
        return next(map(_IDENTITY_WORDING.get, differing), None)

    @classmethod
    def from_version_1(cls, stored: dict[str, Any]) -> Self:
        options = dict(stored.get("the command or its options", {}))
        return cls(
            input_sha256=stored.get("the input"),
            input_layout=stored.get("the way the input is read"),
            kind=options.pop("kind", None),
            options=options,
            chat=stored.get("whether rows are sent as chats"),
            default_model=stored.get("default model"),
        )


class ChunkPlace(NamedTuple):
    """How far a job that splits its rows has come."""

    row: int = 0  # of the input, from 0
    chunks: int = 0  # how many of that row's are done
    end: int = 0  # of the last of them


class JobCheckpoint(BaseModel):
    v: int = VERSION
    # A job that was stored without this goes on as it began: it cuts by default, and knows no headings.
    has_old_rules: bool = False
    identity: JobIdentity = JobIdentity()
    fingerprints: dict[str, str] = {}  # by model
    aliases: dict[str, str] = {}  # the models that its aliases first stood for
    probe: Probe = None
    counts: dict[str, int] = {}
    sizes: dict[str, int] = {}  # by file
    place: ChunkPlace | None = None
    finished: bool = False  # only moving the files into place is left

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / CHECKPOINT
        try:
            stored = json.loads(path.read_bytes())
            if stored["v"] > VERSION:
                raise JobError(f"{path} is from a newer busload; upgrade, or pass --restart to begin again")
            if stored["v"] == 1 or "has_old_rules" not in stored:
                stored["has_old_rules"] = stored.get("counts", {}).get("rows", 0) > 0
            if stored["v"] == 1:
                stored |= {"v": VERSION, "identity": JobIdentity.from_version_1(stored["identity"])}
            return cls.model_validate(stored)
        except FileNotFoundError:
            return cls()
        except (ValueError, LookupError, TypeError, AttributeError):
            raise JobError(f"{path} is damaged; pass --restart to begin again") from None


@dataclass(frozen=True, slots=True)
class JournalEntry:
    """What some rows add to a job."""

    additions: dict[str, bytes]  # by file
    counts: Counter[str]  # "rows", and whatever else the job counts
    line: int  # how far into the input they reach
    place: ChunkPlace | None = None


@dataclass(frozen=True, slots=True)
class Segment:
    """Neighbouring rows that travel together."""

    items: int
    size: int  # in bytes, the expected result included
    run: Callable[[], Coroutine[Any, Any, JournalEntry]]


class Journal:
    """A job's growing files. Opening cuts them at the checkpoint, so a row is there once or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkpoint = JobCheckpoint.read(folder)
        self.counts = Counter(self.checkpoint.counts)
        self.line = 0
        self._place = self.checkpoint.place
        self._sizes = Counter(self.checkpoint.sizes)
        self._files: dict[str, IO[bytes]] = {}
        self._committed = time.monotonic()
        self._disk = ThreadPoolExecutor(1, "busload-commit")
        self._committing: Future[dict[str, Any]] | None = None

    @property
    def has_answers(self) -> bool:
        return self.counts["rows"] > self.counts["failed"]

    def open(self, *names: str) -> None:
        for name in names:
            file = self._files[name] = (self.folder / name).open("ab")
            if file.tell() < self._sizes[name]:
                raise JobError(f"{self.folder / name} has lost rows; pass --restart to begin again")
            file.truncate(self._sizes[name])

    async def run(
        self, segments: Iterator[Segment], max_items: int, tick: Callable[[], None], *, slow: bool = False
    ) -> None:
        """Append each segment's entry. However it ends, it cancels the rest and commits what it wrote.

        `tick` is called at least four times a second, and may raise to stop the job. Segments that are `slow`
        to make are made on a thread, so that those in flight go on meanwhile.
        """

        async def take() -> Segment | None:
            if not slow:
                return next(segments, None)
            taking = asyncio.create_task(asyncio.to_thread(next, segments, None))
            try:
                return await asyncio.shield(taking)
            finally:  # a thread cannot be cancelled, and the input may be read anew after this run
                await asyncio.wait([taking])

        running: deque[tuple[Segment, asyncio.Task[JournalEntry]]] = deque()
        items = size = 0
        upcoming = await take()
        try:
            while upcoming or running:
                tick()
                self._commit_if_due()
                while upcoming:
                    if running and (items + upcoming.items > max_items or size + upcoming.size > _MAX_BYTES):
                        break
                    running.append((upcoming, asyncio.create_task(upcoming.run())))
                    items += upcoming.items
                    size += upcoming.size
                    upcoming = await take()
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
        self._sizes.update({name: len(addition) for name, addition in entry.additions.items()})
        self.counts.update(entry.counts)
        self.line = entry.line
        self._place = entry.place

    def commit(self, *, finished: bool = False) -> None:
        self._await_commit()
        self._note_commit(self._begin_commit(finished)())

    def _commit_if_due(self) -> None:
        """On a thread: a fast job writes 200 MB between two commits, and must go on while that is synced."""
        if self._committing and self._committing.done():
            self._await_commit()
        is_due = not self._committing and time.monotonic() - self._committed >= _COMMIT_SECONDS
        if is_due and self.counts != Counter(self.checkpoint.counts):
            try:
                self._committing = self._disk.submit(self._begin_commit(finished=False))
            except RuntimeError:  # no executor takes work once the main thread has ended
                self.commit()

    def _begin_commit(self, finished: bool) -> Callable[[], dict[str, Any]]:
        """The slow part of committing what has been appended so far. It returns what that changed."""
        for file in self._files.values():
            file.flush()
        progress = {"counts": dict(self.counts), "sizes": dict(self._sizes), "place": self._place}
        changes: dict[str, Any] = {**progress, "finished": finished}
        checkpoint = self.checkpoint.model_copy(update=changes).model_dump_json().encode()

        def store() -> dict[str, Any]:
            for file in self._files.values():
                os.fsync(file.fileno())
            write_atomically(self.folder / CHECKPOINT, checkpoint)
            return changes

        return store

    def _await_commit(self) -> None:
        committing, self._committing = self._committing, None
        if committing:
            self._note_commit(committing.result())

    def _note_commit(self, changes: dict[str, Any]) -> None:
        self.checkpoint = self.checkpoint.model_copy(update=changes)
        self._committed = time.monotonic()

    def close(self) -> None:
        self._disk.shutdown()
        while self._files:
            with suppress(OSError):  # what could not be flushed was never committed
                self._files.popitem()[1].close()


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
