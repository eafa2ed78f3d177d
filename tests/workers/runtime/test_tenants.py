"""Tenants in real workers: who goes next, what is counted, and what a record tells afterwards."""

from contextlib import closing

import pytest

import busload
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.history import find_histories
from busload.store.usage import read_usage
from busload.wire.tenants import scoped_id
from tests.support.processes import Stack
from tests.support.stock import stock_celery
from tests.support.stored import record_of
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        options = {"wait": False, "max_batch_size": 4, "env": {"CHEAP_RECORD": "1"}}
        stack.embedder, generator = stack.cheap(**options), stack.cheap("generate", **options)
        for worker in (stack.embedder, generator):
            stack.ready(worker)
        yield stack


@pytest.fixture
def connection(fleet):
    with closing(Connection(Address.parse(fleet.url))) as connection:
        yield connection


def usage_of(connection, tenant, what):
    return sum(getattr(row, what) for row in read_usage(connection, tenant))


def begun(fleet, text):
    return lambda: any(text in call for call in fleet.calls())


@pytest.mark.parametrize("heavy_name, light_name", [("default", "light"), ("heavy", "default")])
def test_a_light_tenant_is_in_the_next_batch_though_a_huge_request_fills_the_worker(
    fleet, heavy_name, light_name
):
    gate = f"!gate {heavy_name}"
    with (
        busload.Client(fleet.url, tenant=heavy_name) as heavy,
        busload.Client(fleet.url, tenant=light_name) as light,
    ):
        huge = [heavy.embed([gate, *(f"{heavy_name} {n}" for n in range(39))]), heavy.embed("more")]
        wait_until(begun(fleet, gate))
        small = light.embed(f"from {light_name}")
        wait_until(lambda: small.status() == "running")
        # Once a later request has been claimed and failed, the first has been prepared.
        with busload.Client(fleet.url, tenant="marker") as marker, pytest.raises(busload.RequestFailed):
            marker.embed("").result(60)
        assert huge[1].status() == "queued"
        fleet.open_gate(heavy_name)
        for handle in (small, *huge):
            handle.result(60)
    calls = fleet.calls()
    following = calls[next(n for n, call in enumerate(calls) if gate in call) + 1]
    assert f"from {light_name}" in following


def test_a_tenant_gets_a_place_among_anothers_endless_answers_which_count_when_cancelled(fleet, connection):
    with (
        busload.Client(fleet.url, tenant="talker") as talker,
        busload.Client(fleet.url, tenant="brief") as brief,
    ):
        endless = talker.generate("!gate never", n=12)
        stream = endless.stream(timeout=60)
        for _ in range(4 * 3):
            next(stream)
        assert brief.generate("a red bus", max_tokens=5).result(60).usage.total_tokens == 8
        assert endless.cancel()
    wait_until(lambda: usage_of(connection, "talker", "completion_tokens"))
    [cancelled], [succeeded] = read_usage(connection, "talker"), read_usage(connection, "brief")
    assert (cancelled.requests, cancelled.cancelled, cancelled.prompt_tokens) == (1, 1, 2)
    assert (cancelled.completion_tokens, cancelled.model, cancelled.kind) == (12, "cheap", "generate")
    assert (succeeded.succeeded, succeeded.prompt_tokens, succeeded.completion_tokens) == (1, 3, 5)
    [history] = find_histories(connection, endless.id)
    assert (history.error, history.completion_tokens, history.attempts) == ("cancelled", 12, 1)


def test_a_cancelled_request_counts_only_the_items_that_reached_the_model(fleet, connection):
    with busload.Client(fleet.url, tenant="quitter") as client:
        handle = client.embed(["!gate quit", *["a bus"] * 39])
        wait_until(begun(fleet, "!gate quit"))
        handle.cancel()
    assert wait_until(lambda: usage_of(connection, "quitter", "prompt_tokens")) == 4 * 2
    fleet.open_gate("quit")


def test_stock_celery_names_a_tenant_in_a_header(fleet, connection):
    with stock_celery(fleet.url) as app:

        def send(tenant):
            options = {"queue": "busload.embed.cheap", "headers": {"busload_tenant": tenant}}
            return app.send_task("busload.embed", kwargs={"input": "a red bus"}, **options).get(60)

        assert send("stock")["usage"]["prompt_tokens"] == usage_of(connection, "stock", "prompt_tokens") == 3
        with pytest.raises(ValueError, match="busload_tenant header"):
            send("no name")


def test_a_history_outlives_its_result_and_holds_none_of_the_callers_text(fleet, connection):
    with busload.Client(fleet.url, tenant="curious") as client:
        good, bad = client.embed("a secret", priority=4), client.embed("!raise secret")
        timing = good.result(60).timing
        with pytest.raises(busload.RequestFailed, match="secret"):
            bad.result(60)
        assert good.forget() and bad.forget()
    stored_ids = [scoped_id("curious", handle.id) for handle in (good, bad)]
    [succeeded], [failed] = (find_histories(connection, id) for id in stored_ids)
    assert (succeeded.id, succeeded.tenant, succeeded.model, succeeded.priority) == (
        good.id,
        "curious",
        "cheap",
        3,
    )
    assert (succeeded.queue_ms, succeeded.compute_ms) == (timing.queue_ms, timing.compute_ms)
    assert (succeeded.worker, succeeded.attempts, succeeded.error) == (fleet.embedder.node, 1, None)
    assert succeeded.arrived <= succeeded.ended
    assert (failed.status, failed.error) == ("failed", "model_error")
    assert all("secret" not in str(record_of(fleet, id)) for id in stored_ids)
    assert not record_of(fleet, good.id)
