"""`--reuse`: the results in an earlier output, found by their texts' hashes in an index on disk."""

import asyncio
import hashlib
import sqlite3
import struct
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import orjson

from busload.errors import JobError
from busload.producers.jobs.destination import OutputMeta, beside
from busload.producers.jobs.formats import ANSWERS, HASHES, writer_for
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.work.base import Work
from busload.producers.jobs.writers.base import OutputRow

# One for each row of an output: its text's hash, its vector's CRC-32, and its place in `_TRUNCATED`.
# The CRC ties the two files together, so an output that was sorted or edited never yields another's vector.
_RECORD = struct.Struct("<16sIB")
NO_VECTOR = bytes(_RECORD.size)  # for a failed row that the output keeps
_TRUNCATED = (False, True, None)
_CREATE_TABLE = """
PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
PRAGMA locking_mode = EXCLUSIVE; CREATE TABLE results (hash BLOB, truncated INTEGER, value BLOB)
"""


def reuse_file(work: Work) -> str:
    """The file beside an output that `--reuse` reads.

    Vectors are found in the output itself. Answers are small, and a CSV file holds them only as text that a
    spreadsheet may have rewritten, so this file has them whole.
    """
    return HASHES if work.gives_vectors else ANSWERS


def reuse_record(row: OutputRow) -> bytes:
    """What a row of an output adds to that file."""
    text_hash = _hash(row.input.text)
    if isinstance(row.value, bytes):
        return _RECORD.pack(text_hash, zlib.crc32(row.value), _TRUNCATED.index(row.truncated))
    return orjson.dumps([text_hash.hex(), row.truncated, row.value], option=orjson.OPT_APPEND_NEWLINE)


class EarlierOutput:
    """The output that `--reuse` names."""

    def __init__(self, path: Path, work: Work) -> None:
        self.path = path
        self._has_vectors = work.gives_vectors
        self._writer_type = writer_for(path, work.writers)
        advice = f"it takes an output of {_command(work.kind)}, whole"
        for needed in (path, beside(path, reuse_file(work))):
            if not needed.is_file():
                raise JobError(f"--reuse: there is no {needed}; {advice}")
        self.meta = OutputMeta.read(path)
        if self.meta.kind != work.kind:
            raise JobError(f"--reuse: {path} is from {_command(self.meta.kind)}; {advice}")

    async def index(self, reusable: set[bool | None], scratch: Path, cleanup: ExitStack) -> None:
        """Copy the results whose `truncated` is `reusable`, since no output can be read at random."""
        path = scratch / "reuse.sqlite"
        path.unlink(missing_ok=True)
        cleanup.callback(path.unlink, missing_ok=True)
        self._index = cleanup.enter_context(closing(sqlite3.connect(path, check_same_thread=False)))
        try:
            self._index.executescript(_CREATE_TABLE)
            for number, result in enumerate(self._vectors() if self._has_vectors else self._answers()):
                if _TRUNCATED[result[1]] in reusable:
                    self._index.execute("INSERT INTO results VALUES (?, ?, ?)", result)
                if number % 4096 == 0:
                    await asyncio.sleep(0)  # for Ctrl-C
            self._index.executescript("CREATE INDEX by_hash ON results (hash)")
        except sqlite3.OperationalError as error:
            raise JobError(f"--reuse: cannot index {self.path}: {error}") from None
        except (ValueError, LookupError, TypeError, EOFError):
            raise JobError(f"--reuse: {self.path} is not as {_command(self.meta.kind)} wrote it") from None

    def find(self, row: InputRow) -> OutputRow | None:
        query = "SELECT truncated, value FROM results WHERE hash = ? LIMIT 1"
        for truncated, value in self._index.execute(query, [_hash(row.text)]):
            return OutputRow(row, value if self._has_vectors else orjson.loads(value), _TRUNCATED[truncated])
        return None

    def _vectors(self) -> Iterator[tuple[bytes, int, bytes]]:
        with beside(self.path, HASHES).open("rb") as records:
            for vector in self._writer_type.read_vectors(self.path):
                if len(record := records.read(_RECORD.size)) < _RECORD.size:
                    return
                text_hash, check, truncated = _RECORD.unpack(record)
                if check == zlib.crc32(vector):
                    yield text_hash, truncated, vector

    def _answers(self) -> Iterator[tuple[bytes, int, bytes]]:
        with beside(self.path, ANSWERS).open("rb") as lines:
            for text_hash, truncated, cells in map(orjson.loads, lines):
                yield bytes.fromhex(text_hash), truncated, orjson.dumps(cells)


def _command(kind: str) -> str:
    return "`busload run`" if kind == "task" else f"`busload {kind}`"


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]
