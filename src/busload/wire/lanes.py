"""Priorities 0 to 9 fall into four lanes, as in Celery on Redis. Lane 0 goes first."""

LANES = range(4)
BULK_PRIORITY = 9


def lane_of(priority: int) -> int:
    return priority // 3


def first_priority(lane: int) -> int:
    """The number by which kombu's lists, the metrics and `busload status` name a lane."""
    return lane * 3
