"""A vector for each row."""

from typing import ClassVar

from busload.errors import JobError
from busload.producers.jobs.columns import EMBEDDING, TRUNCATED
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.sender import BulkSender
from busload.producers.jobs.work.base import SAMPLE, Work
from busload.producers.jobs.writers.base import OutputRow
from busload.wire import fast_base64
from busload.wire.models import ModelInfo
from busload.wire.results import Json


class EmbedWork(Work):
    kind = "embed"
    gives_vectors = True
    defaults: ClassVar = {"encoding_format": "base64"}
    columns = (EMBEDDING, TRUNCATED)

    async def begin(self, sender: BulkSender, model: ModelInfo) -> None:
        await super().begin(sender, model)
        self.width = self.options.get("dimensions", model.dimensions)
        if self.width is None:
            self.width = len((await self.ask_one(self._fields([SAMPLE]))).vector)
        elif self.width > (model.dimensions or self.width):
            raise JobError(f"--dimensions: {model.name!r} has only {model.dimensions}")

    def _read(self, row: InputRow, item: Json) -> OutputRow:
        """The item is as it was stored, since its vector goes to a file as bytes."""
        vector = fast_base64.decode(item["embedding"])
        if (width := len(vector) // 4) != self.width:
            raise JobError(f"the model gave {width} dimensions where {self.width} were expected")
        return OutputRow(row, vector, item["truncated"])
