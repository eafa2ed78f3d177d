"""Results that nobody collects."""

import json
from contextlib import AsyncExitStack, suppress

import pytest

import busload
from busload.kinds.embed import EmbedBody
from busload.producers.session import Session
from busload.producers.submission import Submission
from busload.store import keys
from busload.store.connection.address import Address
from busload.wire.messages import NOTE, decode_message
from tests.support.gateway import start_gateway
from tests.support.processes import Stack
from tests.support.tenants import set_tenant
from tests.support.waiting import wait_until

WIDE = {"CHEAP_DIMENSIONS": "4096"}


def fill(client, texts, priority):
    handles = []
    with pytest.raises(busload.Overloaded, match="kept results"):
        for _ in range(100):
            handles.append(client.embed(texts, priority=priority))
            handles[-1].result(60)
    return handles


def kept(stack):
    return [lane.kept_bytes for lane in stack.survey().queues["busload.embed.cheap"].lanes]


@pytest.mark.slow
def test_bulk_results_leave_room_for_urgent_work_and_status_says_why_their_lane_refuses(stack, client):
    stack.redis.client.config_set("maxmemory", "20mb")
    stack.cheap(env=WIDE)
    gateway = start_gateway(stack)
    handles = fill(client, ["a"] * 20, priority=9)
    stored = sum(stack.redis.client.memory_usage(keys.RESULT + handle.id) for handle in handles)
    assert kept(stack)[3] == pytest.approx(stored, rel=0.01)
    client.embed("urgent").result(60)
    bulk = {"x-busload-priority": "9"}
    assert gateway.http.post("/v1/embeddings", json={"input": "keeps nothing"}, headers=bulk).is_success
    assert "From priority 3 on, requests are refused" in stack.run("status").stdout

    location = f"/v1/requests/{handles[0].id}"
    assert [gateway.http.delete(location).json()["status"] for _ in range(2)] == ["succeeded"] * 2
    assert gateway.http.get(location).json()["error"]["code"] == "result_released"
    client.embed("room again", priority=9).result(60)

    stack.redis.client.config_set("maxmemory", "3mb")
    assert "Kept results take" in stack.run("status").stdout
    assert json.loads(stack.run("status", "--json").stdout)["memory"]["limit"] == 3 * 2**20

    stack.redis.client.config_set("maxmemory", "200mb")
    for _ in range(2):
        client.embed(["a"] * 200, priority=9, block=60).result(60)


def test_a_lane_has_room_again_once_its_results_are_forgotten_or_expire(stack, client):
    stack.cheap(env=WIDE, max_kept_bytes="100KB", result_ttl=2)
    assert all(handle.forget() for handle in fill(client, ["a"] * 3, priority=0))
    assert kept(stack) == [0] * 4
    fill(client, ["a"] * 3, priority=0)
    waiting = client.embed("!gate never", block=60)
    assert not waiting.forget()
    wait_until(lambda: not stack.redis.client.exists(keys.queue_key("busload.embed.cheap", "kept")))


async def test_a_message_with_a_note_is_retained_counted_and_dropped_with_its_result(stack):
    stack.cheap()
    notes = {"none": "", "small": "a note", "large": "x" * 200_000}
    async with AsyncExitStack() as cleanup:
        session = Session(Address.parse(stack.url))
        cleanup.push_async_callback(session.close)
        for name, note in notes.items():
            await session.call(Submission(EmbedBody(input=[name]), request_id=name, note=note))
        assert await session.retained("none") is None
        for name in ("small", "large"):
            message = decode_message(await session.retained(name))
            assert (message.headers[NOTE], message.body(EmbedBody)) == (notes[name], EmbedBody(input=[name]))
        assert 200_000 < kept(stack)[0] < 250_000
        with pytest.raises(busload.Conflict):
            await session.submit(Submission(EmbedBody(input=["none"]), request_id="none", note="a note"))

        assert all([await session.forget(name) for name in notes])
        assert (await session.retained("large"), kept(stack)) == (None, [0] * 4)


@pytest.fixture(scope="module")
def hoarded(tmp_path_factory):
    """A 128 MB Redis in which a tenant has left all the results that it may, and how much Redis grew by."""
    with Stack(tmp_path_factory.mktemp("hoarded"), "--maxmemory", "128mb", "--appendonly", "no") as stack:
        set_tenant(stack, "hoarder")
        for name in ("cheap", "second"):
            stack.cheap(name=name, env={"CHEAP_DIMENSIONS": "384"})
        before = stack.redis.client.info("memory")["used_memory"]
        with busload.Client(stack.url, tenant="hoarder") as hoarder, suppress(busload.Overloaded):
            for number in range(128):
                handle = hoarder.embed(["a"] * 512, model=("cheap", "second")[number % 2], priority=9)
                handle.result(60)
        yield stack, stack.redis.client.info("memory")["used_memory"] - before


def test_a_hoarder_is_stopped_at_its_share_of_redis_across_models(hoarded):
    stack, growth = hoarded
    assert 0.3 < growth / (128 * 2**20) < 0.45
    with (
        busload.Client(stack.url, tenant="hoarder") as hoarder,
        pytest.raises(busload.Overloaded, match="kept results"),
    ):
        hoarder.embed(["a"] * 512, priority=3)


def test_kept_bytes_are_what_redis_has_grown_by(hoarded):
    stack, growth = hoarded
    assert stack.survey().result_bytes == pytest.approx(growth, rel=0.15)


@pytest.mark.parametrize(("tenant", "priority"), [("other", 9), ("hoarder", 0)])
def test_a_hoard_shuts_out_neither_other_tenants_nor_urgent_work(hoarded, tenant, priority):
    stack, _ = hoarded
    with busload.Client(stack.url, tenant=tenant) as client:
        handle = client.embed(["a"] * 512, priority=priority)
        assert handle.result(60).vectors.shape == (512, 384)
        handle.forget()
