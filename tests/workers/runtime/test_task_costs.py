"""A task's setup and cost, in a real worker. Its backlog is queued while the setup waits at a gate."""

import pytest

import busload
from busload.store.usage import read_usage
from tests.support import service
from tests.support.tenants import connect, set_tenant
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("backlog")

# Of one length, so that admission expects as much of each.
COSTS = {"dear": "90000", "cheap": "10000"}
REQUESTS = 90
MAX_BATCH_TOKENS = 200_000


@pytest.fixture(scope="module")
def stack(shared_stack):
    task = f"{service.__name__}:weigh"
    shared_stack.worker(task=task, max_batch_tokens=MAX_BATCH_TOKENS, wait=False)
    return shared_stack


@pytest.fixture(scope="module")
def backlog(stack):
    """Each tenant's results."""
    wait_until(lambda: stack.survey().workers)
    with busload.Client(stack.url, tenant="dear") as dear, busload.Client(stack.url, tenant="cheap") as cheap:
        handles = {
            tenant: [client.submit("weigh", COSTS[tenant]) for _ in range(REQUESTS)]
            for tenant, client in [("dear", dear), ("cheap", cheap)]
        }
        stack.state_in_setup = stack.survey().workers[0].state
        stack.open_gate("setup")
        return {tenant: [handle.result(60) for handle in handles[tenant]] for tenant in COSTS}


def test_a_worker_is_not_ready_until_its_setup_returns(stack):
    assert stack.state_in_setup != "ready"


def test_batches_fill_up_to_the_token_limit(backlog):
    batches = [result.output["batch"] for results in backlog.values() for result in results]
    assert max(sum(map(int, batch)) for batch in batches) in range(180_000, MAX_BATCH_TOKENS + 1)


def test_tenants_share_by_cost(backlog):
    last = max(result.output["number"] for result in backlog["cheap"])
    meanwhile = sum(result.output["number"] <= last for result in backlog["dear"])
    assert meanwhile < REQUESTS / 2  # a ninth is fair, and all of them if each counted as one token


def test_usage_counts_the_cost(stack):
    with connect(stack) as connection:
        rows = read_usage(connection, "dear")
    assert sum(row.prompt_tokens for row in rows) == REQUESTS * int(COSTS["dear"])


def test_a_quota_of_tokens_is_charged_the_cost(stack):
    set_tenant(stack, "limited", tokens_per_minute=1000)
    with busload.Client(stack.url, tenant="limited") as client:
        client.submit("weigh", "900000").result(60)
        with pytest.raises(busload.RateLimited, match="tokens"):
            client.submit("weigh", "1")


def test_an_input_that_breaks_the_cost_function_fails(client):
    with pytest.raises(busload.RequestFailed, match="cost function raised ValueError"):
        client.submit("weigh", "much").result(60)
