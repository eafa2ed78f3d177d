"""One tenant cannot take all of a gateway's calls, memory, threads or disk."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

from busload.producers.gateway.batches.records import CONTENT
from busload.producers.gateway.batches.tenant_folder import TenantFolder
from busload.store import tenants
from tests.producers.gateway.test_connections import MIB, has_input, is_open, outcome
from tests.support.gateway import start_gateway
from tests.support.tenants import Caller, connect, new_key
from tests.support.waiting import wait_until

CONNECTIONS = 400  # so the calls that one test leaves behind cannot fill a share in the next


@pytest.fixture(scope="module")
def gateway(shared_stack):
    embedder = shared_stack.cheap(wait=False, env={"CHEAP_DIMENSIONS": "1024", "CHEAP_TOKENIZER": "1"})
    writer = shared_stack.cheap("generate", "writer", wait=False)
    keys = {name: new_key(shared_stack, name) for name in ("greedy", "modest", "leaving")}
    gateway = start_gateway(shared_stack, max_connections=CONNECTIONS, max_buffered_bytes="32MiB")
    gateway.keys = keys
    gateway.callers = {name: Caller(gateway, key).http for name, key in keys.items()}
    for worker in embedder, writer:
        shared_stack.ready(worker)
    yield gateway
    assert "Traceback" not in gateway.log


@pytest.fixture
def dial(gateway):
    """Send a call, and leave its reply unread."""
    with ExitStack() as sockets:

        def send(route, body=b"", tenant="greedy"):
            caller = sockets.enter_context(socket.create_connection(("127.0.0.1", gateway.port), timeout=60))
            key, length = gateway.keys[tenant], len(body)
            head = f"{route} HTTP/1.1\r\nauthorization: Bearer {key}\r\ncontent-length: {length}\r\n\r\n"
            caller.sendall(head.encode() + body)
            return caller

        yield send


@pytest.fixture(scope="module")
def large_result(gateway):
    """The path of a result of 8 MB, which both "greedy" and "modest" have."""
    new = {"kind": "embed", "request_id": "large", "body": {"input": [f"text {n}" for n in range(800)]}}
    for tenant in "greedy", "modest":
        gateway.callers[tenant].post("/v1/requests", json=new)
        assert len(gateway.callers[tenant].get("/v1/requests/large?wait=60").content) > 8e6
    return "/v1/requests/large"


def status_of(caller):
    return int(caller.recv(12)[9:])


def subscription(gateway, tenant):
    new = {"kind": "generate", "body": {"prompt": "!gate never"}}
    return f"GET {gateway.callers[tenant].post('/v1/requests', json=new).headers['location']}/events"


def test_polls_of_a_large_result_are_all_answered_within_the_bound(gateway, large_result):
    process, greedy = psutil.Process(gateway.pid), gateway.callers["greedy"]
    before = process.memory_info().rss

    def poll(_):
        return greedy.get(large_result).status_code, process.memory_info().rss

    with ThreadPoolExecutor(70) as threads:
        statuses, sizes = zip(*threads.map(poll, range(70)), strict=True)
    assert set(statuses) == {200}
    assert max(sizes) - before < 2 * 128 * MIB  # twice the bound, since freed memory lingers


def test_a_flood_of_texts_to_tokenize_is_overtaken_by_another_tenants(gateway, dial):
    body = b'{"inputs": "%b"}' % (b"a " * 100_000)
    flood = [dial("POST /tokenize", body) for _ in range(40)]
    wait_until(lambda: any(map(has_input, flood)))
    assert status_of(dial("POST /tokenize", body, "modest")) == 200
    assert sum(map(has_input, flood)) < 20


def test_a_flood_of_listings_is_overtaken_by_another_tenants(gateway, shared_stack, dial):
    file = gateway.callers["greedy"].post("/v1/files", files={"file": b"a"}, data={"purpose": "batch"}).json()
    files = TenantFolder(shared_stack.folder / "data", "greedy").files
    for _ in range(2000):
        files.folder(files.new_id()).symlink_to(file["id"])
    flood = [dial("GET /v1/files") for _ in range(70)]
    assert status_of(dial("GET /v1/files", tenant="modest")) == 200
    assert sum(map(has_input, flood)) < 25


def test_a_tenants_unread_results_hold_up_no_other_tenants_download(gateway, dial, large_result):
    unread = [dial(f"GET {large_result}") for _ in range(50)]
    wait_until(lambda: sum(map(has_input, unread)) >= 10)
    assert gateway.callers["modest"].get(large_result).is_success
    assert not all(map(has_input, unread))


def test_callers_that_do_not_read_give_way_to_a_download_that_waits(gateway, dial, large_result):
    for _ in range(15):
        dial(f"GET {large_result}")
    assert gateway.callers["greedy"].get(large_result, timeout=25).is_success  # they have 30 s otherwise


def test_a_tenants_waiting_bodies_leave_room_for_another_tenants_large_one(gateway, dial):
    body = b'{"prompt": "!gate bodies"}'.ljust(4 * MIB - 200)
    callers = [dial("POST /v1/completions", body) for _ in range(8)]
    wait_until(lambda: sum(map(has_input, callers)) >= 2)
    assert outcome(dial("POST /v1/embeddings", b'{"input": "a"}'.ljust(4 * MIB), "modest")) == (200, None)


def test_a_tenants_subscriptions_leave_room_for_another_tenants_call(gateway, dial):
    route = subscription(gateway, "greedy")
    subscribers = [dial(route) for _ in range(CONNECTIONS)]
    wait_until(lambda: all(map(has_input, subscribers)))
    assert 503 in map(status_of, subscribers)
    assert gateway.callers["modest"].post("/v1/embeddings", json={"input": "a"}).is_success


def test_a_removed_tenants_calls_are_ended(gateway, shared_stack, dial):
    waiting = dial(subscription(gateway, "leaving"), tenant="leaving")
    assert status_of(waiting) == 200
    with connect(shared_stack) as connection:
        tenants.change(connection, lambda roster: roster.removing("leaving"))
    wait_until(lambda: not is_open(gateway, waiting))


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    """A folder that seems to be a disk of 10 MiB."""

    def usage(_):
        used = sum(path.stat().st_size for path in tmp_path.rglob(CONTENT))
        return SimpleNamespace(total=10 * MIB, free=10 * MIB - used)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    return tmp_path


def fill(data, size=MIB // 4):
    """How many MiB a tenant can store."""
    for stored in range(100):
        try:
            data.check_room(size)
        except OSError:
            return stored * size / MIB
        (data.files.make_folder(data.files.new_id()) / CONTENT).write_bytes(b"a" * size)
    raise AssertionError("it was never refused")


def test_each_tenant_may_fill_four_fifths_of_the_disk_that_the_others_leave(small_disk):
    assert [fill(TenantFolder(small_disk, tenant)) for tenant in ("default", "acme")] == [8, 1.5]


def test_a_tenants_earlier_files_count_in_its_share(small_disk):
    fill(TenantFolder(small_disk, "acme"))
    assert fill(TenantFolder(small_disk, "acme")) == 0
