"""`--chunk-tokens`: each row of the input becomes a row for each of its chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from busload.batching.chunking import Splitter
from busload.errors import JobError
from busload.producers.jobs.columns import Column, to_json
from busload.producers.jobs.journal import ChunkPlace
from busload.producers.jobs.options import JobSpec
from busload.producers.jobs.readers.inputs import Input
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.tokenizer import ServedTokenizer
from busload.wire.models import ModelInfo


def chunk_columns(input: Input) -> list[Column]:
    """The columns that chunks carry to the output. The text's own, if it is kept, holds the chunk's text."""
    kept = [Column(column.name, str) if column.name == input.kept_text else column for column in input.kept]
    return [*kept, Column("chunk", int), Column("start", int), Column("end", int)]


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
    """Splits rows for one model. `place` is that of the latest chunk that it gave."""

    def __init__(
        self, spec: JobSpec, model: ModelInfo, tokenizer: ServedTokenizer, by_headings: bool
    ) -> None:
        tokens, overlap = spec.chunk_tokens or 0, spec.chunk_overlap or 0
        if tokens > (model.max_tokens or tokens):
            raise JobError(f"--chunk-tokens: {model.name!r} takes at most {model.max_tokens}")
        counter = ModelCounter(tokenizer, tokenizer.prompt(spec.work.options.get("prompt_name")))
        self._splitter = Splitter(counter, tokens, overlap, by_headings=by_headings)
        if tokens <= (added := self._splitter.added) + overlap:
            why = f"{model.name!r} adds {added} tokens to each chunk and the overlap is {overlap}"
            raise JobError(f"--chunk-tokens must be over {added + overlap}, since {why}")
        self.place = ChunkPlace()

    def split(self, rows: Iterator[InputRow], rows_before: int, kept_text: str | None) -> Iterator[InputRow]:
        """The chunks of the rows that are left, with each bad row as it is."""
        for index, row in enumerate(rows, rows_before):
            for count, chunk in enumerate([row] if row.error else self._chunks(row, kept_text), 1):
                self.place = ChunkPlace(index, count, 0 if row.error else chunk.kept["end"])
                yield chunk

    def _chunks(self, row: InputRow, kept_text: str | None) -> Iterator[InputRow]:
        kept_size = len(to_json([cell for name, cell in row.kept.items() if name != kept_text]))
        line, start, text = row.line, 0, ""
        for number, chunk in enumerate(self._splitter.split(chain([row.text], row.rest or ()))):
            if row.rest:  # it is a file of its own, whose lines are the text's
                line += text.count("\n", 0, chunk.start - start)
            start, end, text = chunk
            cells = row.kept | {"chunk": number, "start": start, "end": end}
            if kept_text:
                cells[kept_text] = text
            yield replace(row, line=line, text=text, rest=None, kept=cells, kept_size=kept_size)
