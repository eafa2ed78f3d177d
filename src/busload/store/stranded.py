"""Finds Celery messages that lie where no worker will look, and the setting that put them there."""

import re
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Literal

import orjson
from pydantic import BaseModel

from busload.errors import ConfigurationError, Overloaded
from busload.store import keys
from busload.store.connection.blocking import Connection
from busload.store.scripts import as_dict
from busload.wire.lanes import LANES
from busload.wire.messages import SENT_AT
from busload.wire.models import CELERY_QUEUE, ModelInfo

# The setting to change: the caller's routes, the worker's flag, or one of the caller's transport options.
Cause = Literal["task_routes", "callback_queue", "sep", "priority_steps", "global_keyprefix"]

_KEYS_PER_STEP, _MAX_LISTS, _CURSOR_SECONDS = 1000, 32, 86400
_PAGE, _MAX_MESSAGES, _MAX_BYTES = 20, 1000, 2 * 2**20
# Redis does not tell whether a list has a reader. One that an app has declared gets this long to show it.
_CALLBACK_PATIENCE_SECONDS = 30

_TASK = re.compile(rb'"task": ?"([^"]*)"')
_SENT_AT = re.compile(rb'"%b": ?(\d+)' % SENT_AT.encode())
_OUR_QUEUE = re.compile(rb'"routing_key": ?("busload\.[a-z]+\.(?:[^"\\]|\\.)*")')
_LANE_SUFFIX = re.compile(f"{keys.LANE_SEPARATOR}[369]$".encode())


class StrandedList(BaseModel):
    name: str
    messages: int
    cause: Cause


def find_stranded(
    connection: Connection, models: Sequence[ModelInfo], search_seconds: float
) -> list[StrandedList]:
    with suppress(ConfigurationError):  # this user may not scan, and the rest of the status must still show
        _search(connection, {model.queue.encode() for model in models}, search_seconds)
    tasks = {model.name.encode() for model in models if model.kind == "task"}
    found = list(_renamed_lists(connection))
    for queue in {CELERY_QUEUE, *(model.callback_queue for model in models)}:
        with suppress(ConfigurationError):  # its key holds no list
            found += _misrouted(connection, queue, tasks)
    return sorted(found, key=lambda each: (each.name, each.messages, each.cause))


def _misrouted(connection: Connection, queue: str, tasks: Collection[bytes]) -> Iterator[StrandedList]:
    """Other services' tasks share this queue, so each of its oldest messages is looked at."""
    is_declared, (now, _) = connection.query(("EXISTS", keys.BINDING + queue), ("TIME",))
    for name in (keys.line_key(queue, lane) for lane in LANES):
        causes = Counter[Cause]()
        for message in _oldest_messages(connection, name):
            task, sent = _TASK.search(message), _SENT_AT.search(message)
            if task and (task[1].startswith(b"busload.") or task[1] in tasks):
                causes["task_routes"] += 1
            elif sent and (not is_declared or int(now) - int(sent[1]) > _CALLBACK_PATIENCE_SECONDS):
                causes["callback_queue"] += 1
        yield from (StrandedList(name=name, messages=count, cause=cause) for cause, count in causes.items())


def _oldest_messages(connection: Connection, name: str) -> Iterator[bytes]:
    size = 0
    for seen in range(0, _MAX_MESSAGES, _PAGE):
        page = connection.call("LRANGE", name, -seen - _PAGE, -seen - 1)
        yield from page
        size += sum(map(len, page))
        if len(page) < _PAGE or size > _MAX_BYTES:
            return


def _renamed_lists(connection: Connection) -> Iterator[StrandedList]:
    """Of those that a search has found. kombu names a list PREFIX + QUEUE + SEP + STEP."""
    for name, queue in as_dict(connection.call("HGETALL", keys.STRANDED)).items():
        if connection.call("TYPE", name) != b"list":
            connection.call("HDEL", keys.STRANDED, name)
            continue
        cause: Cause = "global_keyprefix"
        if name.startswith(queue):
            cause = "priority_steps" if name.startswith(queue + keys.LANE_SEPARATOR.encode()) else "sep"
        printable = name.decode(errors="backslashreplace")
        yield StrandedList(name=printable, messages=connection.call("LLEN", name), cause=cause)


def _search(connection: Connection, queues: Collection[bytes], seconds: float) -> None:
    """A transport option can give a list any name. So go once over all keys, or as far as time allows.

    The next search, by any process, goes on from there.
    """
    give_up = time.monotonic() + seconds
    cursor, from_the_start = connection.call("GET", keys.STRANDED_CURSOR) or b"0", False
    while True:
        from_the_start = from_the_start or cursor == b"0"
        step = "SCAN", cursor, "MATCH", "*busload.*", "COUNT", _KEYS_PER_STEP, "TYPE", "list"
        cursor, lists = connection.call(*step)
        for name in lists:
            if not name.startswith(b"busload:") and _LANE_SUFFIX.sub(b"", name) not in queues:
                _note_if_stranded(connection, name)
        if (from_the_start and cursor == b"0") or time.monotonic() >= give_up:
            break
    connection.query(("SET", keys.STRANDED_CURSOR, cursor.decode(), "EX", _CURSOR_SECONDS))


def _note_if_stranded(connection: Connection, name: bytes) -> None:
    routing = _OUR_QUEUE.search(connection.call("LINDEX", name, -1) or b"")
    # Redis may be full, and the message anything.
    with suppress(Overloaded, orjson.JSONDecodeError):
        queue = orjson.loads(routing[1]).encode() if routing else None
        is_stranded = queue and queue in name and _LANE_SUFFIX.sub(b"", name) != queue
        if is_stranded and connection.call("HLEN", keys.STRANDED) < _MAX_LISTS:
            connection.call("HSET", keys.STRANDED, name, queue)
