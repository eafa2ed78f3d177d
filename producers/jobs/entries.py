"""What a job's rows add to its files: their results, fresh or reused, and the errors of those that fail."""

import logging
from collections import Counter

from busload.errors import ItemError
from busload.producers.jobs.columns import to_json
from busload.producers.jobs.formats import ERRORS
from busload.producers.jobs.journal import ChunkPlace, JournalEntry
from busload.producers.jobs.readers.rows import InputRow
from busload.producers.jobs.reuse import EarlierOutput, reuse_file, reuse_records
from busload.producers.jobs.work.base import Work
from busload.producers.jobs.writers.base import OutputRow, Writer

log = logging.getLogger(__name__)


class EntryMaker:
    def __init__(self, input: str, work: Work, writer: Writer, earlier: EarlierOutput | None) -> None:
        self._input = "standard input" if input == "-" else input
        self._work = work
        self._writer = writer
        self._earlier = earlier
        self._has_warned = False

    async def make(self, rows: list[InputRow], line: int, place: ChunkPlace | None) -> JournalEntry:
        """Ask the model for the rows that are neither bad nor reused, and encode them all."""
        known = [row.error or (self._earlier.find(row) if self._earlier else None) for row in rows]
        wanted = [row for row, outcome in zip(rows, known, strict=True) if outcome is None]
        fresh = iter(await self._work.answer(wanted) if wanted else ())
        results = []
        errors = []
        for row, found in zip(rows, known, strict=True):
            outcome = found or next(fresh)
            if not isinstance(outcome, ItemError):
                results.append(outcome)
                continue
            errors.append(_error_line(row, outcome))
            if outcome.code == "input_too_long" and not self._has_warned:
                self._warn_of_long_text(row)
            if self._writer.keeps_failed_rows:
                results.append(OutputRow(row, None))
        counts = Counter(
            rows=len(rows),
            reused=sum(isinstance(outcome, OutputRow) for outcome in known),
            failed=len(errors),
            truncated=sum(bool(result.truncated) for result in results),
        )
        side_files = {ERRORS: b"".join(errors), reuse_file(self._work): reuse_records(results)}
        return JournalEntry(self._writer.additions(results) | side_files, counts, line, place)

    def _warn_of_long_text(self, row: InputRow) -> None:
        """At once, since many more may follow it."""
        self._has_warned = True
        advice = "pass --truncate to cut such texts"
        if self._work.gives_vectors:
            advice += ", or --chunk-tokens to embed all of each"
        message = "%s, line %d: the text is too long for the model, so its row fails; %s"
        log.warning(message, row.file or self._input, row.line, advice)


def _error_line(row: InputRow, error: ItemError) -> bytes:
    # Only a whole text is called "text", so that the errors file can be a later job's input.
    content: dict[str, object] = {"raw" if row.error else "text": row.text}
    if row.messages and not row.error:
        content = {"messages": row.messages}
    where = {"file": row.file} if row.file else {}
    entry = {"id": row.id, **where, "line": row.line, "error": error.as_dict(), **content}
    kept = {name: cell for name, cell in row.kept.items() if name not in entry}
    return to_json(entry | kept, line=True)
