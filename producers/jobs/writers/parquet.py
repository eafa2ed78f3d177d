"""Parquet. It cannot be appended to, so rows gather in files that can, until the job ends."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from busload.errors import JobError
from busload.producers.jobs.columns import (
    EMBEDDING,
    ID,
    NUMPY_TYPES,
    TASK_OUTPUT,
    TRUNCATED,
    Column,
    LongInt,
    plain,
    tagged,
    to_json,
    to_text,
    widened,
)
from busload.producers.jobs.readers.parquet import open_parquet, record_batches, unshared
from busload.producers.jobs.writers.base import OUTPUT, OutputRow, Writer
from busload.wire.tagged import unpack

_ROWS = "rows.jsonl"
_VECTORS = "vectors.f32"
_KEPT = "kept.arrows"  # cells from Parquet, which JSON would not give back exactly: a stream for each segment
_GROUP_BYTES = 32 * 2**20
_ROW_OVERHEAD_BYTES = 512
_LINE = orjson.OPT_APPEND_NEWLINE | orjson.OPT_PASSTHROUGH_DATACLASS
_ARROW_TYPES = {
    str: pa.string(),
    bytes: pa.binary(),
    bool: pa.bool_(),
    int: pa.int64(),
    LongInt: pa.int64(),
    float: pa.float64(),
    **{number: pa.from_numpy_dtype(number) for number in NUMPY_TYPES},
}


class ParquetWriter(Writer):
    files = (_ROWS, _VECTORS, _KEPT)

    def additions(self, rows: Sequence[OutputRow]) -> dict[str, bytes]:
        cells = [row.cells() for row in rows]
        exact = {
            column.name: pa.concat_arrays([_slice(row.pop(column.name), column) for row in cells])
            for column in self.columns
            if column.arrow_type is not None and rows
        }
        return {
            _ROWS: b"".join(map(_json_line, cells)),
            _VECTORS: b"".join(row.value for row in rows if isinstance(row.value, bytes)),
            _KEPT: _stream_of(pa.record_batch(exact)) if exact else b"",
        }

    def finish(self, folder: Path, row_count: int, meta: bytes) -> None:
        columns = self._with_types(folder / _ROWS)
        schema = pa.schema([(column.name, self._arrow_type(column)) for column in columns], {"busload": meta})
        categories = [field.name for field in schema if pa.types.is_dictionary(field.type)]
        with (
            (folder / _ROWS).open("rb") as lines,
            pa.OSFile(str(folder / _VECTORS)) as vectors,
            pa.OSFile(str(folder / _KEPT)) as kept,
            pq.ParquetWriter(folder / OUTPUT, schema, use_dictionary=categories or False) as output,
        ):
            for rows, batches in self._groups(lines, kept):
                size = 4 * (self.width or 0) * len(rows)
                if len(floats := vectors.read_buffer(size)) < size:
                    raise JobError(f"{folder / _VECTORS} has lost rows; pass --restart to begin again")
                arrays = [self._array(column, rows, batches, floats) for column in columns]
                output.write_table(pa.table(arrays, schema=schema))

    def _with_types(self, path: Path) -> list[Column]:
        """A type that was not declared is known only once every row has been seen."""
        types = {c.name: None for c in self.columns if c.type is None and c.arrow_type is None}
        with path.open("rb") as lines:
            for row in map(self._row, lines if types else ()):
                for name, known in types.items():
                    types[name] = widened(known, row.get(name))
        found = {ID.name: int} | {name: known for name, known in types.items() if known is not None}
        return [replace(c, type=found[c.name]) if c.name in found else c for c in self.columns]

    @cached_property
    def _task_column(self) -> str | None:
        return next((column.name for column in self.columns if column is TASK_OUTPUT), None)

    def _row(self, line: bytes) -> dict[str, Any]:
        cells: dict[str, Any] = orjson.loads(line)
        if name := self._task_column:
            cells[name] = unpack(cells[name])
        return cells

    def _arrow_type(self, column: Column) -> Any:
        if column is EMBEDDING:
            return pa.list_(pa.float32(), self.width)
        if column.arrow_type is None:
            return _arrow_type_of(column.type)
        if pa.types.is_dictionary(column.arrow_type):
            # The input's row groups may each have other categories, too many in all for a narrow index.
            return pa.dictionary(pa.int32(), column.arrow_type.value_type)
        return column.arrow_type

    def _array(self, column: Column, rows: list[Any], batches: list[Any], floats: Any) -> Any:
        if column is EMBEDDING:
            return pa.FixedSizeListArray.from_arrays(np.frombuffer(floats, "<f4"), self.width)
        arrow_type = self._arrow_type(column)
        if column.arrow_type is None:
            missing = False if column is TRUNCATED else None
            as_text = _exact_text if column.name == self._task_column else to_text
            cells = [_fitted(row.get(column.name, missing), column.type, as_text) for row in rows]
            return pa.array(cells, arrow_type)
        array = pa.concat_arrays([batch.column(column.name) for batch in batches])
        return (array.dictionary_encode() if pa.types.is_dictionary(arrow_type) else array).cast(arrow_type)

    def _groups(self, lines: IO[bytes], kept: Any) -> Iterator[tuple[list[Any], list[Any]]]:
        """Each row group's rows, and the batches of their exact cells. A group ends where a segment does."""
        rows: list[Any] = []
        batches, size = [], 0
        row_bytes = 4 * (self.width or 0) + _ROW_OVERHEAD_BYTES
        for line in lines:
            segment = [line]
            if (start := kept.tell()) < kept.size():
                (batch,) = pa.ipc.open_stream(kept)
                batches.append(batch)
                segment += islice(lines, len(batch) - 1)
                size += kept.tell() - start + _ROW_OVERHEAD_BYTES * batch.num_columns
            rows += map(self._row, segment)
            size += sum(map(len, segment)) + row_bytes * len(segment)
            if size >= _GROUP_BYTES:
                yield rows, batches
                rows, batches, size = [], [], 0
        if rows:
            yield rows, batches

    @staticmethod
    def read_vectors(path: Path) -> Iterator[bytes]:
        for batch in record_batches(open_parquet(path), ["embedding"]):
            vectors = batch.column(0).flatten().to_numpy(zero_copy_only=False).astype("<f4", copy=False)
            yield from (vector.tobytes() for vector in vectors.reshape(len(batch), -1))


