"""A job's input as bytes and lines: a file or a pipe, gzipped or not, in Unicode or a stated encoding."""

import codecs
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path
from typing import IO, cast

from busload.errors import JobError
from busload.wire.text import is_sound, mend

# A longer line is cut here, which no reader takes for a good row.
MAX_LINE_CHARS = 8 * 2**20

_BLOCK_BYTES = 2**20
_HEAD_BYTES = 16
_PIECE_CHARS = 2**18
_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1\x15"
_UNREADABLE = {
    b"PK\x03\x04": ("a zip archive or a spreadsheet", "unpack it, or save it as CSV"),
    b"\xd0\xcf\x11\xe0": ("a spreadsheet or another Office file", "save it as CSV"),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", "pipe it in through zstdcat"),
    b"\xfd7zXZ": ("compressed with xz", "pipe it in through xzcat"),
    b"BZh91AY": ("compressed with bzip2", "pipe it in through bzcat"),
    b"%PDF-": ("a PDF", "extract its text first"),
    b"ARROW1\0\0": ("an Arrow file", "save it as Parquet"),
    b"\x93NUMPY": ("a NumPy array, not text", None),
}
_HEAD_CHARS = 4096
# What the decoder leaves in place of a byte that the encoding does not have.
_UNDECODED = re.compile("[\udc80-\udcff]")
# The control characters that neither space text out nor colour it.
_CONTROL = re.compile("[\x00-\x06\x0e-\x19]")


class UnreadableInput(JobError):
    """An input whose bytes are not text. The `problem` is kept apart from advice about a job's flags."""

    def __init__(self, problem: str, advice: str | None = None) -> None:
        super().__init__(f"{problem}; {advice}" if advice else problem)
        self.problem = problem


