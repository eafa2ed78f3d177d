"""The lines of a batch's input, and of its output and error files."""

import os
import sqlite3
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import orjson

from busload.errors import BusloadError, InvalidRequest, RequestTooLarge
from busload.producers.gateway.http.error_forms import describe, status_of
from busload.producers.jobs.journal import JournalEntry
from busload.producers.jobs.readers.file import MAX_LINE_CHARS, InputFile, decoded
from busload.wire.json_reader import read_json
from busload.wire.json_writer import one_line
from busload.wire.results import Json

OUTPUT = "output.jsonl"
ERRORS = "errors.jsonl"


@dataclass(slots=True)
class BatchLine:
    number: int
    size: int
    custom_id: str | None
    body: Json | BusloadError

    def answered(self, request_id: str, reply: Json, usage: Json) -> JournalEntry:
        response = {"status_code": 200, "request_id": request_id, "body": reply}
        return self._entry(response, None, Counter(usage))

    def refused(self, error: BusloadError) -> JournalEntry:
        """An error line, with the reply that the route itself would have given."""
        response = {"status_code": status_of(error), "request_id": None, "body": {"error": describe(error)}}
        return self._entry(response, error, Counter(failed=1))

    def not_run(self, error: BusloadError) -> JournalEntry:
        return self._entry(None, error, Counter(failed=1))

    def _entry(self, response: Json | None, error: BusloadError | None, counts: Counter[str]) -> JournalEntry:
        line = {
            "id": f"batch_req_{os.urandom(16).hex()}",
            "custom_id": self.custom_id,
            "response": response,
            "error": error and {**error.as_dict(), "line": self.number},
        }
        encoded = one_line(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))
        return JournalEntry({ERRORS if error else OUTPUT: encoded}, counts + Counter(rows=1), self.number)


def read_lines(source: InputFile, endpoint: str) -> Iterator[BatchLine]:
    for number, text in source.filled_lines():
        custom_id = None
        try:
            fields = _fields(text)
            custom_id = fields["custom_id"]
            yield BatchLine(number, len(text), custom_id, _body(fields, endpoint))
        except InvalidRequest as error:
            yield BatchLine(number, len(text), custom_id, error)


def without_repeats(lines: Iterator[BatchLine], scratch: Path) -> Generator[BatchLine, None, None]:
    """Refuse each later use of a custom_id. The ids are kept on disk, since there may be millions."""
    scratch.unlink(missing_ok=True)
    with closing(sqlite3.connect(scratch)) as seen:
        seen.executescript("PRAGMA journal_mode = OFF; CREATE TABLE ids (id BLOB PRIMARY KEY) WITHOUT ROWID")
        for line in lines:
            key = [(line.custom_id or "").encode()]
            if line.custom_id and not seen.execute("INSERT OR IGNORE INTO ids VALUES (?)", key).rowcount:
                message = "an earlier line has this custom_id"
                line.body = InvalidRequest(message, code="duplicate_custom_id", param="custom_id")
            yield line


def _fields(text: str) -> Json:
    if len(text) >= MAX_LINE_CHARS:
        raise RequestTooLarge(f"the line has {MAX_LINE_CHARS:,} characters or more; split it")
    try:
        fields = read_json((decoded(text) or "").encode(errors="surrogatepass"), strict=False)
    except RequestTooLarge:
        raise
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InvalidRequest("the line is not a JSON object in UTF-8", code="invalid_json_line")
    if not (isinstance(fields.get("custom_id"), str) and fields["custom_id"]):
        raise InvalidRequest("custom_id must be a string", param="custom_id")
    return fields


def _body(fields: Json, endpoint: str) -> Json:
    if fields.get("method", "POST") != "POST":
        raise InvalidRequest('method must be "POST"', param="method")
    if fields.get("url", endpoint) != endpoint:
        raise InvalidRequest(f"url must be the batch's endpoint, {endpoint}", code="invalid_url", param="url")
    if not isinstance(body := fields.get("body"), dict):
        raise InvalidRequest("body must be a JSON object", param="body")
    return body
