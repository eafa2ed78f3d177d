"""A table's lines as records, and whether its quotes wrap cells or are part of the text."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from busload.errors import JobError
from busload.producers.jobs.readers.file import MAX_LINE_CHARS

# For a table of one column, whose commas are text.
NO_DELIMITER = "\x1f"


class Record(NamedTuple):
    line: int
    cells: list[str]  # none if its quotes are broken
    raw: str
    delimiter: str

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def records(
    lines: Iterable[str], delimiter: str, quotes: bool | None, padded: bool = False
) -> Iterator[Record]:
    """Each record that is not blank. A broken quote spoils its own line, and never swallows the next ones."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    unread = iter(lines)
    taken: list[str] = []  # the lines of the record that is being parsed
    put_back: deque[str] = deque()
    quoting = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL

    def take() -> str:
        taken.append(put_back.popleft() if put_back else next(unread))
        return taken[-1]

    dialect: dict[str, Any] = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": padded}
    reader = csv.reader(iter(take, None), strict=True, **dialect)
    line = 1
    while True:
        try:
            cells = next(reader) or [""]
        except StopIteration:
            return
        except csv.Error:
            put_back.extendleft(reversed(taken[1:]))
            del taken[1:]
            reader = csv.reader(iter(take, None), strict=True, **dialect)
            # Tab-separated files are as often written with no quoting at all.
            is_plain = not quotes and delimiter in ("\t", NO_DELIMITER)
            cells = taken[0].removesuffix("\n").split(delimiter) if is_plain else []
        if not cells or any(map(str.strip, cells)):
            yield Record(line, cells, "".join(taken), delimiter)
        line += len(taken)
        taken.clear()


def check_quotes_are_clear(header: Record, table: Iterable[Record], is_quoted: bool) -> None:
    """Raises `JobError` if the table, which was read with quotes, reads as well without them.

    If it is known that it `is_quoted`, a cell may hold what looks like rows.
    """
    wrapped = bare = merged = None  # the first line whose quotes wrap a cell, are text, and may hide rows
    for record in table:
        if not record.cells or '"' not in record.raw:
            continue
        plain = [line.split(header.delimiter) for line in record.raw.split("\n") if line.strip()]
        if plain == [record.cells]:
            bare = bare or record.line
        else:
            wrapped = wrapped or record.line
            if _hides_rows(record.cells, plain, len(header.cells)):
                merged = merged or record.line
            elif [len(cells) for cells in plain] != [len(record.cells)]:
                is_quoted = True  # since without quotes, this would be no row
    if wrapped and bare:
        doubt = f"the quotes on line {wrapped:,} may wrap a cell, but those on line {bare:,} cannot"
    elif merged and not is_quoted:
        doubt = f"a quote on line {merged:,} may be text, or begin a cell that swallows other cells or rows"
    else:
        return
    raise JobError(f"{doubt}; pass --quotes if quotes wrap its cells, or --no-quotes if they are just text")


def _hides_rows(cells: list[str], plain: list[list[str]], width: int) -> bool:
    """Whether a record's lines, read without quotes, are several rows, or a whole one where it is short."""
    rows = sum(len(line) >= min(width, len(cells)) for line in plain)  # a row may leave its last cells out
    return rows > 1 or len(cells) < width <= max(map(len, plain))
