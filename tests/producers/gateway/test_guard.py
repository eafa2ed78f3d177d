"""The key, the limits, and where the gateway listens."""

import re
import socket

import httpx
import psutil
import pytest

from busload.wire.limits import MAX_NESTING, MAX_REQUEST_BYTES
from tests.support.gateway import KEY, error_of, start_gateway


def test_the_key_guards_every_path_but_the_probes_the_metrics_and_the_docs(gateway):
    paths = gateway.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert ("post", "/v1/embeddings") in routes
    with httpx.Client(base_url=gateway.url, trust_env=False) as stranger:
        for method, path in [*routes, ("get", "/v1/unknown"), ("post", "/"), ("get", "/docs")]:
            is_open = path in ("/health", "/ready", "/metrics", "/docs")
            assert stranger.request(method, path).status_code == (200 if is_open else 401), path


@pytest.mark.parametrize("wrong", [b"", b"Bearer", b"Bearer \xff", f"Bearer {KEY}x", f"Basic {KEY}", KEY])
def test_a_wrong_key_is_a_401(gateway, wrong):
    reply = gateway.http.get("/v1/models", headers={"authorization": wrong})
    assert error_of(reply, 401)["code"] == "invalid_api_key"
    assert reply.headers["www-authenticate"] == "Bearer" and reply.headers["x-request-id"]


def test_a_declared_size_over_the_limit_is_refused_before_the_body_is_sent(gateway):
    head = f"POST /v1/embeddings HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {KEY}\r\n"
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=60) as caller:
        caller.sendall(f"{head}content-length: {MAX_REQUEST_BYTES + 1}\r\n\r\n".encode())
        assert caller.recv(4096).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/requests"])
def test_a_chunked_body_is_held_to_the_same_limit(gateway, path):
    chunks = (b" " * 2**20 for _ in range(MAX_REQUEST_BYTES // 2**20 + 1))
    assert error_of(gateway.http.post(path, content=chunks), 413)["code"] == "request_too_large"


def test_a_chunked_body_within_the_limit_is_served(gateway):
    assert gateway.http.post("/v1/embeddings", content=iter([b'{"input"', b': "a"}'])).is_success


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff\xfe\xfd",
        b'{"input": "\xff"}',
        b"[" * 100_000,
        b'{"a":' * 100_000,
        b"9" * 9000,
    ],
    ids=lambda body: repr(body[:14]),
)
def test_a_body_that_is_no_json_object_is_a_400(gateway, body):
    assert error_of(gateway.http.post("/v1/embeddings", content=body), 400)["code"] == "invalid_request"


@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 900])
def test_a_deeply_nested_input_is_refused(gateway, depth):
    body = b'{"kind": "any", "body": {"input": %b%b}}' % (b"[" * depth, b"]" * depth)
    assert "nested" in error_of(gateway.http.post("/v1/requests", content=body), 413)["message"]


def test_an_unknown_route_or_method_has_openais_error_shape(gateway):
    assert error_of(gateway.http.get("/v1/images"), 404)["code"] == "not_found"
    reply = gateway.http.get("/v1/embeddings")
    assert (error_of(reply, 405)["code"], reply.headers["allow"]) == ("method_not_allowed", "POST")


def test_replies_are_counted_by_their_routes_template(gateway):
    gateway.http.get("/v1/requests/private-id")
    gateway.http.post("/v1/rerank", json={})
    metrics = gateway.http.get("/metrics").text
    assert 'busload_http_replies_total{route="/v1/requests/{id}",status="404"} 1.0' in metrics
    assert 'busload_http_replies_total{route="/v1/rerank",status="400"} 1.0' in metrics
    assert "private-id" not in metrics


def test_without_a_key_it_serves_loopback_but_not_another_sites_page(shared_stack):
    gateway = start_gateway(shared_stack)
    assert gateway.http.get("/v1/models").is_success
    reply = gateway.http.post("/v1/embeddings", json={"input": "a"}, headers={"sec-fetch-site": "cross-site"})
    assert error_of(reply, 403)["code"] == "cross_site_request"
    assert f"serving http://127.0.0.1:{gateway.port}," in gateway.log


@pytest.mark.parametrize("host", ["0.0.0.0", ""])
def test_another_address_is_refused_without_a_key(shared_stack, host):
    done = shared_stack.run("gateway", "--host", host, "--port", 0, env={"BUSLOAD_API_KEY": " "})
    assert done.returncode == 1
    assert re.fullmatch(r"busload: .*BUSLOAD_API_KEY.*--no-auth\n", done.stderr)


@pytest.mark.parametrize(
    "permit", [{"BUSLOAD_API_KEY": KEY}, {"BUSLOAD_NO_AUTH": "1"}], ids=["key", "no-auth"]
)
def test_a_key_or_no_auth_allows_another_address(gateway, shared_stack, permit):
    """The port is taken, so it gets as far as listening, and yet nothing is opened to the network."""
    done = shared_stack.run("gateway", "--host", "0.0.0.0", "--port", gateway.port, env=permit)
    assert done.returncode == 1
    assert re.fullmatch(rf"busload: cannot listen on 0.0.0.0:{gateway.port} .*--port\n", done.stderr)


def test_the_gateway_loads_no_torch(gateway):
    assert not any("torch" in region.path for region in psutil.Process(gateway.pid).memory_maps())


def test_a_reply_to_head_leaves_no_body_on_the_connection(gateway):
    calls = b"HEAD /docs HTTP/1.1\r\n\r\nGET /health HTTP/1.1\r\nconnection: close\r\n\r\n"
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=60) as caller:
        caller.sendall(calls)
        _, second_head, second_body = caller.makefile("rb").read().split(b"\r\n\r\n")
    assert (second_head[:12], second_body) == (b"HTTP/1.1 200", b'{"status":"ok"}')
