"""What `min_replicas=1` costs. Both sides use one primary with two replicas, so only the waiting differs."""

from functools import partial

from benchmarks import texts
from benchmarks.callers import Queue
from benchmarks.checks import check_cheap
from benchmarks.figures import Table
from benchmarks.load import closed_loop, percentile_ms
from benchmarks.ours import FULL_SIZE_VECTORS
from benchmarks.plan import Plan
from tests.support.sentinel import SentinelStack

CALLERS = 256
WITHOUT, WITH = "without min_replicas", "min_replicas=1"


def run(plan: Plan) -> list[Table]:
    stream = texts.numbered()
    with SentinelStack(plan.folder) as stack:
        stack.cheap(env=FULL_SIZE_VECTORS)
        urls = {WITHOUT: stack.url, WITH: f"{stack.url}&{WITH}"}

        def rate(url: str) -> float:
            measured = closed_loop(Queue(url, "cheap").embed, stream, CALLERS, plan.seconds(2))
            check_cheap("busload", measured.answers)
            return measured.rate

        def latency(url: str) -> float:
            measured = closed_loop(Queue(url, "cheap").embed, stream, 1, plan.seconds(1))
            check_cheap("busload", measured.answers)
            return percentile_ms(measured.latencies, 50)

        rates = plan.alternate({side: partial(rate, url) for side, url in urls.items()})
        latencies = plan.alternate({side: partial(latency, url) for side, url in urls.items()})
    note = (
        "The Python client, one text and 384 dimensions a request; all on one host, with AOF on every node."
    )
    return [
        Table.of(f"Throughput with {CALLERS} callers", "requests/s", rates, note),
        Table.of(
            "A lone caller's median latency", "ms", latencies, "A network adds its round trips to this."
        ),
    ]
