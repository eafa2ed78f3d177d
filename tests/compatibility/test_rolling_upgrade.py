"""A release's producers and workers, on one Redis with today's."""

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import busload
from busload.kinds.embed import EmbedBody
from tests.compatibility.files import rows_for, rows_in, write_texts
from tests.compatibility.releases import Tree
from tests.compatibility.traffic import REQUESTS, read, start_workers, stop_workers, submit
from tests.support.cheap import answer_of, vector_of
from tests.support.gateway import start_gateway
from tests.support.line import line_on
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def workers(shared_stack):
    return start_workers(shared_stack)


def test_a_release_that_is_not_in_the_history_fails_with_advice(tmp_path):
    with pytest.raises(pytest.fail.Exception, match="git fetch --unshallow"):
        Tree.of_commit("0" * 40, tmp_path)


def test_code_that_finds_another_busload_than_it_was_meant_to_fails(tmp_path):
    def nothing():
        pass

    with pytest.raises(AssertionError, match="are not from"):
        Tree(tmp_path).call(nothing)


def test_a_released_worker_imports_the_release(old, tmp_path):
    (tmp_path / "origin.py").write_text(
        "import busload, sys\n"
        "origin = busload.batched(name='origin')(lambda names: [sys.modules[n].__file__ for n in names])"
    )
    old.worker(task="origin:origin", env={"PYTHONPATH": str(tmp_path)})
    with busload.Client(old.url) as client:
        for module in "busload", "busload.workers":
            assert client.submit("origin", module).result(60).output.startswith(str(old.release.root))


def test_the_released_client_is_answered_by_todays_workers(shared_old, workers):
    ids = shared_old.call(submit, shared_old.url, REQUESTS)
    seen = dict(zip(ids, shared_old.call(read, shared_old.url, ids), strict=True))
    results = {name: outcome["result"] for name, outcome in seen.items()}

    assert results["embed"]["vectors"] == [vector_of(t, 4).tolist() for t in REQUESTS["embed"][1]["input"]]
    assert [item["truncated"] for item in results["embed"]["items"]] == [False, False, True]
    codes = [item.get("code") for item in results["embed-partly"]["items"]]
    assert codes == [None, "empty_input", "not_finite", "input_too_long"]
    assert results["generate"]["text"] == answer_of("the bus", 5)
    assert "".join(chunk["text"] for chunk in seen["generate"]["stream"]) == answer_of("the bus", 5)
    assert [item["text"] for item in results["generate-chat"]["items"]] == [answer_of("hi", 8)] * 2
    assert (results["rerank"]["scores"], results["rerank"]["ranking"]) == ([0, 2, 1], [1, 2])
    assert results["task"]["output"] == 5
    assert {name: results[name]["code"] for name in ids if seen[name]["status"] != "succeeded"} == {
        "embed-failed": "model_error",
        "embed-invalid": "invalid_request",
        "generate-failed": "model_error",
        "task-failed": "model_error",
    }


def test_a_request_past_todays_limits_from_the_released_client_fails_alone_and_says_why(shared_old, workers):
    def send():
        def outcome(handle):
            try:
                return handle.result(60).items[0]
            except busload.BusloadError as error:
                return str(error), error.code

        with busload.Client() as client:
            flood = outcome(client.generate(["a"] * 4, n=128, max_tokens=500, logprobs=20))
            brackets = outcome(client.submit("length", [[]] * 500_000))
            return flood, brackets, outcome(client.submit("length", "a bus"))

    (flood, flood_code), (brackets, brackets_code), length = shared_old.call(send)
    assert flood_code == "result_too_large" and "lower max_tokens" in flood
    assert brackets_code == "request_too_large" and "the limit is 500,000" in brackets
    assert length == 5


def test_what_only_todays_client_takes_is_answered_by_released_workers(shared_old, workers):
    released = [shared_old.cheap(kind, name="released", wait=False) for kind in ("generate", "rerank")]
    for worker in released:
        shared_old.ready(worker)
    parts = [{"type": "text", "text": "sun"}, {"type": "text", "text": "flower"}]
    turns = [{"role": "assistant", "content": None}, {"role": "user", "content": parts}]

    with busload.Client(shared_old.url) as client:
        chat = client.generate(messages=turns, stop="", min_p=0, top_k=0, model="released")
        assert chat.result(60).text == answer_of("sun\nflower", 8)
        for top_n in (0, -1):
            assert client.rerank("b", ["a", "b"], top_n=top_n, model="released").result(60).ranking == [1, 0]
    stop_workers(released)


@pytest.mark.slow
def test_a_response_that_a_released_worker_answered_is_stored_and_continued(old, stack):
    old.cheap("generate")
    responses = start_gateway(stack).openai.responses
    first = responses.create(input="a bus", instructions="Be brief.")
    assert (responses.retrieve(first.id), first.output_text) == (first, answer_of("a bus", 8))
    assert responses.create(previous_response_id=first.id).output_text == answer_of(first.output_text, 8)


