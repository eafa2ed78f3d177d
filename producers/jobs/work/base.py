"""What every kind of job does with its rows: one request for them, and one for each if that fails."""

import asyncio
from collections.abc import Sequence
from typing import Any, ClassVar

from busload.errors import InvalidRequest, ItemError, JobError, RequestFailed
from busload.kinds import KINDS
from busload.producers.jobs.columns import Column
from busload.producers.jobs.formats import ANSWER_WRITERS
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.sender import BulkSender
from busload.producers.jobs.writers.base import OutputRow
from busload.wire.models import ModelInfo


class Work:
    """`options` are fields of the request's body. They are checked at once, and stored with the output."""

    kind: ClassVar[str]
    gives_vectors: ClassVar[bool] = False
    writers: ClassVar[dict[str, str]] = ANSWER_WRITERS
    max_rows_in_segment: ClassVar[int] = 256
    reads_as_stored: ClassVar[bool] = False  # `_read` takes an item's JSON
    sample: ClassVar[InputRow] = InputRow(0, None, "a text")  # for checking options before the first row
    defaults: ClassVar[dict[str, Any]] = {}  # for the fields that `options` leaves out
    columns: Sequence[Column]  # those of the output that the model fills

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = {name: value for name, value in options.items() if value is not None}
        self.width: int | None = None  # of a vector
        self.result_bytes = 0  # the memory that a row's result is expected to take, if that matters
        KINDS[self.kind].body.parse(self._fields([self.sample]))

    def reusable(self, earlier: dict[str, Any]) -> set[bool | None]:
        """Which results of the `earlier` options would be the same with these, by their `truncated`."""
        changed = self._changed_since(earlier)
        if changed - {"truncate", "dimensions"}:  # the job compares the vectors' widths
            return set()
        if self.options.get("truncate"):
            return {False, None, True}
        return {False} if "truncate" in changed else {False, None}  # some backends never tell

    def _changed_since(self, earlier: dict[str, Any]) -> set[str]:
        return {name for name in earlier | self.options if earlier.get(name) != self.options.get(name)}

    async def begin(self, sender: BulkSender, model: ModelInfo) -> None:
        self._sender, self._model = sender, model

    async def ask_one(self, fields: dict[str, Any]) -> Any:
        """The result of a request of one item. Raises `InvalidRequest` or `RequestFailed`."""
        return (await self._ask(fields))._values()[0]

    async def _ask(self, fields: dict[str, Any], *, as_stored: bool = False) -> Any:
        body = KINDS[self.kind].body.parse(fields | {"fingerprint": self._model.fingerprint})
        snapshot = await self._sender.send(body, self._model.name)
        return KINDS[self.kind].decode(snapshot, as_stored=as_stored)

    async def answer(self, rows: Sequence[InputRow]) -> list[OutputRow | ItemError]:
        try:
            result = await self._ask(self._fields(rows), as_stored=self.reads_as_stored)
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

    def _fields(self, rows: Sequence[InputRow]) -> dict[str, Any]:
        return self.defaults | self.options | {"input": [row.text for row in rows]}

    def _read(self, row: InputRow, item: Any) -> OutputRow | ItemError:
        raise NotImplementedError
