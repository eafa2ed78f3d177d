"""What waits in some queues, for a worker that must choose which of its models to load."""

import math
from collections.abc import Iterable

import orjson

from busload.store import scripts
from busload.store.connection.blocking import Connection

_QUEUES_PER_SCRIPT = 32

# Estimated tokens, the seconds that the oldest request has waited, and those left to the nearest deadline.
LaneBacklog = tuple[float, float, float]


def read_backlog(connection: Connection, queues: Iterable[str]) -> dict[str, dict[int, LaneBacklog]]:
    """By queue and lane, only where work waits. A stock Celery message has no known age, so it is new."""
    backlog, queues = {}, list(queues)
    for first in range(0, len(queues), _QUEUES_PER_SCRIPT):
        reply = connection.run(scripts.BACKLOG, queues[first : first + _QUEUES_PER_SCRIPT])
        for queue, lanes in orjson.loads(reply).items():
            backlog[queue] = {
                each["lane"]: (each["tokens"], each["oldest"], each.get("deadline", math.inf))
                for each in lanes
            }
    return backlog
