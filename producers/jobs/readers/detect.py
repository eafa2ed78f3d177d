"""Finds an input's format, from its name or its content, and reads it."""

from collections.abc import Iterator
from dataclasses import replace

from busload.errors import JobError
from busload.producers.jobs.formats import INPUT_FORMATS, input_format_of, load
from busload.producers.jobs.readers.document import DOCUMENT
from busload.producers.jobs.readers.lines import looks_like_jsonl
from busload.producers.jobs.readers.rows import InputOptions, InputRow, ParsedInput, fold
from busload.producers.jobs.readers.source import Source
from busload.producers.jobs.readers.table import looks_like_table, sample


def read(source: Source, options: InputOptions, rows_before: int = 0) -> ParsedInput:
    """The input's rows. A fault of the whole input raises `JobError`; a fault of one row is in that row."""
    options = checked(options)
    stated = options.input_format or ("parquet" if source.is_parquet else input_format_of(source.suffix))
    if stated not in ("parquet", DOCUMENT):  # a document is one row, and fails as one
        source.check_is_text(options.delimiter)
    name = stated or _sniff(source, options)
    try:
        parsed: ParsedInput = load(name, "reader")(source, options)
    except JobError as error:
        way_out = "" if stated else "; if each line is one text, pass --input-format text"
        raise JobError(error.message + way_out) from None
    notes = []
    if not stated and name != "text":
        notes.append(f"reading it as {name}; --input-format names another")
    if not stated and name == "text" and options.takes_long_texts:
        notes.append("reading each line as a document; with --input-format document, the file is one")
    layout = {"format": name, "encoding": source.encoding, **parsed.layout}
    rows = parsed.rows if layout.get("id_column") is not None else _numbered(parsed.rows, rows_before)
    if not options.takes_long_texts:
        rows = map(InputRow.within_limit, rows)
    return replace(parsed, rows=rows, layout=layout, notes=notes + parsed.notes)


def checked(options: InputOptions) -> InputOptions:
    if options.input_format not in (None, *INPUT_FORMATS):
        raise JobError(f"--input-format must be one of {', '.join(INPUT_FORMATS)}")
    if options.column is not None and options.template is not None:
        raise JobError("--template names the text's columns itself; drop --column")
    if (options.header_line or 0) < 0:
        raise JobError("--header-line counts from 1, and 0 means that there is no header")
    delimiter = "\t" if options.delimiter in ("tab", "\\t") else options.delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise JobError("--delimiter must be one character, or `tab`")
    return replace(options, delimiter=delimiter)


def _sniff(source: Source, options: InputOptions) -> str:
    if looks_like_jsonl(source):
        return "jsonl"
    has_columns = options.needs_columns or options.delimiter or options.header_line is not None
    lines = sample(source)
    is_headed = source.suffix != ".txt" and [fold(line.strip('"\n')) for line in lines[:1]] == ["text"]
    return "csv" if has_columns or is_headed or looks_like_table(lines) else "text"


def _numbered(rows: Iterator[InputRow], rows_before: int) -> Iterator[InputRow]:
    for number, row in enumerate(rows, rows_before + 1):
        row.id = number
        yield row
