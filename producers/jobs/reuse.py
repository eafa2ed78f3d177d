"""`--reuse`: the results in an earlier output, found by their texts' hashes in an index on disk."""

import asyncio
import hashlib
import os
import sqlite3
import struct
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

import orjson

from busload.errors import JobError
from busload.producers.jobs.destination import OutputMeta, beside
from busload.producers.jobs.formats import ANSWERS, HASHES, load, output_format_of
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.work.base import Work
from busload.producers.jobs.writers.base import OutputRow, Writer

# One for each row of an output: its text's hash, its vector's CRC-32, and its place in `_TRUNCATED`.
# The CRC ties the two files together, so an output that was sorted or edited never yields another's vector.
_RECORD = struct.Struct("<16sIB")
_TRUNCATED = (False, True, None)


def reuse_file(work: Work) -> str:
    """The file beside an output that `--reuse` reads.

    Vectors are found in the output itself. Answers are small, and a CSV file holds them only as text that a
    spreadsheet may have rewritten, so this file has them whole.
    """
    return HASHES if work.gives_vectors else ANSWERS


def reuse_records(rows: Sequence[OutputRow]) -> bytes:
    """What the rows of an output add to that file."""
    return b"".join(map(_record, rows))


def _record(row: OutputRow) -> bytes:
    if row.value is None:
        return bytes(_RECORD.size)
    text_hash = _hash(row.source.text)
    if isinstance(row.value, bytes):
        return _RECORD.pack(text_hash, zlib.crc32(row.value), _TRUNCATED.index(row.truncated))
    return orjson.dumps([text_hash.hex(), row.truncated, row.value], option=orjson.OPT_APPEND_NEWLINE)


class EarlierOutput:
    """The output that `--reuse` names. It finds nothing until it has been indexed."""

    def __init__(self, path: Path, work: Work) -> None:
        self.path = path
        self._work = work
        self._writer: type[Writer] = load(output_format_of(path, vectors=work.gives_vectors), "writer")
        advice = f"it takes an output of `busload {work.kind}`, whole"
        for needed in (path, beside(path, reuse_file(work))):
            if not needed.is_file():
                raise JobError(f"--reuse: there is no {needed}; {advice}")
        self.meta = OutputMeta.read(path)
        if self.meta.kind != work.kind:
            raise JobError(f"--reuse: {path} is from `busload {self.meta.kind}`; {advice}")
        self._index: sqlite3.Connection | None = None

    def is_alike(self, fingerprint: str | None) -> bool:
        """Whether it has this job's fingerprint and options. The work must have begun."""
        same_model = (self.meta.fingerprint, self.meta.dimensions) == (fingerprint, self._work.width)
        return same_model and self._work.can_reuse(self.meta.options)

    async def index(self, scratch: Path, cleanup: ExitStack) -> None:
        """Copy the results into one flat file, since neither JSON Lines nor Parquet can be read at random."""
        self._values = cleanup.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
        path = scratch / "reuse.sqlite"
        path.unlink(missing_ok=True)
        cleanup.callback(path.unlink, missing_ok=True)
        database = cleanup.enter_context(closing(sqlite3.connect(path, check_same_thread=False)))
        try:
            database.executescript(
                "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE;"
                "CREATE TABLE old (hash BLOB, start INTEGER, size INTEGER, truncated INTEGER)"
            )
            entries = self._copy_values()
            while some := list(islice(entries, 4096)):
                database.executemany("INSERT INTO old VALUES (?, ?, ?, ?)", some)
                await asyncio.sleep(0)  # for Ctrl-C
            database.executescript("CREATE INDEX by_hash ON old (hash, start, size, truncated)")
        except sqlite3.OperationalError as error:
            raise JobError(f"--reuse: cannot index {self.path}: {error}") from None
        except (ValueError, LookupError, TypeError, EOFError):
            raise JobError(f"--reuse: {self.path} is not as `busload {self._work.kind}` wrote it") from None
        self._values.flush()
        self._index = database

    def find(self, row: InputRow) -> OutputRow | None:
        query = "SELECT start, size, truncated FROM old WHERE hash = ? LIMIT 1"
        if not (found := self._index and self._index.execute(query, [_hash(row.text)]).fetchone()):
            return None
        start, size, truncated = found
        value = os.pread(self._values.fileno(), size, start)
        return OutputRow(
            row, value if self._work.gives_vectors else orjson.loads(value), _TRUNCATED[truncated]
        )

    def _copy_values(self) -> Iterator[tuple[bytes, int, int, int]]:
        earlier = self.meta.options
        copied: set[bool | None] = {False}  # by `truncated`
        if earlier.get("truncate") == self._work.options.get("truncate"):
            copied.add(None)  # some backends give nothing else, and would again
        if self._work.can_reuse_truncated(earlier):
            copied.update(_TRUNCATED)
        start = 0
        for text_hash, truncated, value in self._vectors() if self._work.gives_vectors else self._answers():
            if _TRUNCATED[truncated] in copied:
                yield text_hash, start, len(value), truncated
                start += self._values.write(value)

    def _vectors(self) -> Iterator[tuple[bytes, int, bytes]]:
        with beside(self.path, HASHES).open("rb") as records:
            for vector in self._writer.read_vectors(self.path):
                if len(record := records.read(_RECORD.size)) < _RECORD.size:
                    return
                text_hash, check, truncated = _RECORD.unpack(record)
                if check == zlib.crc32(vector):
                    yield text_hash, truncated, vector

    def _answers(self) -> Iterator[tuple[bytes, int, bytes]]:
        with beside(self.path, ANSWERS).open("rb") as lines:
            for text_hash, truncated, cells in map(orjson.loads, lines):
                yield bytes.fromhex(text_hash), truncated, orjson.dumps(cells)


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]
