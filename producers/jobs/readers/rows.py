"""What every reader is told, and the rows that it gives."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

from busload.errors import ItemError, JobError
from busload.producers.jobs.formats import READERS
from busload.producers.jobs.readers.file import MAX_LINE_CHARS
from busload.wire.text import mend

RowId = str | int

# In a template: a column's name in braces, or else a plain brace, which may be doubled.
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")
_RAW_CHARS = 1000


@dataclass(kw_only=True)
class InputOptions:
    """How to read an input. Whatever is None is detected."""

    column: str | None = None
    columns: Sequence[str] = ()
    whole_row: bool = False
    id_column: str | None = None
    template: str | None = None
    keep: Sequence[str] = ()
    input_format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_line: int | None = None
    quotes: bool | None = None
    takes_chats: bool = False  # a row may hold `messages` in place of a text
    takes_long_texts: bool = False  # a text may be over a request's limit, because it will be split
    takes_values: bool = False  # a row gives a task's input, of any type, in place of a text

    def __post_init__(self) -> None:
        if self.input_format not in (None, *READERS):
            raise JobError(f"--input-format must be one of {', '.join(READERS)}")
        if self.template is not None and self.column is not None:
            raise JobError("--template names the text's columns itself; drop --column")
        if sum(map(bool, (self.column or self.template, self.columns, self.whole_row))) > 1:
            raise JobError("give only one of --column, --columns, --whole-row and --template")
        if self.template is not None and not self.text_columns:
            raise JobError("--template names no column; write one in braces, as in 'Review: {text}'")
        if (self.header_line or 0) < 0:
            raise JobError("--header-line counts from 1, and 0 means that there is no header")
        if self.delimiter in ("tab", "\\t"):
            self.delimiter = "\t"
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise JobError("--delimiter must be one character, or `tab`")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise JobError(f"--encoding: {self.encoding!r} is not a text encoding; try cp1252") from None

    @property
    def text_columns(self) -> list[str]:
        """The columns that the text was said to come from."""
        if self.template is not None:
            return [name for name in PLACEHOLDER.findall(self.template) if name]
        return list(self.columns) if self.column is None else [self.column]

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
    kept: dict[str, Any] = field(default_factory=dict)  # the cells that it carries to the output, by column
    kept_size: int = 0  # in bytes, roughly
    messages: list[Any] | None = None  # if it is a chat; `text` is then their JSON
    is_value: bool = False  # it is a task's input; `text` is then its tagged JSON
    rest: Iterator[str] | None = None  # of a document that `text` only begins; read it before the next row
    file: str | None = None  # the one that it is from, if the input has many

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


@lru_cache(1024)
def fold(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    return re.sub(r"[\s_-]+", " ", name.lstrip("\ufeff")).strip().casefold()
