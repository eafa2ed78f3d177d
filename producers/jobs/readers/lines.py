"""The formats with one row on each line, plain text and JSON Lines; and a JSON array, read as the latter."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from decimal import Decimal
from functools import partial
from itertools import islice
from typing import Any

import orjson

from busload.errors import JobError
from busload.producers.jobs.readers.array import elements
from busload.producers.jobs.readers.rows import InputOptions, InputRow, ParsedInput, fold
from busload.producers.jobs.readers.selection import Selection
from busload.producers.jobs.readers.source import MAX_LINE_CHARS, Source, decoded
from busload.wire.text import mend_all

_SAMPLE_ROWS = 100
_LONG_NUMBER = re.compile(r"\d{19}")
_ARRAY_OF_ROWS = re.compile(r'\[\s*(\{\s*["}]|"|null\b|\]\s*$)')
_OPENS_JSON = re.compile(r'\{\s*"|\[ *\n')
_UNFINISHED_LINE = re.compile(r"[\[{,] *\n")

Records = Callable[[], Iterator[tuple[int, str]]]  # gives each row's line number and text, from the first


def read_text(source: Source, options: InputOptions) -> ParsedInput:
    if options.needs_columns:
        raise JobError("text lines have only the column 'text'; name no other, or pass --input-format")
    return _read_texts(partial(filled_lines, source), options, str)


def read_jsonl(source: Source, options: InputOptions) -> ParsedInput:
    if not _is_array(source):
        if _spans_lines(source):
            raise JobError(
                "it is neither JSON Lines nor just a JSON array of rows; remove what is around the array, "
                "or put each row on a line of its own, as `jq -c .` or `jq -c '.rows[]'` does"
            )
        return _read_json(partial(filled_lines, source), options)
    source.length = max((number for number, _ in elements(source)), default=0)  # and no damage is met later
    parsed = _read_json(partial(elements, source), options)
    return replace(parsed, layout=parsed.layout | {"array": True})


def _read_json(rows: Records, options: InputOptions) -> ParsedInput:
    if not (sample := _sample(rows())):
        return ParsedInput.empty(options)
    if isinstance(sample[0], str) and not options.needs_columns:
        return _read_texts(rows, options, _value)
    records = [value for value in sample if isinstance(value, dict)]
    if not any(records):
        raise JobError("it has no JSON objects, either one on each line or in an array; check --input-format")
    samples: dict[str, list[Any]] = {}
    spellings: dict[str, str] = {}
    for record in (*records, *_records_with_rare_columns(rows, records, options)):
        for key, value in record.items():
            # Rows may differ in a key's letter case; two such keys in one row are two columns.
            first = spellings.setdefault(fold(key), key)
            samples.setdefault(key if first in record else first, []).append(value)
    selection = Selection(list(samples), samples, options)
    return selection.parsed_input(_rows(rows, partial(_object_row, selection)))


def looks_like_jsonl(source: Source) -> bool:
    """Other JSON counts too, so that it is refused, and its lines are not taken for texts."""
    is_other_json = _OPENS_JSON.match(_head(source)) and _spans_lines(source)
    return bool(is_other_json) or _is_array(source) or _is_mostly_objects(source)


def parse_json(line: str | bytes) -> Any:
    """The value on a line of JSON. Raises `ValueError`."""
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        # Python's own encoder writes half a surrogate pair and NaN; orjson reads neither.
        try:
            return mend_all(json.loads(line, strict=False))
        except RecursionError:
            raise ValueError("it is nested too deeply") from None


def filled_lines(source: Source) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    for number, line in enumerate(source.lines(), 1):
        if line and not line.isspace():
            yield number, line.removesuffix("\n")


def _head(source: Source) -> str:
    return next(source.pieces(), "").lstrip()


def _is_array(source: Source) -> bool:
    """Whether the whole file is one. If more follows a line that is whole JSON, that line is only a row."""
    if not _ARRAY_OF_ROWS.match(_head(source)):
        return False
    first, *others = _sample(islice(filled_lines(source), 2))
    return first is None or not others


def _spans_lines(source: Source) -> bool:
    """Whether its values run over several lines, so that only a few lines would pass for rows."""
    begins_badly = _sample(islice(filled_lines(source), 1)) == [None]
    return begins_badly and bool(_UNFINISHED_LINE.search(_head(source))) and not _is_mostly_objects(source)


def _is_mostly_objects(source: Source) -> bool:
    sample = _sample(filled_lines(source))
    return 2 * sum(isinstance(value, dict) for value in sample) >= len(sample) > 0


def _sample(rows: Iterator[tuple[int, str]]) -> list[Any]:
    values = []
    chars = 0
    for _, line in islice(rows, _SAMPLE_ROWS):
        values.append(_value(line))
        chars += len(line)
        if chars > 2 * MAX_LINE_CHARS:
            break
    return values


def _value(line: str) -> Any:
    try:
        return parse_json(line)
    except ValueError:
        return None


def _rows(rows: Records, parse: Callable[[int, str], InputRow]) -> Iterator[InputRow]:
    for number, raw in rows():
        if len(raw) >= MAX_LINE_CHARS:
            yield InputRow.overlong(number, raw)
        elif (line := decoded(raw)) is None:
            yield InputRow.undecodable(number, None, raw)
        else:
            yield parse(number, line)


def _read_texts(rows: Records, options: InputOptions, text_of: Callable[[str], Any]) -> ParsedInput:
    """Lines that each hold a text and nothing else."""
    selection = Selection(["text"], {"text": []}, options)

    def parse(number: int, line: str) -> InputRow:
        if isinstance(text := text_of(line), str):
            return selection.row(number, None, {"text": text}, line)
        return InputRow.bad(number, None, line, "it is not a JSON string, as the first row is")

    return replace(selection.parsed_input(_rows(rows, parse)), layout={})


def _records_with_rare_columns(
    rows: Records, sample: list[dict[str, Any]], options: InputOptions
) -> Iterator[dict[str, Any]]:
    """For each named column that the sample lacks, a record that has it. Some writers leave nulls out."""
    unseen = {fold(name) for name in (*options.text_columns, *options.keep)}
    unseen -= {fold(key) for record in sample for key in record}
    for _, line in rows() if unseen else ():
        if isinstance(record := _value(line), dict) and not unseen.isdisjoint(map(fold, record)):
            yield record
            unseen.difference_update(map(fold, record))
            if not unseen:
                return


def _object_row(selection: Selection, number: int, line: str) -> InputRow:
    try:
        record = parse_json(line)
        if (selection.kept or selection.template) and _LONG_NUMBER.search(line):
            record = mend_all(json.loads(line, strict=False, parse_int=_whole_number))
    except RecursionError:
        return InputRow.bad(number, None, line, "it is nested too deeply")
    except ValueError as error:
        return InputRow.bad(number, None, line, f"it is not JSON: {getattr(error, 'msg', error)}")
    if not isinstance(record, dict):
        return InputRow.bad(number, None, line, "it is not a JSON object")
    row_id = None
    if (id_column := selection.id_column) is not None:
        row_id = record.get(key := _key(record, id_column))
        if isinstance(row_id, float | Decimal) or (type(row_id) is int and abs(row_id) >= 2**63):
            # As a number, 1.10 or a long id would come back as another.
            row_id = json.loads(line, strict=False, parse_float=str, parse_int=str).get(key)
        if type(row_id) not in (str, int):
            reason = f"its {id_column!r} is missing, or not a string or a number"
            return InputRow.bad(number, None, line, reason)
    cells = {name: record[key] for name in selection.columns if (key := _key(record, name)) is not None}
    return selection.row(number, row_id, cells, line)


def _whole_number(digits: str) -> int | Decimal:
    """Past 64 bits, orjson would round it to a float."""
    return int(digits) if len(digits) <= 20 and abs(int(digits)) < 2**63 else Decimal(digits)


def _key(record: dict[str, Any], name: str) -> str | None:
    return name if name in record else next((key for key in record if fold(key) == fold(name)), None)
