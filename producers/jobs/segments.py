"""A job's rows in segments, and what each adds to its files: results, fresh or reused, and errors."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import orjson

from busload.errors import ItemError
from busload.producers.jobs.chunks import Chunker
from busload.producers.jobs.columns import to_json
from busload.producers.jobs.formats import ERRORS
from busload.producers.jobs.journal import ChunkPlace, JournalEntry, Segment
from busload.producers.jobs.readers.inputs import Input
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.reuse import NO_VECTOR, EarlierOutput, reuse_file, reuse_record
from busload.producers.jobs.work.base import Work
from busload.producers.jobs.writers.base import OutputRow, Writer

log = logging.getLogger(__name__)

# A short input goes in small requests, so that it still spreads over every worker.
_MIN_REQUESTS = 256
_MIN_ROWS_IN_REQUEST = 8
_MAX_REQUEST_CHARS = 2**19
_MAX_RESULTS_BYTES = 8 * 2**20  # of one segment


@dataclass
class SegmentMaker:
    input: Input
    work: Work
    writer: Writer
    chunker: Chunker | None
    earlier: EarlierOutput | None
    _has_warned = False

    def segments(self, left: Iterator[InputRow], in_flight: int) -> Iterator[Segment]:
        spread = max(_MIN_ROWS_IN_REQUEST, self.input.length // _MIN_REQUESTS)
        most = min(spread, self.work.max_rows_in_segment, in_flight // 32)
        while True:
            rows = []
            chars = 0
            room = _MAX_RESULTS_BYTES // max(1, self.work.result_bytes)
            for row in islice(left, max(1, min(most, room))):
                rows.append(row)
                chars += len(row.text) + row.kept_size
                if chars >= _MAX_REQUEST_CHARS:
                    break
            if not rows:
                return
            size = 2 * chars + len(rows) * self.work.result_bytes
            line = self.input.lines_before + rows[-1].line
            place = self.chunker.place if self.chunker else None
            yield Segment(len(rows), size, partial(self._entry, rows, line, place))

    async def _entry(self, rows: list[InputRow], line: int, place: ChunkPlace | None) -> JournalEntry:
        """Ask the model for the rows that are neither bad nor reused, and encode them all."""
        known = [row.error or (self.earlier.find(row) if self.earlier else None) for row in rows]
        wanted = [row for row, outcome in zip(rows, known, strict=True) if outcome is None]
        fresh = iter(await self.work.answer(wanted) if wanted else ())
        results, errors, records = [], [], []
        for row, found in zip(rows, known, strict=True):
            outcome = found or next(fresh)
            if isinstance(outcome, OutputRow):
                records.append(reuse_record(outcome))  # even if this format cannot hold it
                outcome = self.writer.refusal(outcome) or outcome
            if isinstance(outcome, OutputRow):
                results.append(outcome)
                continue
            errors.append(_error_line(row, outcome))
            if outcome.code == "input_too_long" and not row.is_value and not self._has_warned:
                self._warn_of_long_text(row)
            if self.writer.keeps_failed_rows:
                results.append(OutputRow(row, None))
                records.append(NO_VECTOR if self.work.gives_vectors else b"")
        counts = Counter(
            rows=len(rows),
            reused=sum(isinstance(outcome, OutputRow) for outcome in known),
            failed=len(errors),
            truncated=sum(bool(result.truncated) for result in results),
        )
        side_files = {ERRORS: b"".join(errors), reuse_file(self.work): b"".join(records)}
        return JournalEntry(self.writer.additions(results) | side_files, counts, line, place)

    def _warn_of_long_text(self, row: InputRow) -> None:
        """At once, since many more may follow it."""
        self._has_warned = True
        or_chunks = ", or --chunk-tokens to embed all of each" if self.work.gives_vectors else ""
        fault = f"{row.file or 'the input'}, line {row.line}: the text is too long for the model"
        log.warning("%s, so its row fails; pass --truncate to cut such texts%s", fault, or_chunks)


def _error_line(row: InputRow, error: ItemError) -> bytes:
    where = {"file": row.file} if row.file else {}
    entry = {"id": row.id, **where, "line": row.line, "error": error.as_dict(), **_content(row)}
    kept = {name: cell for name, cell in row.kept.items() if name not in entry}
    return to_json(entry | kept, line=True)


def _content(row: InputRow) -> dict[str, object]:
    """Only what is whole has a name that jobs read, so that the errors file can be a later one's input."""
    if row.error:
        return {"raw": row.text}
    if row.is_value:
        return {"input": orjson.Fragment(row.text)}
    return {"messages": row.messages} if row.messages else {"text": row.text}
