"""A job's whole input: one file, or the files of a folder or a glob, read as one."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from busload.errors import JobError
from busload.producers.jobs.columns import ID, Column
from busload.producers.jobs.formats import FORMAT_BY_SUFFIX, READERS, load, suffix_of
from busload.producers.jobs.readers.file import InputFile, UnreadableInput
from busload.producers.jobs.readers.json_rows import looks_like_json
from busload.producers.jobs.readers.listing import Listing
from busload.producers.jobs.readers.rows import InputOptions, InputRow, fold
from busload.producers.jobs.readers.selection import MESSAGES, ParsedFile
from busload.producers.jobs.readers.table import looks_like_table
from busload.wire.text import mend

_NO_DIGEST = hashlib.sha256(b"unreadable").digest()


class Input:
    """Making one reads it through once, so that a fault of any whole file stops the job before any work.

    Each file is judged by itself, so shards may differ in format and layout. One is open at a time.
    """

    def __init__(self, listing: Listing, options: InputOptions, scratch: Path, cleanup: ExitStack) -> None:
        self.listing, self._scratch = listing, scratch
        self._options = replace(options, input_format=listing.input_format)
        self._open_file = cleanup.enter_context(ExitStack())
        self._open = lru_cache(1)(self._open_anew)  # so a lone file is opened only once, as a pipe must be
        self.has_changed = False  # known once `rows` has ended
        self.length = 0  # in lines, near enough for a progress bar
        self.lines_before = 0  # those of the files before the latest row's
        self._digests: list[bytes] = []
        self._survey()

    def rows(self) -> Iterator[InputRow]:
        """The rows from the first. Only the latest of these iterators may be read."""
        kept = [column.name for column in self.kept]
        number = self.lines_before = 0
        for name, digest in zip(self.listing.names, self._digests, strict=True):
            with self._blaming(name):
                file, parsed = self._open(name)
                if digest != (file.digest if file else _NO_DIGEST):
                    raise JobError("it has changed since the job began; put it back, or pass --restart")
                is_numbered = file and parsed.layout.get("id_column") is None
                for row in parsed.rows():
                    number += 1
                    if is_numbered:
                        row.id = number
                    if self.listing.root:
                        row.file = mend(name)
                        # Shards may spell a column differently.
                        row.kept = dict(zip(kept, row.kept.values(), strict=False))
                    yield row
            if file and file.has_changed():
                self.has_changed = True
                return
            self.lines_before += parsed.length

    def _survey(self) -> None:
        layouts = hashlib.sha256()
        noted: dict[str, list[str]] = defaultdict(list)
        common: ParsedFile | None = None
        for name in self.listing.names:
            with self._blaming(name):
                file, parsed = self._open(name)
                if file and next(parsed.rows(), None):  # an empty shard says nothing about the columns
                    common = _merged(common or parsed, parsed)
            self._digests.append(file.digest if file else _NO_DIGEST)
            self.length += parsed.length
            layouts.update(json.dumps(parsed.layout, sort_keys=True).encode())
            for note in parsed.notes:
                noted[note].append(name)
        self.is_empty = common is None and _NO_DIGEST not in self._digests
        common = common or parsed
        self.kept = common.kept or [Column(name) for name in self._options.keep if fold(name) != ID.name]
        text_column = common.layout.get("column")
        self.kept_text = next((kept.name for kept in self.kept if kept.name == text_column != ID.name), None)
        self.notes, self.digest, self.layout = parsed.notes, self._digests[0].hex(), parsed.layout
        if self.listing.root:
            self.notes = self.listing.notes + [f"{_and_more(names)}: {note}" for note, names in noted.items()]
            self.digest = hashlib.sha256(b"".join(self._digests)).hexdigest()
            self.layout = {"files": layouts.hexdigest()}

    def _open_anew(self, name: str) -> tuple[InputFile | None, ParsedFile]:
        """A folder's document is a row, so one that cannot be opened fails alone, and has no file."""
        self._open_file.close()
        root, options = self.listing.root, self._options
        try:
            file = InputFile(self.listing.path_of(name), self._scratch, self._open_file, options.encoding)
        except UnreadableInput as error:
            if not root or options.input_format != "document":
                raise
            row = InputRow.bad(1, name, "", error.message)
            return None, ParsedFile(lambda: iter([row]), length=1)
        file.name = mend(name) if root else file.name
        return file, _read(file, options)

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            path = mend(self.listing.path_of(name))
            raise JobError(f"{'standard input' if path == '-' else path}: {error}") from None


def _read(file: InputFile, options: InputOptions) -> ParsedFile:
    """A file, in the format that a flag, its name or its content tells. Raises for a fault of the whole."""
    by_suffix = FORMAT_BY_SUFFIX.get(suffix_of(file.name))
    known = options.input_format or ("parquet" if file.is_parquet else by_suffix)
    if known not in ("parquet", "document"):  # a document is one row, and fails as one
        file.check_is_text(options.delimiter)
    name = known or _guess_format(file, options)
    try:
        parsed: ParsedFile = load(READERS[name])(file, replace(options, input_format=name))
    except JobError as error:
        way_out = "" if known else "; if each line is one text, pass --input-format text"
        raise JobError(error.message + way_out) from None
    if not known and name != "text":
        parsed.notes.insert(0, f"reading it as {name}; --input-format names another")
    elif not known and options.takes_long_texts:
        parsed.notes.append("reading each line as a document; with --input-format document, the file is one")
    parsed.layout |= {"format": name, "encoding": file.encoding}
    parsed.length = parsed.length or file.length or 1
    return parsed


def _guess_format(file: InputFile, options: InputOptions) -> str:
    if looks_like_json(file):
        return "jsonl"
    has_columns = options.needs_columns or options.delimiter or options.header_line is not None
    return "csv" if has_columns or looks_like_table(file) else "text"


def _merged(earlier: ParsedFile, shard: ParsedFile) -> ParsedFile:
    """What the shards so far have in common. Raises if this one seems to be of another table."""
    ours, theirs = (str(parsed.layout.get("column") or "text") for parsed in (earlier, shard))
    if len({fold(ours), fold(theirs)} - {MESSAGES}) > 1:
        advice = "pick the files with a glob in quotes, or name the column with --column"
        raise JobError(f"its text seems to be in {theirs!r}, and the earlier files' in {ours!r}; {advice}")
    return replace(earlier, kept=list(map(_common_column, earlier.kept, shard.kept)))


def _common_column(ours: Column, theirs: Column) -> Column:
    """Where shards disagree on its type, the output infers one. A shard that has only nulls has no say."""
    if str(ours.arrow_type) == "null":
        return replace(theirs, name=ours.name)
    agrees = theirs.arrow_type == ours.arrow_type or str(theirs.arrow_type) == "null"
    return ours if agrees else Column(ours.name)


def _and_more(names: list[str]) -> str:
    return mend(names[0]) + (f" and {len(names) - 1:,} more" if names[1:] else "")
