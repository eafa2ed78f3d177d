"""Plain text: a row for each line, or the whole file as one row."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from busload.errors import JobError
from busload.producers.jobs.readers.file import MAX_LINE_CHARS, InputFile, UnreadableInput, decoded
from busload.producers.jobs.readers.rows import InputOptions, InputRow
from busload.producers.jobs.readers.selection import ParsedFile, Selection


def read_lines(file: InputFile, options: InputOptions) -> ParsedFile:
    if options.needs_columns:
        raise JobError("text lines have only the column 'text'; name no other, or pass --input-format")
    selection = Selection(["text"], {}, options)

    def parse(number: int, line: str) -> InputRow:
        return selection.row(number, None, {"text": line}, line)

    return replace(selection.parsed_file(lambda: parse_each(file.filled_lines(), parse)), layout={})


def parse_each(lines: Iterable[tuple[int, str]], parse: Callable[[int, str], InputRow]) -> Iterator[InputRow]:
    for number, raw in lines:
        if len(raw) >= MAX_LINE_CHARS:
            yield InputRow.overlong(number, raw)
        elif (line := decoded(raw)) is None:
            yield InputRow.undecodable(number, None, raw)
        else:
            yield parse(number, line)


def read_document(file: InputFile, options: InputOptions) -> ParsedFile:
    """One row, with the columns `id`, which is the file's path, and `text`."""
    selection = Selection(["id", "text"], {}, replace(options, id_column=options.id_column or "id"))
    streams = options.takes_long_texts and not options.template and selection.text_columns == ["text"]

    def row() -> InputRow:
        pieces = (decoded(piece) or "" for piece in file.pieces())
        text = next(pieces, "") if streams else "".join(pieces)
        row = selection.row(1, file.name, {"id": file.name, "text": text}, text)
        return replace(row, rest=pieces) if streams else row

    parsed = selection.parsed_file(lambda: iter([_fault(file, streams) or row()]))
    parsed.layout["name"] = file.name
    return parsed if streams else replace(parsed, length=1)


def _fault(file: InputFile, streams: bool) -> InputRow | None:
    """The document as a bad row, if it is one. That must be known before any of its chunks is sent."""
    chars = 0
    try:
        file.check_is_text()
        for piece in file.pieces():
            chars += len(piece)
            if decoded(piece) is None:
                return InputRow.undecodable(1, file.name, piece)
            if chars >= MAX_LINE_CHARS and not streams:
                reason = f"it has {MAX_LINE_CHARS:,} characters or more; use --chunk-tokens, and no template"
                return InputRow.bad(1, file.name, piece, reason, "request_too_large")
    except UnreadableInput as error:
        return InputRow.bad(1, file.name, "", error.message, "bad_encoding")
    return None
