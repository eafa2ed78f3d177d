"""A migration is made of short steps, each planned in Python and taken by compare-and-set.

Every step removes the old data that it converts. So what is left to do can always be read from the store, and
any number of migrations may run at once, or one after another was killed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from busload.store.connection.blocking import Connection
from busload.store.scripts import Script, Words

# The format marker meanwhile. Old processes fail on a string, and new ones name `busload migrate`.
MIGRATING = "old"
PAGE = 500  # how many messages or records a step converts at most

_READ = Script("read", package=__package__)
_WRITE = Script("write", package=__package__, replicated=True, THIS_FORMAT=MIGRATING)


@dataclass
class Step:
    """The arguments of write.lua."""

    expect: list[tuple[Words, str | int]] = field(default_factory=list)
    renames: list[tuple[str, str]] = field(default_factory=list)  # of those that exist
    run: list[Sequence[str | int | bytes]] = field(default_factory=list)
    requests: list[dict[str, Any]] = field(default_factory=list)
    messages: list[bytes] = field(default_factory=list)

    def take(self, connection: Connection) -> bool:
        """False, with nothing written, if the store is not as expected."""
        values = [word for command in self.run for word in command if isinstance(word, bytes)]
        run = [[isinstance(word, bytes) or word for word in command] for command in self.run]
        arguments = {"expect": self.expect, "renames": self.renames, "run": run, "requests": self.requests}
        return bool(connection.run(_WRITE, arguments, values + self.messages))


def read_some(connection: Connection, groups: Sequence[Sequence[Words]]) -> list[Any]:
    """The replies to the first groups of commands, as many as make a megabyte. See read.lua."""
    replies: list[Any] = connection.run(_READ, groups)
    return replies


def scan(connection: Connection, pattern: str, of_type: str | None = None) -> Iterator[list[str]]:
    """The keys that match, a few at a time."""
    cursor, options = b"0", ("MATCH", pattern, "COUNT", PAGE, *(("TYPE", of_type) if of_type else ()))
    while True:
        cursor, found = connection.call("SCAN", cursor, *options)
        if found:
            yield [key.decode(errors="replace") for key in found]
        if cursor == b"0":
            return
