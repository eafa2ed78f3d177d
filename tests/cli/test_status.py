"""`busload status`, as an operator and a script see it."""

import json
import signal

import pytest
from celery import Celery
from rich.console import Console

from busload import Client, Overloaded
from busload.cli.views.status import view
from busload.store import keys
from busload.store.connection.address import Address
from busload.store.status import read_status
from tests.support.line import line_on
from tests.support.waiting import free_port, wait_until

NAME = "[/bold][red]team:smile:/" + "long-" * 20 + "\x9b31m"


@pytest.fixture(scope="module")
def worker(shared_stack):
    """Two workers, which have answered nine requests of four items, one slow one, and one from Celery."""
    workers = [shared_stack.cheap(name=NAME, max_batch_size=8, wait=False) for _ in range(2)]
    for worker in workers:
        shared_stack.ready(worker)
    with Client(shared_stack.url) as client:
        for texts in [list("abcd")] * 9 + [["!sleep 0.5", "b", "c", "d"]]:
            client.embed(texts).result(60)
    with Celery(broker=shared_stack.url, set_as_current=False) as celery:
        long_texts = {"input": [letter * 5000 for letter in "abcd"]}
        celery.send_task("busload.embed", kwargs=long_texts, queue=f"busload.embed.{NAME}")
        celery.send_task("busload.embed", kwargs={"input": "sent without its queue"})
        celery.send_task("someone.elses")
    wait_until(lambda: shared_stack.survey().queues[f"busload.embed.{NAME}"].recent.get("requests") == 11)
    return workers[0]


def test_the_json_adds_up_what_all_workers_did(shared_stack, worker):
    status = json.loads(shared_stack.run("status", "--json").stdout)

    [model] = status["models"]
    recent, seconds = model["recent"], status["recent_seconds"]
    assert (model["kind"], model["name"], model["default"]) == ("embed", NAME, True)
    assert (model["workers_wanted"], len(model["workers"]), status["stranded"]) == (1, 2, 1)
    assert (model["totals"]["accepted"], model["totals"]["succeeded"]) == (10, 11)
    assert recent["arrived_items_per_second"] == recent["items_per_second"] == pytest.approx(44 / seconds)
    assert recent["requests_per_second"] == pytest.approx(11 / seconds)
    assert (recent["batch_size"], recent["batch_fill"]) == (4, 0.5)
    assert recent["busy_workers"] >= 0.5 / seconds
    assert recent["p50_ms"] <= recent["p90_ms"] <= recent["p99_ms"] >= 475


def test_the_json_keeps_every_field_that_scripts_rely_on(shared_stack, worker):
    status = read_status(Address.parse(shared_stack.url)).model_dump()
    [model] = status["models"]
    promised = [
        (status, "version recent_seconds models delayed callbacks dead_letters stranded stranded_lists"),
        (model, "kind name default fingerprint workers_wanted workers lanes recent totals"),
        (model["workers"][0], "name state host pid engine failed_audits metrics_port held"),
        (model["lanes"][0], "priority length items bytes usage oldest_seconds"),
        (model["totals"], "accepted refused redone dead_lettered succeeded failed cancelled expired"),
        (model["recent"], "arrived_items_per_second items_per_second requests_per_second busy_workers"),
        (model["recent"], "failed_requests_per_second worker_capacity batch_size batch_fill"),
        (model["recent"], "p50_ms p90_ms p99_ms"),
    ]
    for found, fields in promised:
        assert set(fields.split()) <= found.keys()


def test_the_text_shows_a_name_as_it_is_and_says_what_to_do_about_stranded_messages(shared_stack, worker):
    text = shared_stack.run("status").stdout

    assert NAME.replace("\x9b", "\\x9b") in text
    for phrase in (
        worker.node,
        "2 ready, 1 wanted",
        "50% full",
        "p99",
        "Stranded messages: 1",
        "task_routes",
    ):
        assert phrase in text


def test_a_request_is_in_hand_before_any_heartbeat_says_so(stack):
    with line_on(stack) as line:
        line.admit(3)
        line.claim([2, 0, 0, 0])
    console = Console(width=1000, record=True)
    console.print(view(read_status(Address.parse(stack.url))))
    assert "in line, 2 in hand" in console.export_text()


def test_an_unreachable_redis_is_one_line(shared_stack):
    done = shared_stack.run("status", "--redis-url", f"redis://:hunter2@127.0.0.1:{free_port()}/0")

    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert line.startswith("busload: cannot reach Redis")
    assert "hunter2" not in line


def test_watching_goes_on_through_an_outage_and_ends_quietly(stack):
    terminal = {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}
    watchers = {
        stack.start("status", "--watch"): "No model is registered",
        stack.start("status", "--watch", env=terminal): "No model is registered",
        stack.start("status", "--watch", "--json"): '"models":[]',
    }

    def all_show(phrase, after=""):
        for watcher, usual in watchers.items():
            wait_until(lambda w=watcher, wanted=phrase or usual: wanted in w.log[w.log.find(after) :])

    all_show(None)
    stack.redis.kill()
    all_show("cannot reach Redis")
    stack.redis.start()
    all_show(None, after="cannot reach Redis")

    for watcher in watchers:
        watcher.signal(signal.SIGINT)
        assert watcher.wait() == 0
        assert "Traceback" not in watcher.log


@pytest.mark.parametrize(
    ("limit", "phrases"),
    [
        ({"max_kept_bytes": 2 * 10**6}, ["Lane 9 of cheap refuses requests", "--max-kept-bytes"]),
        ({}, ["From priority 3 on, requests are refused", "Lane 9 of cheap has the most"]),
    ],
    ids=["the model's own", "the fleet's"],
)
def test_the_text_says_which_limit_on_results_refuses_requests(stack, client, limit, phrases):
    stack.redis.client.set(keys.MAXMEMORY, 4 * 10**6)
    with line_on(stack, dimensions=1024, **limit), pytest.raises(Overloaded, match="kept results"):
        for _ in range(100):
            client.embed(["a"] * 20, priority=9)
    console = Console(width=1000, record=True)
    console.print(view(read_status(Address.parse(stack.url))))
    [note] = [line for line in console.export_text().splitlines() if "refuse" in line and "Lane" in line]
    assert all(phrase in note for phrase in phrases)
