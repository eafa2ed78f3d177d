"""CSV and TSV, as spreadsheets and people save them. The csv module's sniffer knows of no titles."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from busload.errors import JobError
from busload.producers.jobs.formats import suffix_of
from busload.producers.jobs.readers.file import MAX_LINE_CHARS, InputFile, decoded
from busload.producers.jobs.readers.records import NO_DELIMITER, CsvRecord, check_quotes_are_clear, records
from busload.producers.jobs.readers.rows import InputOptions, InputRow, fold
from busload.producers.jobs.readers.selection import ParsedFile, Selection

_DELIMITERS = (",", ";", "\t", "|")
_TITLE_ROWS = 30
_NAME = re.compile(r"[^\W\d][\w.#()/-]*( [\w.#()/-]+){0,2}(?<!\.)")
_SAMPLE_LINES = 500
_SAMPLE_CHARS = 2**18
_LETTER = re.compile(r"[^\W\d_]")


@dataclass(frozen=True)
class TableLayout:
    delimiter: str
    header_line: int  # 0 if there is no header
    names: list[str]


def read_table(file: InputFile, options: InputOptions) -> ParsedFile:
    if options.takes_long_texts:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    lines = _first_lines(file, options.header_line or 0)
    if not any(map(str.strip, lines)):
        return ParsedFile()
    layout = _find_layout(lines, options)
    if options.quotes is None:
        _check_quotes(file, layout, options, lines[layout.header_line - 1] if layout.header_line else "")
    names = [name.strip().strip('"') for name in layout.names]
    below = [record.cells or [] for record in _below_header(iter(lines), layout, options.quotes)]
    whole = [cells for cells in below if len(cells) == len(names)]
    # Every cell is a string, but one without letters is a number or a date.
    samples = {name: [row[at] for row in whole if _LETTER.search(row[at])] for at, name in enumerate(names)}
    selection = Selection(names, samples, options)
    places = {name: names.index(name) for name in (selection.id_column, *selection.columns) if name in names}

    def rows() -> Iterator[InputRow]:
        for record in _below_header(file.lines(), layout, options.quotes):
            yield _row(record, len(names), places, selection)

    parsed = selection.parsed_file(rows, delimiter=layout.delimiter, header_line=layout.header_line)
    if options.quotes is False:
        parsed.layout["quotes"] = False
    if any(map(str.strip, lines[: max(layout.header_line - 1, 0)])):
        parsed.notes.append(f"the header is on line {layout.header_line}; what is above it is left out")
    return parsed


def _first_lines(file: InputFile, after: int = 0) -> list[str]:
    """The first lines, from which a layout is judged."""
    lines = []
    chars = 0
    for line in file.lines():
        lines.append(line)
        chars += len(line)
        if len(lines) >= after + (_SAMPLE_LINES if chars < _SAMPLE_CHARS else 5):
            break
    return lines


def _check_quotes(file: InputFile, layout: TableLayout, options: InputOptions, header: str) -> None:
    """CSV has a standard, which says that quotes wrap cells. Other tables have none."""
    if layout.delimiter in ",;" or not any('"' in piece for piece in file.pieces()):
        return
    table = _below_header(file.lines(), layout, None)
    is_quoted = header.startswith('"') or (layout.delimiter == NO_DELIMITER and options.input_format != "tsv")
    check_quotes_are_clear(table, layout.delimiter, len(layout.names), is_quoted=is_quoted)


def _below_header(lines: Iterator[str], layout: TableLayout, quotes: bool | None) -> Iterator[CsvRecord]:
    padded = len(layout.names) > 1 and all(name.startswith(" ") for name in layout.names[1:])
    header = None
    for record in records(lines, layout.delimiter, quotes, padded=padded):
        if record.line == layout.header_line and record.filled > 1:
            header = record.cells
        # Files that were joined with cat repeat their header.
        elif record.line > layout.header_line and (header is None or record.cells != header):
            yield record


def _row(record: CsvRecord, width: int, places: dict[str, int], selection: Selection) -> InputRow:
    if len(record.raw) >= MAX_LINE_CHARS:
        return InputRow.overlong(record.line, record.raw)
    if (cells := record.cells) is None:
        reason = "a quoted cell is not closed, or has text after its last quote; see --no-quotes"
        return InputRow.bad(record.line, None, record.raw, reason)
    id_at = None if selection.id_column is None else places[selection.id_column]
    row_id = cells[id_at] if id_at is not None and id_at < len(cells) else None
    last_needed = max(id_at or 0, *(places[name] for name in selection.text_columns))
    if len(cells) <= last_needed or any(map(str.strip, cells[width:])):
        advice = "quote a text that holds the delimiter"
        reason = f"it has {len(cells)} cells and the header has {width}; {advice}"
        # Only a first cell is surely where it belongs.
        return InputRow.bad(record.line, row_id if id_at == 0 else None, record.raw, reason)
    sound = {name: decoded(cells[at]) for name, at in places.items() if at < len(cells)}
    if None in sound.values():
        return InputRow.undecodable(record.line, row_id, record.raw)
    return selection.row(record.line, row_id and decoded(row_id), sound, record.raw)


def _find_layout(sample: list[str], options: InputOptions) -> TableLayout:
    """Where the header is, and what parts the cells."""
    delimiters = [options.delimiter] if options.delimiter else [*_DELIMITERS, NO_DELIMITER]
    tables = {d: [r for r in records(sample, d, options.quotes) if r.cells] for d in delimiters}
    if options.header_line is None:
        for column in options.text_columns or ["text"]:
            if layout := _by_name(tables, column, delimiters[-1]):
                return layout
    tables = {d: [r for r in table if r.line >= (options.header_line or 0)] for d, table in tables.items()}
    delimiter = max(delimiters, key=lambda delimiter: _regularity(tables[delimiter], delimiter))
    table = tables[delimiter]
    if options.header_line == 0:
        return TableLayout(delimiter, 0, [str(place + 1) for place in range(_usual_width(table))])
    if options.header_line is not None:
        if not table or table[0].line != options.header_line:
            raise JobError(f"--header-line: no row begins on line {options.header_line}")
        return _headed_by(table[0], delimiter)
    return _by_shape(table, delimiter)


def looks_like_table(file: InputFile) -> bool:
    """Whether lines of no known format have a header, rather than being sentences with commas in them."""
    sample = _first_lines(file)
    if sample and fold(sample[0].strip('"\n')) == "text" and suffix_of(file.name) != ".txt":
        return True
    for delimiter in _DELIMITERS:
        table = [record for record in records(sample, delimiter, None) if record.cells]
        if len(table) < 2 or _regularity(table, delimiter) <= 0.5:
            continue
        for place, record in enumerate(table[:_TITLE_ROWS]):
            cells = record.cells or []
            if record.filled > 1 and "text" in map(fold, cells) and _could_head(record, len(cells), words=3):
                return True
            if place == 0 and record.filled > 1 and all(re.fullmatch(r"[^\W\d]\w*|", cell) for cell in cells):
                return True
    return False


def _by_name(tables: dict[str, list[CsvRecord]], column: str, fallback: str) -> TableLayout | None:
    """The first row that names the wanted column, if all above it could be a title."""
    found = []
    for delimiter, table in tables.items():
        for place, record in enumerate(table[:_TITLE_ROWS]):
            cells = record.cells or []
            # Every delimiter finds a header of one cell, so only the fallback may.
            if fold(column) in map(fold, cells) and (len(cells) > 1 or delimiter == fallback):
                # Otherwise this may be a row of data that happens to hold the word.
                if not any(_could_head(above, len(cells)) for above in table[:place]):
                    found.append(_headed_by(record, delimiter))
                elif _could_head(record, len(cells)):
                    raise JobError(f"its header may be on line {record.line} or above; pass --header-line")
                break
    return min(found, key=lambda layout: (layout.header_line, -len(layout.names)), default=None)


def _by_shape(table: list[CsvRecord], delimiter: str) -> TableLayout:
    width = _usual_width(table)
    for place, record in enumerate(table[:_TITLE_ROWS]):
        if _could_head(record, width, words=3):
            return _headed_by(record, delimiter)
        if place >= 3 or width == 1 or (record.filled >= width and len(record.cells or ()) == width):
            break  # no title, but a row of data
    raise JobError(
        "no row looks like a header; name the text's column with --column, give the header's line with "
        "--header-line, or pass --header-line 0 if there is none"
    )


def _could_head(record: CsvRecord, width: int, words: int = 1) -> bool:
    cells = [cell.strip() for cell in record.cells or ()]
    if len(cells) != width or (width > 1 and record.filled == 1 and cells[0]):
        return False  # a spreadsheet pads a title to the table's width
    return all(not cell or (_NAME.fullmatch(cell) and cell.count(" ") < words) for cell in cells)


def _headed_by(record: CsvRecord, delimiter: str) -> TableLayout:
    return TableLayout(delimiter, record.line, record.cells or [])


def _usual_width(table: list[CsvRecord]) -> int:
    widths = Counter(len(record.cells or ()) for record in table)
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _regularity(table: list[CsvRecord], delimiter: str) -> float:
    """The share of rows that this delimiter cuts into the same number of cells."""
    if delimiter == NO_DELIMITER:
        return 0.5
    width = _usual_width(table)
    cut = [record.cells for record in table if record.cells and len(record.cells) == width > 1]
    # A space follows the commas of a sentence.
    is_prose = all(cells[1].startswith(" ") for cells in cut) and not (table and table[0].cells in cut[:1])
    return 0 if is_prose else len(cut) / len(table)
