"""A delivered result is dropped at once and its record after a minute, so memory must then stop growing."""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import texts
from benchmarks.checks import check_cheap
from benchmarks.endpoint import embeddings, vectors_in
from benchmarks.figures import Table
from benchmarks.load import open_loop
from benchmarks.ours import FULL_SIZE_VECTORS, start_gateway
from benchmarks.plan import Plan
from tests.support.processes import Stack

RATE = 500
READINGS = 9


def run(plan: Plan) -> list[Table]:
    interval = plan.size(10, 0.2)
    samples = {}
    with Stack(plan.folder) as stack, ThreadPoolExecutor(1) as thread:
        stack.cheap(env=FULL_SIZE_VECTORS)
        _, url = start_gateway(stack)
        connect, start = embeddings(url, "cheap").connect, time.monotonic()
        load = thread.submit(open_loop, connect, texts.numbered(), RATE, lambda at: at > READINGS * interval)
        for reading in range(READINGS + 1):
            time.sleep(max(0, start + reading * interval - time.monotonic()))
            samples[f"{reading * interval:g} s"] = [stack.redis.client.info("memory")["used_memory"] / 2**20]
        check_cheap("the gateway", vectors_in(load.result()))
    note = (
        f"{RATE} synchronous calls a second through the gateway. A delivered result's record stays for 60 s."
    )
    table = Table.of("Redis's memory under steady load", "MiB", samples, note)
    table.chart = "line"
    # If records never left, the last reading would be about a quarter above the one at 70 s.
    table.compare(table.rows[-1].side, table.rows[-3].side, 1.05, at_most=True)
    return [table]
