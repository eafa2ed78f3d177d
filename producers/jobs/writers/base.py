"""What every output format does, the rows that it is given, and the plainest format, JSON Lines."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import orjson

from busload.errors import ItemError
from busload.producers.jobs.columns import EMBEDDING, TASK_OUTPUT, TRUNCATED, Column, readable, to_json
from busload.producers.jobs.readers.rows import InputRow

OUTPUT = "output"  # in the job's folder, until it is moved into place


@dataclass(slots=True)
class OutputRow:
    input: InputRow
    # A vector in little-endian float32, or the answer's cells by column; None if the row failed.
    value: bytes | dict[str, Any] | None
    truncated: bool | None = False  # None if a remote model may have cut the text

    @property
    def task_output(self) -> Any:
        """As tagged JSON."""
        return self.value[TASK_OUTPUT.name] if isinstance(self.value, dict) else None

    def cells(self) -> dict[str, Any]:
        """All but the vector, by column. `truncated` is left out if it is false."""
        cells = {"id": self.input.id, **self.input.kept}
        if isinstance(self.value, dict):
            cells |= self.value
        return cells if self.truncated is False else cells | {TRUNCATED.name: self.truncated}

    def json_line(self, *, with_vector: bool = False) -> bytes:
        cells = self.cells()
        if self.value is None:
            cells["failed"] = True
        elif with_vector and isinstance(self.value, bytes):
            cells[EMBEDDING.name] = np.frombuffer(self.value, "<f4")
        return to_json(cells, line=True)


@dataclass
class Writer(ABC):
    """An output format: what rows add to the journal's `files`, and how those become the output."""

    columns: list[Column]
    width: int | None  # the length of a vector, or None if the rows hold none
    files: ClassVar[tuple[str, ...]] = (OUTPUT,)
    keeps_failed_rows: ClassVar[bool] = False
    own_columns: ClassVar[tuple[Column, ...]] = ()  # which the format adds

    def opening(self) -> dict[str, bytes]:
        return {}

    def resume(self, folder: Path) -> None:  # noqa: B027
        """Learn from the `files` in `folder` what earlier runs have settled."""

    def refusal(self, row: OutputRow) -> ItemError | None:
        """Why the output cannot hold this row, if it cannot."""
        return None

    @abstractmethod
    def additions(self, rows: Sequence[OutputRow]) -> dict[str, bytes]: ...

    def finish(self, folder: Path, row_count: int, meta: bytes) -> None:  # noqa: B027
        """Make the file `OUTPUT` in `folder` whole. Doing it twice does no harm."""

    @staticmethod
    def read_vectors(path: Path) -> Iterator[bytes]:
        """The vectors of a finished output, in order, for `--reuse`, if the format can hold them."""
        raise NotImplementedError

    def _readable(self, rows: Sequence[OutputRow]) -> Sequence[OutputRow]:
        """For a format of text, in which a task's arrays are lists and its bytes are base64."""
        if not any(column is TASK_OUTPUT for column in self.columns):
            return rows
        return [OutputRow(row.input, {TASK_OUTPUT.name: readable(row.task_output)}) for row in rows]


class JsonlWriter(Writer):
    def additions(self, rows: Sequence[OutputRow]) -> dict[str, bytes]:
        return {OUTPUT: b"".join(row.json_line(with_vector=True) for row in self._readable(rows))}

    @staticmethod
    def read_vectors(path: Path) -> Iterator[bytes]:
        with path.open("rb") as lines:
            for line in lines:
                yield np.array(orjson.loads(line)["embedding"], "<f4").tobytes()
