"""The gateway's /metrics, which an autoscaler relies on when no worker runs."""

import asyncio
from contextlib import closing

import pytest
from celery import Celery

from busload import Client, Overloaded
from busload.producers.gateway.metrics import Scraper
from busload.store import keys
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.wire.models import ModelInfo
from tests.support import line
from tests.support.gateway import start_gateway
from tests.support.scrapes import Scrape
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def gateway(shared_stack):
    return start_gateway(shared_stack)


@pytest.fixture
def celery(shared_stack):
    with Celery(broker=shared_stack.url, set_as_current=False) as app:
        yield app


def register(stack, name):
    model = ModelInfo(kind="embed", name=name, max_queued_items=4, max_queued_bytes=2**30, result_ttl=60)
    with closing(Connection(Address.parse(stack.url))) as connection:
        line.register(connection, model)


def wanted(gateway, model):
    return Scrape(gateway.url)("workers_wanted", kind="embed", model=model)


def test_a_queue_is_reported_by_lane_with_no_worker_running(shared_stack, gateway):
    name = 'we"ird\\ name'
    register(shared_stack, name)
    assert wanted(gateway, name) == 0

    with Client(shared_stack.url) as client:
        client.embed(["a", "b", "c"], model=name, priority=4)
        client.embed("d", model=name, priority=9)
        client.embed("e", model=name).cancel()
        with pytest.raises(Overloaded):
            client.embed(["f", "g"], model=name, priority=4)
    wait_until(lambda: Scrape(gateway.url)("queue_oldest_seconds", model=name, lane="3") > 0.05)
    scrape = Scrape(gateway.url)

    def by_lane(metric):
        return [scrape(metric, model=name, lane=lane) for lane in "0369"]

    assert by_lane("queue_length") == [0, 1, 0, 1]
    assert by_lane("queue_items") == [0, 3, 0, 1]
    assert by_lane("queue_usage_ratio") == [0, 0.75, 0, 0.25]
    assert scrape("queue_oldest_seconds", model=name, lane="0") == 0
    assert scrape("requests_accepted_total", model=name) == 3
    assert scrape("requests_refused_total", model=name) == 1
    assert scrape("requests_finished_total", model=name, state="cancelled") == 1
    assert (scrape("workers", model=name), scrape("workers_wanted", model=name)) == (0, 1)


def test_a_stock_message_wants_a_worker_and_claims_no_age(shared_stack, gateway, celery):
    register(shared_stack, "stock")
    celery.send_task("busload.embed", kwargs={"input": "a"}, queue="busload.embed.stock")

    assert wanted(gateway, "stock") == 1
    assert Scrape(gateway.url)("queue_oldest_seconds", model="stock", lane="0") is None


def test_what_the_last_worker_died_holding_wants_a_worker(shared_stack, gateway, celery):
    worker = shared_stack.cheap(name="orphan", lease=1)
    celery.send_task("busload.embed", kwargs={"input": "!hang"}, queue="busload.embed.orphan")
    wait_until(lambda: Scrape(gateway.url)("requests_held", model="orphan") == 1)
    worker.kill()
    wait_until(lambda: Scrape(gateway.url)("workers", model="orphan") == 0)

    assert Scrape(gateway.url)("queue_length", model="orphan") == 0
    assert wanted(gateway, "orphan") == 1


def test_a_countdown_wants_a_worker_when_it_comes_due(shared_stack, gateway, celery):
    worker = shared_stack.cheap(name="later")
    sent = celery.send_task(
        "busload.embed", kwargs={"input": "a"}, queue="busload.embed.later", countdown=900
    )
    wait_until(lambda: Scrape(gateway.url)("delayed_requests") == 1)
    worker.kill()
    assert wanted(gateway, "later") == 0

    redis = shared_stack.redis.client  # instead of waiting for it:
    redis.zadd(keys.queue_key("busload.embed.later", "timers"), {f"wake {sent.id}": 0})
    redis.zadd(keys.ALARMS, {"busload.embed.later": 0})
    assert wanted(gateway, "later") == 1


def test_replies_are_counted_by_route_and_never_by_path(gateway):
    for number in range(3):
        gateway.http.get(f"/v1/requests/secret-{number}")
        gateway.http.get(f"/secret-{number}")
    scrape = Scrape(gateway.url)

    replies = scrape.samples("http_replies_total", status="404")
    assert [sample.value for sample in replies] == [3, 3]
    assert "secret" not in scrape.text


async def test_a_silent_redis_is_reported_and_does_not_block_the_event_loop():
    reached = asyncio.Event()
    writers = []

    def say_nothing(_, writer):
        writers.append(writer)
        reached.set()

    async with await asyncio.start_server(say_nothing, "127.0.0.1", 0) as redis:
        scraper = Scraper(Address(port=redis.sockets[0].getsockname()[1]))
        scrapes = asyncio.gather(*(scraper.scrape(by_tenant=False) for _ in range(20)))
        await reached.wait()
        assert not scrapes.done()
        pages = await scrapes
        for writer in writers:
            writer.close()

    assert len(writers) == 1
    for page in pages:
        assert b"busload_redis_up 0.0" in page
        # An autoscaler must see no figure, and not a zero.
        assert b"busload_workers_wanted" not in page
