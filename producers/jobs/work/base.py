"""What every kind of job does with its rows: one request for them, and one for each if that fails."""

import asyncio
from collections.abc import Sequence
from typing import Any, ClassVar

from busload.errors import InvalidRequest, ItemError, JobError, RequestFailed
from busload.producers.jobs.columns import Column
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.sender import BulkSender
from busload.producers.jobs.writers.base import OutputRow
from busload.wire.bodies import Body
from busload.wire.models import ModelInfo

SAMPLE = InputRow(0, None, "a text")  # for checking a job's options before its first row


class Work:
    """`options` are fields of the request's body. They are checked at once, and stored with the output."""

    kind: ClassVar[str]
    gives_vectors: ClassVar[bool] = False
    takes_chats: ClassVar[bool] = False
    max_rows_in_request: ClassVar[int]
    columns: Sequence[Column]  # those of the output that the model fills

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = {name: value for name, value in options.items() if value is not None}
        self.width: int | None = None  # of a vector
        self._fingerprint: str | None = None
        self._body([SAMPLE])

    def can_reuse(self, earlier: dict[str, Any]) -> bool:
        """Whether a whole answer that was made with the `earlier` options would be the same with these."""
        return earlier | {"truncate": None} == self.options | {"truncate": None}

    def can_reuse_truncated(self, earlier: dict[str, Any]) -> bool:
        """Whether that also holds for an answer that was cut, or may have been."""
        return bool(self.options.get("truncate"))

    async def begin(self, sender: BulkSender, model: ModelInfo) -> None:
        self._sender, self._model, self._fingerprint = sender, model.name, model.fingerprint

    async def answer(self, rows: Sequence[InputRow]) -> list[OutputRow | ItemError]:
        try:
            result = await self._sender.result_of(self._body(rows), self._model, as_stored=self.gives_vectors)
        except (InvalidRequest, RequestFailed) as failure:
            if isinstance(failure, RequestFailed) and len(failure.items) == len(rows):
                return list(failure.items)
            if failure.param in self.options:
                raise JobError(f"the model refuses this job's {failure.param}: {failure.message}") from None
            if len(rows) == 1:
                return [ItemError(failure.message, code=failure.code)]
            return await self._one_by_one(rows)
        return [
            item if isinstance(item, ItemError) else self._read(row, item)
            for row, item in zip(rows, result.items, strict=True)
        ]

    async def _one_by_one(self, rows: Sequence[InputRow]) -> list[OutputRow | ItemError]:
        """Not by halves: if a row kills workers, every halving would cost three more."""
        alone = [asyncio.create_task(self.answer([row])) for row in rows]
        try:
            return [answers[0] for answers in await asyncio.gather(*alone)]
        finally:
            for task in alone:
                task.cancel()

    def _body(self, rows: Sequence[InputRow]) -> Body:
        raise NotImplementedError

    def _read(self, row: InputRow, item: Any) -> OutputRow | ItemError:
        """A vector comes as it was stored, since it goes to its file as bytes."""
        raise NotImplementedError