def test_the_released_asyncio_client_cancels_what_todays_worker_runs(shared_old, workers):
    def cancel_midway():
        import asyncio

        async def main():
            async with busload.AsyncClient() as client:
                handle = await client.generate("!gate never")
                await anext(handle.stream(timeout=60))
                return [await handle.status(), await handle.cancel(), await handle.status()]

        return asyncio.run(main())

    assert shared_old.call(cancel_midway) == ["running", True, "cancelled"]


def test_stock_celery_calls_todays_workers_as_the_released_manual_says(shared_old, workers):
    def send(url):
        from tests.support.stock import stock_celery

        calls = [
            ("busload.embed", "busload.embed.cheap", {"input": ["a bus"]}),
            ("busload.generate", "busload.generate.cheap", {"prompt": "the bus", "max_tokens": 2}),
            ("busload.rerank", "busload.rerank.cheap", {"query": "bus", "documents": ["tea", "a bus"]}),
            ("length", "busload.task.length", {"input": "a bus"}),
            ("busload.embed", "busload.embed.cheap", {"input": 7}),
        ]
        with stock_celery(url) as app:
            sent = [app.send_task(task, queue=queue, kwargs=body) for task, queue, body in calls]
            *results, error = [each.get(timeout=60, propagate=False) for each in sent]
        return [*results, repr(error)]

    embedded, generated, reranked, measured, error = shared_old.call(send, shared_old.url)
    assert embedded.keys() >= {"items", "model", "fingerprint", "usage", "timing"}
    assert embedded["items"][0]["embedding"] == vector_of("a bus").tolist()
    assert generated["items"][0]["text"] == answer_of("the bus", 2)
    assert [entry["index"] for entry in reranked["results"]] == [1, 0]
    assert measured["items"][0]["output"] == 5
    assert error.startswith("ValueError") and "invalid_request" in error


def test_the_released_file_jobs_run_on_todays_workers(shared_old, workers, tmp_path):
    texts = ["", *(f"stop {n}" for n in range(200))]
    source = write_texts(tmp_path / "in.jsonl", texts)
    outputs = {kind: tmp_path / f"{kind}.jsonl" for kind in ("embed", "generate")}
    jobs = {kind: shared_old.start(kind, source, output=output) for kind, output in outputs.items()}
    for kind, job in jobs.items():
        assert job.wait() == 3, job.log
        assert rows_in(outputs[kind]) == rows_for(kind, texts)


@pytest.mark.slow
def test_todays_job_takes_the_version_of_a_released_worker(old, tmp_path):
    old.cheap()
    source, output = write_texts(tmp_path / "in.jsonl", ["a bus"]), tmp_path / "out.jsonl"
    busload.embed_file(source, output, url=old.url)
    assert rows_in(output) == rows_for("embed", ["a bus"])


def items_answered(worker):
    page = httpx.get(f"{worker.metrics_url}/metrics", timeout=60, trust_env=False).text
    samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == "busload_items_total")


def test_a_released_worker_drains_beside_todays(shared_stack, shared_old):
    options = {"name": "both", "wait": False, "max_batch_size": 2, "env": {"CHEAP_CALL_MS": "5"}}
    pair = [side.cheap(**options) for side in (shared_old, shared_stack)]
    for worker in pair:
        shared_stack.ready(worker)
    texts = []

    def both_have_answered():
        more = [f"stop {len(texts) + n}" for n in range(40)]
        texts.extend(more)
        handles = [client.embed(text, model="both", priority=n % 10) for n, text in enumerate(more)]
        assert [h.result(60).vectors[0].tolist() for h in handles] == [vector_of(t).tolist() for t in more]
        return all(map(items_answered, pair))

    with busload.Client(shared_stack.url) as client:
        wait_until(both_have_answered)
    wait_until(lambda: sum(map(items_answered, pair)) == len(texts), what="each text to be answered once")


@pytest.mark.parametrize("dies", ["released", "today's"])
def test_an_answer_whose_worker_is_killed_is_finished_by_the_other_version(stack, old, client, dies):
    first, second = (old, stack) if dies == "released" else (stack, old)
    victim = first.cheap("generate", lease=1)
    handle = client.generate("!gate kill")
    stream = handle.stream(timeout=60)
    chunks = [next(stream)]
    victim.kill()
    stack.open_gate("kill")
    second.cheap("generate", lease=1, wait=False)
    chunks += stream
    assert "".join(chunk.text for chunk in chunks) == handle.result(60).text == answer_of("!gate kill", 8)


