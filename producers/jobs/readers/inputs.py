"""A job's whole input: one file, or the files of a folder or a glob, read as one."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from busload.errors import JobError
from busload.producers.jobs.columns import Column
from busload.producers.jobs.readers.detect import checked, read
from busload.producers.jobs.readers.document import DOCUMENT, unreadable_document
from busload.producers.jobs.readers.listing import Listing, list_files, names_many
from busload.producers.jobs.readers.rows import InputOptions, InputRow, ParsedInput, fold
from busload.producers.jobs.readers.selection import MESSAGES
from busload.producers.jobs.readers.source import Source, UnreadableInput
from busload.wire.text import mend


class Input(ABC):
    """Making one reads it through once, so that a fault of any whole file stops the job before any work."""

    parsed: ParsedInput
    digest: str  # of the content
    names_digest: str | None = None  # of the files' names, if there are many
    length: int  # in lines, near enough for a progress bar
    lines_before = 0  # those of the files before the latest row's

    def members(self) -> Iterator[Path]:
        """The files of a folder or a glob."""
        return iter(())

    def is_empty(self) -> bool:
        """Whether no row is left. It takes none."""
        ahead = list(islice(self.parsed.rows, 1))
        self.parsed = replace(self.parsed, rows=chain(ahead, self.parsed.rows))
        return not ahead

    @abstractmethod
    def rewind(self) -> None:
        """Begin `parsed` anew, at its first row."""

    @abstractmethod
    def has_changed(self) -> bool:
        """Whether a file was changed while its rows were read."""


def open_input(
    path: str, options: InputOptions, scratch: Path, cleanup: ExitStack, is_own: Callable[[Path], bool]
) -> Input:
    """`is_own` tells the files that the job itself makes or reuses, which a folder or a glob leaves out."""
    with _blaming("standard input" if path == "-" else path):
        if path == "-" or not names_many(path):
            return OneFile(Source(path, scratch, cleanup, options.encoding), options)
        listing = list_files(path, checked(options).input_format, is_own)
    return ManyFiles(listing, options, scratch)


class OneFile(Input):
    def __init__(self, source: Source, options: InputOptions) -> None:
        self._source, self._options = source, options
        self.parsed = read(source, options)
        self.digest = source.digest
        self.length = source.length

    def rewind(self) -> None:
        self.parsed = read(self._source, self._options)

    def has_changed(self) -> bool:
        return self._source.has_changed()


class ManyFiles(Input):
    """One file is open at a time. Each is judged by itself, so shards may differ in format and layout."""

    def __init__(self, listing: Listing, options: InputOptions, scratch: Path) -> None:
        self._listing = listing
        self._options = replace(options, input_format=listing.input_format)
        self._scratch = scratch
        self._digests = bytearray()  # of each file, end to end
        self._has_changed = False
        self.length = 0
        self.parsed = self._survey()
        self.digest = hashlib.sha256(self._digests).hexdigest()
        self.names_digest = hashlib.sha256(json.dumps(listing.names).encode()).hexdigest()

    def members(self) -> Iterator[Path]:
        return (self._listing.root / name for name in self._listing.names)

    def rewind(self) -> None:
        self.parsed, self.lines_before = replace(self.parsed, rows=self._rows()), 0

    def has_changed(self) -> bool:
        return self._has_changed

    def _survey(self) -> ParsedInput:
        layouts = hashlib.sha256()
        noted: Counter[str] = Counter()
        examples: dict[str, str] = {}
        shared: ParsedInput | None = None
        for name in self._listing.names:
            with self._opened(name) as (source, parsed):
                self._digests += _digest_of(source)
                self.length += _length_of(source)
                layouts.update(json.dumps(parsed.layout, sort_keys=True).encode())
                for note in parsed.notes:
                    noted[note] += 1
                    examples.setdefault(note, mend(name))
                # A file with nothing in it says nothing about the columns.
                if source and next(parsed.rows, None):
                    shared = _merged(shared, parsed) if shared else parsed
        notes = [
            f"{examples[note]}{f' and {count - 1:,} more' if count > 1 else ''}: {note}"
            for note, count in noted.items()
        ]
        return replace(
            shared or ParsedInput.empty(self._options),
            rows=self._rows(),
            layout={"files": layouts.hexdigest()},
            notes=self._listing.notes + notes,
        )

    def _rows(self) -> Iterator[InputRow]:
        columns = [column.name for column in self.parsed.columns]
        number = 0
        for place, name in enumerate(self._listing.names):
            with self._opened(name, rows_before=number) as (source, parsed):
                digest = _digest_of(source)
                if not self._digests.startswith(digest, place * len(digest)):
                    raise JobError("it has changed since the job began; put it back, or pass --restart")
                for row in parsed.rows:
                    number += 1
                    row.file = mend(name)
                    # Shards may spell a column differently.
                    row.kept = dict(zip(columns, row.kept.values(), strict=False))
                    yield row
                if source and source.has_changed():
                    self._has_changed = True
                    return
                self.lines_before += _length_of(source)

    @contextmanager
    def _opened(self, name: str, rows_before: int = 0) -> Iterator[tuple[Source | None, ParsedInput]]:
        """A document is a row, so one that cannot be read fails alone, and has no source."""
        path = str(self._listing.root / name)
        with _blaming(mend(path)), ExitStack() as cleanup:
            try:
                source = Source(path, self._scratch, cleanup, self._options.encoding, name=name)
            except UnreadableInput as error:
                if self._options.input_format != DOCUMENT:
                    raise
                yield None, ParsedInput(iter([unreadable_document(name, error)]), {})
            else:
                yield source, read(source, self._options, rows_before)


def _digest_of(source: Source | None) -> bytes:
    return bytes.fromhex(source.digest) if source else hashlib.sha256(b"unreadable").digest()


def _length_of(source: Source | None) -> int:
    return max(1, source.length) if source else 1


def _merged(earlier: ParsedInput, shard: ParsedInput) -> ParsedInput:
    """What the shards so far have in common. Raises if this one seems to be of another table."""
    ours, theirs = (str(parsed.layout.get("column") or "text") for parsed in (earlier, shard))
    if len({fold(ours), fold(theirs)} - {MESSAGES}) > 1:
        advice = "pick the files with a glob in quotes, or name the column with --column"
        raise JobError(f"its text seems to be in {theirs!r}, and the earlier files' in {ours!r}; {advice}")
    return replace(earlier, columns=list(map(_common_column, earlier.columns, shard.columns)))


def _common_column(ours: Column, theirs: Column) -> Column:
    """Where shards disagree on its type, the output infers one. A shard that has only nulls has no say."""
    if str(ours.arrow_type) == "null":
        return replace(theirs, name=ours.name)
    agrees = theirs.arrow_type == ours.arrow_type or str(theirs.arrow_type) == "null"
    return ours if agrees else Column(ours.name)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except JobError as error:
        raise JobError(f"{name}: {error}") from None
