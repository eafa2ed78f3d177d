"""What every reader is told, and the rows that it gives."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

from busload.errors import ItemError
from busload.producers.jobs.columns import ID, Column
from busload.producers.jobs.readers.source import MAX_LINE_CHARS
from busload.producers.jobs.readers.template import Template
from busload.wire.limits import MAX_TEXT_CHARS
from busload.wire.text import mend

RowId = str | int

_RAW_CHARS = 1000


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """How to read an input. Whatever is None is detected."""

    column: str | None = None
    id_column: str | None = None
    template: str | None = None
    keep: Sequence[str] = ()
    input_format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_line: int | None = None
    quotes: bool | None = None

    @property
    def takes_chats(self) -> bool:
        """Whether a row may hold `messages` in place of a text."""
        return False

    @property
    def takes_long_texts(self) -> bool:
        """Whether a text may be over a request's limit, because it will be split."""
        return False

    @property
    def text_columns(self) -> list[str]:
        """The columns that the text was said to come from."""
        if self.template is not None:
            return Template(self.template).names
        return [] if self.column is None else [self.column]

    @property
    def needs_columns(self) -> bool:
        """Whether bare lines will not do. A template and `keep` know a line as the column `text`."""
        others = any(fold(name) != "text" for name in (*self.text_columns, *self.keep))
        return bool(self.column or self.id_column or others)


@dataclass(slots=True)
class InputRow:
    line: int
    id: RowId | None
    text: str  # of a row that could not be read, how it begins
    error: ItemError | None = None
    kept: dict[str, Any] = field(default_factory=dict)  # its cells in the input's `columns`, by name
    kept_size: int = 0  # in bytes, roughly
    messages: list[Any] | None = None  # if it is a chat; `text` is then their JSON
    rest: Iterator[str] | None = None  # of a document that `text` only begins; read it before the next row
    file: str | None = None  # the one that it is from, if the input has many

    @classmethod
    def parsed(cls, line: int, row_id: RowId | None, text: str) -> Self:
        """A row that was parsed. It is bad all the same if its text or its id is empty."""
        if not text:
            return cls.bad(line, row_id, "", "the text is empty", "empty_input")
        if row_id == "":
            return cls.bad(line, None, text, "the id is empty")
        return cls(line, row_id, text)

    @classmethod
    def bad(cls, line: int, row_id: RowId | None, raw: str, reason: str, code: str = "bad_row") -> Self:
        row_id = mend(row_id) if isinstance(row_id, str) else row_id
        return cls(line, row_id, mend(raw[:_RAW_CHARS]), ItemError(reason, code=code))

    @classmethod
    def overlong(cls, line: int, raw: str) -> Self:
        """A record that may have been cut as it was read."""
        reason = f"it has {MAX_LINE_CHARS:,} characters or more; split it"
        return cls.bad(line, None, raw, reason, "request_too_large")

    @classmethod
    def undecodable(cls, line: int, row_id: RowId | None, raw: str) -> Self:
        reason = "it has bytes that the file's encoding does not; mend them, or check --encoding"
        return cls.bad(line, row_id, raw, reason, "bad_encoding")

    def within_limit(self) -> Self:
        """This row, which is bad if its text is too long for a request."""
        if len(self.text) > MAX_TEXT_CHARS:
            reason = f"the text is over the limit of {MAX_TEXT_CHARS:,} characters"
            self.error = ItemError(f"{reason}; to embed it, pass --chunk-tokens", code="request_too_large")
            self.text = self.text[:_RAW_CHARS]
        return self


@dataclass(frozen=True)
class ParsedInput:
    """An input whose layout has been settled."""

    rows: Iterator[InputRow]
    layout: dict[str, object]  # all that decides which rows these are; a resumed job must find the same
    notes: list[str] = field(default_factory=list)  # what was guessed, for the user to check
    columns: list[Column] = field(default_factory=list)  # those that rows carry through to the output
    kept_text: str | None = None  # the one among them that holds the text, if any does

    @classmethod
    def empty(cls, options: InputOptions) -> Self:
        """An input with nothing in it, not even a header."""
        return cls(iter(()), {}, [], [Column(name) for name in options.keep if fold(name) != ID.name])


@lru_cache(1024)
def fold(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    return re.sub(r"[\s_-]+", " ", name.lstrip("\ufeff")).strip().casefold()
