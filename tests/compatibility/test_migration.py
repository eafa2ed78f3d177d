"""`busload migrate` itself: when it runs, what may befall it, and what other processes do around it."""

import json
import os
import random
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest
from redis import Redis

import busload
from busload.store import keys
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.migration import requests, steps
from busload.store.migration.old_keys import FENCE
from busload.store.migration.upgrade import migrate
from tests.compatibility.old_store import QUEUE, contents_of, restore
from tests.compatibility.releases import RELEASES, latest_release_only
from tests.compatibility.traffic import TASKS, read, submit
from tests.support.cheap import vector_of
from tests.support.gateway import start_gateway
from tests.support.proxy import Proxy
from tests.support.waiting import free_port, wait_until

pytestmark = pytest.mark.slow

_READ = {
    b"string": lambda redis, key: parsed(redis.get(key)),
    b"list": lambda redis, key: redis.lrange(key, 0, -1),
    b"set": lambda redis, key: sorted(redis.smembers(key)),
    b"zset": lambda redis, key: sorted(redis.zrange(key, 0, -1)),
    b"stream": lambda redis, key: redis.xrange(key),
    b"hash": lambda redis, key: {field: parsed(value) for field, value in redis.hgetall(key).items()},
}


def parsed(value):
    """Lua writes an object's fields in any order."""
    with suppress(ValueError):
        return json.loads(value)
    return value


class Killed(BaseException):
    pass


class Mortal(Connection):
    """It dies after so many scripts. Only scripts write, so that stands for a kill at any moment."""

    def __init__(self, url, scripts=float("inf")):
        super().__init__(Address.parse(url))
        self.scripts_run, self._most = 0, scripts

    def run(self, *arguments):
        if self.scripts_run >= self._most:
            raise Killed
        self.scripts_run += 1
        return super().run(*arguments)


def run_migration(stack, scripts=float("inf")):
    """How many scripts it ran."""
    with closing(Mortal(stack.url, scripts)) as connection:
        migrate(connection)
        return connection.scripts_run


def state_of(redis):
    """All that is stored, but for what tells when the migration ran, and what may expire during a test."""
    state = {}
    for key in redis.scan_iter():
        if not 0 <= redis.ttl(key) < 1000:
            state[key] = _READ[redis.type(key)](redis, key)
    catalog = state[keys.CATALOG.encode()]
    del catalog[keys.GENERATION.encode()]
    for entry in catalog.values():
        entry["rank"] = entry["rank"] > 0
    return state


@pytest.fixture
def unmigrated(stack, old_store):
    restore(stack.redis.client, old_store.contents)
    return stack


@pytest.fixture
def undisturbed(unmigrated, old_store, monkeypatch):
    """How many scripts a migration in small steps runs, and what it leaves. The store is then restored."""
    for module in (steps, requests):
        monkeypatch.setattr(module, "PAGE", 16)
    scripts, state = run_migration(unmigrated), state_of(unmigrated.redis.client)
    restore(unmigrated.redis.client, old_store.contents)
    return scripts, state


def test_an_empty_redis_stays_empty(stack):
    assert "needs no migration" in stack.run("migrate", check=True).stdout
    assert stack.redis.client.keys() == []


def test_a_later_releases_store_is_refused(stack):
    stack.redis.client.set(keys.FORMAT, "4")
    with pytest.raises(busload.ConfigurationError, match="later release"):
        run_migration(stack)


def test_a_second_migration_changes_nothing(unmigrated):
    run_migration(unmigrated)
    before = state_of(unmigrated.redis.client)
    with closing(Mortal(unmigrated.url)) as connection:
        assert not migrate(connection)
    assert state_of(unmigrated.redis.client) == before


def test_no_old_key_is_left_but_for_fences_and_what_expires(unmigrated):
    run_migration(unmigrated)
    redis = unmigrated.redis.client
    current = [name for name in vars(keys).values() if isinstance(name, str) and name.startswith("busload:")]
    others = [key for key in redis.keys("busload:[^{]*") if not key.decode().startswith(tuple(current))]
    assert {redis.get(key) for key in others if redis.ttl(key) == -1} == {FENCE.encode()}


