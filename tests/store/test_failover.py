"""Everything finds the new primary unaided, while the old one stays connected."""

import asyncio
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest
from kombu.exceptions import OperationalError

import busload
from busload.store import keys, tenants
from busload.store.claims import Update
from busload.store.connection import primary
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.connection.inbox import Inbox
from tests.support.cheap import answer_of, vector_of
from tests.support.flower_api import Flower
from tests.support.gateway import start_gateway
from tests.support.line import line_on
from tests.support.processes import RedisServer, Stack
from tests.support.proxy import Proxy
from tests.support.sentinel import (
    AT_ONCE,
    SentinelStack,
    documented_celery_app,
    start_replica,
    wait_for_replicas,
)
from tests.support.stock import closing_app, stock_celery
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_everything_leaves_a_frozen_primary_for_the_one_that_the_sentinels_choose(tmp_path):
    with SentinelStack(tmp_path, "&min_replicas=1") as stack, ThreadPoolExecutor() as pool:
        workers = [stack.cheap(kind, wait=False) for kind in ("embed", "generate")]
        flower, gateway = Flower.start(stack), start_gateway(stack, key="first")
        embedder, _ = map(stack.ready, workers)
        stack.settle()

        client = busload.Client(stack.url)
        app = documented_celery_app(sentinel.port for sentinel in stack.sentinels)
        with client, closing_app(app), closing(Connection(Address.parse(stack.url))) as connection:
            first, second = (app.signature("busload.embed", (), {"input": t}, immutable=True) for t in "ab")
            chain = first.set(queue="busload.embed.cheap") | second
            app.control.ping([embedder.node])  # so that the app has a connection to leave behind
            waiter = pool.submit(client.embed("!gate g").result, 120)
            stream = client.generate("!gate g").stream()
            text = next(stream).text
            rows = tmp_path / "rows.jsonl"
            rows.write_text("".join(json.dumps({"text": f"row {n}"}) + "\n" for n in range(50)))
            job = pool.submit(busload.embed_file, rows, tmp_path / "vectors.jsonl", url=stack.url)
            line = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": "a"}}
            api = gateway.openai
            file = api.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
            batch = api.batches.create(input_file_id=file.id, endpoint=line["url"], completion_window="24h")
            # The waiter's request, the job's and the batch's.
            wait_until(lambda: stack.survey().queues["busload.embed.cheap"].totals.get("accepted", 0) >= 3)

            stack.redis.process.signal(signal.SIGSTOP)
            stack.open_gate("g")
            stack.wait_for_failover()

            assert np.array_equal(waiter.result().vectors[0], vector_of("!gate g"))
            assert text + "".join(chunk.text for chunk in stream) == answer_of("!gate g", 8)
            job.result(120)
            assert len((tmp_path / "vectors.jsonl").read_text().splitlines()) == 50
            wait_until(lambda: api.batches.retrieve(batch.id).request_counts.completed == 1)
            key = {"authorization": f"Bearer {tenants.create_key(connection, 'default')}"}
            wait_until(
                lambda: gateway.http.post("/v1/embeddings", json={"input": "a"}, headers=key).is_success
            )
            assert wait_until(lambda: _sent(chain)).get(60)["model"] == "cheap"
            with stock_celery(stack.redis.url) as direct:
                wait_until(lambda: direct.control.ping([embedder.node]))
            _wait_until_flower_hears(flower, client)
        assert stack.redis.client.pubsub_numsub(keys.WORK + "busload.embed.cheap")[0][1] == 1
        assert f"primary is 127.0.0.1:{stack.redis.port}; replicas online: 1" in stack.run("status").stdout


@pytest.mark.slow
def test_subscriptions_leave_a_node_that_turns_read_only_behind_an_address_that_stays(tmp_path):
    with Stack(tmp_path, *AT_ONCE) as stack, Proxy(stack.redis.port) as proxy, ThreadPoolExecutor() as pool:
        old, new = stack.redis, start_replica(tmp_path / "replica", stack.redis)
        stack.processes.append(new.process)
        stack.url = proxy.url
        worker, flower = stack.cheap(), Flower.start(stack)
        with busload.Client(stack.url) as client, socket.create_server(("127.0.0.1", 0)) as nobody:
            waiter = pool.submit(client.embed("!gate g").result, 120)
            wait_until(lambda: old.client.pubsub_channels(keys.INBOX + "*"))
            wait_for_replicas(old, 1)
            new.client.replicaof("NO", "ONE")
            old.client.replicaof(*nobody.getsockname())
            proxy.retarget(new.port)

            # Only once it has moved can the waiter hear of the result.
            wait_until(lambda: new.client.pubsub_channels(keys.INBOX + "*"))
            stack.open_gate("g")
            assert waiter.result().vectors.shape == (1, 8)
            wait_until(lambda: new.client.pubsub_channels(keys.WORK + "*"))
            with stock_celery(new.url) as app:
                wait_until(lambda: app.control.ping([worker.node]))
            _wait_until_flower_hears(flower, client)


def test_connections_follow_a_name_that_moves_though_the_old_node_still_answers(stack, monkeypatch):
    old, port = stack.redis, stack.redis.port
    new = RedisServer(stack.folder / "new")
    stack.processes.append(new.process)
    answers, resolve, asked = [("127.0.0.1", port)], socket.getaddrinfo, []

    def getaddrinfo(host, *arguments, **options):
        if host != "localhost":
            return resolve(host, *arguments, **options)
        asked.append(threading.current_thread().name)
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", answers[-1])]

    async def subscribe_and_move():
        inbox = Inbox(Address.parse(f"redis://localhost:{port}"), None)
        inbox.watch("any")
        await asyncio.to_thread(
            wait_until, lambda: old.client.pubsub_channels() and asked.count("busload-primary") > 1
        )
        answers.append(("127.0.0.1", new.port))
        await asyncio.to_thread(wait_until, new.client.pubsub_channels)
        await inbox.close()

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(primary, "_DNS_POLL_SECONDS", 0.02)
    with closing(Connection(Address.parse(f"redis://localhost:{port}"))) as connection:
        assert connection.info()["tcp_port"] == str(old.port)
        assert connection.is_connected()
        asyncio.run(subscribe_and_move())
        wait_until(lambda: not connection.is_connected())
        assert connection.info()["tcp_port"] == str(new.port)


def test_a_result_is_not_stored_over_a_stream_whose_end_the_new_primary_never_saw(stack):
    with line_on(stack) as line:
        [request_id] = line.admit(1)
        [claim] = line.claim([1, 0, 0, 0]).claims
        assert line.lease.settle([Update(claim, [b"a", b"b"], fingerprint="cheap-1")]) == ["running"]
        stack.redis.client.rpop(keys.STREAM + request_id)
        ending = Update(claim, offset=2, state="succeeded", result=b"{}")
        assert line.lease.settle([ending]) == ["lost"]


def _sent(chain):
    """As the manual warns, a stock app's first send after a failover may raise."""
    with suppress(OperationalError, AttributeError):
        return chain.delay()


def _wait_until_flower_hears(flower, client):
    sent = set()
    wait_until(lambda: sent.add(client.embed("a").id) or sent & flower.tasks().keys())
