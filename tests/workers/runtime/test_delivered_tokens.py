"""The tokens that a reader has had count in its tenant's usage and limits, however the answer ends."""

from itertools import islice

import pytest

import busload
from busload.store.usage import read_usage
from tests.support.cheap import script
from tests.support.gateway import start_gateway
from tests.support.tenants import connect, set_tenant
from tests.support.waiting import wait_until

STALLS = "!gate never"  # two tokens, and three of an answer


def usage(stack, tenant="default"):
    with connect(stack) as connection:
        return [(day.prompt_tokens, day.completion_tokens) for day in read_usage(connection, tenant)]


def begun(client, **options):
    handle = client.generate(STALLS, **options)
    assert len(list(islice(handle.stream(timeout=60), 3))) == 3
    return handle


def failure_of(handle):
    with pytest.raises(busload.BusloadError) as raised:
        handle.result(60)
    return raised.value.code


@pytest.fixture(scope="module")
def served(shared_stack):
    shared_stack.cheap("generate")
    return shared_stack


def test_an_answer_that_ends_in_an_error_counts(served):
    with busload.Client(served.url, tenant="failing") as client:
        assert failure_of(client.generate("!raise")) == "model_error"
    assert usage(served, "failing") == [(1, 3)]


def test_a_failed_answer_counts_beside_one_that_succeeds(served):
    with busload.Client(served.url, tenant="mixed") as client:
        used = client.generate(["!raise", "a"], max_tokens=5).result(60).usage
    assert usage(served, "mixed") == [(used.prompt_tokens, used.completion_tokens)] == [(2, 8)]


def test_an_answer_that_fails_before_its_first_token_counts_nothing(served):
    with busload.Client(served.url, tenant="stillborn") as client:
        failure_of(client.generate(script({"error": "no"})))
    assert usage(served, "stillborn") == [(0, 0)]


def test_failed_answers_use_up_a_limit_on_tokens(served):
    set_tenant(served, "limited", tokens_per_minute=60)
    prompt = "!script [" + '"a",' * 300 + '{"error":"no"}]'
    with busload.Client(served.url, tenant="limited") as client:
        failure_of(client.generate(prompt))
        with pytest.raises(busload.RateLimited):
            client.generate("a", max_tokens=1)


def test_a_cancelled_answer_counts_once_though_its_worker_reports_it_too(served):
    with busload.Client(served.url, tenant="cancelling") as client:
        handle = begun(client)
        handle.cancel()
    wait_until(lambda: '"queue_ms": null' not in served.run("request", handle.id, "--json").stdout)
    assert usage(served, "cancelling") == [(2, 3)]


@pytest.mark.slow
def test_an_answer_whose_caller_hangs_up_counts(served):
    chat = {"model": "cheap", "messages": [{"role": "user", "content": STALLS}], "stream": True}
    with start_gateway(served).openai.chat.completions.create(**chat) as stream:
        list(islice(stream, 4))  # the first has only the role
    assert wait_until(lambda: usage(served)) == [(2, 3)]


def test_an_answer_that_is_cancelled_after_its_worker_died_counts(stack, client):
    worker = stack.cheap("generate")
    handle = begun(client)
    worker.kill()
    handle.cancel()
    assert usage(stack) == [(2, 3)]


@pytest.mark.slow
def test_an_answer_that_expires_after_its_worker_died_counts(stack, client):
    worker = stack.cheap("generate")
    handle = begun(client, expires=3)
    worker.kill()
    assert (failure_of(handle), usage(stack)) == ("expired", [(2, 3)])


@pytest.mark.slow
def test_an_answer_whose_version_is_gone_counts(stack, client):
    worker = stack.cheap("generate", lease=1, version_wait=1)
    handle = begun(client)
    worker.kill()
    stack.cheap("generate", lease=1, env={"CHEAP_FINGERPRINT": "cheap-2"})
    assert (failure_of(handle), usage(stack)) == ("fingerprint_mismatch", [(2, 3)])


@pytest.mark.slow
def test_an_answer_that_ends_as_poison_counts(stack, client):
    worker = stack.cheap("generate", lease=1)
    handle = begun(client)
    for _ in range(3):
        wait_until(lambda node=worker.node: node in stack.run("request", handle.id).stdout)
        worker.kill()
        worker = stack.cheap("generate", lease=1)
    assert (failure_of(handle), usage(stack)) == ("poison", [(2, 3)])
