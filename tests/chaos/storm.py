"""One run: traffic and faults together, until everything has drained."""

import asyncio
from contextlib import suppress

from tests.chaos.faults import Faults
from tests.chaos.ledger import Ledger
from tests.chaos.traffic import Traffic
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until


def weather(stack, seed, requests, fault_count):
    """Returns the ledger, with no worker left to change what it is audited against."""
    ledger = Ledger()
    with Proxy(stack.redis.port) as proxy:
        faults = Faults(stack, proxy, ledger, seed)
        traffic = Traffic(f"redis://127.0.0.1:{proxy.port}/0", ledger, seed, requests)

        async def both():
            striking = asyncio.to_thread(faults.run, traffic, requests, fault_count)
            try:
                await asyncio.gather(traffic.run(), striking)
            finally:
                faults.called_off = True

        asyncio.run(both())
        with suppress(AssertionError):  # the audit says what is left
            wait_until(lambda: _drained(stack.survey()))
        for process in stack.processes:
            process.kill()
    ledger.figures["replies lost"] = faults.replies_lost
    queues = stack.survey().queues.values()
    ledger.figures["redone after a lapse"] = sum(queue.counters.get("redone", 0) for queue in queues)
    ledger.figures["refusals, retried ones too"] = sum(queue.counters.get("refused", 0) for queue in queues)
    for entry in ledger.entries:
        ledger.figures["accepted" if entry.accepted else "refused for good"] += 1
        ledger.figures["from stock Celery"] += entry.stock
        if entry.first:
            ledger.figures[f"state: {entry.first.state}"] += 1
            ledger.figures["failed as poison"] += entry.first.detail == "poison"
    return ledger


def _drained(survey):
    in_line = any(lane.length for queue in survey.queues.values() for lane in queue.lanes)
    return not (in_line or survey.callbacks or survey.delayed or any(w.held for w in survey.workers.values()))
