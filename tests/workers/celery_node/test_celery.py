"""Stock Celery against a busload worker. These also hold what we assume of Celery's and kombu's internals."""

import json
import subprocess
import sys
import time
import uuid

import pytest
from celery import chord, group
from celery.exceptions import ChordError, TaskRevokedError

import busload
from busload.store.claims import Update
from busload.store.leases import Lease
from busload.wire.messages import encode_message
from busload.wire.results import encode_success
from tests.support.cheap import answer_of, vector_of
from tests.support.line import line_on
from tests.support.processes import Stack
from tests.support.stock import stock_celery
from tests.support.waiting import wait_until

QUEUE = "busload.embed.cheap"


@pytest.fixture(scope="module")
def stack(shared_stack):
    options = ["--pool", "solo", "--without-mingle", "--without-gossip", "-n", "service@test"]
    shared_stack.spawn([sys.executable, "-m", "celery", "-A", "tests.support.service", "worker", *options])
    generator = shared_stack.cheap("generate", wait=False)
    shared_stack.embedder = shared_stack.cheap(env={"CHEAP_RECORD": "1", "CHEAP_DIMENSIONS": "1024"})
    shared_stack.ready(generator)
    return shared_stack


@pytest.fixture(scope="module")
def app(stack):
    with stock_celery(stack.url) as app:
        yield app


@pytest.fixture
def embed(app):
    return lambda text, **fields: app.signature("busload.embed", (), {"input": text, **fields}, queue=QUEUE)


@pytest.fixture
def echo(app):
    return app.signature("service.echo")


def vector(result):
    return result["items"][0]["embedding"][:8]


def unique():
    return uuid.uuid4().hex


def runs_of(stack, text):
    return sum(call.count(text) for call in stack.calls())


def test_send_task_and_get(app):
    result = app.send_task("busload.embed", kwargs={"input": ["a", "", "b \ud83d"]}, queue=QUEUE).get(60)
    assert vector(result) == vector_of("a").tolist()
    assert result["items"][1] == {"error": {"code": "empty_input", "message": "the text is empty"}}
    assert result["items"][2]["embedding"][:8] == vector_of("b \ufffd").tolist()
    assert set(result) == {"items", "model", "fingerprint", "usage", "timing"}
    assert set(result["timing"]) == {"queue_ms", "compute_ms", "batch_size"}


def test_each_side_can_read_the_others_requests(app, embed, client):
    assert app.AsyncResult(client.generate("a").id).get(60)["items"][0]["text"] == answer_of("a", 8)
    (stock := embed("a").delay()).get(60)
    assert client.handle(stock.id).result().vectors[0, :8].tolist() == vector_of("a").tolist()


def test_a_stock_celery_worker_can_read_our_messages(stack):
    message = encode_message(key := unique(), "a digest", "service.echo", "celery", 0, b'{"value": 5}', {})
    stack.redis.client.lpush("celery", message)
    stored = wait_until(lambda: stack.redis.client.get(f"celery-task-meta-{key}"))
    assert json.loads(stored)["result"] == {"echo": 5}


def test_a_failure_is_readable_where_busload_is_not_installed(stack):
    script = f"""
import sys; sys.modules["busload"] = None
from celery import Celery
app = Celery(broker={stack.url!r}, backend={stack.url!r})
for kwargs in ({{"input": 5}}, {{"input": "!raise"}}):
    print(repr(app.send_task("busload.embed", kwargs=kwargs, queue={QUEUE!r}).get(60, propagate=False)))
"""
    assert subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    ).stdout.splitlines() == [
        "ValueError('invalid_request: input: expected a string or a list of strings, got int')",
        "RuntimeError('model_error: ValueError: cannot take !raise')",
    ]


def test_a_result_too_large_to_publish_is_refused_before_it_is_computed(stack, embed):
    with pytest.raises(ValueError, match="result_too_large"):
        embed([text := unique()] * 2048).delay().get(60)
    assert runs_of(stack, text) == 0


