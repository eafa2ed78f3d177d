"""A task's outputs as one NumPy array. They gather beside it, since a late one may widen the type of all."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from busload.errors import ItemError
from busload.producers.jobs.columns import Column, to_json
from busload.producers.jobs.formats import IDS
from busload.producers.jobs.writers.base import OUTPUT, OutputRow, Writer
from busload.wire.tagged import unpack

_OUTPUTS = "outputs.jsonl"
_ADVICE = "write .parquet or .jsonl, with --reuse so that no row runs again"


class ArraysWriter(Writer):
    files = (_OUTPUTS, IDS)
    keeps_failed_rows = True  # so that row N of the array is row N of the input
    own_columns = (Column("failed", bool),)
    _shape: tuple[int, ...] | None = None  # that of the first output

    def resume(self, folder: Path) -> None:
        self._shape = next((array.shape for array in _gathered(folder) if array is not None), None)

    def refusal(self, row: OutputRow) -> ItemError | None:
        if (array := _numbers(row.task_output)) is None:
            return ItemError(f".npy holds only numbers and arrays of them; {_ADVICE}", code="bad_output")
        if self._shape is None:
            self._shape = array.shape
        if array.shape != self._shape:
            fault = f"the output's shape is {array.shape}, and the first one's was {self._shape}"
            return ItemError(f"{fault}; {_ADVICE}", code="bad_output")
        return None

    def additions(self, rows: Sequence[OutputRow]) -> dict[str, bytes]:
        ids = (OutputRow(row.input, None if row.value is None else {}) for row in rows)
        return {
            _OUTPUTS: b"".join(to_json(row.task_output, line=True) for row in rows),
            IDS: b"".join(row.json_line() for row in ids),
        }

    def finish(self, folder: Path, row_count: int, meta: bytes) -> None:
        dtypes = {array.dtype for array in _gathered(folder) if array is not None}
        dtype = np.result_type(*dtypes or [np.float32])
        missing = np.full(self._shape or (), np.nan if dtype.kind in "fc" else 0, dtype)
        header = {"descr": dtype.str, "fortran_order": False, "shape": (row_count, *missing.shape)}
        with (folder / OUTPUT).open("wb") as output:
            np.lib.format.write_array_header_1_0(output, header)
            for array in _gathered(folder):
                output.write((missing if array is None else array).astype(dtype).tobytes())


def _gathered(folder: Path) -> Iterator[np.ndarray | None]:
    with (folder / _OUTPUTS).open("rb") as lines:
        yield from (_numbers(orjson.loads(line)) for line in lines)


def _numbers(output: Any) -> np.ndarray | None:
    with suppress(ValueError):  # its lists differ in length
        if (array := np.asarray(unpack(output))).dtype.kind in "biufc":
            return array
    return None
