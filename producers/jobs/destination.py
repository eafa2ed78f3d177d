"""Where a job's files go: a locked folder beside the output while it runs, and their own names at the end."""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from busload.errors import JobError
from busload.producers.jobs.formats import ERRORS, META, PARTIAL, SIDE_FILES
from busload.producers.jobs.journal import CHECKPOINT, JobCheckpoint, Probe, sync, write_atomically
from busload.producers.jobs.writers.base import OUTPUT

VERSION = 1
_LOCK = "lock"


def beside(output: Path, name: str) -> Path:
    return output.with_name(f"{output.name}.{name}")


def files_of(*outputs: str | os.PathLike[str] | None) -> Callable[[Path], bool]:
    """A test for the files that jobs have made for these outputs."""
    known = [output.parent.resolve() / output.name for output in map(Path, filter(None, outputs))]
    # Without its meta.json, a file of an output's name is the user's own, and must be seen as an input.
    made = [output for output in known if beside(output, META).exists()]
    paths = {*made, *(beside(output, name) for output in known for name in SIDE_FILES)}
    names = {path.name for path in paths}
    return lambda path: path.name in names and path.parent.resolve() / path.name in paths


class OutputMeta(BaseModel):
    """What made an output. Its version covers the other side files too."""

    v: int = VERSION
    kind: str
    model: str
    fingerprint: str
    probe: Probe = None
    dimensions: int | None
    options: dict[str, Any]
    template: str | None = None
    chunks: dict[str, int] | None = None
    input_sha256: str
    rows: int
    failed: int
    truncated: int
    reused: int

    @classmethod
    def read(cls, output: Path) -> Self:
        path = beside(output, META)
        try:
            meta = cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise JobError(f"{path} is missing or damaged, so the model of {output} is unknown") from None
        if meta.v > VERSION:
            raise JobError(f"{output} is from a newer busload; upgrade to read it")
        return meta


class Destination:
    """An output and its working folder. Entering locks the folder; leaving removes it if it has no rows."""

    def __init__(self, output: Path, overwrite: bool) -> None:
        self.output = output
        self.folder = beside(output, PARTIAL)
        self._overwrite = overwrite
        self._lock = FileLock(self.folder / _LOCK, timeout=0, thread_local=False)

    def __enter__(self) -> Self:
        if self.output.is_dir():
            raise JobError(f"{self.output} is a folder; name a file")
        if not self.output.parent.is_dir():
            raise JobError(f"there is no folder {self.output.parent} to write {self.output.name} in")
        self.folder.mkdir(exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise JobError(f"another job is writing {self.output}; wait for it, or stop it") from None
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(JobError, OSError):
            checkpoint = JobCheckpoint.read(self.folder)
            if not (checkpoint.counts.get("rows") or checkpoint.finished):
                shutil.rmtree(self.folder)
        self._lock.release()

    def check_free(self) -> None:
        if not self._overwrite and os.path.lexists(self.output):
            raise JobError(f"{self.output} exists; pass --overwrite to replace it")

    def check_apart_from(self, inputs: Iterable[str]) -> None:
        ours = [self.output, *(beside(self.output, name) for name in SIDE_FILES)]
        existing = [path for path in ours if path.exists()]
        for input, path in product(inputs if existing else (), existing):
            with suppress(OSError):
                if path.samefile(input):
                    raise JobError(f"the job would write over its input, {path}; choose another output")

    def clear(self) -> None:
        # The checkpoint goes first: without it, the rest counts for nothing.
        (self.folder / CHECKPOINT).unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.name != _LOCK:
                path.unlink()

    def seal(self, meta: OutputMeta) -> None:
        sync(self.folder / OUTPUT)
        write_atomically(self.folder / META, meta.model_dump_json(indent=2).encode() + b"\n")

    def publish(self) -> None:
        """Move the files into place, the output last. After a crash, a second call moves the rest."""
        if (self.folder / OUTPUT).exists():
            self.check_free()
            for name in SIDE_FILES:
                made = self.folder / name
                if made.exists() and not made.stat().st_size and name == ERRORS:
                    beside(self.output, name).unlink(missing_ok=True)  # an earlier output's errors
                elif made.exists():
                    made.replace(beside(self.output, name))
            (self.folder / OUTPUT).replace(self.output)
            sync(self.output.parent)
        self.clear()
