"""Versions and aliases, with workers that are only their calls to Redis."""

from contextlib import closing
from copy import copy
from functools import partial

import orjson
import pytest

from busload.cli import models
from busload.errors import ConfigurationError, UnknownModel
from busload.store import keys, scripts, upkeep
from busload.store.catalog import edits
from busload.store.catalog.storage import edit_catalog, read_catalog
from busload.store.claims import Update
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.status import summarise
from busload.store.survey import survey
from busload.store.workers import Workers
from tests.support.line import Line
from tests.support.pretend import Pretend
from tests.support.waiting import wait_until


@pytest.fixture
def redis(shared_stack):
    shared_stack.redis.client.flushall()
    return shared_stack.redis.client


@pytest.fixture
def line(shared_stack, redis):
    with closing(Connection(Address.parse(shared_stack.url), timeout=60)) as connection:
        yield Line(connection, "m")


@pytest.fixture
def old(line):
    worker = Pretend(line, "cheap-1")
    worker.renew()
    return worker


@pytest.fixture
def new(line, old):
    worker = Pretend(line, "cheap-2", created=1, dimensions=4)
    assert worker.renew() == "cheap-1"
    return worker


def ids(claims):
    return [claim.id for claim in claims]


def pinned_to_standby(line, requests, **more):
    pinned = copy(line)
    pinned.queue = keys.version_queue(line.queue, "cheap-2")
    return pinned.admit(requests, **more)


def edit(line, change, **arguments):
    edit_catalog(line.connection, partial(change, model=line.model, **arguments))


def current(line):
    return read_catalog(line.connection).find("embed", "m")


def status(line):
    return summarise(survey(line.connection)).models[0]


def charges(redis):
    """Whatever any account still counts of open requests."""
    hashes = [keys.ACCOUNTS, *redis.keys(keys.queue_key("*", "accounts"))]
    accounts = [orjson.loads(account) for key in hashes for account in redis.hvals(key)]
    counts = ("queued", "running", "items", "bytes")
    return {name: account[name] for account in accounts for name in counts if name in account}


def now_ms(redis):
    seconds, microseconds = redis.time()
    return seconds * 1000 + microseconds // 1000


def attended_for(redis, seconds):
    redis.set(keys.ATTENDED, now_ms(redis) - 1000 * seconds)


def silent_for(redis, worker, seconds):
    described = orjson.loads(redis.hget(keys.WORKERS, worker.lease.owner))
    described["renewed"] = now_ms(redis) - 1000 * seconds
    redis.hset(keys.WORKERS, worker.lease.owner, orjson.dumps(described))


def end_wait(redis, line, fingerprint):
    redis.zadd(keys.QUEUES, {keys.version_queue(line.queue, fingerprint): now_ms(redis)})


@pytest.mark.parametrize("tenant", ["default", "search"])
def test_a_standby_takes_only_what_is_pinned_to_it_and_that_counts_as_the_models(
    line, redis, old, new, tenant
):
    plain, pinned = line.admit(3, tenant=tenant), pinned_to_standby(line, 2, tenant=tenant)
    seen = status(line)
    assert [(v.fingerprint, v.current, v.workers, v.waiting, v.dimensions) for v in seen.versions] == [
        ("cheap-1", True, 1, 0, None),
        ("cheap-2", False, 1, 2, 4),
    ]
    assert (seen.lanes[0].length, sorted(map(seen.state_of, seen.workers))) == (5, ["ready", "standby"])

    for worker, expected in ((new, pinned), (old, plain)):
        claims = worker.claim()
        assert ids(claims) == expected
        worker.finish(claims)
    totals = status(line).totals
    assert (totals["accepted"], totals["succeeded"], charges(redis)) == (5, 5, {})


def test_a_promotion_holds_from_the_next_claim_and_leaves_nothing_behind(line, old, new):
    plain, pinned = line.admit(2), pinned_to_standby(line, 2)
    edit(line, edits.promote, fingerprint="cheap-2")
    assert (current(line).fingerprint, current(line).dimensions) == ("cheap-2", 4)
    assert (old.claim(), ids(new.claim())) == ([], pinned + plain)
    assert (old.renew(), new.renew()) == ("cheap-2", "cheap-2")
    assert read_catalog(line.connection).queue_of(new.model) == line.queue


