"""The fixed limits, read from the constants that enforce them."""

from busload.producers.gateway.batches.upload import MAX_UPLOAD_BYTES
from busload.producers.gateway.http.connection import MAX_HEAD_BYTES, MAX_HEADERS, MAX_PIPELINED
from busload.producers.gateway.request_api.schemas import MAX_WAIT_SECONDS
from busload.producers.gateway.responses.items import MAX_INPUT_ITEMS
from busload.producers.gateway.tei.tokens import MAX_TOKENIZE_BYTES, MAX_TOKENIZE_TEXT_BYTES
from busload.producers.jobs.readers.file import MAX_LINE_CHARS
from busload.wire import limits as wire
from scripts.reference.markdown import table


def limits() -> str:
    rows = {
        "A request": f"{wire.MAX_ITEMS:,} items or messages, and {_size(wire.MAX_REQUEST_BYTES)}",
        "A text": f"{wire.MAX_TEXT_CHARS:,} characters",
        "A request's JSON": f"{wire.MAX_JSON_NODES:,} keys, strings, arrays and objects",
        "A task's input, or a schema": f"{wire.MAX_NESTING} levels deep",
        "A task's `cost`": f"{wire.MAX_TASK_COST:,} tokens an input",
        "`expires`": f"{wire.MAX_EXPIRES_SECONDS // 86400} days",
        "A result": f"{_size(wire.MAX_RESULT_BYTES)}; for Celery, {_size(wire.MAX_STOCK_RESULT_BYTES)}",
        "`tools`": f"{wire.MAX_TOOLS}",
        "`logit_bias`": f"{wire.MAX_BIASED_TOKENS:,} tokens",
        "A constraint and tools' schemas, together": (
            f"{wire.MAX_CONSTRAINT_CHARS:,} characters, and {wire.MAX_CHECK_SECONDS} s of CPU to compile"
        ),
        "A response's `input`": f"{MAX_INPUT_ITEMS:,} items",
        "`/tokenize`": f"{_size(MAX_TOKENIZE_TEXT_BYTES)} a text, and {_size(MAX_TOKENIZE_BYTES)} in all",
        "A URL and headers": f"{_size(MAX_HEAD_BYTES)}, and {MAX_HEADERS} lines",
        "Requests pipelined behind a call": f"{MAX_PIPELINED}",
        "`wait`, of a submission or a poll": f"{MAX_WAIT_SECONDS} s",
        "An upload": _size(MAX_UPLOAD_BYTES),
        "A row of a file, except in Parquet": f"Under {MAX_LINE_CHARS:,} characters",
    }
    return table(("What", "Limit"), rows.items())


def _size(count: int) -> str:
    power = (count.bit_length() - 1) // 10
    return f"{count / 1024**power:g} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"