def test_a_later_kind_disturbs_none_of_the_releases_clients_workers_or_commands(stack, old, client):
    def embed():
        return busload.Client().embed("a bus").result(60).vectors[0].tolist()

    stack.cheap("classify", "labeller")
    old.cheap()
    assert old.call(embed) == vector_of("a bus").tolist()
    for command in (["status"], ["models", "list"]):
        done = old.run(*command)
        assert (done.returncode, "cheap" in done.stdout) == (0, True), done.stderr
    assert client.classify("a bus").result(60).labels == ["bus"]


def test_a_later_field_never_reaches_a_released_worker(stack, old, client, monkeypatch):
    monkeypatch.setattr(EmbedBody, "later_fields", {"dimensions": 2})
    released = old.cheap()
    with pytest.raises(busload.InvalidRequest, match="dimensions is not supported by any running worker"):
        client.embed("a bus", dimensions=4)
    released.stop()

    waiting = [client.embed("a bus", dimensions=4, priority=priority) for priority in (0, 9, 9)]
    old.cheap()
    assert client.embed("a tram", priority=9).result(60).vectors.shape == (1, 8)
    assert [handle.status() for handle in waiting] == ["queued"] * 3
    assert waiting.pop().cancel()
    assert [lane.length for lane in stack.survey().queues["busload.embed.cheap"].lanes] == [1, 0, 0, 1]

    stack.cheap()
    assert [handle.result(60).vectors.shape for handle in waiting] == [(1, 4)] * 2
    assert [lane.items for lane in stack.survey().queues["busload.embed.cheap"].lanes] == [0] * 4


def test_a_huge_message_goes_whole_unless_a_running_worker_can_read_it_in_pieces(stack, old, client):
    texts = [f"{n}" + "x" * 500_000 for n in range(3)]
    released = old.cheap()
    assert client.embed(texts).result(60).vectors.shape == (3, 8)
    released.stop()
    with_no_worker = client.embed(texts)
    old.cheap()
    assert with_no_worker.result(60).vectors.shape == (3, 8)
    assert not stack.redis.client.keys("busload:pieces:*")


def test_a_released_worker_runs_nothing_that_was_withdrawn_from_a_long_lane(stack, old):
    def embed():
        return busload.Client().embed("from the release", request_id="released").status()

    redis = stack.redis.client
    with line_on(stack) as line:
        ids = line.admit(300)
        line.cancel(withdrawn := ids[1:-1:2])
    assert old.call(embed) == "queued"
    old.cheap()
    wait_until(lambda: redis.hget("busload:request:released", "state") == b"succeeded")
    wait_until(lambda: not stack.survey().queues[line.queue].lanes[0].items)

    seen = stack.survey().queues[line.queue]
    assert (seen.counters["succeeded"], seen.lanes[0].length) == (301 - len(withdrawn), 0)
    assert all(redis.ttl(f"busload:request:{id}") > 0 for id in withdrawn)
    assert not redis.keys("busload:withdrawn:*")


def test_a_tenants_request_never_reaches_a_released_worker_though_that_recovers_and_expires_it(stack, old):
    def lane():
        return stack.survey().queues["busload.embed.cheap"].lanes[0]

    redis = stack.redis.client
    with line_on(stack) as line, busload.Client(stack.url, tenant="search") as search:
        lost, late = search.embed("a bus"), search.embed("a tram", expires=3600)
        assert len(line.lease.claim([9, 0, 0, 0]).claims) == 2
        line.lease.claim([9, 0, 0, 0])  # finds the tenant idle, and forgets it
        redis.zadd("busload:leases", {line.lease.owner: 0})
        redis.hset(f"busload:request:@search:{late.id}", "deadline", 1)
        redis.zadd("busload:deadlines", {f"@search:{late.id}": 1})
        old.cheap(lease=1)
        wait_until(lambda: lost.status() == "queued")
        with pytest.raises(busload.InvalidRequest, match="tenant is not supported by any running worker"):
            search.embed("a cab")
        with busload.Client(stack.url) as client:
            client.embed("a ferry").result(60)
        assert (lost.status(), late.status(), lane().length, lane().items) == ("queued", "expired", 1, 1)
        stack.cheap(wait=False)
        assert lost.result(60).vectors[0].tolist() == vector_of("a bus").tolist()
    assert redis.hget("busload:quota:busload.embed.cheap", "named-items:0") == b"0"


@pytest.mark.slow
def test_the_released_client_calls_an_adapter_as_it_would_any_model(old, stack):
    def ask(url):
        import busload

        with busload.Client(url) as client:
            return [client.generate("hi", model=model).result(30).text for model in ("legal", None)]

    stack.cheap("generate", "base", adapter="legal=l1")
    assert old.call(ask, stack.url) == [answer_of("legalhi", 8), answer_of("hi", 8)]
