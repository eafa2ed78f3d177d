"""What a gateway holds for callers that send too much, stall or stop reading.

These also hold what `HttpConnection` assumes of uvicorn's internals.
"""

import http.client
import json
import os
import re
import resource
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import psutil
import pytest
import uvicorn
from fastapi import Response

from busload.producers.gateway.http.capacity import SPARE_CONNECTIONS, Capacity, GatewayLimits
from busload.producers.gateway.http.connection import (
    MAX_HEAD_BYTES,
    MAX_HEADERS,
    MAX_PIPELINED,
    MIN_RATE,
    HttpConnection,
)
from tests.support.gateway import KEY, error_of, start_gateway
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

MIB = 2**20
CONNECTIONS = 100
BODY = b'{"input": "a"}'
H2C = ("connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AAEAAEAA")


@pytest.fixture(scope="module")
def capped(shared_stack, gateway):
    """A gateway with small limits, whose allocations fail once they have grown by 640 MiB.

    That includes what is never touched: orjson alone reserves twelve times a body's size.
    """
    limits = {"max_connections": CONNECTIONS, "max_buffered_bytes": "32MiB", "stall_timeout": 600}
    capped = start_gateway(shared_stack, key=KEY, **limits)
    process = psutil.Process(capped.pid)
    process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + 640 * MIB,) * 2)
    yield capped
    assert capped.alive and "Traceback" not in capped.log


@pytest.fixture(scope="module")
def hasty(shared_stack, gateway):
    hasty = start_gateway(shared_stack, key=KEY, stall_timeout=2)
    yield hasty
    assert "Traceback" not in hasty.log