class Source:
    """An open input. Making one reads it once through, for its digest and its length.

    A pipe is copied into `scratch` first: a job can only resume an input that it can tell from another.
    Without `scratch`, the input is an upload whose size was limited, and so may not be gzipped.
    """

    def __init__(
        self, path: str, scratch: Path | None, closing: ExitStack, encoding: str | None, name: str = ""
    ) -> None:
        self.name = mend(name or Path(path).name)  # within its folder
        self.suffix = suffix_of(path)
        self._scratch = scratch
        self._closing = closing
        self._file = self._open(path)
        self._gzipped = os.pread(self._file.fileno(), len(_GZIP), 0) == _GZIP
        if self._gzipped and scratch is None:
            raise UnreadableInput("it is gzipped")
        try:
            head = self.stream().read(_HEAD_BYTES)
            for magic, (what, advice) in _UNREADABLE.items():
                if head.startswith(magic):
                    raise UnreadableInput(f"it is {what}", advice)
            self.is_parquet = head.startswith(_PARQUET)
            if self.is_parquet and self._gzipped:
                self._file = self._copy(self.stream())
                self._gzipped = False
            self._stamp = self._read_stamp()
            self._survey()
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            problem = f"its gzip data is damaged or cut short ({error})"
            raise UnreadableInput(problem, "fetch it again") from None
        self._is_stated = bool(encoding)
        # `lines` and `pieces` drop UTF-8's mark themselves.
        self.encoding = (
            _known_encoding(encoding) if encoding else json.detect_encoding(head).removesuffix("-sig")
        )

    def check_is_text(self, delimiter: str | None = None) -> None:
        """Raises `UnreadableInput` for binary data, and for stray bytes unless the encoding was stated."""
        with self._text() as text:
            head = text.read(_HEAD_CHARS)
        if _is_binary(head.replace(delimiter or ",", ",")):
            advice = "if it is UTF-16 with no byte order mark, pass --encoding utf-16-le or utf-16-be"
            raise UnreadableInput("it is binary data, not text", advice)
        lines_before = 0
        for piece in () if self._is_stated else self.pieces():
            if decoded(piece) is None:
                sound = takewhile(lambda line: decoded(line) is not None, piece.split("\n"))
                raise UnreadableInput(
                    f"line {lines_before + len(list(sound)) + 1:,} is not UTF-8",
                    "name its encoding, as in --encoding cp1252; with --encoding utf-8, only such rows fail",
                )
            lines_before += piece.count("\n")

    def stream(self) -> IO[bytes]:
        """The content from its start. Only the latest stream may be read."""
        stream = open(self._file.fileno(), "rb", closefd=False)  # noqa: SIM115
        stream.seek(0)
        return cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if self._gzipped else stream

    def lines(self) -> Iterator[str]:
        """Each line, ending in "\\n" whatever the file's own line ends are."""
        with self._text() as text:
            while line := text.readline(MAX_LINE_CHARS):
                rest = line
                while len(rest) == MAX_LINE_CHARS and rest[-1] != "\n":
                    rest = text.readline(MAX_LINE_CHARS)
                # Files that were joined with cat keep a byte order mark each; DOS ends one with Ctrl-Z.
                if line != "\x1a":
                    yield line if len(line) == MAX_LINE_CHARS else line.lstrip("\ufeff")

    def pieces(self) -> Iterator[str]:
        """The whole text, a part at a time. Line ends become "\\n", and a byte order mark is dropped."""
        with self._text() as text:
            piece = text.read(_PIECE_CHARS).removeprefix("\ufeff")
            while piece:
                # To the line's end if it is near, since the stray bytes of one character belong together.
                yield piece + text.readline(_PIECE_CHARS)
                piece = text.read(_PIECE_CHARS)

    def has_changed(self) -> bool:
        if self._read_stamp() == self._stamp:
            return False
        try:
            digest = hashlib.file_digest(cast(io.BufferedReader, self.stream()), "sha256")
            return digest.hexdigest() != self.digest
        except (EOFError, zlib.error, gzip.BadGzipFile):
            return True

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        errors = "surrogateescape"  # kept for the row to judge
        if self.encoding.startswith(("utf-16", "utf-32")):
            # What does not decode is then half a surrogate pair, unless only NULs suggested the encoding.
            errors = "replace" if self._is_stated or self.encoding in ("utf-16", "utf-32") else "strict"
        with io.TextIOWrapper(self.stream(), self.encoding, errors) as text:
            try:
                yield text
            except UnicodeError:  # an encoding with shift states, such as ISO-2022, cannot keep them either
                problem = f"it is not {self.encoding} throughout"
                raise UnreadableInput(problem, "mend it, or check --encoding") from None

    def _open(self, path: str) -> IO[bytes]:
        if path == "-":
            return self._copy(sys.stdin.buffer)
        try:
            file = self._closing.enter_context(Path(path).open("rb"))  # noqa: SIM115
        except OSError as error:
            raise UnreadableInput(f"it cannot be read: {error.strerror}") from None
        return file if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else self._copy(file)

    def _copy(self, stream: IO[bytes]) -> IO[bytes]:
        copy = self._closing.enter_context(tempfile.TemporaryFile(dir=self._scratch))  # noqa: SIM115
        shutil.copyfileobj(stream, copy, _BLOCK_BYTES)
        copy.flush()
        return copy

    def _read_stamp(self) -> tuple[int, int]:
        facts = os.fstat(self._file.fileno())
        return facts.st_size, facts.st_mtime_ns

    def _survey(self) -> None:
        digest = hashlib.sha256()
        stream = self.stream()
        feeds = returns = 0
        while block := stream.read(_BLOCK_BYTES):
            digest.update(block)
            feeds += block.count(b"\n")
            returns += 0 if feeds else block.count(b"\r")
        self.digest = digest.hexdigest()
        self.length = feeds or returns  # in lines, near enough for a progress bar


def suffix_of(path: str) -> str:
    """The suffix that tells a file's format, in lower case and without ".gz"."""
    return Path(path.lower().removesuffix(".gz")).suffix


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise JobError(f"--encoding: {name!r} is not a text encoding; try utf-8 or cp1252") from None
    return codecs.lookup(name).name


def decoded(text: str) -> str | None:
    """Text from a file, with any half of a surrogate pair mended. None if it holds other stray bytes."""
    if is_sound(text) or not _UNDECODED.search(text):
        return text
    try:
        return mend(text.encode("utf-8", "surrogateescape").decode("utf-8", "surrogatepass"))
    except UnicodeError:
        return None


def _is_binary(head: str) -> bool:
    """Text may have a stray NUL, and a few more control characters if it came out of a PDF."""
    return head.count("\0") > max(1, len(head) / 300) or len(_CONTROL.findall(head)) > max(1, len(head) / 20)
