"""A worker is healthy while it makes progress, and neither one request nor a bystander can stop that."""

import logging
import socket
import struct
import threading

import httpx
import pytest

from busload.errors import ConfigurationError, Overloaded, RedisUnavailable
from busload.store import keys
from busload.workers.monitoring.probes import serve_probes
from busload.workers.runtime import progress
from busload.workers.runtime.observer import Observer, Observers
from tests.support.cheap import answer_of
from tests.support.scrapes import Scrape
from tests.support.stored import record_of, twice_killed
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

LARGE = "x" * 20_000


def test_a_large_request_that_is_slow_to_prepare_holds_up_no_other(stack, client):
    stack.cheap("generate")
    slow, unwanted = (client.generate(f"!prepare-gate g {LARGE}", priority=9) for _ in range(2))
    wait_until(lambda: slow.status() == unwanted.status() == "running")
    unwanted.cancel()
    for prompt, priority in (("small, in the same lane", 9), (LARGE, 0)):
        chunks = client.generate(prompt, priority=priority).stream(timeout=60)
        assert "".join(chunk.text for chunk in chunks) == answer_of(prompt, 8)
    assert slow.status() == "running"
    stack.open_gate("g")
    assert slow.result(60).usage.completion_tokens == 8
    assert unwanted.status() == "cancelled"


def test_sigterm_hands_back_a_request_that_is_being_prepared(stack, client):
    worker = stack.cheap()
    handle = client.embed(f"!prepare-gate g {LARGE}")
    wait_until(lambda: handle.status() == "running")
    assert (worker.stop(), handle.status()) == (0, "queued")


@pytest.mark.parametrize(
    ("key", "duty"),
    [("busload.embed.cheap", "settle or claim"), (keys.OUTBOX, "renew its lease")],
)
def test_a_worker_whose_script_keeps_raising_turns_unready_and_then_exits(stack, client, key, duty):
    worker = stack.cheap(lease=1)
    client.embed("!gate g", priority=9)
    stack.redis.client.set(key, "of the wrong type")
    wait_until(lambda: httpx.get(f"{worker.metrics_url}/ready").text == f"it cannot {duty}\n")
    assert worker.wait() == 1
    assert f"unable to {duty} for 3 s" in worker.log
    assert worker.log.count("WRONGTYPE") == 2  # the warning, and the reason for leaving


def test_a_failing_duty_is_a_stall_only_while_redis_answers(monkeypatch):
    now = 0
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: now}))
    watched = progress.Progress(patience=30)

    def run(seconds, renewal, settle):
        nonlocal now
        for _ in range(seconds):
            now += 1
            for duty, error in (("settle or claim", settle), ("renew its lease", renewal)):
                with watched.attempt(duty):
                    if error:
                        raise error("no")
        return watched.trouble(), watched.stall() is not None

    assert run(1000, RedisUnavailable, RedisUnavailable) == ("Redis is unreachable", False)
    assert run(20, None, ConfigurationError) == ("it cannot settle or claim", False)
    assert run(1000, None, Overloaded) == ("it cannot settle or claim", False)
    assert run(1, None, None) == (None, False)
    assert run(20, None, RedisUnavailable) == ("it cannot settle or claim", False)
    assert run(20, None, RedisUnavailable) == ("it cannot settle or claim", True)


def test_one_worker_makes_room_for_a_twice_killed_request_and_urgent_work_goes_on(stack, client, unserved):
    unserved("generate")
    busy = client.generate("!gate first", priority=6)
    suspect = twice_killed(stack, client.generate("!gate suspect", priority=6))
    stack.cheap("generate", env={"CHEAP_RECORD": "1"})
    wait_until(lambda: busy.status() == suspect.status() == "running")
    behind = client.generate("!gate second", priority=6)
    client.generate("urgent, with one worker").result(60)
    assert behind.status() == "queued"

    stack.cheap("generate")
    wait_until(lambda: behind.status() == "running")
    client.generate("bulk, with two busy workers", priority=9).result(60)
    assert not any("!gate suspect" in call for call in stack.calls())

    stack.open_gate("first")
    stack.open_gate("suspect")
    suspect.result(60)
    assert {tuple(call) for call in stack.calls() if "!gate suspect" in call} == {("!gate suspect",)}


def test_a_death_does_not_count_against_a_suspect_that_was_held_aside(stack, client, unserved):
    unserved()
    busy, suspect = client.embed("!gate g"), twice_killed(stack, client.embed("suspect"))
    victim = stack.cheap(lease=1)
    wait_until(lambda: busy.status() == suspect.status() == "running")
    victim.kill()
    stack.open_gate("g")
    stack.cheap(lease=1)
    suspect.result(60)
    assert record_of(stack, suspect.id)["deaths"] == 2


def test_a_cancelled_generations_tokens_are_counted(stack, client):
    worker = stack.cheap("generate")
    handle = client.generate("!gate g")
    stream = handle.stream(timeout=60)
    for _ in range(3):
        next(stream)
    handle.cancel()
    wait_until(lambda: Scrape(worker.metrics_url)("kv_cache_usage_ratio") == 0)
    assert Scrape(worker.metrics_url)("generated_tokens_total") == 3


@pytest.mark.parametrize("hook", ["claimed", "started", "called", "settled", "close"])
def test_an_observer_that_raises_is_logged_once_and_the_others_still_hear(caplog, hook):
    def fail(*_):
        raise ValueError("a caller's text")

    heard = []
    broken, sound = Observer(), Observer()
    setattr(broken, hook, fail)
    setattr(sound, hook, lambda *news: heard.append(news))
    observers, news = Observers(broken, sound), () if hook == "close" else ([],)
    for _ in range(3):
        getattr(observers, hook)(*news)
    assert heard == [news] * 3
    (record,) = caplog.records
    assert record.levelno == logging.ERROR
    assert f"Observer.{hook} raised ValueError" in record.message
    assert "caller" not in record.message


def test_a_probe_that_hangs_up_leaves_no_traceback(capsys):
    asked, hung_up, handlers = threading.Event(), threading.Event(), []

    def ready():
        handlers.append(threading.current_thread())
        asked.set()
        hung_up.wait(60)

    server = serve_probes("127.0.0.1", 0, health=ready, ready=ready)
    with socket.create_connection(("127.0.0.1", server.server_port)) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # close with a reset
        probe.sendall(b"GET /ready HTTP/1.1\r\n\r\n")
        assert asked.wait(60)
    hung_up.set()
    handlers[0].join(60)
    threading.Thread(target=lambda: (server.shutdown(), server.server_close()), daemon=True).start()
    assert capsys.readouterr().err == ""