@pytest.mark.parametrize("tenant", ["default", "search"])
def test_a_request_that_the_wrong_version_claimed_is_passed_on_if_there_is_a_right_one(
    line, redis, old, new, tenant
):
    line.admit(2, tenant=tenant)
    first, second = old.claim()
    assert old.finish([first], "failed", pass_to=keys.version_queue(line.queue, "cheap-2")) == ["queued"]
    assert old.finish([first], "failed", pass_to=keys.version_queue(line.queue, "cheap-2")) == ["lost"]
    assert old.finish([second], "failed", pass_to=keys.version_queue(line.queue, "nobody's")) == ["failed"]
    assert old.claim() == []
    (again,) = new.claim()
    assert (again.id, again.tenant, new.finish([again]), charges(redis)) == (
        first.id,
        tenant,
        ["succeeded"],
        {},
    )


@pytest.mark.parametrize(
    ("reading", "begins_again"),
    [
        ({"watcher": "a"}, True),
        ({"watcher": "a", "offset": 0}, False),
        ({"offset": 1}, False),  # one that goes on after a failover has lost the mark of its first read
    ],
)
def test_a_generation_begins_again_on_the_new_version_unless_some_of_it_was_shown(
    line, redis, old, new, reading, begins_again
):
    (request_id,) = line.admit(1)
    (claim,) = old.claim()
    old.lease.settle([Update(claim, [b"begun"], fingerprint="cheap-1")])
    line.connection.run(scripts.READ, [{"id": request_id, **reading}])
    edit(line, edits.promote, fingerprint="cheap-2")
    old.lease.reconcile([])
    assert new.finish(
        new.claim(), "failed", pass_to=keys.version_queue(line.queue, "cheap-1"), begin_again=True
    ) == ["queued"]

    heir = new if begins_again else old
    (claim,) = wait_until(heir.claim)
    fetched = heir.lease.fetch(claim)
    assert (claim.streamed_by, fetched.events) == ((None, []) if begins_again else ("cheap-1", [b"begun"]))
    assert (heir.finish([claim]), charges(redis)) == (["succeeded"], {})


def test_after_an_outage_a_new_worker_gives_the_others_a_lease_in_which_to_come_back(line, redis, old):
    edit(line, edits.set_pinned, pinned=False)
    line.admit(1)
    old.claim()
    redis.zadd(keys.LEASES, {old.lease.owner: 0})
    silent_for(redis, old, 10)
    redis.delete(keys.ATTENDED)
    newcomer = Pretend(line, "cheap-2")  # on a former replica, which has been up for days
    assert ([newcomer.renew(), newcomer.renew()], status(line).totals["redone"]) == (["cheap-1"] * 2, 0)

    attended_for(redis, 3600)
    assert (newcomer.renew(), status(line).totals["redone"]) == ("cheap-2", 1)


def test_a_clock_that_goes_back_does_not_put_off_the_recovery_of_leases(redis, old):
    attended_for(redis, -3600)
    old.renew()
    assert int(redis.get(keys.ATTENDED)) <= now_ms(redis)


def test_the_newest_ready_standby_takes_over_from_the_last_worker(line, old, new):
    edit(line, edits.set_pinned, pinned=False)
    second = Pretend(line, "cheap-1")
    second.renew("loading")  # as when it waits for its backend
    Pretend(line, None).renew("loading")
    Pretend(line, "cheap-3", created=2).renew()
    Pretend(line, "cheap-4", created=3).renew("loading")
    old.leave()
    assert new.renew() == "cheap-1"
    second.renew("stopping")
    assert new.renew() == "cheap-3"


def test_a_version_is_settled_only_while_it_is_current_and_has_a_worker(line, redis, old):
    def availability(fingerprint="cheap-1"):
        entry = read_catalog(line.connection).entry(line.queue)
        return Workers.read(line.connection).availability(line.queue, entry, fingerprint)

    assert (availability(), availability("cheap-2")) == ("settled", "replaced")
    silent_for(redis, old, 1800)  # as if it was killed, half a lease ago
    assert availability() == "changing"
    old.renew("stopping")
    assert availability() == "no worker"
    Pretend(line, "cheap-2").renew()
    assert availability() == "only standbys"
    Pretend(line, None).renew("loading")
    assert availability() == "changing"


def test_a_pin_stays_through_a_promotion_until_it_is_undone(line, old, new):
    edit(line, edits.promote, fingerprint="cheap-2")
    new.leave()
    line.admit(1)
    assert (old.renew(), old.claim(), status(line).workers_wanted) == ("cheap-2", [], 1)
    edit(line, edits.set_pinned, pinned=False)
    assert (old.renew(), len(old.claim())) == ("cheap-1", 1)


