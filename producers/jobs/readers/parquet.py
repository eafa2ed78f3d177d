"""Parquet, read a few rows at a time."""

from collections.abc import Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from busload.errors import JobError
from busload.producers.jobs.columns import ArrowCell, Column
from busload.producers.jobs.readers.file import InputFile
from busload.producers.jobs.readers.rows import InputOptions, InputRow, fold
from busload.producers.jobs.readers.selection import MESSAGES, ParsedFile, Selection

_READ_ROWS = 1024
_READ_BYTES = 8 * 2**20  # fewer rows are read at once if they are long documents
_DAMAGE = (pa.ArrowException, OSError, UnicodeDecodeError)
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
# A slice of one of these would carry its whole column's bytes.
_UNSHARED = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def read_parquet(file: InputFile, options: InputOptions) -> ParsedFile:
    parquet = open_parquet(file.stream())
    types = {field.name: field.type for field in parquet.schema_arrow}
    samples = {name: _samples(parquet, name, unshared(types[name]), options) for name in types}
    selection = Selection(parquet.schema_arrow.names, samples, options)
    if not (options.template or options.takes_values or samples[column := selection.text_columns[0]]):
        raise JobError(f"the column {column!r} holds {types[column]}; pass --column")
    parsed = selection.parsed_file(lambda: _rows(parquet, selection))
    parsed.kept = [Column(name, arrow_type=types[column]) for name, column in selection.kept.items()]
    parsed.length = parquet.metadata.num_rows
    return parsed


def open_parquet(file: Any) -> Any:
    try:
        return pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except _DAMAGE as error:
        raise JobError(f"it is not a whole Parquet file: {error}") from None


def record_batches(file: Any, columns: list[str]) -> Iterator[Any]:
    try:
        # A row group at a time: a reader of the whole file keeps what it has read.
        for group in range(file.num_row_groups):
            facts = file.metadata.row_group(group)
            rows = min(_READ_ROWS, 1 + _READ_BYTES * facts.num_rows // max(1, facts.total_byte_size))
            yield from file.iter_batches(max(1, rows), [group], columns, use_threads=False)
    except _DAMAGE as error:
        raise JobError(f"the Parquet file is damaged: {error}") from None


def unshared(arrow_type: Any) -> Any:
    """The type in which a column's cells travel, each with only its own bytes."""
    values = arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type
    return next((own for shared, own in _UNSHARED.items() if values == shared), values)


def _samples(file: Any, name: str, arrow_type: Any, options: InputOptions) -> list[Any]:
    """Stand-ins for a column's values, by its type: a text, a chat, or nothing that could be either."""
    is_list = pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type)
    if options.takes_chats and is_list and pa.types.is_struct(arrow_type.value_type):
        return [[{}]]
    if arrow_type not in _TEXT_TYPES:
        return []
    first = next(record_batches(file, [name]), None) if fold(name) == MESSAGES else None
    return ["", *(text.decode(errors="replace") for text in (_texts(first.column(0)) if first else ()))]


def _texts(array: Any) -> list[bytes]:
    """As bytes, so that one row of bad UTF-8 does not fail its whole batch."""
    return [raw or b"" for raw in array.cast(pa.large_binary()).to_pylist()]


def _rows(file: Any, selection: Selection) -> Iterator[InputRow]:
    id_column = selection.id_column
    names = [name for name in selection.columns if name in file.schema_arrow.names]
    keeps_types = selection.options.takes_values and not selection.options.template
    text_columns = [] if keeps_types else selection.text_columns
    lines = count(1)
    for batch in record_batches(file, list({*names, id_column or names[0]})):
        arrays = {name: batch.column(name).cast(unshared(batch.column(name).type)) for name in names}
        # Older writers store text as plain bytes, so bytes that go into the prompt are read as text.
        texts = {n: _texts(arrays[n]) for n in text_columns if arrays[n].type in _TEXT_TYPES}
        arrays = {n: array for n, array in arrays.items() if n not in texts or n in selection.kept.values()}
        for index, id_cell in enumerate(batch.column(id_column) if id_column else [None] * len(batch)):
            line, row_id = next(lines), None
            raw = " ".join(column[index].decode(errors="replace") for column in texts.values())
            try:
                row_id = None if id_cell is None else _id(id_cell)
                yield selection.row(line, row_id, _cells(texts, arrays, index), raw)
            except UnicodeDecodeError:
                yield InputRow.bad(line, row_id, raw, "it is not UTF-8", "bad_encoding")
            except (ValueError, OverflowError, pa.ArrowException) as error:
                yield InputRow.bad(line, row_id, raw, f"one of its cells cannot be read: {error}")


def _cells(texts: dict[str, list[bytes]], arrays: dict[str, Any], index: int) -> dict[str, Any]:
    cells: dict[str, Any] = {name: column[index].decode() for name, column in texts.items()}
    for name, array in arrays.items():
        is_text = name in texts and array[index].is_valid
        cells[name] = ArrowCell(cells[name] if is_text else _value(array[index]), array, index)
    return cells


def _value(scalar: Any) -> Any:
    try:
        value = scalar.as_py()
    except (ValueError, OverflowError):
        # Python's own times have no nanoseconds, and no year past 9999.
        if pa.types.is_temporal(scalar.type):
            return scalar.cast(pa.string()).as_py()
        if isinstance(scalar, pa.StructScalar):
            return {name: _value(field) for name, field in scalar.items()}
        if isinstance(scalar, pa.ListScalar):
            return [_value(item) for item in scalar.values]
        raise
    if value is not None and scalar.type == pa.float32():
        return float(str(np.float32(value)))  # 0.1, and not 0.10000000149
    return _as_json(value)


def _as_json(value: Any) -> Any:
    match value:
        case None | str() | bytes() | int() | float() | Decimal():
            return value
        case list() | tuple():
            return [_as_json(item) for item in value]
        case dict():
            return {name: _as_json(field) for name, field in value.items()}
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
    return str(value)


def _id(scalar: Any) -> str | int:
    try:
        value = scalar.as_py()
    except UnicodeDecodeError:
        raise ValueError("its id is not UTF-8") from None
    if type(value) is int and abs(value) < 2**63:
        return value
    if isinstance(value, bytes):
        return value.decode() if value.isascii() and value.decode().isprintable() else value.hex()
    return "" if value is None else str(value)
