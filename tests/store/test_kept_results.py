"""Results that nobody collects."""

import json
from contextlib import AsyncExitStack

import pytest

import busload
from busload.kinds.embed import EmbedBody
from busload.producers.session import Session
from busload.producers.submission import Submission
from busload.store.connection.address import Address
from busload.wire.messages import NOTE, decode_message
from tests.support.gateway import start_gateway
from tests.support.waiting import wait_until

WIDE = {"CHEAP_DIMENSIONS": "4096"}


def fill(client, texts, priority):
    handles = []
    with pytest.raises(busload.Overloaded, match="limit on kept results"):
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
    stored = sum(stack.redis.client.strlen(f"celery-task-meta-{handle.id}") for handle in handles)
    assert kept(stack)[3] == pytest.approx(stored, rel=0.01)
    client.embed("urgent").result(60)
    bulk = {"x-busload-priority": "9"}
    assert gateway.http.post("/v1/embeddings", json={"input": "keeps nothing"}, headers=bulk).is_success
    assert "Lane 9 of cheap refuses requests" in stack.run("status").stdout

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
    wait_until(lambda: not stack.redis.client.keys("busload:kept:*"))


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
        assert 200_000 < kept(stack)[0] < 210_000
        with pytest.raises(busload.Conflict):
            await session.submit(Submission(EmbedBody(input=["none"]), request_id="none", note="a note"))

        assert all([await session.forget(name) for name in notes])
        assert (await session.retained("large"), kept(stack)) == (None, [0] * 4)