def test_a_countdown_waits_outside_any_lease_and_runs_once(stack, embed):
    began = time.monotonic()
    result = embed(text := unique()).apply_async(countdown=1.5)
    distant = embed(never := unique()).apply_async(countdown=3600)
    assert vector(result.get(60)) == vector_of(text).tolist()
    assert time.monotonic() - began >= 1.49
    assert (runs_of(stack, text), runs_of(stack, never), stack.survey().delayed) == (1, 0, 1)
    distant.revoke()
    wait_until(lambda: stack.survey().delayed == 0)


@pytest.mark.parametrize("options", [{"expires": 0}, {"expires": 0.3, "countdown": 3600}])
def test_an_expired_task_is_revoked_with_the_reason(stack, embed, options):
    with pytest.raises(TaskRevokedError, match="expired"):
        embed(text := unique()).apply_async(**options).get(60)
    assert runs_of(stack, text) == 0


def test_revoke_cancels_a_task_before_or_after_it_is_claimed_and_spares_a_final_one(
    app, stack, embed, client
):
    (failed := embed("!raise").delay()).get(60, propagate=False)
    running = app.send_task(
        "busload.generate", kwargs={"prompt": "!gate never"}, queue="busload.generate.cheap"
    )
    wait_until(lambda: stack.redis.client.exists(f"busload:stream:{running.id}"))
    app.control.revoke(
        [failed.id, running.id, early := unique()], destination=[stack.embedder.node], reply=True
    )
    wait_until(lambda: stack.redis.client.exists(f"busload:request:{early}"))
    assert client.handle(running.id).status() == "cancelled"
    with pytest.raises(TaskRevokedError, match="cancelled"):
        embed(text := unique()).apply_async(task_id=early).get(60)
    embed("behind it").delay().get(60)
    assert runs_of(stack, text) == 0
    assert app.backend.get_task_meta(failed.id, cache=False)["status"] == "FAILURE"


def test_link_and_link_error(app, embed, echo):
    on_success, on_failure = echo.clone(task_id=unique()), echo.clone(task_id=unique())
    embed("a").apply_async(link=on_success)
    failing = embed("!raise").apply_async(link_error=on_failure)
    assert vector(app.AsyncResult(on_success.id).get(60)["echo"]) == vector_of("a").tolist()
    assert app.AsyncResult(on_failure.id).get(60) == {"echo": failing.id}


def test_a_chain_runs_through_busload_and_out_again(app, embed, echo):
    # It has no queue, so busload routes it to the default model.
    generate = app.signature("busload.generate", (), {"prompt": "p"}, immutable=True)
    last = (echo.clone([1]) | embed("a").set(immutable=True) | generate | echo).delay().get(60)
    assert last["echo"]["items"][0]["text"] == answer_of("p", 8)


def test_a_parents_result_fills_a_missing_input(app):
    assert vector(app.send_task("busload.embed", args=["a"], queue=QUEUE).get(60)) == vector_of("a").tolist()


@pytest.mark.parametrize(("text", "options"), [("!raise", {}), ("a", {"expires": 0})])
def test_the_rest_of_a_broken_chain_ends_too(app, embed, echo, text, options):
    last = (embed(text).set(**options) | echo | echo).delay()
    wait_until(app.AsyncResult(last.id).ready)
    assert not app.AsyncResult(last.id).successful()


def test_groups_and_chords_keep_their_order(app, embed, echo):
    texts = [f"text {n}" for n in range(20)]
    expected = [vector_of(text).tolist() for text in texts]
    assert [vector(each) for each in group([embed(t) for t in texts], app=app).delay().get(60)] == expected
    assert [
        vector(each) for each in chord([embed(t) for t in texts], app=app)(echo).get(60)["echo"]
    ] == expected
    with pytest.raises((ChordError, RuntimeError), match="cannot take"):
        chord([embed("a"), embed("!raise")], app=app)(echo).get(60)


def test_inspect_shows_the_queue_and_what_is_running_but_no_text(app, stack, embed):
    result = embed(text := f"!gate {(gate := unique())}").delay()
    node = stack.embedder.node
    ask = app.control.inspect([node], timeout=30)
    wait_until(lambda: runs_of(stack, text))
    answers = [ask.active(), ask.active_queues(), ask.registered(), ask.query_task(result.id), ask.stats()]
    active, queues, registered, queried, stats = (answer[node] for answer in answers)
    stack.open_gate(gate)
    assert ([task["id"] for task in active], queried[result.id][0]) == ([result.id], "active")
    assert ([queue["name"] for queue in queues], registered) == ([QUEUE], ["busload.embed"])
    assert stats["pid"] == stack.embedder.pid
    assert gate not in str(answers)


