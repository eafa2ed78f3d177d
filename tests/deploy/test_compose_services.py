"""Each service's own command, environment and health check, run as local processes."""

import signal
from urllib.parse import quote

import httpx
import pytest
import redis

from busload import Client
from tests.deploy.compose import LocalCompose
from tests.support.flower_api import Flower
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

EMBED = "sentence-transformers/all-MiniLM-L6-v2"
PASSWORD = 'p@ss:/?#[%41] "$HOME" \\ é&'


def post(url, body, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.post(url, json=body, headers=headers, timeout=120, trust_env=False)


@pytest.mark.timeout(600)
def test_the_stack_serves_with_no_secrets_and_two_replicas_and_stops_cleanly(tmp_path):
    with LocalCompose(tmp_path) as up:
        up.up({"gateway": 1, "flower": 1, "worker": 1, "embed-worker": 1})
        gateway, flower = up["gateway"].url, Flower(up["flower"].url)
        assert set(up.replicas) == set(up.services) - {"generate-worker"}

        def embed():
            reply = post(f"{gateway}/v1/embeddings", {"model": EMBED, "input": "a kettle"})
            return reply.raise_for_status().json()["data"][0]["embedding"]

        assert len(embed()) == 384
        with Client(f"redis://127.0.0.1:{up['redis'].port}") as client:
            assert client.generate(prompt="The capital of France is", max_tokens=3).result(120).text
        wait_until(lambda: len(flower.workers()) == 2)
        assert flower.queues()[f"busload.embed.{EMBED}"]["consumers"] == 2

        scaled_away = up.replicas.pop("embed-worker")[0]
        assert scaled_away.stop() == 0
        assert not scaled_away.healthy()
        assert len(embed()) == 384

        others = set(up.replicas) - {"redis", "migrate"}
        for name in others:
            up[name].signal(signal.SIGTERM)
        for name in others:
            assert up[name].wait() == 0


def test_secrets_are_enforced_and_redis_keeps_its_data_over_a_restart(tmp_path):
    dotenv = f"""
        REDIS_PASSWORD='{PASSWORD}'
        REDIS_PASSWORD_IN_URL='{quote(PASSWORD, safe="")}'
        BUSLOAD_API_KEY='key$1'
        BUSLOAD_FLOWER_LOGIN='admin:pass$2'
    """
    with LocalCompose(tmp_path, dotenv) as up:
        up.up({"gateway": 1, "flower": 1})
        url, body = f"{up['gateway'].url}/v1/embeddings", {"model": EMBED, "input": "a kettle"}
        assert post(url, body).status_code == 401
        assert post(url, body, "key$1").json()["error"]["code"] == "model_not_found"

        assert Flower(up["flower"].url).call("GET", "/api/tasks").status_code == 401
        flower = Flower(up["flower"].url, ("admin", "pass$2"))
        assert flower.queues() == {}
        shown = flower.call("GET", "/broker").text + up["flower"].log + up["gateway"].log
        assert "p@ss" not in shown
        assert "p%40ss" not in shown

        with pytest.raises(redis.AuthenticationError):
            redis.Redis("127.0.0.1", up["redis"].port, retry=None, protocol=2).ping()
        with redis.Redis("127.0.0.1", up["redis"].port, password=PASSWORD, decode_responses=True) as store:
            limits = store.config_get("maxmemory*")
            assert (limits["maxmemory-policy"], limits["maxmemory"]) == ("noeviction", str(2 * 2**30))
            store.set("kept", "yes")

        up["redis"].kill()
        assert not up["redis"].healthy()
        assert not up["gateway"].healthy()
        up.up({"redis": 1})
        with redis.Redis("127.0.0.1", up["redis"].port, password=PASSWORD) as store:
            assert store.get("kept") == b"yes"


def test_with_no_secrets_a_service_answers_to_its_own_name_and_to_no_foreign_one(tmp_path):
    with LocalCompose(tmp_path) as up:
        up.up({"gateway": 1, "flower": 1})
        for name in ("gateway", "flower"):
            url = f"{up[name].url}/metrics"
            replies = (
                httpx.get(url, headers={"host": host}, trust_env=False) for host in (name, "rebound.example")
            )
            assert [reply.status_code for reply in replies] == [200, 403]
