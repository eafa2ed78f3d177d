"""Tenants get tokens by their weights, whatever their texts' lengths."""

import time
from collections import Counter
from dataclasses import replace
from datetime import date, timedelta
from functools import partial
from itertools import cycle

from benchmarks import texts
from benchmarks.callers import Queue, paused
from benchmarks.checks import WrongAnswer
from benchmarks.figures import Table, Target
from benchmarks.ours import start_worker
from benchmarks.plan import Plan
from benchmarks.texts import EMBEDDER
from busload.store.usage import read_usage
from busload.wire.tenants import HEAD_START_TOKENS
from tests.support.processes import Stack
from tests.support.tenants import connect, set_tenant

BACKLOG = {"short": 15_000, "long": 1500}  # requests, by tenant
# In a turn. A tenant may be a head start ahead at any moment, and that alone must not use up the tolerance.
TOKENS = 32 * HEAD_START_TOKENS
SETTLING_TOKENS = 4000  # for what the worker claimed under the earlier weights
TOLERANCE = 0.1
LONG_TOKENS = 150


def run(plan: Plan) -> list[Table]:
    return [_shares(replace(plan, rounds=1))]


def _shares(plan: Plan) -> Table:
    long_passages = [text for text in texts.paragraphs() if texts.count_tokens(text) >= LONG_TOKENS]
    streams = {
        "short": texts.queries(),
        "long": (f"{number} {text}" for number, text in enumerate(cycle(long_passages))),
    }
    with Stack(plan.folder / "shares") as stack:
        worker = start_worker(stack, embed=EMBEDDER, lease="300")  # it is stopped while the lane fills
        backlogs = {tenant: texts.take(streams[tenant], size) for tenant, size in BACKLOG.items()}
        stack.ready(worker)

        def waiting(tenant: str) -> int:
            with connect(stack) as connection:
                return BACKLOG[tenant] - sum(row.requests for row in read_usage(connection, tenant))

        def serve(tokens: int) -> Counter[str]:
            before = tokens_served(stack)

            def enough() -> Counter[str] | None:
                time.sleep(0.1)  # asking takes from the worker's cores
                served = tokens_served(stack) - before
                return served if served.total() >= tokens else None

            served: Counter[str] = worker.wait_for(enough, timeout=600)
            return served

        def ratio(heavier: str, lighter: str) -> float:
            set_tenant(stack, heavier, weight=2)
            set_tenant(stack, lighter, weight=1)
            serve(SETTLING_TOKENS)
            served = serve(plan.size(TOKENS, 4000))
            return served[heavier] / max(served[lighter], 1)

        with paused(worker.pid):
            for tenant, backlog in backlogs.items():
                Queue(stack.url, EMBEDDER, tenant).fill(backlog)
        samples = plan.alternate(
            {
                "short texts have the weight of 2": partial(ratio, "short", "long"),
                "long texts have the weight of 2": partial(ratio, "long", "short"),
            }
        )
        if not all(map(waiting, BACKLOG)):
            raise WrongAnswer("a tenant's backlog ran out before the last turn")
    note = f"Both tenants have a backlog: of 5 to 20 tokens a text, and of {LONG_TOKENS} to 256. 2 is fair."
    table = Table.of(
        "The tokens served to a weight of 2, over those to a weight of 1", "ratio", samples, note
    )
    for row in table.rows:
        claim = f"the distance from 2 when {row.side}"
        distance = abs(row.median / 2 - 1)
        table.targets.append(
            Target(claim=claim, value=distance, bound=TOLERANCE, at_most=True, style="percent")
        )
    return table


def tokens_served(stack: Stack) -> Counter[str]:
    """By tenant, so far."""
    tokens: Counter[str] = Counter()
    with connect(stack) as connection:
        for row in read_usage(connection, since=date.today() - timedelta(2)):
            tokens[row.tenant] += row.prompt_tokens
    return tokens
