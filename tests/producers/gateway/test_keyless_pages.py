"""What a gateway and a worker show to a caller who has no key, or only a tenant's."""

import httpx
import pytest

from tests.support.gateway import KEY, start_gateway
from tests.support.processes import Stack
from tests.support.tenants import Caller, new_key

FOREIGN = {"host": "rebound.example:8000"}


@pytest.fixture(scope="module")
def acme(shared_stack, gateway):
    """The key of a tenant that has used a model."""
    key = new_key(shared_stack, "acme")
    Caller(gateway, key).openai.embeddings.create(model="embedder", input="a kettle")
    return key


@pytest.fixture(scope="module")
def keyless(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("keyless")) as stack:
        yield start_gateway(stack, allowed_hosts="proxy.example")


def get(url, key=None, **headers):
    return httpx.get(
        url, headers=headers | ({"authorization": f"Bearer {key}"} if key else {}), trust_env=False
    )


@pytest.mark.parametrize("path", ["/metrics", "/ready", "/docs", "/openapi.json"])
def test_no_open_page_names_a_tenant(gateway, acme, path):
    assert "acme" not in get(gateway.url + path).raise_for_status().text


def test_a_workers_metrics_name_no_tenant(gateway, acme):
    assert "acme" not in get(f"{gateway.workers['embed'].metrics_url}/metrics").raise_for_status().text


def test_only_the_operators_keys_get_tenants_series(shared_stack, gateway, acme):
    operators = new_key(shared_stack, "default")
    Caller(gateway, operators)
    keys = [KEY, operators, acme, "wrong"]
    assert [key for key in keys if 'tenant="acme"' in get(f"{gateway.url}/metrics", key).text] == keys[:2]


def test_autoscalers_get_their_metric_with_no_key(gateway):
    assert 'busload_workers_wanted{kind="embed",model="embedder"}' in get(f"{gateway.url}/metrics").text


def test_the_root_leads_to_the_docs(gateway):
    assert (
        httpx.get(gateway.url, follow_redirects=True, trust_env=False).raise_for_status().url.path == "/docs"
    )


@pytest.mark.parametrize("route", ["POST /v1/embeddings", "GET /v1/files", "GET /metrics", "GET /"])
def test_a_keyless_gateway_refuses_a_foreign_host(keyless, route):
    reply = keyless.http.request(*route.split(), headers=FOREIGN)
    assert (reply.status_code, "--allowed-hosts" in reply.text) == (403, True)


@pytest.mark.parametrize("host", ["localhost:8000", "proxy.example"])
def test_a_keyless_gateway_answers_to_its_own_names(keyless, host):
    assert keyless.http.get("/v1/models", headers={"host": host}).is_success


def test_a_gateway_with_a_key_answers_to_any_name(gateway):
    assert gateway.http.get("/v1/models", headers=FOREIGN).is_success


def test_a_worker_on_loopback_refuses_a_foreign_host(gateway):
    assert get(f"{gateway.workers['embed'].metrics_url}/metrics", **FOREIGN).status_code == 403
