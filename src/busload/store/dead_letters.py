"""Messages that could not be read, and requests that killed their workers. Only the newest are kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from busload.store import keys, scripts
from busload.store.connection.blocking import Connection
from busload.store.scripts import as_dict, transaction


@dataclass(frozen=True)
class DeadLetter:
    entry: str
    id: str  # the request's, or the entry's if the message had none
    queue: str
    reason: str  # "poison" or "unreadable"
    detail: str
    at: datetime
    message: bytes


def read(connection: Connection) -> Iterator[DeadLetter]:
    """Oldest first."""
    entry = "0-0"
    while page := connection.query(("XRANGE", keys.DEAD, f"({entry}", "+", "COUNT", 16))[0]:
        for key, pairs in page:
            entry, fields = key.decode(), as_dict(pairs)
            yield DeadLetter(
                entry=entry,
                id=fields[b"id"].decode() or entry,
                queue=fields[b"queue"].decode(),
                reason=fields[b"reason"].decode(),
                detail=fields[b"detail"].decode(),
                at=datetime.fromtimestamp(int(entry.partition("-")[0]) // 1000, UTC),
                message=fields[b"message"],
            )


def remove(connection: Connection, letters: Sequence[DeadLetter]) -> int:
    removals = [
        transaction(
            ("DECRBY", keys.DEAD_BYTES, len(each.message)), expect=[(("XDEL", keys.DEAD, each.entry), 1)]
        )
        for each in letters
    ]
    return sum(outcome is not None for outcome in connection.run(scripts.QUERY, removals))


def purge(connection: Connection) -> int:
    count, _ = connection.query(("XTRIM", keys.DEAD, "MAXLEN", 0), ("DEL", keys.DEAD_BYTES))
    return int(count)
