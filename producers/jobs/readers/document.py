"""A text file as one row, with the columns `id`, which is its path, and `text`."""

from collections.abc import Iterator
from dataclasses import replace

from busload.producers.jobs.columns import ID
from busload.producers.jobs.readers.rows import InputOptions, InputRow, ParsedInput
from busload.producers.jobs.readers.selection import Selection
from busload.producers.jobs.readers.source import MAX_LINE_CHARS, Source, UnreadableInput, decoded

DOCUMENT = "document"
_TEXT = "text"


def read_document(source: Source, options: InputOptions) -> ParsedInput:
    options = replace(options, id_column=options.id_column or ID.name)
    selection = Selection([ID.name, _TEXT], {ID.name: [], _TEXT: []}, options)
    streams = options.takes_long_texts and not selection.template and selection.text_columns == [_TEXT]
    if not streams:
        source.length = 1
    return selection.parsed_input(_rows(source, selection, streams), name=source.name)


def unreadable_document(name: str, error: UnreadableInput) -> InputRow:
    return InputRow.bad(1, name, "", error.message)


def _rows(source: Source, selection: Selection, streams: bool) -> Iterator[InputRow]:
    if fault := _fault(source, streams):
        yield fault
        return
    pieces = (decoded(piece) or "" for piece in source.pieces())
    text = next(pieces, "") if streams else "".join(pieces)
    row = selection.row(1, source.name, {ID.name: source.name, _TEXT: text}, text)
    row.rest = pieces if streams else None
    yield row


def _fault(source: Source, streams: bool) -> InputRow | None:
    """The document as a bad row, if it is one. That must be known before any of its chunks is sent."""
    chars = 0
    try:
        source.check_is_text()
        for piece in source.pieces():
            chars += len(piece)
            if decoded(piece) is None:
                return InputRow.undecodable(1, source.name, piece)
            if chars >= MAX_LINE_CHARS and not streams:
                reason = (
                    f"it has {MAX_LINE_CHARS:,} characters or more; use --chunk-tokens, and no --template"
                )
                return InputRow.bad(1, source.name, piece, reason, "request_too_large")
    except UnreadableInput as error:
        return InputRow.bad(1, source.name, "", error.message, "bad_encoding")
    return None
