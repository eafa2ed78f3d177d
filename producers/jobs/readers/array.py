"""The elements of a file that is one JSON array, however it is spread over lines, a few at a time."""

import json
import re
from collections.abc import Iterator

from busload.errors import JobError
from busload.producers.jobs.readers.source import MAX_LINE_CHARS, Source

# It only finds where a value ends, so numbers stay text: `int` refuses a long one.
_DECODER = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"\s*(?:,|(?=\]))")


def elements(source: Source) -> Iterator[tuple[int, str]]:
    """Each element's number and JSON. Raises `JobError` at damage, past which no element can be told apart.

    The number is that of its line, or one more than the last if they share a line.
    """
    pieces = source.pieces()
    text, at = "", 0  # `text` is read as far as `at`, which is on `line`
    line, number = 1, 0
    brackets = "[]"  # those still to come
    while True:
        start = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if brackets and text.startswith(brackets[0], at):
            brackets, at = brackets[1:], at + 1
        elif brackets == "]" and (ends := _ends(text, at)):
            number = max(line, number + 1)
            yield number, text[at : ends[0]]
            line, at = line + text.count("\n", at, ends[1]), ends[1]
        elif len(text) - at < MAX_LINE_CHARS and (piece := next(pieces, "")):
            text, at = text[at:] + piece, 0
        elif brackets or at < len(text):
            raise JobError(
                f"its JSON array is damaged or cut short from line {line:,}, or has a row there of "
                f"{MAX_LINE_CHARS:,} characters or more; mend it"
            )
        else:
            return


def _ends(text: str, start: int) -> tuple[int, int] | None:
    """Where the element at `start` ends, and where its comma does. None if `text` has no whole one there."""
    try:
        _, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    separator = _SEPARATOR.match(text, end)
    return (end, separator.end()) if separator else None
