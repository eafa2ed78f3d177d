"""A vector for each row."""

from collections.abc import Sequence
from typing import Any

from busload.errors import JobError
from busload.kinds.embed import EmbedBody
from busload.producers.jobs.columns import EMBEDDING, TRUNCATED
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.sender import BulkSender
from busload.producers.jobs.work.base import SAMPLE, Work
from busload.producers.jobs.writers.base import OutputRow
from busload.wire import fast_base64
from busload.wire.bodies import Body
from busload.wire.models import ModelInfo
from busload.wire.results import Json


class EmbedWork(Work):
    kind = "embed"
    gives_vectors = True
    max_rows_in_request = 256
    columns = (EMBEDDING, TRUNCATED)

    def can_reuse(self, earlier: dict[str, Any]) -> bool:
        return earlier.get("prompt_name") == self.options.get("prompt_name")

    async def begin(self, sender: BulkSender, model: ModelInfo) -> None:
        await super().begin(sender, model)
        self.width = self.options.get("dimensions", model.dimensions)
        if self.width is None:
            result = await sender.result_of(self._body([SAMPLE]), model.name)
            self.width = len(result._values()[0].vector)
        elif self.width > (model.dimensions or self.width):
            raise JobError(f"--dimensions: {model.name!r} has only {model.dimensions}")

    def _body(self, rows: Sequence[InputRow]) -> Body:
        texts = [row.text for row in rows]
        fields = {"input": texts, "encoding_format": "base64", "fingerprint": self._fingerprint}
        return EmbedBody.parse(self.options | fields)

    def _read(self, row: InputRow, item: Json) -> OutputRow:
        vector = fast_base64.decode(item["embedding"])
        if (width := len(vector) // 4) != self.width:
            raise JobError(f"the model gave {width} dimensions where {self.width} were expected")
        return OutputRow(row, vector, item["truncated"])
