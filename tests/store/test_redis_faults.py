"""A Redis that restarts, drops connections, fills up, or is set up in some other way."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx
import numpy as np
import pytest
import trustme

import busload
from busload.store import dead_letters, keys, scripts
from busload.store.catalog import edits
from busload.store.connection.address import Address
from tests.support.cheap import answer_of, vector_of
from tests.support.gateway import start_gateway
from tests.support.line import line_on
from tests.support.pretend import Pretend
from tests.support.processes import Stack
from tests.support.proxy import Proxy
from tests.support.stock import stock_celery
from tests.support.stored import catalog_of, edit_model, record_of
from tests.support.waiting import free_port, wait_until

pytestmark = pytest.mark.slow

RECORD = {"CHEAP_RECORD": "1"}
PASSWORD = "s3cr:t/p@ss#word"


def test_workers_waiters_and_streams_resume_after_a_restart(tmp_path):
    with (
        Stack(tmp_path, fsync="always") as stack,
        busload.Client(stack.url) as client,
        ThreadPoolExecutor() as pool,
    ):
        worker = stack.cheap(env=RECORD, max_batch_size=2, max_wait_ms=3_600_000, lease=4)
        stack.cheap("generate", lease=4)
        part_filled, stream = client.embed("first"), client.generate("!gate g").stream()
        text = next(stream).text
        waiter = pool.submit(part_filled.result, 120)
        wait_until(lambda: part_filled.status() == "running")

        stack.redis.kill()
        wait_until(lambda: httpx.get(f"{worker.metrics_url}/ready").status_code == 503)
        stack.open_gate("g")
        stack.redis.start()

        client.embed("second")
        assert np.array_equal(waiter.result().vectors[0], vector_of("first"))
        assert text + "".join(chunk.text for chunk in stream) == answer_of("!gate g", 8)
        assert stack.calls() == [["first", "second"]]
        with stock_celery(stack.url) as app:
            wait_until(lambda: app.control.ping([worker.node]))


def test_a_redis_that_lost_everything_gets_its_models_back_and_no_waiter_hangs(stack, client):
    stack.cheap(env=RECORD)
    handle = client.embed("!gate g")
    wait_until(stack.calls)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(handle.result, 120)
        behind = pool.submit(client.embed("behind", request_id="behind").result, 120)
        redis = stack.redis.client
        wait_until(lambda: all("watchers" in record_of(stack, id) for id in (handle.id, "behind")))
        wait_until(lambda: redis.pubsub_channels(keys.INBOX + "*"))
        redis.flushall()
        for wait in (waiter, behind):
            with pytest.raises(busload.UnknownRequest):
                wait.result(30)
    stack.open_gate("g")
    wait_until(lambda: stack.survey().queues)
    assert client.embed("again").result(60).vectors.shape == (1, 8)


@pytest.mark.parametrize("chosen", [False, True])
def test_the_default_model_returns_after_redis_loses_its_data(stack, client, chosen):
    with line_on(stack, "first") as first, line_on(stack, "second") as second:
        if chosen:
            edit_model(stack, edits.set_default, name="second")
        default, other = Pretend(first, "cheap-1"), Pretend(second, "cheap-1")
        if chosen:
            default, other = other, default
        stack.redis.client.flushall()

        with line_on(stack, "newcomer"):
            other.renew()
        with pytest.raises(busload.UnknownModel, match="no embed model"):
            client.embed("which model?")

        default.renew()
        assert record_of(stack, client.embed("a").id)["line"].endswith(default.model.queue)
        edit_model(stack, edits.set_default, name=other.model.name)
        default.renew()
        assert catalog_of(stack).default_of("embed") == other.model.name


def test_dead_letters_are_bounded_in_number_and_size_where_memory_usage_is_denied(stack):
    redis = stack.redis.client
    redis.execute_command("ACL", "SETUSER", "default", "-memory")
    with line_on(stack) as line:

        def sizes_after(*messages):
            redis.lpush(line.queue, *messages)
            while line.claim([1, 0, 0, 0]).left[0]:
                pass
            return [len(letter.message) for letter in dead_letters.read(line.connection)]

        assert sizes_after(*[b"x"] * 1003) == [1] * 1000
        large = [25 * 2**20 + n for n in range(4)]
        assert sizes_after(*(b"x" * size for size in large[:3])) == large[1:3]
        dead_letters.remove(line.connection, [*dead_letters.read(line.connection)][1:])
        assert sizes_after(b"x" * large[3]) == large[1::2]


def test_dead_letters_need_no_memory_usage_command(stack):
    stack.redis.client.execute_command("ACL", "SETUSER", "default", "-memory")
    with line_on(stack) as line:
        stack.redis.client.lpush(line.queue, *[b"x"] * 1003)
        while line.claim([1, 0, 0, 0]).left[0]:
            pass
    assert stack.survey().dead_letters == 1000


def test_a_full_or_read_only_redis_gets_one_warning_from_each_process_and_one_line_after(stack):
    redis, worker, gateway = stack.redis.client, stack.cheap(wait=False), start_gateway(stack)
    worker.wait_for(lambda: "is ready" in worker.log)

    def call():
        return gateway.http.post("/v1/embeddings", json={"input": "a"}).status_code

    def check(begin, end, warning, recovery):
        marks = {process: len(process.log) for process in (worker, gateway)}
        redis.execute_command(*begin)
        redis.client_kill_filter(_type="pubsub")  # or Celery might not notice
        refused = redis.info("stats")["total_error_replies"]
        wait_until(lambda: call() == 503 and redis.info("stats")["total_error_replies"] > refused + 60)
        wait_until(lambda: call() == 503 and all(warning in process.log for process in marks))
        redis.execute_command(*end)
        wait_until(lambda: call() == 200 and all(recovery in p.log[mark:] for p, mark in marks.items()))
        for process, mark in marks.items():
            assert [line.split()[1] for line in process.log[mark:].splitlines()] == ["WARNING", "INFO"]

    memory = ("CONFIG", "SET", "maxmemory")
    check((*memory, 1), (*memory, 0), "is out of memory", "has room again")
    with socket.create_server(("127.0.0.1", 0)) as silent_primary:
        check(
            ("REPLICAOF", *silent_primary.getsockname()), ("REPLICAOF", "NO", "ONE"), "read-only", "is back"
        )


def test_a_submission_whose_reply_is_lost_is_queued_once(stack, unserved):
    unserved()
    with Proxy(stack.redis.port) as proxy, busload.Client(f"redis://127.0.0.1:{proxy.port}") as client:
        client.embed("loads the script")
        cut = proxy.cut_reply_to(b"only-once")
        client.embed("a", request_id="only-once")
        assert cut.is_set()
    assert stack.redis.client.llen("busload.embed.cheap") == 2


def test_a_worker_whose_replies_are_lost_runs_a_request_once(stack, client):
    with Proxy(stack.redis.port) as proxy:
        stack.cheap(env=RECORD, redis_url=f"redis://127.0.0.1:{proxy.port}", lease=600, max_batch_size=1)
        client.embed("loads the scripts").result(60)
        # With the next batch in hand the worker stops claiming, so the claim that is cut has a message in it.
        handles = [client.embed(text) for text in ("!gate g", "next", "stranded")]
        wait_until(lambda: len(stack.calls()) == 2 and handles[1].status() == "running")
        cuts = [proxy.cut_reply_to(script.sha.encode()) for script in (scripts.SETTLE, scripts.CLAIM)]
        stack.open_gate("g")
        assert [handle.result(60).vectors.shape for handle in handles] == [(1, 8)] * 3
        assert all(cut.is_set() for cut in cuts)
    assert stack.calls()[1:] == [["!gate g"], ["next"], ["stranded"]]


def test_a_full_redis_refuses_new_work_and_still_drains(stack, client, unserved):
    unserved()
    handles = [client.embed(f"text {n}", request_id=f"id-{n}") for n in range(20)]
    stack.redis.client.config_set("maxmemory", 1)
    with pytest.raises(busload.Overloaded, match="Redis is out of memory"):
        client.embed("one more")
    assert client.embed("text 0", request_id="id-0").status() == "queued"
    worker = stack.cheap()
    assert [handle.result(60).vectors.shape for handle in handles] == [(1, 8)] * 20
    stack.redis.client.config_set("maxmemory", 0)
    # The limit on kept results follows at the worker's next reading of maxmemory.
    assert client.embed("one more", block=60).result(60).vectors.shape == (1, 8)
    with stock_celery(stack.url) as app:
        wait_until(lambda: app.control.ping([worker.node]))


def test_a_worker_warns_of_an_eviction_policy_that_could_drop_queues(stack):
    stack.redis.client.config_set("maxmemory-policy", "allkeys-lru")
    assert "can evict whole queues" in stack.cheap().log


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """One Redis that listens in every way, and the URLs that lead into it."""
    folder, tls_port, authority = tmp_path_factory.mktemp("guarded"), free_port(), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    options = ["--unixsocket", folder / "r.sock", "--tls-port", tls_port, "--tls-auth-clients", "no"]
    options += ["--tls-cert-file", folder / "server.pem", "--tls-key-file", folder / "server.pem"]
    with Stack(folder, *options) as stack:
        rules = ["on", f">{PASSWORD}", "~*", "&*", "+@all", "-@dangerous"]
        stack.redis.client.execute_command("ACL", "SETUSER", "app", *rules)
        stack.redis.client.config_set("requirepass", PASSWORD)
        secret, tcp = quote(PASSWORD, safe=""), f"127.0.0.1:{stack.redis.port}"
        stack.urls = {
            "password": f"redis://:{secret}@{tcp}/1",
            "acl": f"redis://app:{secret}@{tcp}/2",
            "tls": f"rediss://app:{secret}@127.0.0.1:{tls_port}/3?ssl_ca_certs={folder / 'ca.pem'}",
            "socket": f"unix://app:{secret}@{folder / 'r.sock'}?db=4",
        }
        yield stack


@pytest.mark.parametrize("way", ["password", "acl", "tls", "socket"])
def test_every_way_into_redis_carries_requests_control_and_callbacks(guarded, way):
    url, address = guarded.urls[way], Address.parse(guarded.urls[way])
    worker = guarded.cheap(name=way, redis_url=url, log_level="debug", wait=False)
    worker.wait_for(lambda: "is ready" in worker.log)
    with busload.Client(url) as client:
        assert client.embed("a").result(60).model == way
    tls = {"broker_use_ssl": address.tls, "redis_backend_use_ssl": address.tls}
    with stock_celery(address.celery_url, **tls) as app:
        first, second = (app.signature("busload.embed", (), {"input": text}, immutable=True) for text in "ab")
        assert (first.set(queue=f"busload.embed.{way}") | second).delay().get(60)["model"] == way
        shown = wait_until(app.control.inspect(limit=1).conf)
    assert worker.stop() == 0
    assert "s3cr" not in worker.log + str(shown) + repr(client)


@pytest.mark.parametrize(
    ("way", "spoil", "words"),
    [
        ("acl", lambda url: url.replace("word", "wrong"), "refused the login"),
        ("acl", lambda url: url.replace(quote(PASSWORD, safe=""), PASSWORD), "percent-encode the password"),
        ("password", lambda url: "redis://" + url.partition("@")[2], "refused the login"),
        ("tls", lambda url: url.partition("?")[0], "not trusted"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(guarded, way, spoil, words):
    with pytest.raises(busload.ConfigurationError, match=words) as raised:
        busload.Client(spoil(guarded.urls[way])).embed("a")
    assert "s3cr" not in str(raised.value)


def test_tls_verifies_the_server_unless_told_not_to():
    assert Address.parse("rediss://host").tls["ssl_cert_reqs"] == ssl.CERT_REQUIRED
    assert Address.parse("rediss://host?ssl_cert_reqs=CERT_NONE").tls["ssl_cert_reqs"] == ssl.CERT_NONE


def test_redis_cluster_is_refused_by_name(tmp_path):
    with Stack(tmp_path, "--cluster-enabled", "yes", "--cluster-port", free_port()) as stack:
        with pytest.raises(busload.ConfigurationError, match="Redis Cluster"):
            busload.Client(stack.url).embed("a")
        refusal = stack.run("worker", "--embed", "anything")
    assert (refusal.returncode, refusal.stderr.count("\n")) == (1, 1)
    assert "Redis Cluster" in refusal.stderr
