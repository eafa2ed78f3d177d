"""Parquet. It cannot be appended to, so rows gather in files that can, until the job ends."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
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
    TRUNCATED,
    ArrowCell,
    Column,
    ColumnType,
    LongInt,
    to_text,
    widened,
)
from busload.producers.jobs.readers.parquet import open_parquet, record_batches, unshared
from busload.producers.jobs.writers.base import OUTPUT, OutputRow, Writer

_ROWS = "rows.jsonl"
_VECTORS = "vectors.f32"
_KEPT = "kept.arrows"  # cells from Parquet, which JSON would not give back exactly: a stream for each segment
_GROUP_BYTES = 32 * 2**20
_ROW_OVERHEAD_BYTES = 512
_LINE = orjson.OPT_APPEND_NEWLINE | orjson.OPT_PASSTHROUGH_DATACLASS
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), LongInt: pa.int64(), float: pa.float64(), bool: pa.bool_()}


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
        types = self._types(folder / _ROWS)
        fields = [(column.name, self._arrow_type(column, types[column.name])) for column in self.columns]
        schema = pa.schema(fields, {"busload": meta})
        categories = [field.name for field in schema if pa.types.is_dictionary(field.type)]
        room = np.empty(0, "<f4")  # for each group's vectors in turn, since fresh memory is slow to touch
        with (
            (folder / _ROWS).open("rb") as lines,
            (folder / _VECTORS).open("rb") as vectors,
            pa.OSFile(str(folder / _KEPT)) as kept,
            pq.ParquetWriter(folder / OUTPUT, schema, use_dictionary=categories or False) as output,
        ):
            for rows, batches in self._groups(lines, kept):
                arrays = []
                for column, field in zip(self.columns, schema, strict=True):
                    if column is EMBEDDING:
                        count = field.type.list_size * len(rows)
                        room = room if len(room) >= count else np.empty(count + count // 8, "<f4")
                        if vectors.readinto(room[:count].data) < 4 * count:
                            raise JobError(f"{vectors.name} has lost rows; pass --restart to begin again")
                        arrays.append(pa.FixedSizeListArray.from_arrays(room[:count], self.width))
                    elif column is TRUNCATED:
                        arrays.append(pa.array([row.get(column.name, False) for row in rows], field.type))
                    elif column.arrow_type is not None:
                        arrays.append(_restored([batch.column(column.name) for batch in batches], field.type))
                    else:
                        values = [_fitted(row.get(column.name), types[column.name]) for row in rows]
                        arrays.append(pa.array(values, field.type))
                output.write_table(pa.table(arrays, schema=schema))

    def _types(self, path: Path) -> dict[str, ColumnType]:
        """Each column's type. One that was not declared is known only once every row has been seen."""
        types = {column.name: column.type for column in self.columns}
        unknown = [c.name for c in self.columns if c.type is None and c.arrow_type is None]
        with path.open("rb") as lines:
            for row in map(orjson.loads, lines if unknown else ()):
                for name in unknown:
                    types[name] = widened(types[name], row.get(name))
        return types | {ID.name: types[ID.name] or int}

    def _arrow_type(self, column: Column, column_type: ColumnType) -> Any:
        if column is EMBEDDING:
            return pa.list_(pa.float32(), self.width)
        if column.arrow_type is None:
            return _arrow_type_of(column_type)
        if pa.types.is_dictionary(column.arrow_type):
            # The input's row groups may each have other categories, too many in all for a narrow index.
            return pa.dictionary(pa.int32(), column.arrow_type.value_type)
        return column.arrow_type

    def _groups(self, lines: IO[bytes], kept: Any) -> Iterator[tuple[list[Any], list[Any]]]:
        """Each row group's rows, and the batches of their exact cells. A group ends where a segment does."""
        rows: list[Any] = []
        batches = []
        size = exact_rows = 0
        for line in lines:
            if not exact_rows and kept.tell() < kept.size():
                start = kept.tell()
                (batch,) = pa.ipc.open_stream(kept)
                batches.append(batch)
                exact_rows = len(batch)
                size += kept.tell() - start + _ROW_OVERHEAD_BYTES * batch.num_columns
            rows.append(orjson.loads(line))
            exact_rows = max(0, exact_rows - 1)
            size += len(line) + 4 * (self.width or 0) + _ROW_OVERHEAD_BYTES
            if size >= _GROUP_BYTES and not exact_rows:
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
    return orjson.dumps(cells, lambda cell: to_text(cell) if isinstance(cell, Decimal) else cell.value, _LINE)


def _slice(cell: ArrowCell, column: Column) -> Any:
    if pa.types.is_null(cell.array.type):  # from a shard in which the column is empty
        return pa.nulls(1, unshared(column.arrow_type))
    return cell.array.slice(cell.index, 1)


def _stream_of(batch: Any) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return bytes(sink.getvalue())


def _restored(pieces: list[Any], arrow_type: Any) -> Any:
    array = pa.concat_arrays(pieces)
    return (array.dictionary_encode() if pa.types.is_dictionary(arrow_type) else array).cast(arrow_type)


def _arrow_type_of(column_type: ColumnType) -> Any:
    if isinstance(column_type, list):
        return pa.list_(_arrow_type_of(column_type[0]))
    if isinstance(column_type, dict):
        fields = {name: _arrow_type_of(field) for name, field in column_type.items()}
        return pa.struct(fields) if fields else pa.string()  # Parquet has no empty record
    return _ARROW_TYPES.get(column_type, pa.string())


def _fitted(value: Any, column_type: ColumnType) -> Any:
    """A value as its column holds it. What has no type of Parquet's is text."""
    if value is None or column_type in (str, int, LongInt, bool):
        return value
    if column_type is float:
        return float(value)
    if isinstance(column_type, list):
        return [_fitted(item, column_type[0]) for item in value]
    if isinstance(column_type, dict) and column_type:
        return {name: _fitted(value.get(name), field) for name, field in column_type.items()}
    return to_text(value)
