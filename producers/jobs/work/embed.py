"""A vector for each row."""

from typing import ClassVar

from busload.errors import JobError
from busload.producers.jobs.columns import EMBEDDING, TRUNCATED
from busload.producers.jobs.formats import VECTOR_WRITERS
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.sender import BulkSender
from busload.producers.jobs.work.base import Work
from busload.producers.jobs.writers.base import OutputRow
from busload.wire import fast_base64
from busload.wire.models import ModelInfo
from busload.wire.results import Json


class EmbedWork(Work):
    kind = "embed"
    gives_vectors = True
    writers = VECTOR_WRITERS
    reads_as_stored = True  # since a vector goes to its file as bytes
    defaults: ClassVar = {"encoding_format": "base64"}
    columns = (EMBEDDING, TRUNCATED)

    async def begin(self, sender: BulkSender, model: ModelInfo) -> None:
        await super().begin(sender, model)
        self.width = self.options.get("dimensions", model.dimensions)
        if self.width is None:
            self.width = len((await self.ask_one(self._fields([self.sample]))).vector)
        elif self.width > (model.dimensions or self.width):
            raise JobError(f"--dimensions: {model.name!r} has only {model.dimensions}")
        self.result_bytes = 6 * self.width

    def _read(self, row: InputRow, item: Json) -> OutputRow:
        vector = fast_base64.decode(item["embedding"])
        if (width := len(vector) // 4) != self.width:
            raise JobError(f"the model gave {width} dimensions where {self.width} were expected")
        return OutputRow(row, vector, item["truncated"])