@pytest.mark.parametrize("seed", range(3))
def test_one_that_is_killed_again_and_again_ends_the_same(unmigrated, undisturbed, seed):
    scripts, state = undisturbed
    rng, deaths = random.Random(seed), 0
    while unmigrated.redis.client.mget(keys.FORMAT) != [b"3"]:
        with suppress(Killed):
            run_migration(unmigrated, rng.randrange(1, scripts // 3))
        deaths += 1
    assert deaths > 3
    assert state_of(unmigrated.redis.client) == state


def test_one_that_is_killed_at_any_step_ends_the_same(unmigrated, undisturbed, old_store):
    scripts, state = undisturbed
    for most in random.Random(0).sample(range(scripts - 10), 15):
        restore(unmigrated.redis.client, old_store.contents)
        with pytest.raises(Killed):
            run_migration(unmigrated, most)
        run_migration(unmigrated)
        assert state_of(unmigrated.redis.client) == state, most


def test_several_at_once_end_the_same(unmigrated, undisturbed):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_migration, [unmigrated] * 4))
    assert state_of(unmigrated.redis.client) == undisturbed[1]


def test_what_stock_celery_sends_meanwhile_waits_behind_the_rest(unmigrated):
    with pytest.raises(Killed):
        run_migration(unmigrated, 2)
    unmigrated.redis.client.lpush(QUEUE, b"sent meanwhile")
    run_migration(unmigrated)
    assert unmigrated.redis.client.lindex(QUEUE, 0) == b"sent meanwhile"


def test_a_full_redis_is_migrated(unmigrated, undisturbed):
    redis = unmigrated.redis.client
    redis.config_set("maxmemory", 1)
    run_migration(unmigrated)
    assert state_of(redis) == undisturbed[1]


def test_a_result_is_migrated_after_its_model_was_removed(stack, old, client):
    worker = old.cheap()
    old.call(read, old.url, old.call(submit, old.url, {"done": ("embed", {"input": "a bus"})}))
    worker.stop()
    old.run("models", "remove", "cheap", check=True)
    run_migration(stack)
    assert client.handle("done").result(1).vectors.tolist() == [vector_of("a bus").tolist()]


@pytest.mark.parametrize("scripts", [0, 1, 20])
def test_todays_client_names_the_command_until_it_has_finished(unmigrated, client, scripts):
    with pytest.raises(Killed):
        run_migration(unmigrated, scripts)
    with pytest.raises(busload.ConfigurationError, match="`busload migrate`"):
        client.embed("a bus")


@latest_release_only
def test_todays_processes_stop_on_an_old_store_and_name_the_command(unmigrated):
    before = contents_of(unmigrated.redis.client).keys()
    processes = [
        unmigrated.cheap(wait=False),
        unmigrated.start("gateway", port=free_port(), data_dir=unmigrated.folder / "data"),
        unmigrated.start("flower", port=free_port()),
        unmigrated.start("status"),
    ]
    for process in processes:
        assert process.wait(30) == 1
        assert "`busload migrate`" in process.log
    assert contents_of(unmigrated.redis.client).keys() <= before


@latest_release_only
def test_up_migrates(unmigrated, client):
    env = {"PYTHONPATH": os.pathsep.join([str(TASKS), *sys.path])}
    up = unmigrated.start("up", env=env, task="lengths:lengths", port=free_port(), flower_port=free_port())
    up.wait_for(lambda: "busload is ready" in up.log)
    assert client.handle("queued-task").result(60).items == [5]


def try_everything(url):
    """The code of the error that each of a client's calls raises."""
    codes = []
    with busload.Client(url) as client:
        waiting, finished = client.handle("lane-0"), client.handle("embed")
        for call in (lambda: client.embed("a bus"), waiting.status, waiting.cancel, finished.result):
            try:
                call()
            except busload.BusloadError as error:
                codes.append(error.code)
    return codes


def test_an_old_client_fails_afterwards_and_changes_nothing(unmigrated, old):
    run_migration(unmigrated)
    before = state_of(unmigrated.redis.client)
    assert len(old.call(try_everything, old.url)) == 4
    assert state_of(unmigrated.redis.client) == before


def test_an_old_worker_that_starts_afterwards_fails_and_changes_nothing(unmigrated, old):
    run_migration(unmigrated)
    before = without_kombus(state_of(unmigrated.redis.client))
    assert old.cheap(wait=False).wait(30) == 1
    assert without_kombus(state_of(unmigrated.redis.client)) == before


def without_kombus(state):
    return {key: value for key, value in state.items() if not key.startswith(b"_kombu.")}


def test_an_old_gateway_fails_afterwards_and_changes_nothing(stack, old):
    old.cheap().stop()
    gateway = start_gateway(old)
    run_migration(stack)
    before = state_of(stack.redis.client)
    assert gateway.http.post("/v1/embeddings", json={"input": "a bus"}).is_server_error
    assert state_of(stack.redis.client) == before