def test_what_is_no_message_is_dead_lettered_and_the_worker_goes_on(app, stack, embed):
    stack.run("dead", "purge", "--all")
    junk = [b"\xff\x00 junk", b"{}", b"[]", b'{"headers": {"id": "\xff"}}', b'{"headers": {"id": "no-body"}}']
    stack.redis.client.lpush(QUEUE, *junk)
    for options in ({"name": "busload.embed", "serializer": "pickle"}, {"name": "os.system"}):
        with pytest.raises(ValueError, match="unreadable_message"):
            app.send_task(kwargs={"input": "a"}, queue=QUEUE, **options).get(60)
    assert vector(embed("a").delay().get(60)) == vector_of("a").tolist()
    assert [letter["reason"] for letter in json.loads(stack.run("dead", "list", "--json").stdout)] == [
        "unreadable"
    ] * 7
    assert stack.run("dead", "retry", "no-body").returncode == 1

    stack.redis.client.lpush(QUEUE, *[b"junk"] * 1100)
    embed("a").delay().get(60)
    assert stack.run("dead", "purge", "--all").stdout == "Purged 1000 dead letter(s).\n"


def test_stock_priorities_are_lanes_and_count_against_the_limit(tmp_path):
    with Stack(tmp_path) as stack, stock_celery(stack.url) as app, busload.Client(stack.url) as client:
        stack.cheap(max_queued_items=1).stop()
        for priority in (9, 4, 0):
            app.send_task("busload.embed", kwargs={"input": str(priority)}, queue=QUEUE, priority=priority)
        with pytest.raises(busload.Overloaded):
            client.embed("a", priority=3)
        stack.cheap(env={"CHEAP_RECORD": "1"})
        wait_until(lambda: len(stack.calls()) == 3)
        assert stack.calls() == [["0"], ["4"], ["9"]]


def test_a_callback_is_sent_though_its_worker_died_just_after_storing_the_result(tmp_path):
    with Stack(tmp_path) as stack, stock_celery(stack.url) as app:
        app.send_task("busload.embed", kwargs={"input": "a"}, queue=QUEUE, link=app.signature("service.echo"))
        with line_on(stack) as line:
            doomed = Lease(line.connection, "doomed", seconds=0.5, result_ttl=60)
            (claim,) = doomed.claim(QUEUE, line.generation, [1, 0, 0, 0]).claims
            result = encode_success(claim.id, [], "m", {})
            doomed.settle([Update(claim, state="succeeded", result=result, callbacks=True)])
            assert len(doomed.callbacks([], limit=1)) == 1

        stack.cheap("generate")
        wait_until(lambda: stack.survey().callbacks == 0)
        (message,) = stack.redis.client.lrange("celery", 0, -1)
        assert json.loads(message)["headers"]["parent_id"] == claim.id
        assert stack.redis.client.ttl(f"busload:request:{claim.id}") > 0


def test_a_callback_waits_while_redis_refuses_the_connection_that_routes_it(tmp_path):
    with Stack(tmp_path) as stack, stock_celery(stack.url) as app:
        stack.cheap(lease=1)
        redis = stack.redis.client

        def send(text, **link_options):
            link = app.signature("service.echo", **link_options)
            return app.send_task("busload.embed", kwargs={"input": text}, queue=QUEUE, link=link)

        send("a", queue="named")  # opens every connection but the router's
        wait_until(lambda: redis.llen("named"))
        gated = send("!gate locked")
        redis.config_set("requirepass", "rotated")  # open connections stay logged in
        stack.open_gate("locked")
        retry_times = set()

        def was_tried_again():
            if not redis.exists(f"celery-task-meta-{gated.id}"):
                return False
            retry_times.add(redis.zscore("busload:outbox", gated.id))
            return None in retry_times or len(retry_times) > 2

        wait_until(was_tried_again)
        redis.config_set("requirepass", "")
        assert None not in retry_times
        wait_until(lambda: redis.llen("celery"))
