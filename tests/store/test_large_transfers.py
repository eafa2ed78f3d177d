"""Large messages and results, over a link of 100 Mbit/s."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import busload
from busload.kinds.embed import as_base64
from busload.store import keys, scripts
from busload.store.blobs import Upload
from busload.store.claims import Update
from busload.store.connection.address import Address
from busload.store.connection.multiplexed import MultiplexedConnection
from tests.support import service
from tests.support.cheap import answer_of, vector_of
from tests.support.gateway import events, start_gateway
from tests.support.line import line_on
from tests.support.proxy import Proxy
from tests.support.stored import record_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

READ_EVENTS = b"\r\nLRANGE\r\n"
READ_MESSAGE = keys.BLOB.encode()
READ_SLICE = b"\r\nGETRANGE\r\n"
WIDE = {"CHEAP_DIMENSIONS": "4096", "CHEAP_RECORD": "1"}


@pytest.fixture
def link(stack):
    with Proxy(stack.redis.port, bits_per_second=100e6) as proxy:
        yield proxy


def calls(stack, command):
    return stack.redis.client.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


def test_a_large_read_or_write_by_a_gateway_neither_fails_nor_holds_up_small_ones(stack, link, client):
    stack.cheap(env=WIDE)
    gateway = start_gateway(stack, redis_url=link.url)
    large = client.embed([f"text {n}" for n in range(480)])
    vectors = large.result(60).vectors
    assert stack.redis.client.strlen(keys.RESULT + large.id) > 10**7

    def subscribe():
        with gateway.http.stream("GET", f"/v1/requests/{large.id}/events") as reply:
            return [*events(reply)][-1]["data"]["result"]["items"]

    def small_calls_during(transfer):
        answered = 0
        while not transfer.done():
            assert gateway.http.post("/v1/embeddings", json={"input": "a", "dimensions": 4}).is_success
            answered += 1
        return answered

    with ThreadPoolExecutor() as pool:
        assert small_calls_during(read := pool.submit(subscribe)) > 2
        assert [item["embedding"] for item in read.result()] == [as_base64(vector) for vector in vectors]
        body = {"input": [f"{n}" + "x" * 900_000 for n in range(10)], "dimensions": 4}
        assert small_calls_during(write := pool.submit(gateway.http.post, "/v1/embeddings", json=body)) > 2
        assert len(write.result().json()["data"]) == 10
    assert "WARNING" not in gateway.log


@pytest.mark.parametrize("count", [1024, pytest.param(2048, marks=pytest.mark.slow)])
def test_a_worker_stores_a_large_result_under_its_lease_and_serves_others_meanwhile(stack, link, count):
    worker = stack.cheap(env=WIDE, redis_url=link.url, lease=3, max_batch_size=2048)
    texts = [f"text {n}" for n in range(count)]
    with busload.Client(link.url) as client:
        large = client.embed(texts, priority=9)
        wait_until(lambda: stack.redis.client.keys(keys.UPLOAD + "*"))
        client.embed("urgent", dimensions=4).result(60)
        assert large.status() == "running"
        assert np.array_equal(large.result(120).vectors, [vector_of(text, 4096) for text in texts])
    assert sorted(text for call in stack.calls() for text in call) == sorted([*texts, "urgent"])
    assert "redone" not in stack.survey().queues["busload.embed.cheap"].totals
    assert "WARNING" not in worker.log


@pytest.mark.parametrize(
    ("mishap", "verdict"),
    [("a lost reply", "succeeded"), ("a lost piece", "lost"), ("a cancel", "cancelled")],
)
def test_an_upload_that_is_disturbed_stores_all_of_its_result_or_none(stack, mishap, verdict):
    redis, result = stack.redis.client, np.random.default_rng(1).bytes(2_000_000)
    with line_on(stack) as line:

        def send(*pieces):
            for entry, piece in pieces:
                line.connection.run(scripts.UPLOAD_RESULT, [entry], [piece])

        [id] = line.admit(1)
        [claim], upload = line.claim([1, 0, 0, 0]).claims, Upload(result, ttl_seconds=60)
        first, second, *rest = upload.pieces()
        send(first, second)
        if mishap == "a lost reply":
            send(second)
        elif mishap == "a lost piece":
            redis.delete(*upload.all_keys)
            send(first)
        else:
            line.cancel([id])
        send(*rest)
        assert line.lease.settle([Update(claim, state="succeeded", upload=upload.key)]) == [verdict]
    assert (redis.get(keys.RESULT + id) == result) == (verdict == "succeeded")
    assert not redis.exists(upload.key)


def test_a_result_that_is_deleted_while_it_is_read_is_gone_and_not_cut_short(stack, client):
    stack.cheap(env=WIDE)
    large = client.embed([f"text {n}" for n in range(100)])
    large.result(60)
    with (
        Proxy(stack.redis.port, bits_per_second=10e6) as link,
        busload.Client(link.url) as far,
        ThreadPoolExecutor() as pool,
    ):
        before = calls(stack, "getrange")
        reading = pool.submit(far.handle(large.id).result, 60)
        wait_until(lambda: calls(stack, "getrange") > before + 1)
        assert large.forget()
        with pytest.raises(busload.UnknownRequest, match="dropped"):
            reading.result()


def test_a_worker_fetches_a_large_message_and_serves_others_meanwhile(stack, link, client):
    stack.cheap(redis_url=link.url)
    texts = [f"{n}" + "x" * 500_000 for n in range(4)]
    with link.holding_replies_to(READ_MESSAGE) as fetching:
        large, unwanted = client.embed(texts, priority=9), client.embed(texts[:1], priority=9)
        assert fetching.wait(60)
        for priority in (0, 9):
            client.embed("small", priority=priority).result(60)
        assert unwanted.cancel()
        assert large.status() == "running"
        cut = link.cut_reply_to(READ_MESSAGE)
        link.cut()
    assert np.array_equal(large.result(60).vectors, [vector_of(text) for text in texts])
    assert cut.is_set()
    assert "deaths" not in record_of(stack, large.id)


def test_a_worker_fetches_a_resumed_streams_events_and_streams_others_meanwhile(stack, link, client):
    first = stack.cheap("generate", grace_period=0)
    resumed = client.generate("!gate g")
    wait_until(lambda: stack.redis.client.llen(keys.STREAM + resumed.id) == 3)
    first.stop()
    with link.holding_replies_to(READ_EVENTS) as fetching:
        stack.cheap("generate", redis_url=link.url)
        assert fetching.wait(60)
        stack.open_gate("g")
        assert "".join(chunk.text for chunk in client.generate("a").stream(timeout=60)) == answer_of("a", 8)
        assert resumed.status() == "running"
    assert "".join(chunk.text for chunk in resumed.stream(timeout=60)) == answer_of("!gate g", 8)


def test_a_claim_is_short_and_the_rest_is_fetched_for_as_long_as_it_counts(stack, client):
    stored = [b"%d" % n for n in range(2048)]
    with line_on(stack) as line:
        client.embed("x" * 100_000)
        line.admit(40, "x" * 40_000)
        large, *small = line.claim([99, 0, 0, 0]).claims
        assert large.message is None
        assert 2**20 <= sum(len(claim.message) for claim in small) < 2**20 + scripts.LARGE_BYTES
        line.lease.settle([Update(large, stored, fingerprint="f")])
        line.lease.reconcile(small)
        [large] = line.claim([1, 0, 0, 0]).claims
        fetched = line.lease.fetch(large)
        assert (len(fetched.message), large.streamed_by, fetched.events) == (large.size, "f", stored)
        line.lease.reconcile([])
        assert line.lease.fetch(large) is None


def test_a_large_output_that_is_slow_to_encode_holds_up_no_other(stack, link, client, tmp_path):
    stack.worker(task=f"{service.__name__}:count_up", redis_url=link.url)
    gate = tmp_path / "gate"
    large = client.submit("count_up", {"to": 200_000, "gate": str(gate)})
    wait_until((tmp_path / "gate-reached").exists)
    assert client.submit("count_up", {"to": 3, "gate": str(gate)}).result(60).output == [0, 1, 2]
    assert large.status() == "running"
    gate.touch()
    assert large.result(60).output == list(range(200_000))


@pytest.mark.parametrize("may_count_them", ["+pubsub", "-pubsub"])
def test_a_large_result_is_published_to_its_subscribers(stack, client, may_count_them):
    rights = "on", ">secret", "~*", "&*", "+@all", may_count_them
    stack.redis.client.execute_command("ACL", "SETUSER", "worker", *rights)
    stack.cheap(env=WIDE, redis_url=stack.url.replace("//", "//worker:secret@"))
    with stack.redis.client.pubsub(ignore_subscribe_messages=True) as subscriber:
        subscriber.subscribe(keys.RESULT + "large")
        wait_until(lambda: stack.redis.client.pubsub_numsub(keys.RESULT + "large")[0][1])
        client.embed([f"text {n}" for n in range(64)], request_id="large").result(60)
        assert wait_until(subscriber.get_message)["data"] == stack.redis.client.get(keys.RESULT + "large")


@pytest.mark.parametrize("count", [60, 140])
def test_a_result_that_is_replaced_between_slices_is_read_again_and_not_mixed(stack, link, client, count):
    stack.cheap(env=WIDE)
    first, second = client.embed(["first"] * 100), client.embed(["second"] * count)
    first.result(60)
    wanted = second.result(60).vectors
    with busload.Client(link.url) as far, ThreadPoolExecutor() as pool:
        with link.holding_replies_to(READ_SLICE) as sliced:
            before = calls(stack, "getrange")
            reading = pool.submit(far.handle(first.id).result, 60)
            assert sliced.wait(60)
            wait_until(lambda: calls(stack, "getrange") > before + 1)
            stack.redis.client.copy(keys.RESULT + second.id, keys.RESULT + first.id, replace=True)
        assert np.array_equal(reading.result().vectors, wanted)


async def test_slices_that_are_asked_for_together_take_one_round_trip(stack, link):
    stack.redis.client.set("letters", "abc")
    connection = MultiplexedConnection(Address.parse(link.url), patience=600)
    with link.holding_replies_to(READ_SLICE):
        commands = [("GETRANGE", "letters", at, at) for at in range(3)]
        slices = [connection.call_plain(command, reply_bytes=1) for command in commands]
        await asyncio.to_thread(wait_until, lambda: calls(stack, "getrange") == 3)
    assert await asyncio.gather(*slices) == [b"a", b"b", b"c"]
    await connection.close()
