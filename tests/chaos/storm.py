"""One run: traffic and faults together, until everything has drained."""

import asyncio
from contextlib import suppress
from functools import partial

import uvloop

from tests.chaos.faults import Faults
from tests.chaos.ledger import Ledger
from tests.chaos.tenants import set_up_tenants
from tests.chaos.traffic import Traffic
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until


def run_storm(stack, seed, requests, fault_count, report=lambda ledger, struck: None):
    """Returns the ledger, with no worker left to change what it is audited against."""
    ledger = Ledger()
    set_up_tenants(stack)
    with Proxy(stack.redis.port) as proxy:
        traffic = Traffic(proxy.url, ledger, seed, requests, stack.open_gate)
        faults = Faults(stack, proxy, traffic, ledger, seed)
        endure(stack, ledger, traffic, faults, requests, fault_count, report)
    ledger.figures["swaps"] = faults.hosts.swaps
    ledger.figures["replies lost"] = faults.replies_lost
    queues = stack.survey().queues.values()
    ledger.figures["redone after a lapse"] = sum(queue.totals.get("redone", 0) for queue in queues)
    ledger.figures["refusals, retried ones too"] = sum(queue.totals.get("refused", 0) for queue in queues)
    return ledger


def endure(stack, ledger, traffic, faults, requests, fault_count, report):
    """Run the traffic under the faults, let the queues drain, and end the workers."""

    async def both():
        striking = asyncio.create_task(
            asyncio.to_thread(faults.run, requests, fault_count, partial(report, ledger))
        )
        try:
            await asyncio.gather(traffic.run(striking), striking)
        finally:
            faults.called_off = True

    uvloop.run(both())
    with suppress(AssertionError):  # the audit says what is left
        wait_until(lambda: _drained(stack.survey()))
    faults.hosts.listings()  # for their last loads
    for process in stack.processes:
        process.kill()


def _drained(survey):
    in_line = any(lane.length for queue in survey.queues.values() for lane in queue.lanes)
    running = any(queue.running for queue in survey.queues.values())
    held = any(worker.held for worker in survey.workers)
    return not (in_line or running or held or survey.callbacks or survey.delayed)