def test_only_a_version_with_a_ready_worker_can_be_promoted(shared_stack, new):
    new.leave()
    for fingerprint in ("cheap-2", "unheard of"):
        with pytest.raises(ConfigurationError, match="no ready worker has the version"):
            models.promote("m", fingerprint, redis_url=shared_stack.url)


def test_what_waits_for_a_version_that_is_gone_fails_after_its_wait(line, redis, old, new):
    pinned = pinned_to_standby(line, 1100)
    line.cancel(pinned[500:501])
    new.claim()
    redis.zadd(keys.LEASES, {new.lease.owner: 0})
    end_wait(redis, line, "cheap-1")
    end_wait(redis, line, "cheap-2")
    redis.delete(keys.ATTENDED)  # as after an outage of Redis, from which its workers may yet return
    upkeep.do_what_is_due(line.connection)
    assert status(line).totals["failed"] == 0

    end_wait(redis, line, "cheap-2")
    attended_for(redis, 60)
    upkeep.do_what_is_due(line.connection)
    seen = status(line)
    assert (seen.totals["failed"], [version.fingerprint for version in seen.versions]) == (1099, ["cheap-1"])
    error = orjson.loads(redis.get(keys.RESULT + pinned[0]))["result"]["error"]
    assert error["code"] == "fingerprint_mismatch" and "has had no worker for 60 s" in error["message"]
    assert (charges(redis), redis.exists(keys.version_queue(line.queue, "cheap-2"))) == ({}, 0)


@pytest.mark.parametrize("pinned", [False, True])
def test_after_a_wipe_the_choice_and_the_aliases_return_whoever_comes_back_first(
    line, redis, old, new, pinned
):
    edit(line, edits.set_pinned, pinned=pinned)
    edit(line, edits.set_alias, alias="kept")
    edit(line, edits.set_alias, alias="dropped")
    old.renew()
    edit_catalog(line.connection, partial(edits.remove_alias, kind="embed", alias="dropped"))
    new.renew()
    redis.flushall()
    Pretend(line, "cheap-3").renew()
    assert [new.renew(), new.renew(), old.renew()] == ["cheap-1"] * 3
    seen = status(line)
    assert (seen.fingerprint, seen.pinned, seen.aliases) == ("cheap-1", pinned, ["kept"])


def test_a_worker_goes_on_renewing_after_an_alias_has_left_its_model(line, old):
    other = Line(line.connection, "other")
    for model in (line, other, line, other):
        edit(model, edits.set_alias, alias="moving")
        for _ in range(2):
            old.renew()
        edit(line, edits.set_pinned, pinned=True)
        old.renew()
    assert read_catalog(line.connection).aliases == {("embed", "moving"): "other"}


def test_a_worker_that_was_refused_an_aliases_name_leaves_the_alias_alone(line):
    edit(line, edits.set_alias, alias="a")
    refused = line.model.model_copy(update={"name": "a"})
    upkeep.take_back(line.connection, refused, "its owner", ConfigurationError("that is an alias"))
    assert read_catalog(line.connection).find("embed", "a").name == "m"


def test_an_alias_is_no_way_round_a_tenants_models_and_never_a_models_name(line):
    other = Line(line.connection, "other")
    edit(other, edits.set_alias, alias="a")
    known = read_catalog(line.connection)
    assert known.only(["other"]).find("embed", "a").name == "other"
    assert [name for name, _ in known.only(["m", "a"]).names()] == ["m"]
    with pytest.raises(UnknownModel, match=r"the known ones are 'm'$"):
        known.only(["m", "a"]).find("embed", "a")
    with pytest.raises(ConfigurationError, match="is the name of a model"):
        edit(other, edits.set_alias, alias="m")
    assert edits.register(known, other.model.model_copy(update={"name": "a"})) == known


def test_removing_a_model_takes_its_versions_aliases_and_pinned_requests_along(line, redis, old, new):
    edit(line, edits.set_alias, alias="a")
    pinned_to_standby(line, 1)
    old.leave()
    new.leave()
    with pytest.raises(ConfigurationError, match="requests are waiting"):
        upkeep.remove_model(line.connection, line.model, force=False)
    upkeep.remove_model(line.connection, line.model, force=True)
    assert b"model_not_found" in redis.get(keys.RESULT + "m-0")
    catalog = read_catalog(line.connection)
    assert (catalog.entry(line.queue).versions, catalog.aliases, redis.exists(keys.QUEUES)) == ({}, {}, 0)
