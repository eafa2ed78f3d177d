"""Writes a large value as JSON in pieces, because one call to orjson stops every thread until it returns."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, takewhile
from typing import Any, Self

import numpy as np
import orjson

from busload.wire.text import mend_all

# This much takes about a millisecond to write.
PIECE_BYTES = 256 * 2**10

_MEMBER_BYTES = 16  # a guess at a number, or at the punctuation around anything else
_LONGEST_RUN = 1024
_DEEPEST = 255  # orjson refuses more
_SCALARS = frozenset({int, float, bool, type(None)})


class Written:
    """A large value that is JSON already. Unlike an `orjson.Fragment`, it can be passed on in pieces."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []

    @classmethod
    def of_runs(cls, runs: Iterable[list[Any]]) -> Self:
        """One list, from its parts."""
        written = cls()
        for run in runs:
            written.pieces += b"," if written.pieces else b"[", write_json(run)[1:-1]
        written.pieces.append(b"]")
        return written


def _as_fragment(value: Any) -> orjson.Fragment:
    if not isinstance(value, Written):
        raise TypeError
    return orjson.Fragment(b"".join(value.pieces))


def write_json(value: Any) -> bytes:
    """In one call, with its text mended. Raises `TypeError` or `RecursionError`."""
    try:
        return orjson.dumps(value, _as_fragment, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:
        return orjson.dumps(mend_all(value), _as_fragment, option=orjson.OPT_SERIALIZE_NUMPY)


def one_line(json: bytes) -> bytes:
    """JSON may hold these three as they are, but `str.splitlines` and readers built on it break at them."""
    if json.isascii():
        return json
    return (
        json.replace(b"\xc2\x85", rb"\u0085")
        .replace(b"\xe2\x80\xa8", rb"\u2028")
        .replace(b"\xe2\x80\xa9", rb"\u2029")
    )


def is_large(value: Any) -> bool:
    """Whether its JSON would take more than a piece, roughly. Looks at no more of it than that."""
    size, level = 0, [value]
    for _ in range(_DEEPEST):
        below: list[Any] = []
        for each in level:
            if isinstance(each, str):
                size += len(each)
            elif type(each) in _SCALARS:
                continue
            elif isinstance(each, (list, tuple, dict)):
                size += _MEMBER_BYTES * len(each)
                if size <= PIECE_BYTES and not _SCALARS.issuperset(map(type, each)):
                    below += each
                if size <= PIECE_BYTES and isinstance(each, dict):
                    below += each.values()
            elif isinstance(each, np.ndarray):
                size += _MEMBER_BYTES * math.prod(takewhile(bool, each.shape))  # empty rows count
            elif isinstance(each, (bytes, bytearray)):
                size += len(each)
            elif isinstance(each, Written):
                return True
            elif fields := dataclass_fields(each):
                below.append(fields)
            if size > PIECE_BYTES:
                return True
        if not (level := below):
            break
    return False


def pieces(value: Any, write: Callable[[Any], bytes] = write_json) -> Iterator[bytes]:
    """What `write` gives, a piece at a time."""
    if isinstance(value, Written):
        yield from value.pieces
    elif not is_large(value):
        yield write(value)
    elif isinstance(value, str):
        yield b'"'
        for at in range(0, len(value), PIECE_BYTES):
            yield write(value[at : at + PIECE_BYTES])[1:-1]
        yield b'"'
    elif isinstance(value, (list, tuple, np.ndarray)):
        yield b"["
        yield from _members(value, write)
        yield b"]"
    elif members := value if isinstance(value, dict) else dataclass_fields(value):
        yield b"{"
        yield from _members(members, write)
        yield b"}"
    else:
        yield write(value)


def _members(container: Any, write: Callable[[Any], bytes]) -> Iterator[bytes]:
    """What stands between a large container's brackets."""
    for number, run in enumerate(_runs(container)):
        if number:
            yield b","
        if not is_large(run):
            yield write(run)[1:-1]
        elif len(run) > 1:
            yield from _members(run, write)
        elif isinstance(run, dict):
            [(key, member)] = run.items()
            yield write({key: 0})[1:-2]
            yield from pieces(member, write)
        else:
            yield from pieces(run[0], write)


def _runs(container: Any) -> Iterator[Any]:
    """A container, cut into at least two of its own type unless it has one member."""
    length = min(_LONGEST_RUN, (len(container) + 1) // 2)
    starts = range(0, len(container), length)
    if isinstance(container, dict):
        entries = iter(container.items())
        return (dict(islice(entries, length)) for _ in starts)
    return (container[at : at + length] for at in starts)


def dataclass_fields(value: Any) -> dict[str, Any]:
    """What orjson writes of a dataclass; nothing for any other value."""
    if not (names := getattr(type(value), "__dataclass_fields__", None)):
        return {}
    attributes = getattr(value, "__dict__", None) or {name: getattr(value, name, None) for name in names}
    return {name: member for name, member in attributes.copy().items() if not name.startswith("_")}
