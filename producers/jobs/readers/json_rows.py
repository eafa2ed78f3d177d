"""JSON Lines, and a file that is one JSON array, whose elements are read as if they were lines."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any, Literal

import orjson

from busload.errors import JobError
from busload.producers.jobs.columns import Column
from busload.producers.jobs.formats import suffix_of
from busload.producers.jobs.readers.file import MAX_LINE_CHARS, InputFile, first_few
from busload.producers.jobs.readers.rows import InputOptions, InputRow, fold
from busload.producers.jobs.readers.selection import ParsedFile, Selection
from busload.producers.jobs.readers.text import parse_each
from busload.wire.text import mend_all

_SAMPLE_ROWS = 100
_LONG_NUMBER = re.compile(r"\d{19}")
_ARRAY_OF_ROWS = re.compile(r'\s*\[\s*(\{\s*["}]|"|null\b|\]\s*$)')
_OPENS_JSON = re.compile(r'\s*(\{\s*"|\[ *\n)')
_UNFINISHED_LINE = re.compile(r"[\[{,] *\n")
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"\s*(?:,|(?=\]))")
# Its numbers stay as they were typed: 1.10 would come back as another, and `int` refuses a long one.
_AS_TYPED = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)

Lines = Callable[[], Iterator[tuple[int, str]]]  # gives each row's line number and JSON, from the first


def read_json(file: InputFile, options: InputOptions) -> ParsedFile:
    if (shape := _shape(file)) == "spread":
        raise JobError(
            "it is neither JSON Lines nor just a JSON array of rows; remove what is around the array, "
            "or put each row on a line of its own, as `jq -c .` or `jq -c '.rows[]'` does"
        )
    if shape != "array" or (options.takes_values and _is_one_list(file)):
        return _read(file.filled_lines, options)
    length = max((number for number, _ in _elements(file)), default=0)  # so no damage is met later
    parsed = _read(partial(_elements, file), options)
    return replace(parsed, length=length, layout=parsed.layout | {"array": True})


def looks_like_json(file: InputFile) -> bool:
    """JSON that is not rows counts too, so that it is refused, and its lines are not taken for texts."""
    shape = _shape(file)
    return bool(_OPENS_JSON.match(next(file.pieces())) if shape == "spread" else shape)


def _shape(file: InputFile) -> Literal["array", "objects", "spread"] | None:
    """One array of rows, an object on most lines, or values that are spread over several lines."""
    head, values = next(file.pieces(), ""), _sample(file.filled_lines)
    # If more follows a line that is whole JSON, that line is only a row.
    is_one_value = suffix_of(file.name) == ".json" and head.lstrip().startswith("[")
    if (is_one_value or _ARRAY_OF_ROWS.match(head)) and (values[0] is None or len(values) == 1):
        return "array"
    if 2 * sum(isinstance(value, dict) for value in values) >= len(values) > 0:
        return "objects"
    return "spread" if values[:1] == [None] and _UNFINISHED_LINE.search(head) else None


def _is_one_list(file: InputFile) -> bool:
    """Whether it is JSON Lines whose only row is a list. A list of objects is still taken for rows."""
    value = _sample(file.filled_lines)[0]
    is_lines = suffix_of(file.name) in (".jsonl", ".ndjson")
    return is_lines and isinstance(value, list) and not any(isinstance(member, dict) for member in value)


def _sample(lines: Lines) -> list[Any]:
    return [_value(line) for line in first_few((line for _, line in lines()), _SAMPLE_ROWS)]


def _read(lines: Lines, options: InputOptions) -> ParsedFile:
    if not (sample := _sample(lines)):
        return ParsedFile()
    first = next((value for value in sample if value is not None), None)
    is_bare = not isinstance(first, dict | None) if options.takes_values else isinstance(sample[0], str)
    if is_bare and not options.needs_columns:
        bare_row = _value_row if options.takes_values else _string_row
        options = replace(options, whole_row=False)  # such a row is whole already
        parse = partial(bare_row, Selection(["text"], {}, options))
        return ParsedFile(lambda: parse_each(lines(), parse), kept=[Column("text")] if options.keep else [])
    records = [value for value in sample if isinstance(value, dict)]
    if not any(records):
        raise JobError("it has no JSON objects, one on each line or in an array with nothing around it")
    # Some writers leave nulls out, so a column that was asked for may first appear far down.
    unseen = set(map(fold, (*options.text_columns, *options.keep)))
    unseen -= {fold(key) for record in records for key in record}
    for _, line in lines() if unseen else ():
        if isinstance(record := _value(line), dict) and not unseen.isdisjoint(map(fold, record)):
            records.append(record)
            if not (unseen := unseen.difference(map(fold, record))):
                break
    samples: dict[str, list[Any]] = {}
    spellings: dict[str, str] = {}
    for record in records:
        for key, value in record.items():
            # Rows may differ in a key's letter case; two such keys in one row are two columns.
            first = spellings.setdefault(fold(key), key)
            samples.setdefault(key if first in record else first, []).append(value)
    selection = Selection(list(samples), samples, options)
    return selection.parsed_file(lambda: parse_each(lines(), partial(_object_row, selection)))


def _string_row(selection: Selection, number: int, line: str) -> InputRow:
    if isinstance(text := _value(line), str):
        return selection.row(number, None, {"text": text}, line)
    return InputRow.bad(number, None, line, "it is not a JSON string, as the first row is")


def _value_row(selection: Selection, number: int, line: str) -> InputRow:
    try:
        return selection.row(number, None, {"text": _parse(line, keep_digits=True)}, line)
    except ValueError as error:
        return _not_json(number, line, error)


def _not_json(number: int, line: str, error: ValueError) -> InputRow:
    return InputRow.bad(number, None, line, f"it is not JSON: {getattr(error, 'msg', error)}")


def _object_row(selection: Selection, number: int, line: str) -> InputRow:
    options = selection.options
    try:
        record = _parse(line, keep_digits=bool(selection.kept or options.template or options.takes_values))
    except ValueError as error:
        return _not_json(number, line, error)
    if not isinstance(record, dict):
        return InputRow.bad(number, None, line, "it is not a JSON object")
    row_id = None
    if (id_column := selection.id_column) is not None:
        row_id = record.get(key := _key(record, id_column))
        if isinstance(row_id, float | Decimal) or (type(row_id) is int and abs(row_id) >= 2**63):
            row_id = _AS_TYPED.decode(line).get(key)
        if type(row_id) not in (str, int):
            reason = f"its {id_column!r} is missing, or not a string or a number"
            return InputRow.bad(number, None, line, reason)
    wanted = selection.kept.values() if options.whole_row else selection.columns
    cells = {name: record[key] for name in wanted if (key := _key(record, name)) is not None}
    return selection.row(number, row_id, record | cells if options.whole_row else cells, line)


def _key(record: dict[str, Any], name: str) -> str | None:
    return name if name in record else next((key for key in record if fold(key) == fold(name)), None)


def _parse(line: str, *, keep_digits: bool = False) -> Any:
    """orjson is fast, but rounds integers past 64 bits, and reads neither NaN nor half a surrogate pair."""
    try:
        if not (keep_digits and _LONG_NUMBER.search(line)):
            return orjson.loads(line)
    except orjson.JSONDecodeError:
        pass
    try:
        return mend_all(json.loads(line, strict=False, parse_int=_whole_number))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _whole_number(digits: str) -> int | Decimal:
    return int(digits) if len(digits) <= 20 and abs(int(digits)) < 2**63 else Decimal(digits)


def _value(line: str) -> Any:
    try:
        return _parse(line)
    except ValueError:
        return None


def _elements(file: InputFile) -> Iterator[tuple[int, str]]:
    """Each element's number and JSON. Raises `JobError` at damage, past which no element can be told apart.

    The number is that of its line, or one more than the last if they share a line.
    """
    pieces = file.pieces()
    text, at = "", 0  # `text` is read as far as `at`, which is on `line`
    line, number = 1, 0
    brackets = "[]"  # those still to come
    while True:
        start = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if brackets and text.startswith(brackets[0], at):
            brackets, at = brackets[1:], at + 1
        elif brackets == "]" and (separator := _separator_after_element(text, at)):
            number = max(line, number + 1)
            yield number, text[at : separator.start()]
            line, at = line + text.count("\n", at, separator.end()), separator.end()
        elif len(text) - at < MAX_LINE_CHARS and (piece := next(pieces, "")):
            text, at = text[at:] + piece, 0
        elif brackets or at < len(text):
            raise JobError(
                f"its JSON array is damaged or cut short from line {line:,}, or has a row there of "
                f"{MAX_LINE_CHARS:,} characters or more; mend it"
            )
        else:
            return


def _separator_after_element(text: str, start: int) -> re.Match[str] | None:
    """None if `text` has no whole element at `start`."""
    try:
        return _SEPARATOR.match(text, _AS_TYPED.raw_decode(text, start)[1])
    except (ValueError, RecursionError):
        return None
