"""`--chunk-tokens`: each row of the input becomes a row for each of its chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

from busload.batching.chunking import Splitter
from busload.errors import JobError
from busload.producers.jobs.columns import Column, to_json
from busload.producers.jobs.journal import ChunkPlace
from busload.producers.jobs.readers.rows import InputRow, ParsedInput
from busload.producers.tokenizer import ServedTokenizer
from busload.wire.models import ModelInfo

_PLACE_COLUMNS = (Column("chunk", int), Column("start", int), Column("end", int))


@dataclass(frozen=True)
class ChunkSize:
    """In the model's tokens. `tokens` includes those that the model adds to a text."""

    tokens: int
    overlap: int

    @classmethod
    def of(cls, tokens: int | None, overlap: int | None) -> Self | None:
        """From a job's options; None if they ask for no chunks."""
        if tokens is None:
            if overlap:
                raise JobError("--chunk-overlap needs --chunk-tokens")
            return None
        if not (isinstance(tokens, int) and tokens > 0):
            raise JobError("--chunk-tokens must be a whole number, 1 or more")
        if not (overlap is None or (isinstance(overlap, int) and 0 <= overlap < tokens)):
            raise JobError("--chunk-overlap must be a whole number, from 0 to less than --chunk-tokens")
        return cls(tokens, overlap or 0)


def chunk_columns(parsed: ParsedInput) -> list[Column]:
    """The columns that chunks carry to the output. The text's own, if it is kept, holds the chunk's text."""
    kept = [Column(c.name, str) if c.name == parsed.kept_text else c for c in parsed.columns]
    return [*kept, *_PLACE_COLUMNS]


@dataclass(frozen=True)
class ModelCounter:
    """Counts as the model will, for a request with this prompt."""

    tokenizer: ServedTokenizer
    prompt: str

    def token_starts(self, text: str) -> Sequence[int]:
        return [start for start, _ in self.tokenizer.encode([text], add_special_tokens=False)[0].offsets]

    def count(self, text: str) -> int:
        return self.tokenizer.count([text], self.prompt)[0]


class Chunker:
    """Splits rows for one model. `place` is that of the latest row that it gave."""

    def __init__(
        self, size: ChunkSize, model: ModelInfo, counter: ModelCounter, *, by_headings: bool
    ) -> None:
        if size.tokens > (model.max_tokens or size.tokens):
            raise JobError(f"--chunk-tokens: {model.name!r} takes at most {model.max_tokens}")
        self._splitter = Splitter(counter, size.tokens, size.overlap, by_headings=by_headings)
        if self._splitter.room <= size.overlap:
            added = self._splitter.added
            raise JobError(
                f"--chunk-tokens must be over {added + size.overlap}, since {model.name!r} adds {added} "
                f"tokens to each chunk and the overlap is {size.overlap}"
            )
        self.place = ChunkPlace()

    def split(self, parsed: ParsedInput, rows_before: int) -> Iterator[InputRow]:
        """The chunks of the rows that are left, with each bad row as it is."""
        for index, row in enumerate(parsed.rows, rows_before):
            for count, chunk in enumerate([row] if row.error else self._chunks(row, parsed.kept_text), 1):
                self.place = ChunkPlace(index, count, 0 if row.error else chunk.kept["end"])
                yield chunk

    def _chunks(self, row: InputRow, kept_text: str | None) -> Iterator[InputRow]:
        kept = row.kept | ({kept_text: None} if kept_text else {})
        kept_size = len(to_json(kept))
        line, start, text = row.line, 0, ""
        for number, chunk in enumerate(self._splitter.split(chain([row.text], row.rest or ()))):
            if row.rest:  # it is a file of its own, whose lines are the text's
                line += text.count("\n", 0, chunk.start - start)
            start, end, text = chunk
            cells = (
                kept
                | ({kept_text: text} if kept_text else {})
                | {"chunk": number, "start": start, "end": end}
            )
            yield replace(row, line=line, text=text, rest=None, kept=cells, kept_size=kept_size)
