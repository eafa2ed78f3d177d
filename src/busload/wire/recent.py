"""The counts that workers add to a queue's last minute in Redis, from which `busload status` is made.

All are whole numbers that add up across workers. A reader ignores the names that it does not know.
"""

import math
from collections.abc import Mapping

ARRIVED = "arrived"  # items; the store counts admitted ones, and a worker a stock message's
REQUESTS = "requests"  # that a worker answered, well or badly
FAILED = "failed"  # of those requests
ITEMS = "items"  # in those of them that reached the model
BATCHES = "batches"
BATCH_ITEMS = "batch_items"
FILL_PPM = "fill_ppm"  # each batch's part of its limit, in millionths
BUSY_US = "busy_us"  # time in model calls
WORK_US = "work_us"  # what the same items would have taken in full batches
LOAD_US = "load_us"  # time spent loading the model again, after a worker had unloaded it

_LATENCY = "latency:"
# A bucket's middle is then within 5% of everything in it.
_BUCKETS_PER_DOUBLING = 8


def latency_bucket(seconds: float) -> int:
    return int(math.log2(seconds * 1e6 + 1) * _BUCKETS_PER_DOUBLING) if seconds > 0 else 0


def latency_name(bucket: int) -> str:
    return f"{_LATENCY}{bucket}"


def latency_percentile(counts: Mapping[str, int], percent: int) -> float | None:
    """The seconds within which that many of the requests were answered, or None if there were none."""
    buckets = {int(name.removeprefix(_LATENCY)): n for name, n in counts.items() if name.startswith(_LATENCY)}
    rank = math.ceil(sum(buckets.values()) * percent / 100)
    for bucket in sorted(buckets):
        rank -= buckets[bucket]
        if rank <= 0:
            return (math.exp2((bucket + 0.5) / _BUCKETS_PER_DOUBLING) - 1) / 1e6
    return None
