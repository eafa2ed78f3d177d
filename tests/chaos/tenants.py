"""The storm's tenants, and what is checked of them: usage equals the results, and nothing crosses."""

from collections import Counter, defaultdict
from contextlib import AsyncExitStack, asynccontextmanager

from busload import AsyncClient
from busload.errors import UnknownRequest
from busload.store.usage import read_totals, read_usage
from busload.wire.models import name_of_queue
from busload.wire.results import FINAL_STATES
from tests.support.stored import record_of
from tests.support.tenants import connect, set_tenant

# Ordinary callers meet the last one's limit.
TENANTS = {"default": {}, "search": {"weight": 2}, "ads": {"weight": 0.5, "max_queued_items": 150}}
OUTSIDER = "outsider"  # it sends nothing, so it must find nothing
COUNTED = (*FINAL_STATES, "prompt_tokens", "completion_tokens")


def set_up_tenants(stack):
    for name, settings in TENANTS.items():
        set_tenant(stack, name, **settings)


@asynccontextmanager
async def clients_of(url, names):
    async with AsyncExitStack() as opened:
        yield {name: await opened.enter_async_context(AsyncClient(url, tenant=name)) for name in names}


async def is_reached(attempt):
    try:
        await attempt
    except UnknownRequest:
        return False
    return True


def usage_of(stack, entries):
    """By tenant and model, what these entries must add to the usage.

    A success counts what its caller saw in its result. Any other ending has no result, so its record says.
    """
    due = defaultdict(Counter)
    for entry in entries:
        if not entry.first:
            continue
        prompt, completion = entry.first.tokens
        if entry.first.state != "succeeded":
            record = record_of(stack, entry.stored_id)
            prompt, completion = record.get("prompt", 0), record.get("completion", 0)
        counts = {entry.first.state: 1, "prompt_tokens": prompt, "completion_tokens": completion}
        due[entry.tenant, entry.model].update(counts)
    return due


def check_usage(stack, *parts):
    """The days and the metrics' totals must each come to the sum of these results of `usage_of`."""
    days, totals = defaultdict(Counter), defaultdict(Counter)
    with connect(stack) as connection:
        for row in read_usage(connection):
            days[row.tenant, row.model].update(row.model_dump(include=set(COUNTED)))
        for (queue, tenant), counts in read_totals(connection, list(stack.survey().queues)).items():
            totals[tenant, name_of_queue(queue)].update(counts)
    for tenant, model in sorted(set().union(days, totals, *parts)):
        for what in COUNTED:
            due = sum(part[tenant, model][what] for part in parts)
            for name, kept in (("usage", days), ("total", totals)):
                if (counted := kept[tenant, model][what]) != due:
                    yield f"the {name} of {tenant} has {counted} {what} of {model}, and its results {due}"
