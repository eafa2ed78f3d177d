"""Both clients, through the same tests."""

import asyncio
import inspect
import multiprocessing
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import busload
from busload import AsyncClient, AsyncHandle, Client, ItemError
from tests.support.cheap import answer_of, vector_of
from tests.support.waiting import free_port, wait_until


class Driven:
    """An AsyncClient or AsyncHandle behind the blocking one's interface."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        member = getattr(self._target, name)
        return (lambda *a, **k: self._out(member(*map(self._in, a), **k))) if callable(member) else member

    def _in(self, value):
        return [getattr(each, "_target", each) for each in value] if isinstance(value, list) else value

    def _out(self, value):
        if inspect.iscoroutine(value):
            value = self._runner.run(value)
        if inspect.isasyncgen(value):
            return iter(lambda: self._out(self._next(value)), None)
        return Driven(value, self._runner) if isinstance(value, AsyncHandle) else value

    @staticmethod
    async def _next(generator):
        return await anext(generator, None)


@pytest.fixture(scope="module")
def stack(shared_stack):
    starting = [shared_stack.cheap(kind, wait=False) for kind in ("embed", "generate", "rerank")]
    for worker in starting:
        shared_stack.ready(worker)
    return shared_stack


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    with asyncio.Runner() as runner:
        clients = []

        def connect(url):
            clients.append(Client(url) if request.param == "blocking" else Driven(AsyncClient(url), runner))
            return clients[-1]

        yield connect
        for client in clients:
            client.close()


@pytest.fixture
def client(connect, stack):
    return connect(stack.url)


def unique():
    return uuid.uuid4().hex


def test_vectors_come_back_as_float32_in_the_order_given(client):
    result = client.embed(["first", "the second"]).result(timeout=60)
    assert result.vectors.dtype == np.float32
    assert np.array_equal(result.vectors, [vector_of("first"), vector_of("the second")])
    assert (result.model, result.fingerprint, result.usage.total_tokens) == ("cheap", "cheap-1", 3)
    assert result.timing.batch_size == 2


@pytest.mark.parametrize("wrap", [tuple, iter, np.array])
def test_any_iterable_of_texts_will_do(client, wrap):
    assert client.embed(wrap(["a", "b"])).result(60).vectors.shape == (2, 8)


@pytest.mark.parametrize(
    ("text", "code"), [("", "empty_input"), ("!raise", "model_error"), ("!nan", "not_finite")]
)
def test_a_bad_item_fails_alone(client, text, code):
    handle = client.embed(["kettle", text, "spoon"])
    kettle, bad, spoon = handle.result(60).items
    assert np.array_equal([kettle.vector, spoon.vector], [vector_of("kettle"), vector_of("spoon")])
    assert (bad.code, handle.status()) == (code, "succeeded")
    with pytest.raises(ItemError, match="item 1 failed"):
        _ = handle.result().vectors


def test_a_request_whose_items_all_fail_is_failed(client):
    handle = client.embed(["", "!nan"])
    with pytest.raises(busload.RequestFailed) as raised:
        handle.result(60)
    assert [item.code for item in raised.value.items] == ["empty_input", "not_finite"]
    assert handle.status() == "failed"


def test_a_long_text_is_cut_only_if_that_is_asked_for(client):
    texts = ["short", "word " * 3000]
    assert [item.truncated for item in client.embed(texts, truncate=True).result(60).items] == [False, True]
    assert client.embed(texts).result(60).items[1].code == "input_too_long"


def test_half_a_surrogate_pair_becomes_the_replacement_character(client):
    assert np.array_equal(client.embed("bus \ud83d").result(60).vectors[0], vector_of("bus \ufffd"))


def test_another_client_can_take_up_a_request_by_its_id(client, connect, stack):
    gate = unique()
    handle = client.embed(f"!gate {gate}")
    elsewhere = connect(stack.url).handle(handle.id)
    wait_until(lambda: elsewhere.status() == "running")
    for timeout in (0, 0.05):
        with pytest.raises(TimeoutError):
            elsewhere.result(timeout)
    stack.open_gate(gate)
    assert np.array_equal(elsewhere.result(60).vectors[0], vector_of(f"!gate {gate}"))
    assert handle.result(timeout=0).id == handle.id


def test_as_completed_yields_in_order_of_ending(client, stack):
    gate = unique()
    slow, quick, failing = client.generate(f"!gate {gate}"), client.embed("quick"), client.embed("")
    ending = client.as_completed([slow, quick, failing], timeout=60)
    assert {next(ending).id, next(ending).id} == {quick.id, failing.id}
    with pytest.raises(busload.ResultTimeout, match="1 of 1"):
        next(client.as_completed([slow], timeout=0.05))
    stack.open_gate(gate)
    assert [handle.id for handle in ending] == [slow.id]


def test_a_stream_can_be_read_late_and_from_an_offset(client):
    handle = client.generate(messages=[{"role": "user", "content": "hello"}], max_tokens=1500)
    result = handle.result(60)
    assert (result.text, result.finish_reason) == (answer_of("hello", 1500), "length")
    chunks = list(handle.stream())
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert list(handle.stream(offset=chunks[1200].offset)) == chunks[1201:]


def test_a_stream_that_fails_ends_in_an_error_after_its_text(client):
    text = ""
    with pytest.raises(busload.RequestFailed, match="the model raised"):
        for chunk in client.generate("!raise").stream(timeout=60):
            text += chunk.text
    assert text == answer_of("!raise", 3)


def test_each_prompt_gets_n_answers_and_counts_once(client):
    result = client.generate(["one", "", "two words"], n=2, max_tokens=3, logprobs=1).result(60)
    texts = [getattr(item, "text", None) for item in result.items]
    assert texts == [answer_of("one", 3)] * 2 + [None] * 2 + [answer_of("two words", 3)] * 2
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (3, 12)
    assert "".join(entry["token"] for entry in result.items[0].logprobs) == texts[0]


def test_rerank_passes_its_activation_on(client):
    assert client.rerank("tea", ["bus"], activation="sigmoid").result(30).scores == [0.5]


def test_rerank_scores_every_document_and_ranks_the_best(client):
    result = client.rerank("red bus", ["a tram", "a red bus", "a bus"], top_n=2).result(60)
    assert (result.scores, result.ranking) == ([0, 2, 1], [1, 2])


def test_a_request_id_is_an_idempotency_key(client, stack):
    key = unique()
    accepted = stack.survey().queues["busload.embed.cheap"].totals.get("accepted", 0)
    first = client.embed("same", request_id=key)
    assert client.embed(["same"], request_id=key, model="cheap", priority=3).id == first.id == key
    first.result(60)
    assert client.embed("same", request_id=key).status() == "succeeded"
    assert stack.survey().queues["busload.embed.cheap"].totals["accepted"] == accepted + 1
    with pytest.raises(busload.Conflict):
        client.embed("other", request_id=key)


def test_an_id_cannot_reach_another_apps_result(client, stack):
    stack.redis.client.set(f"celery-task-meta-{(key := unique())}", "theirs")
    with pytest.raises(busload.Conflict):
        client.embed("a", request_id=key)
    for ask in (client.handle(key).status, client.handle(key).cancel, client.handle(key).result):
        with pytest.raises(busload.UnknownRequest):
            ask()
    assert stack.redis.client.get(f"celery-task-meta-{key}") == b"theirs"


def test_a_pinned_fingerprint_must_be_the_models(client):
    assert client.embed("a", fingerprint="cheap-1").result(60).fingerprint == "cheap-1"
    with pytest.raises(busload.Conflict, match="cheap-1"):
        client.embed("a", fingerprint="another")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda c: c.embed(5),
            busload.InvalidRequest,
            "input: expected a string or a list of strings, got int",
        ),
        (lambda c: c.embed(b"a"), busload.InvalidRequest, "got bytes"),
        (lambda c: c.embed([]), busload.InvalidRequest, "input: .* at least 1"),
        (lambda c: c.embed(["a", None]), busload.InvalidRequest, r"input\[1\]"),
        (lambda c: c.embed([[9906, 1917]]), busload.InvalidRequest, "check_embedding_ctx_length=False"),
        (lambda c: c.embed(["a"] * 2049), busload.RequestTooLarge, "2,049 items; the limit is 2,048"),
        (lambda c: c.embed("a" * 1_000_001), busload.RequestTooLarge, "1,000,001 characters"),
        (lambda c: c.embed(["a" * 10**6] * 17), busload.RequestTooLarge, "so split it"),
        (lambda c: c.embed("a", model="bert"), busload.UnknownModel, "'bert'; the known ones are 'cheap'"),
        (lambda c: c.embed("a", priority=10), busload.InvalidRequest, "priority"),
        (lambda c: c.embed("a", expires=float("nan")), busload.InvalidRequest, "expires"),
        (lambda c: c.embed("a", request_id="a\r\nb"), busload.InvalidRequest, "request_id"),
        (lambda c: c.generate(), busload.InvalidRequest, "either prompt or messages"),
        (lambda c: c.generate("a", temperature=-1), busload.InvalidRequest, "temperature"),
        (lambda c: c.generate("a", max_token=5), busload.InvalidRequest, "max_token is not supported"),
        (lambda c: c.submit("nothing", 1), busload.UnknownModel, "no task named 'nothing'"),
        (lambda c: c.submit("nothing", {1, 2}), busload.InvalidRequest, "cannot be sent as JSON"),
        (lambda c: c.embed("a", dimensions=9).result(60), busload.RequestFailed, "has 8 dimensions"),
        (lambda c: next(c.embed("a").stream()), busload.InvalidRequest, "only a generation streams"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(client, call, error, words):
    with pytest.raises(error, match=words):
        call(client)


def test_an_unreachable_redis_is_named_without_its_password(connect):
    port = free_port()
    with pytest.raises(busload.RedisUnavailable, match=f"redis://127.0.0.1:{port}/0") as raised:
        connect(f"redis://:hunter2@127.0.0.1:{port}/0").embed("a")
    assert "hunter2" not in str(raised.value)


def embeds_rightly(client, tag, count=30):
    handles = {f"{tag} {n}": client.embed(f"{tag} {n}") for n in range(count)}
    return all(
        np.array_equal(handle.result(60).vectors[0], vector_of(text)) for text, handle in handles.items()
    )


def test_threads_share_a_client_and_its_two_connections(stack):
    before = {entry["id"] for entry in stack.redis.client.client_list()}
    with Client(stack.url) as client, ThreadPoolExecutor(16) as pool:
        assert all(pool.map(lambda n: embeds_rightly(client, f"thread {n}"), range(16)))
        assert len({entry["id"] for entry in stack.redis.client.client_list()} - before) <= 2


def test_closing_a_client_ends_its_waits(stack):
    gate = unique()

    async def close_under_a_waiter():
        client = AsyncClient(stack.url)
        handle = await client.generate(f"!gate {gate}")
        waiter = asyncio.create_task(handle.result(60))
        await handle.status()
        await client.close()
        with pytest.raises(busload.BusloadError, match="closed during the wait"):
            await waiter

    asyncio.run(close_under_a_waiter())
    stack.open_gate(gate)


def test_results_too_large_for_one_reply_all_arrive(stack):
    stack.cheap(name="wide", env={"CHEAP_DIMENSIONS": "4096"})
    with Client(stack.url) as client:
        handles = [client.embed([f"text {n}"] * 100, model="wide") for n in range(12)]
        wait_until(lambda: handles[-1].status() == "succeeded")
        shapes = [handle.result().vectors.shape for handle in client.as_completed(handles, 60)]
    assert shapes == [(100, 4096)] * 12


def test_a_client_works_on_both_sides_of_a_fork(stack):
    with Client(stack.url) as client:
        assert embeds_rightly(client, "before")
        fork = multiprocessing.get_context("fork")
        children = [
            fork.Process(target=lambda n=n: sys.exit(not embeds_rightly(client, n))) for n in range(3)
        ]
        for child in children:
            child.start()
        assert embeds_rightly(client, "meanwhile")
        for child in children:
            child.join(60)
        assert [child.exitcode for child in children] == [0, 0, 0]
        assert embeds_rightly(client, "after")


def test_an_async_client_outlives_an_event_loop(stack):
    client = AsyncClient(stack.url)

    async def embed():
        return (await (await client.embed("a")).result(60)).vectors.shape

    assert asyncio.run(embed()) == asyncio.run(embed()) == (1, 8)


def test_a_script_that_never_closes_its_client_exits_quietly_and_imports_no_torch(stack):
    script = f"import busload, sys; busload.Client({stack.url!r}).embed('a').result(60)\n"
    script += "print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "False\n", "")
