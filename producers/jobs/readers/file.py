"""One input file as bytes and as text. It may be a pipe, and it may be gzipped."""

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
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast

from busload.errors import JobError
from busload.wire.text import is_sound, mend

# A longer line is cut here, which no reader takes for a good row.
MAX_LINE_CHARS = 8 * 2**20

_BLOCK_BYTES = 2**20
_PIECE_CHARS = 2**18
_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1\x15"
_NOT_TEXT = {
    b"PK\x03\x04": ("a zip archive or a spreadsheet", "unpack it, or save it as CSV"),
    b"\xd0\xcf\x11\xe0": ("a spreadsheet or another Office file", "save it as CSV"),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", "pipe it in through zstdcat"),
    b"\xfd7zXZ": ("compressed with xz", "pipe it in through xzcat"),
    b"BZh91AY": ("compressed with bzip2", "pipe it in through bzcat"),
    b"%PDF-": ("a PDF", "extract its text first"),
    b"ARROW1\0\0": ("an Arrow file", "save it as Parquet"),
    b"\x93NUMPY": ("a NumPy array, not text", None),
}
# The control characters that neither space text out nor colour it.
_CONTROL = re.compile("[\x00-\x06\x0e-\x19]")


class UnreadableInput(JobError):
    """An input whose bytes are not text. The `problem` is kept apart from advice about a job's flags."""

    def __init__(self, problem: str, advice: str | None = None) -> None:
        super().__init__(f"{problem}; {advice}" if advice else problem)
        self.problem = problem


class InputFile:
    """An open file. Making one reads it once through, for its digest and its length in lines.

    A pipe is copied into `scratch` first: a job can only resume an input that it can tell from another.
    Without `scratch`, the file is an upload whose size was limited, and so may not be gzipped.
    """

    def __init__(self, path: str, scratch: Path | None, cleanup: ExitStack, encoding: str | None) -> None:
        self.name = mend(Path(path).name)
        self._scratch, self._cleanup = scratch, cleanup
        self._file = self._open(path)
        self._is_gzipped = os.pread(self._file.fileno(), len(_GZIP), 0) == _GZIP
        if self._is_gzipped and scratch is None:
            raise UnreadableInput("it is gzipped")
        self._stamp = self._read_stamp()
        self.digest, self.length = self._survey()
        head = self.stream().read(16)
        for magic, (what, advice) in _NOT_TEXT.items():
            if head.startswith(magic):
                raise UnreadableInput(f"it is {what}", advice)
        self.is_parquet = head.startswith(_PARQUET)
        if self.is_parquet and self._is_gzipped:  # Parquet is read from its end
            self._file, self._is_gzipped = self._copy(self.stream()), False
        self._is_encoding_given = bool(encoding)
        # `lines` and `pieces` drop UTF-8's mark themselves.
        self.encoding = codecs.lookup(encoding or json.detect_encoding(head).removesuffix("-sig")).name

    def check_is_text(self, delimiter: str | None = None) -> None:
        """Raises `UnreadableInput` for binary data, and for stray bytes unless the encoding was given."""
        with self._text() as text:
            head = text.read(4096).replace(delimiter or ",", ",")
        # Text may have a stray NUL, and a few more control characters if it came out of a PDF.
        if head.count("\0") > max(1, len(head) / 300) or len(_CONTROL.findall(head)) > max(1, len(head) / 20):
            advice = "if it is UTF-16 with no byte order mark, pass --encoding utf-16-le or utf-16-be"
            raise UnreadableInput("it is binary data, not text", advice)
        if not self._is_encoding_given and None in map(decoded, self.pieces()):
            strays = (number for number, line in self.filled_lines() if decoded(line) is None)
            raise UnreadableInput(
                f"line {number:,} is not UTF-8" if (number := next(strays, None)) else "it is not UTF-8",
                "name its encoding, as in --encoding cp1252; with --encoding utf-8, only such rows fail",
            )

    def stream(self) -> IO[bytes]:
        """The content from its start. Only the latest stream may be read."""
        stream = open(self._file.fileno(), "rb", closefd=False)  # noqa: SIM115
        stream.seek(0)
        return cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if self._is_gzipped else stream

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

    def filled_lines(self) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, with its number and without its end."""
        for number, line in enumerate(self.lines(), 1):
            if line and not line.isspace():
                yield number, line.removesuffix("\n")

    def pieces(self) -> Iterator[str]:
        """The whole text, a part at a time. Line ends become "\\n", and a byte order mark is dropped."""
        with self._text() as text:
            piece = text.read(_PIECE_CHARS).removeprefix("\ufeff")
            while piece:
                # To the line's end if it is near, since the stray bytes of one character belong together.
                yield piece + text.readline(_PIECE_CHARS)
                piece = text.read(_PIECE_CHARS)

    def has_changed(self) -> bool:
        try:
            return self._read_stamp() != self._stamp and self._survey()[0] != self.digest
        except UnreadableInput:
            return True

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        errors = "surrogateescape"  # kept for the row to judge
        if self.encoding.startswith(("utf-16", "utf-32")):
            # What does not decode is half a surrogate pair, unless only NULs suggested the encoding.
            is_sure = self._is_encoding_given or self.encoding in ("utf-16", "utf-32")
            errors = "replace" if is_sure else "strict"
        with io.TextIOWrapper(self.stream(), self.encoding, errors) as text:
            try:
                yield text
            except UnicodeError:  # an encoding with shift states, such as ISO-2022, cannot keep stray bytes
                problem = f"it is not {self.encoding} throughout"
                raise UnreadableInput(problem, "mend it, or check --encoding") from None

    def _open(self, path: str) -> IO[bytes]:
        if path == "-":
            return self._copy(sys.stdin.buffer)
        try:
            file = self._cleanup.enter_context(Path(path).open("rb"))  # noqa: SIM115
        except OSError as error:
            raise UnreadableInput(f"it cannot be read: {error.strerror}") from None
        return file if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else self._copy(file)

    def _copy(self, stream: IO[bytes]) -> IO[bytes]:
        copy = self._cleanup.enter_context(tempfile.TemporaryFile(dir=self._scratch))  # noqa: SIM115
        shutil.copyfileobj(stream, copy, _BLOCK_BYTES)
        copy.flush()
        return copy

    def _read_stamp(self) -> tuple[int, int]:
        facts = os.fstat(self._file.fileno())
        return facts.st_size, facts.st_mtime_ns

    def _survey(self) -> tuple[bytes, int]:
        """The content's digest, and its lines, near enough for a progress bar."""
        digest, stream = hashlib.sha256(), self.stream()
        lines = 0
        try:
            while block := stream.read(_BLOCK_BYTES):
                digest.update(block)
                lines += block.count(b"\n") or block.count(b"\r")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UnreadableInput(f"its gzip is damaged or cut short ({error})", "fetch it again") from None
        return digest.digest(), lines


def first_few(lines: Iterable[str], most: int, after: int = 0) -> list[str]:
    """The lines that a file is judged by: the `most` that come `after` a number of them, or fewer if long."""
    taken, chars = [], 0
    for line in lines:
        taken.append(line)
        chars += len(line)
        if len(taken) >= after + (most if chars < _PIECE_CHARS else 5):
            break
    return taken


def decoded(text: str) -> str | None:
    """Text from a file, with any half of a surrogate pair mended. None if it holds other stray bytes."""
    if is_sound(text):
        return text
    try:
        return mend(text.encode("utf-8", "surrogateescape").decode("utf-8", "surrogatepass"))
    except UnicodeError:
        return None
