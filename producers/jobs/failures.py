"""What a job says of the rows that fail."""

import logging

from busload.errors import ItemError
from busload.producers.jobs.columns import to_json
from busload.producers.jobs.readers.rows import InputRow

log = logging.getLogger(__name__)


class Failures:
    def __init__(self, input: str, *, can_chunk: bool) -> None:
        self._input = "standard input" if input == "-" else input
        self._advice = "pass --truncate to cut such texts"
        if can_chunk:
            self._advice += ", or --chunk-tokens to embed all of each"
        self._has_warned = False

    def line_for(self, row: InputRow, error: ItemError) -> bytes:
        """A row's line in the errors file. The first long text is told at once: many more may follow it."""
        if error.code == "input_too_long" and not self._has_warned:
            self._has_warned = True
            message = "%s, line %d: the text is too long for the model, so its row fails; %s"
            log.warning(message, row.file or self._input, row.line, self._advice)
        # Only a whole text is called "text", so that this file can be a later job's input.
        content: dict[str, object] = {"raw" if row.error else "text": row.text}
        if row.messages and not row.error:
            content = {"messages": row.messages}
        where = {"file": row.file} if row.file else {}
        entry = {"id": row.id, **where, "line": row.line, "error": error.as_dict(), **content}
        kept = {name: cell for name, cell in row.kept.items() if name not in entry}
        return to_json(entry | kept, line=True)