@pytest.fixture
def talkative():
    """A server in this process that answers every call with 16 MiB, and has room for 64 of unread replies."""

    async def app(scope, receive, send):
        await Response(b"{}".ljust(16 * MIB))(scope, receive, send)

    capacity = Capacity(GatewayLimits(buffered_bytes=16 * MIB))
    protocol = partial(HttpConnection, capacity, ())
    server = uvicorn.Server(uvicorn.Config(app, http=protocol, ws="none", lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        server.pid, server.port = os.getpid(), listener.getsockname()[1]
        thread.submit(server.run, [listener])
        yield server
        server.should_exit = server.force_exit = True


@pytest.fixture
def dial():
    with ExitStack() as sockets:

        def connect(gateway, sent=b""):
            caller = sockets.enter_context(socket.create_connection(("127.0.0.1", gateway.port), timeout=60))
            with suppress(ConnectionError):
                caller.sendall(sent)
            return caller

        yield connect


def head(route="POST /v1/embeddings", *headers):
    return "\r\n".join([f"{route} HTTP/1.1", f"authorization: Bearer {KEY}", *headers, "", ""]).encode()


def call(*headers, body=BODY):
    return head("POST /v1/embeddings", f"content-length: {len(body)}", *headers) + body


def outcome(caller):
    """The next reply's status, and its error's code."""
    with http.client.HTTPResponse(caller) as reply:
        reply.begin()
        return reply.status, json.loads(reply.read()).get("error", {}).get("code")


def statuses(caller):
    """Of every reply, until the gateway closes the connection."""
    with caller.makefile("rb") as replies:
        return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", replies.read())]


def is_open(gateway, caller):
    """Whether the gateway still has its end."""
    port = caller.getsockname()[1]
    return any(end.raddr and end.raddr.port == port for end in psutil.Process(gateway.pid).net_connections())


def has_input(caller, seconds=0):
    poller = select.poll()
    poller.register(caller, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


def test_an_offer_of_h2c_is_declined_and_the_body_is_kept(gateway, dial):
    chunked = head("POST /v1/embeddings", "transfer-encoding: chunked", *H2C)
    caller = dial(gateway, call(*H2C))
    assert outcome(caller) == (200, None)
    caller.sendall(chunked + b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY) + head("GET /health", *H2C))
    caller.sendall(call(*H2C, "connection: close", body=BODY + b" " * MIB))
    assert statuses(caller) == [200, 200, 200]


@pytest.mark.parametrize("sent", [b"\x16\x03\x01 hello", b"CONNECT 127.0.0.1:1 HTTP/1.1\r\n\r\n"])
def test_what_is_no_call_is_a_400(gateway, dial, sent):
    assert outcome(dial(gateway, sent)) == (400, "invalid_request")


def test_headers_are_taken_up_to_their_limit(gateway, dial):
    room = MAX_HEAD_BYTES - len(call("x: ")) + len(BODY)
    assert outcome(dial(gateway, call("x: " + "x" * room))) == (200, None)
    assert outcome(dial(gateway, call("x: " + "x" * (room + 1)))) == (431, "headers_too_large")
    assert outcome(dial(gateway, call(*["x: x"] * MAX_HEADERS))) == (431, "headers_too_large")


@pytest.mark.parametrize(
    ("opening", "filler"),
    [
        (b"GET /v1/models HTTP/1.1\r\nx: ", b"x"),
        (b"GET /v1/models HTTP/1.1\r\n", b"x:\r\n"),
        (b"GET /", b"x"),
        (head("POST /v1/embeddings", "transfer-encoding: chunked") + b"0\r\nx: ", b"x"),
    ],
    ids=["one header", "many headers", "url", "trailer"],
)
def test_512_mib_of_headers_are_refused_long_before_they_are_sent(capped, dial, opening, filler):
    caller, block = dial(capped, opening), filler * (MIB // len(filler))
    assert any(caller.sendall(block) or has_input(caller) for _ in range(64))
    assert outcome(caller) == (431, "headers_too_large")


def test_60_stalled_uploads_are_not_held_and_lock_nobody_out(capped, dial):
    stalled = head("POST /v1/embeddings", f"content-length: {16 * MIB}") + b" " * 15_000_000
    callers = [dial(capped, stalled) for _ in range(60)]
    wait_until(lambda: sum(map(has_input, callers)) >= 58)
    assert {outcome(caller) for caller in callers if has_input(caller)} == {(503, "overloaded")}
    assert outcome(dial(capped, call())) == (200, None)
    wait_until(lambda: outcome(dial(capped, call(body=BODY + b" " * 16_000_000))) == (200, None))


def test_a_small_call_gets_in_while_large_ones_wait_for_their_answers(capped, shared_stack, dial):
    def waiting(size):
        body = b'{"prompt": "!gate large"}'.ljust(size)
        return dial(capped, head("POST /v1/completions", f"content-length: {size}") + body)

    large = [waiting(16 * MIB - 200), waiting(16 * MIB - 200)]
    wait_until(lambda: shared_stack.survey().queues["busload.generate.writer"].lanes[0].items == 2)
    assert outcome(waiting(MIB)) == (503, "overloaded")
    assert outcome(dial(capped, call(body=BODY.ljust(2**15)))) == (200, None)
    shared_stack.open_gate("large")
    assert [outcome(caller) for caller in large] == [(200, None)] * 2


def test_a_file_may_be_larger_than_all_bodies_together(capped):
    assert capped.openai.files.create(file=b" " * 40 * MIB, purpose="batch").bytes == 40 * MIB


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/requests", "/v1/batches"])
def test_a_million_keys_or_brackets_are_refused_under_the_cap(capped, path):
    keys = b'{%b"input":"a"}' % b"".join(b'"%x":0,' % number for number in range(1_200_000))
    for body in keys, b'{"input":[%b"\\ud800"]}' % (b"[]," * 5_000_000):
        assert error_of(capped.http.post(path, content=body), 413)["code"] == "request_too_large"


def test_bodies_whose_callers_hang_up_at_once_do_not_pile_up(capped, dial):
    slow_to_parse = call(body=b'{"input":[%b"\\ud800"]}' % (b'"\\\\",' * 3_000_000))
    for _ in range(50):
        dial(capped, slow_to_parse).close()
    wait_until(lambda: outcome(dial(capped, call(body=BODY.ljust(16_000_000)))) == (200, None))
    assert "Traceback" not in capped.log


def test_silent_sockets_give_way_to_callers(capped, dial):
    silent = [dial(capped) for _ in range(4 * CONNECTIONS)]
    assert outcome(dial(capped, call())) == (200, None)
    wait_until(lambda: sum(not has_input(caller) for caller in silent) <= CONNECTIONS + SPARE_CONNECTIONS)


def test_past_the_limit_on_calls_a_caller_is_told_and_a_probe_is_answered(capped, shared_stack, dial):
    new = {"kind": "generate", "body": {"prompt": "!gate crowd"}}
    location = capped.http.post("/v1/requests", json=new).headers["location"]
    subscribers = [dial(capped, head(f"GET {location}/events")) for _ in range(CONNECTIONS)]
    wait_until(lambda: all(map(has_input, subscribers)))
    assert outcome(dial(capped, call())) == (503, "overloaded")
    assert outcome(dial(capped, head("GET /health"))) == (200, None)
    shared_stack.open_gate("crowd")
    wait_until(lambda: outcome(dial(capped, call())) == (200, None))


def test_a_caller_that_stops_or_trickles_runs_out_of_time(hasty, dial):
    silent, unkeyed = dial(hasty), dial(hasty, call().replace(KEY.encode(), b"wrong")[:-1])
    stopped = [dial(hasty, call()[:20]), dial(hasty, call()[:-1])]
    trickling = [dial(hasty, b"GET /"), dial(hasty, head("POST /v1/embeddings", f"content-length: {MIB}"))]
    for caller in trickling:
        assert any(has_input(caller, 0.1) or caller.sendall(b"1") for _ in range(600))
    assert [outcome(caller) for caller in stopped + trickling] == [(408, "request_stalled")] * 4
    assert (statuses(silent), statuses(unkeyed)) == ([], [401])
    wait_until(lambda: not any(is_open(hasty, caller) for caller in stopped))


def test_a_slow_upload_and_a_long_wait_are_no_stall(hasty, shared_stack, dial):
    waiting = dial(hasty, call(body=b'{"input": "!gate patient"}'))
    slow = dial(hasty, head("POST /v1/embeddings", f"content-length: {40 * MIN_RATE + len(BODY)}"))
    for _ in range(40):
        assert not has_input(slow, 0.1)
        slow.sendall(b" " * MIN_RATE)
    shared_stack.open_gate("patient")
    slow.sendall(BODY)
    assert outcome(slow) == outcome(waiting) == (200, None)


def test_a_caller_that_stops_reading_is_dropped(hasty, dial):
    file = hasty.openai.files.create(file=b" " * 20 * MIB, purpose="batch")
    caller = dial(hasty, head(f"GET /v1/files/{file.id}/content"))
    assert caller.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: not is_open(hasty, caller), 60)


def test_unread_replies_are_not_held_past_their_limit_and_lock_nobody_out(talkative, dial):
    callers = [dial(talkative, head("GET /")) for _ in range(8)]
    wait_until(lambda: all(map(has_input, callers)))
    wait_until(lambda: 4 <= sum(is_open(talkative, caller) for caller in callers) <= 5)

    def is_read_whole():
        with suppress(http.client.IncompleteRead, ConnectionError):
            return outcome(dial(talkative, head("GET /"))) == (200, None)

    wait_until(is_read_whole)


def test_pipelined_calls_are_answered_up_to_a_limit(gateway, dial):
    assert statuses(dial(gateway, call() * 2 + call("connection: close"))) == [200] * 3
    assert statuses(dial(gateway, call() * 100)) == [200] * (1 + MAX_PIPELINED)


def test_a_limit_on_bytes_that_one_request_would_fill_is_refused(shared_stack):
    done = shared_stack.run("gateway", "--port", 0, "--max-buffered-bytes", "1MiB")
    assert done.stderr == "busload: --max-buffered-bytes must be a size of 32MiB or more\n"
