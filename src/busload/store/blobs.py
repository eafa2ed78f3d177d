"""Large values, in either direction. They go in pieces, so that none holds up Redis for long."""

import os
from collections.abc import Iterator
from typing import Any

from busload.store import keys

_PIECE_BYTES = 512 * 2**10
_SLICE_BYTES = 2**20


class Upload:
    """A value on its way to Redis. Unless an admission or a settle takes it, it expires."""

    def __init__(self, value: bytes, ttl_seconds: int) -> None:
        self._value, self._ttl_ms = value, ttl_seconds * 1000
        self._name = os.urandom(16).hex()

    @property
    def key(self) -> str:
        """Where it is, once it has all arrived."""
        return self._key_after(len(self._value))

    @property
    def all_keys(self) -> list[str]:
        """Wherever it may be, to drop it half way."""
        return [*map(self._key_after, range(0, len(self._value), _PIECE_BYTES)), self.key]

    def pieces(self) -> Iterator[tuple[dict[str, Any], bytes]]:
        """The entries for lua/upload.lua, to be sent one after another."""
        size = len(self._value)
        for at in range(0, size, _PIECE_BYTES):
            entry = {"name": self._name, "at": at, "size": size, "ttl": self._ttl_ms}
            yield entry, self._value[at : at + _PIECE_BYTES]

    def _key_after(self, arrived: int) -> str:
        return f"{keys.UPLOAD}{self._name}:{arrived}"


def slices(key: str, size: int) -> Iterator[tuple[tuple[str, str, int, int], int]]:
    """The commands that read a value, each with the length of its reply unless the value has changed.

    They are plain commands, since Lua hashes every byte that enters it.
    """
    for start in range(0, size, _SLICE_BYTES):
        length = min(_SLICE_BYTES, size - start)
        # The last asks for a byte too many, which is there only if a longer value has taken its place.
        last_byte = size if start + length == size else start + length - 1
        yield ("GETRANGE", key, start, last_byte), length
