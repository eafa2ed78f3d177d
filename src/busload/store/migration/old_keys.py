"""Where the formats 1 and 2 kept things. Format 1 is format 2 without tenants, versions and aliases.

Results, streams, the outbox, the roster and daily usage are where and as they were. A record is under the
same name, but it was a hash.
"""

import re

from busload.store import keys

MODELS = keys.FORMAT  # hash: queue -> its current version
LATER_MODELS = "busload:later-models"  # the same, for the kinds that came with format 2
VERSIONS = "busload:versions"  # hash: a version's queue -> the version
CURRENT = "busload:current"  # hash: queue -> {fingerprint, rank, pinned}
DEFAULTS = "busload:defaults"  # hash: kind -> name
DEFAULT_RANKS = "busload:default-ranks"  # hash: kind -> the rank of its default
ALIASES = "busload:aliases"  # hash: an alias's queue -> its model's name
TENANT_NUMBERS = "busload:tenant-numbers"  # zset: name -> its number, from 1
DEADLINES = "busload:deadlines"  # zset: id -> when it expires
DELAYED = "busload:delayed"  # zset: id -> its eta
WORKERS = "busload:workers"  # hash: owner -> its description
HELD = "busload:held:"  # + owner; set: the ids under its lease
PRIVATE_QUEUE = "busload.private"  # list, on which a worker's Celery consumer listened

TOKENIZER = "busload:tokenizer:"  # + QUEUE:FINGERPRINT
QUOTA = "busload:quota:"  # + queue; hash: what its lists hold
COUNTERS = "busload:counters:"  # + queue; as its `totals` are now
USAGE_TOTALS = "busload:usage-totals:"  # + queue; as its `usage` is now
SHARES = "busload:shares:"  # + QUEUE:LANE

# How the keys begin that are of no use once all has been converted.
LEFTOVERS = (
    *(LATER_MODELS, VERSIONS, CURRENT, DEFAULTS, DEFAULT_RANKS, ALIASES, "busload:give-up", "busload:epoch"),
    *("busload:dead-size", "busload:withdrawn:", "busload:kept:", "busload:aside:"),
)

# A queue had numbered lists, of which the first four were kombu's. The number is
# lane + 4 * (the format that a request needs - 1) + 64 * its tenant's number.
LISTS_PER_TENANT = 64
# A string, put where an old script looks before it writes anything. It stops the script with WRONGTYPE.
FENCE = "this store has been migrated; upgrade busload"

_LIST = re.compile(rf"(?:busload:aside:)?(busload\..+){keys.LANE_SEPARATOR}(\d+)")


def aside(key: str) -> str:
    """Where a key waits to be converted, if its name is needed for something else."""
    return f"busload:aside:{key}"


def list_key(queue: str, number: int) -> str:
    """Where a list waits to be converted. Stock Celery goes on pushing to kombu's, so those are set aside."""
    key = f"{queue}{keys.LANE_SEPARATOR}{3 * number}"
    return aside(key) if number < 4 else key


def parse_list(key: str) -> tuple[str, int] | None:
    """The inverse of `list_key`, and None for any other key."""
    if not (found := _LIST.fullmatch(key)):
        return None
    queue, number = found[1], int(found[2]) // 3
    return (queue, number) if key == list_key(queue, number) else None
