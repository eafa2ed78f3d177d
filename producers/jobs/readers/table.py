"""CSV and TSV, as spreadsheets and people save them. The csv module's sniffer knows of no titles."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from busload.errors import JobError
from busload.producers.jobs.formats import suffix_of
from busload.producers.jobs.readers.file import MAX_LINE_CHARS, InputFile, decoded, first_few
from busload.producers.jobs.readers.records import NO_DELIMITER, Record, check_quotes_are_clear, records
from busload.producers.jobs.readers.rows import InputOptions, InputRow, fold
from busload.producers.jobs.readers.selection import ParsedFile, Selection

_DELIMITERS = (",", ";", "\t", "|")
_SAMPLE_LINES = 500
_TITLE_ROWS = 30
_NAME = re.compile(r"[^\W\d][\w.#()/-]*( [\w.#()/-]+){0,2}(?<!\.)")
_LETTER = re.compile(r"[^\W\d_]")


def read_table(file: InputFile, options: InputOptions) -> ParsedFile:
    sample = first_few(file.lines(), _SAMPLE_LINES, after=options.header_line or 0)
    if not any(map(str.strip, sample)):
        return ParsedFile()
    header = _find_header(sample, options)
    # CSV has a standard, which says that quotes wrap cells. Other tables have none.
    if options.quotes is None and header.delimiter not in ",;" and any('"' in text for text in file.pieces()):
        is_csv = header.delimiter == NO_DELIMITER and options.input_format != "tsv"
        check_quotes_are_clear(header, _below(header, file.lines(), None), is_csv or header.raw[:1] == '"')
    names = [name.strip().strip('"') for name in header.cells]
    whole = [row.cells for row in _below(header, sample, options.quotes) if len(row.cells) == len(names)]
    # Every cell is a string, but one without letters is a number or a date.
    samples = {name: [row[at] for row in whole if _LETTER.search(row[at])] for at, name in enumerate(names)}
    if options.whole_row and any(_LETTER.search(row[at]) for at in _unnamed(names) for row in whole):
        raise JobError("a column has text but no name; name it, or pass --header-line or --columns")
    selection = Selection(names, samples, options)
    parsed = selection.parsed_file(lambda: _rows(file, header, names, selection))
    parsed.layout |= {"delimiter": header.delimiter, "header_line": header.line}
    if options.quotes is False:
        parsed.layout["quotes"] = False
    if any(map(str.strip, sample[: max(header.line - 1, 0)])):
        parsed.notes.append(f"the header is on line {header.line}; what is above it is left out")
    return parsed


def looks_like_table(file: InputFile) -> bool:
    """Whether lines of no known format have a header, rather than being sentences with commas in them."""
    sample = first_few(file.lines(), _SAMPLE_LINES)
    if sample and fold(sample[0].strip('"\n')) == "text" and suffix_of(file.name) != ".txt":
        return True
    tables = [_sound_records(sample, delimiter, None) for delimiter in _DELIMITERS]
    for table in (table for table in tables if len(table) > 1 and _regularity(table) > 0.5):
        if table[0].filled > 1 and all(re.fullmatch(r"[^\W\d]\w*|", cell) for cell in table[0].cells):
            return True
        with_text = (row for row in table[:_TITLE_ROWS] if row.filled > 1 and "text" in map(fold, row.cells))
        if any(_could_head(row, len(row.cells), words=3) for row in with_text):
            return True
    return False


def _unnamed(names: list[str]) -> list[int]:
    return [at for at, name in enumerate(names) if not name]


def _below(header: Record, lines: Iterable[str], quotes: bool | None) -> Iterator[Record]:
    padded = len(header.cells) > 1 and all(name.startswith(" ") for name in header.cells[1:])
    repeat = None  # files that were joined with cat repeat their header
    for record in records(lines, header.delimiter, quotes, padded):
        if record.line == header.line and record.filled > 1:
            repeat = record.cells
        elif record.line > header.line and record.cells != repeat:
            yield record


def _rows(file: InputFile, header: Record, names: list[str], selection: Selection) -> Iterator[InputRow]:
    id_at = None if selection.id_column is None else names.index(selection.id_column)
    last_needed = max(id_at or 0, *map(names.index, selection.text_columns))
    places = {name: names.index(name) for name in (selection.id_column, *selection.columns) if name in names}
    for line, cells, raw, _ in _below(header, file.lines(), selection.options.quotes):
        row_id = cells[id_at] if id_at is not None and id_at < len(cells) else None
        wanted = {name: decoded(cells[at]) for name, at in places.items() if at < len(cells)}
        if len(raw) >= MAX_LINE_CHARS:
            yield InputRow.overlong(line, raw)
        elif not cells:
            reason = "a quoted cell is not closed, or has text after its last quote; see --no-quotes"
            yield InputRow.bad(line, None, raw, reason)
        elif len(cells) <= last_needed or any(map(str.strip, cells[len(names) :])):
            reason = f"it has {len(cells)} cells and the header has {len(names)}"
            row_id = row_id if id_at == 0 else None  # only a first cell is surely where it belongs
            yield InputRow.bad(line, row_id, raw, f"{reason}; quote a text that holds the delimiter")
        elif None in wanted.values():
            yield InputRow.undecodable(line, row_id, raw)
        else:
            yield selection.row(line, row_id and decoded(row_id), wanted, raw)


def _find_header(sample: list[str], options: InputOptions) -> Record:
    """A table that has none gets one on line 0, which numbers its columns."""
    delimiters = [options.delimiter] if options.delimiter else [*_DELIMITERS, NO_DELIMITER]
    tables = {delimiter: _sound_records(sample, delimiter, options.quotes) for delimiter in delimiters}
    if (line := options.header_line) is None:
        for column in options.text_columns or ["text"]:
            if header := _header_that_names(column, list(tables.values())):
                return header
    tables = {key: [row for row in table if row.line >= (line or 0)] for key, table in tables.items()}
    delimiter = max(tables, key=lambda key: 0.5 if key == NO_DELIMITER else _regularity(tables[key]))
    table = tables[delimiter]
    if line is None:
        return _header_by_shape(table)
    if line == 0:
        return Record(0, [str(place + 1) for place in range(_usual_width(table))], "", delimiter)
    if not table or table[0].line != line:
        raise JobError(f"--header-line: no row begins on line {line}")
    return table[0]


def _header_that_names(column: str, tables: list[list[Record]]) -> Record | None:
    """The first row that names the column, if all above it could be a title."""
    found = []
    for table in tables:
        for place, row in enumerate(table[:_TITLE_ROWS]):
            # Every delimiter finds a header of one cell, so only the last may.
            if fold(column) in map(fold, row.cells) and (len(row.cells) > 1 or table is tables[-1]):
                # Otherwise this may be a row of data that happens to hold the word.
                if not any(_could_head(above, len(row.cells)) for above in table[:place]):
                    found.append(row)
                elif _could_head(row, len(row.cells)):
                    raise JobError(f"its header may be on line {row.line} or above; pass --header-line")
                break
    return min(found, key=lambda row: (row.line, -len(row.cells)), default=None)


def _header_by_shape(table: list[Record]) -> Record:
    width = _usual_width(table)
    for row in table[:4]:
        if _could_head(row, width, words=3):
            return row
        if width == 1 or row.filled == len(row.cells) == width:
            break  # no title, but a row of data
    raise JobError(
        "no row looks like a header; name the text's column with --column, give the header's line with "
        "--header-line, or pass --header-line 0 if there is none"
    )


def _could_head(row: Record, width: int, words: int = 1) -> bool:
    cells = [cell.strip() for cell in row.cells]
    if len(cells) != width or (width > 1 and row.filled == 1 and cells[0]):
        return False  # a spreadsheet pads a title to the table's width
    return all(not cell or (_NAME.fullmatch(cell) and cell.count(" ") < words) for cell in cells)


def _sound_records(sample: list[str], delimiter: str, quotes: bool | None) -> list[Record]:
    return [record for record in records(sample, delimiter, quotes) if record.cells]


def _usual_width(table: list[Record]) -> int:
    widths = Counter(len(row.cells) for row in table)
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _regularity(table: list[Record]) -> float:
    """The share of rows that the delimiter cuts into the same number of cells."""
    width = _usual_width(table)
    cut = [row for row in table if len(row.cells) == width > 1]
    # A space follows the commas of a sentence.
    is_prose = all(row.cells[1].startswith(" ") for row in cut) and cut[:1] != table[:1]
    return len(cut) / len(table) if cut and not is_prose else 0