@latest_release_only
def test_it_refuses_while_an_old_worker_holds_a_lease(stack, old):
    old.cheap()
    refused = stack.run("migrate")
    assert refused.returncode == 1 and "1 worker(s) of an earlier release" in refused.stderr
    assert old.call(submit, old.url, {"later": ("embed", {"input": "a bus"})}) == ["later"]


@pytest.fixture
def forgotten(stack, old):
    """A frozen old worker whose lease another has recovered, so that no key tells of it."""
    frozen = old.cheap(lease=1)
    wait_until(lambda: stack.redis.client.pubsub_channels(keys.WORK + "*"))
    frozen.signal(signal.SIGSTOP)
    [owner] = stack.redis.client.zrange(keys.LEASES, 0, -1)
    heir = old.cheap(lease=1)
    wait_until(lambda: stack.redis.client.zscore(keys.LEASES, owner) is None)
    heir.stop()
    return frozen


@pytest.mark.parametrize("release", RELEASES[:1], indirect=True, scope="session")
def test_it_refuses_until_a_frozen_worker_with_no_lease_is_gone(stack, forgotten):
    stack.redis.client.execute_command("ACL", "SETUSER", "default", "-@dangerous", "+info")
    with pytest.raises(busload.ConfigurationError, match=f"a worker of '{QUEUE}' is still connected"):
        run_migration(stack)
    forgotten.kill()
    assert "has been migrated" in stack.run("migrate", "--wait", "30", check=True).stdout


@latest_release_only
def test_force_goes_past_the_worker_of_another_database(unmigrated):
    with Redis(port=unmigrated.redis.port, host="127.0.0.1", db=1).pubsub() as neighbour:
        neighbour.subscribe(keys.WORK + QUEUE)
        assert neighbour.get_message(timeout=60)
        assert "has been migrated" in unmigrated.run("migrate", "--force", check=True).stdout


@pytest.fixture
def proxy(stack):
    with Proxy(stack.redis.port) as proxy:
        yield proxy


@contextmanager
def cut_off(proxy, stack):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        proxy.retarget(deaf.getsockname()[1])
        proxy.cut()
        yield
        proxy.retarget(stack.redis.port)


@pytest.mark.parametrize("text", ["!gate cut", "done before the cut"])
def test_an_old_worker_that_was_cut_off_takes_nothing_when_it_is_back(stack, old, client, proxy, text):
    worker = old.cheap(lease=1, grace_period=0, env={"BUSLOAD_REDIS_URL": proxy.url})
    old.call(submit, old.url, {"held": ("embed", {"input": text})})
    wait_until(lambda: stack.redis.client.hget(keys.RECORD + "held", "state") != b"queued")
    with cut_off(proxy, stack):
        stack.run("migrate", "--wait", "10", check=True)
        handles = [client.embed(f"new {n}") for n in range(20)]
        before = without_kombus(state_of(stack.redis.client))
        stack.open_gate("cut")
        stack.redis.client.config_resetstat()

    wait_until(lambda: stack.redis.client.info("errorstats").get("errorstat_WRONGTYPE"))
    worker.stop()
    assert without_kombus(state_of(stack.redis.client)) == before
    stack.cheap()
    answers = [handle.result(60).vectors[0].tolist() for handle in [client.handle("held"), *handles]]
    assert answers == [vector_of(each).tolist() for each in [text, *(f"new {n}" for n in range(20))]]


def submit_many(url, count):
    import asyncio

    async def send():
        async with busload.AsyncClient(url) as client:
            for first in range(0, count, 1000):
                ids = range(first, first + 1000)
                await asyncio.gather(*(client.embed(f"text {n}", request_id=f"r{n}") for n in ids))

    asyncio.run(send())


@latest_release_only
def test_a_long_queue_in_a_nearly_full_redis_keeps_its_order_through_a_kill(stack, old):
    count, redis = 100_000, stack.redis.client
    old.cheap(max_queued_items=count, max_queued_bytes=2**40).stop()
    old.call(submit_many, old.url, count)
    order = [json.loads(message)["headers"]["id"] for message in redis.lrange(QUEUE, 0, -1)]
    used = redis.info()["used_memory"]
    redis.config_set("maxmemory", used + 100_000)

    first = stack.start("migrate")
    first.wait_for(lambda: 0 < redis.llen(QUEUE) < count)
    first.kill()
    stack.run("migrate", check=True)
    assert [json.loads(message)["headers"]["id"] for message in redis.lrange(QUEUE, 0, -1)] == order
    assert stack.survey().queues[QUEUE].lanes[0].items == count
    assert redis.info()["used_memory"] < used