def _json_line(cells: dict[str, Any]) -> bytes:
    """A `Decimal` goes as a string, since no number of JSON's would come back with all its digits."""
    return orjson.dumps(
        cells, lambda cell: to_text(cell) if isinstance(cell, Decimal | bytes) else plain(cell), _LINE
    )


def _slice(cell: Any, column: Column) -> Any:
    if pa.types.is_null(cell.array.type):  # from a shard in which the column is empty
        return pa.nulls(1, unshared(column.arrow_type))
    return cell.array.slice(cell.index, 1)


def _stream_of(batch: Any) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return bytes(sink.getvalue())


def _arrow_type_of(column_type: Any) -> Any:
    if isinstance(column_type, list):
        return pa.list_(_arrow_type_of(column_type[0]))
    if isinstance(column_type, dict):
        fields = {name: _arrow_type_of(field) for name, field in column_type.items()}
        return pa.struct(fields) if fields else pa.string()  # Parquet has no empty record
    return _ARROW_TYPES.get(column_type, pa.string())


def _fitted(value: Any, column_type: Any, as_text: Callable[[Any], str]) -> Any:
    """A value as its column holds it. What has no type of Parquet's is text."""
    if value is None:
        return None
    if column_type in (object, {}):
        return as_text(value)
    if isinstance(value, np.ndarray):
        if column_type == [value.dtype.type]:
            return np.asarray(value, value.dtype.type)  # in this machine's byte order
        value = list(value) if value.ndim > 1 else value.tolist()
    if isinstance(column_type, list):
        return [_fitted(item, column_type[0], as_text) for item in value]
    if isinstance(column_type, dict):
        return {name: _fitted(value.get(name), field, as_text) for name, field in column_type.items()}
    return float(value) if column_type is float else value


def _exact_text(value: Any) -> str:
    """A string is JSON too, so that "5" is not taken for 5."""
    return to_json(tagged(value)).decode()
