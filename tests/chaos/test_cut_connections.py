"""Faults that a storm once found, each brought about on purpose."""

import pytest
from celery import Celery

from tests.support.proxy import Proxy
from tests.support.waiting import wait_until


@pytest.fixture
def proxy(stack):
    with Proxy(stack.redis.port) as proxy:
        yield proxy


@pytest.fixture
def worker(stack, proxy):
    return stack.cheap(redis_url=f"redis://127.0.0.1:{proxy.port}/0", lease=2, env={"CHEAP_RECORD": "1"})


@pytest.fixture
def app(stack):
    with Celery(broker=stack.url, set_as_current=False) as app:
        yield app


def test_a_worker_outlives_celerys_reconnect_in_mid_batch(stack, client, proxy, worker, app):
    ask = app.control.inspect([worker.node], limit=1)
    handle = client.embed("!gate cut")
    worker.wait_for(stack.calls)
    worker.wait_for(ask.stats)  # as a heartbeat does, this tells Celery how many requests are running
    proxy.cut()
    worker.wait_for(ask.ping)
    stack.open_gate("cut")
    handle.result(60)
    assert (len(stack.calls()), worker.stop()) == (1, 0)


def test_callbacks_are_sent_though_the_connection_is_cut_again_while_kombu_reconnects(
    stack, proxy, worker, app
):
    def send(*queues):
        links = [app.signature("notify", queue=queue) for queue in queues]
        app.send_task("busload.embed", kwargs={"input": "kettle"}, queue="busload.embed.cheap", link=links)

    send("first")
    wait_until(lambda: stack.redis.client.llen("first") and not stack.survey().callbacks)
    # The push, and then the declaration of its queue with which kombu's retry begins.
    cuts = proxy.cut_reply_to(b"LPUSH\r\n$5\r\nfirst"), proxy.cut_reply_to(b"_kombu.binding.")
    send("first", "second")
    wait_until(lambda: all(cut.is_set() for cut in cuts) and not stack.survey().callbacks)
    assert stack.redis.client.llen("second") >= 1


def test_the_first_revoke_after_a_cut_is_not_lost(stack, client, proxy, worker, app):
    handle = client.embed("!gate never")
    worker.wait_for(stack.calls)
    proxy.cut()
    worker.wait_for(app.control.inspect([worker.node], limit=1).ping)
    [replies] = app.control.revoke(handle.id, reply=True, limit=1, timeout=60)
    assert (list(replies[worker.node]), handle.status()) == (["ok"], "cancelled")


def test_a_worker_that_was_once_cut_off_still_hands_its_work_back_on_sigterm(stack, client, proxy):
    url = f"redis://127.0.0.1:{proxy.port}/0"
    worker = stack.cheap(redis_url=url, lease=600, grace_period=0, env={"CHEAP_RECORD": "1"})
    handle = client.embed("!gate never")
    worker.wait_for(stack.calls)
    proxy.cut()
    assert (worker.stop(), handle.status()) == (0, "queued")
