"""What each way in does when its tenant is past a limit."""

import pickle

import openai
import pytest

from busload import Client, Overloaded, RateLimited, embed_file
from busload.errors import Allowance
from busload.producers.gateway.http.errors import error_reply
from tests.producers.gateway.test_batches import create, ended, lines_for
from tests.producers.jobs.files import vectors_for, vectors_in, write_texts
from tests.support.gateway import error_of, start_gateway
from tests.support.tenants import Caller, new_key, set_tenant
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stack(shared_stack):
    for worker in [shared_stack.cheap(wait=False), shared_stack.cheap("generate", "writer", wait=False)]:
        shared_stack.ready(worker)
    return shared_stack


@pytest.fixture(scope="module")
def gateway(stack):
    new_key(stack, "first")
    return start_gateway(stack)


def refusals(stack):
    return stack.survey().queues["busload.embed.cheap"].totals["refused"]


def test_every_route_answers_429_with_openais_headers(stack, gateway):
    caller = Caller(gateway, new_key(stack, "slow", requests_per_minute=1, tokens_per_minute=1000))
    assert caller.http.post("/v1/embeddings", json={"input": "a"}).is_success
    for path, body in [
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 2, "stream": True}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 2}),
        ("/v1/requests", {"kind": "embed", "body": {"input": "a"}}),
    ]:
        reply = caller.http.post(path, json=body)
        assert error_of(reply, 429)["code"] == "rate_limit_exceeded"
        assert 1 <= int(reply.headers["retry-after"]) <= 60
        assert reply.headers["x-ratelimit-limit-requests"] == "1"
        assert reply.headers["x-ratelimit-remaining-requests"] == "0"
        assert reply.headers["x-ratelimit-limit-tokens"] == "1000"
        assert 900 < int(reply.headers["x-ratelimit-remaining-tokens"]) <= 1000
    for path in ("/embed", "/"):
        reply = caller.http.post(path, json={"inputs": "a"})
        assert (reply.status_code, reply.headers["x-ratelimit-remaining-requests"]) == (429, "0")
    with pytest.raises(openai.RateLimitError):
        caller.openai.embeddings.create(model="cheap", input="a")


@pytest.mark.parametrize(
    ("seconds", "written"), [(0, "0s"), (0.0191, "20ms"), (1, "1s"), (59.5, "59.5s"), (360, "6m0s")]
)
def test_a_reset_time_is_written_as_openai_writes_it(seconds, written):
    refusal = RateLimited("", retry_after=0, limits={"queued_items": Allowance(5, 0, seconds)})
    headers = error_reply(refusal, "/v1/embeddings").headers
    assert (headers["x-ratelimit-reset-queued-items"], headers["retry-after"]) == (written, "1")


def test_python_raises_a_kind_of_overloaded_or_waits_if_told_to(stack):
    set_tenant(stack, "few", max_queued_items=2)
    with Client(stack.url, tenant="few") as client:
        client.embed(["!gate few", "b"])
        with pytest.raises(Overloaded) as refusal:
            client.embed("c", block=0.1)
        error = pickle.loads(pickle.dumps(refusal.value))
        assert isinstance(error, RateLimited) and error.retry_after > 0
        assert error.limits["queued_items"][:2] == (2, 0)
        stack.open_gate("few")
        assert client.embed("c", block=True).result(30).usage.prompt_tokens == 1


@pytest.mark.parametrize(
    ("limit", "rows"), [({"max_queued_items": 3}, 64), ({"requests_per_minute": 60}, 8 * 63)], ids=str
)
def test_a_job_slows_down_to_a_limit_even_to_one_below_a_single_request(stack, tmp_path, limit, rows):
    set_tenant(stack, name := next(iter(limit)), **limit)
    texts, before = [f"text {n}" for n in range(rows)], refusals(stack)
    output = tmp_path / "out.jsonl"
    summary = embed_file(write_texts(tmp_path / "in.jsonl", texts), output, url=stack.url, tenant=name)
    assert (summary.failed, vectors_in(output)) == (0, vectors_for(texts))
    assert refusals(stack) > before


def test_a_commands_job_runs_as_the_tenant_that_its_flag_names(stack, tmp_path):
    set_tenant(stack, "elsewhere", models=["writer"])
    texts = write_texts(tmp_path / "in.jsonl", ["a"])
    done = stack.run(
        "embed", texts, "-o", tmp_path / "out.jsonl", "--model", "cheap", "--tenant", "elsewhere"
    )
    assert done.returncode == 1 and "no embed model named 'cheap'" in done.stderr


def test_a_batch_slows_down_even_if_a_line_is_past_the_limit(stack, gateway):
    api = Caller(gateway, new_key(stack, "bulk", max_queued_items=1, tokens_per_minute=300)).openai
    before = refusals(stack)
    # The long line is estimated at over a minute's tokens.
    batch = create(api, lines_for(["!gate bulk", "x" * 2000, ["b", "c"], "d"]))
    wait_until(lambda: refusals(stack) > before)
    stack.open_gate("bulk")
    batch = ended(api, batch)
    assert (batch.status, batch.request_counts.completed) == ("completed", 4)
