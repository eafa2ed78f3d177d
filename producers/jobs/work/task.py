"""A batched task's output for each row."""

from collections.abc import Sequence
from typing import Any, ClassVar

import orjson

from busload.errors import ItemError
from busload.producers.jobs.columns import TASK_OUTPUT, tagged
from busload.producers.jobs.formats import TASK_WRITERS
from busload.producers.jobs.journal import MAX_BYTES_IN_FLIGHT
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.sender import BulkSender
from busload.producers.jobs.work.base import Work
from busload.producers.jobs.writers.base import OutputRow
from busload.wire.models import ModelInfo
from busload.wire.results import Json


class TaskWork(Work):
    """Inputs and outputs stay tagged JSON here. Only a writer turns the tags into bytes and arrays."""

    kind = "task"
    writers = TASK_WRITERS
    max_rows_in_segment = 32
    defaults: ClassVar = {"encoding_format": "base64"}
    columns = (TASK_OUTPUT,)
    sample = InputRow(0, None, "null")
    reads_as_stored = True

    async def begin(self, sender: BulkSender, model: ModelInfo) -> None:
        """Outputs may have any size, so until some have come, only two batches are asked for."""
        await super().begin(sender, model)
        self.result_bytes = MAX_BYTES_IN_FLIGHT // (2 * (model.max_batch_size or 1))

    async def answer(self, rows: Sequence[InputRow]) -> list[OutputRow | ItemError]:
        """A request holds one input."""
        return await (super().answer(rows) if len(rows) == 1 else self._one_by_one(rows))

    def _fields(self, rows: Sequence[InputRow]) -> dict[str, Any]:
        (row,) = rows
        return self.defaults | {"input": orjson.loads(row.text)}

    def _read(self, row: InputRow, item: Json) -> OutputRow | ItemError:
        cells = {TASK_OUTPUT.name: item["output"] if "tagged" in item else tagged(item["output"])}
        try:
            size = len(orjson.dumps([cells]))  # as deep as it will stand in any of the job's files
        except TypeError:
            return ItemError("the task's output is nested too deeply", code="bad_output")
        self.result_bytes += (2 * size - self.result_bytes) // 8  # a moving average
        return OutputRow(row, cells)
