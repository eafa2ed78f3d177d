"""Adapters in real workers: each is a model with a queue of its own, and they share one engine."""

import json
from functools import partial

import httpx
import pytest

import busload
from busload.errors import ConfigurationError
from busload.settings import WorkerSettings
from busload.store.catalog import edits
from busload.store.usage import read_usage
from tests.support.cheap import answer_of
from tests.support.gateway import start_gateway
from tests.support.processes import Stack
from tests.support.stock import stock_celery
from tests.support.stored import catalog_of, edit_model, twice_killed
from tests.support.tenants import connect, set_tenant
from tests.support.waiting import wait_until

OPTIONS = {"wait": False, "max_batch_size": 4, "env": {"CHEAP_RECORD": "1"}}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Only one worker has `support` and `sales`. A cheap adapter's fingerprint is its path."""
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        stack.both = stack.cheap("generate", "base", adapter="support=s1,sales=s2", **OPTIONS)
        stack.other = stack.cheap("generate", "base", adapter="legal=l1", **OPTIONS)
        for worker in (stack.both, stack.other):
            stack.ready(worker)
        yield stack


@pytest.fixture
def client(fleet):
    with busload.Client(fleet.url) as client:
        yield client


def has_begun(stack, text):
    return lambda: any(text in call for call in stack.calls())


def test_each_name_is_answered_by_its_own_adapter_and_the_base_stays_the_default(client):
    expected = {"support": "s1", "sales": "s2", "legal": "l1"}
    handles = [(name, client.generate("a bus", model=name)) for name in expected for _ in range(5)]
    for name, handle in handles:
        result = handle.result(30)
        assert (result.text, result.model, result.fingerprint) == (
            answer_of(name + "a bus", 8),
            name,
            expected[name],
        )
    result = client.generate("a bus").result(30)
    assert (result.text, result.model, result.fingerprint) == (answer_of("a bus", 8), "base", "cheap-1")


def test_stock_celery_and_a_large_message_reach_an_adapter(fleet, client):
    with stock_celery(fleet.url) as celery:
        sent = celery.send_task("busload.generate", kwargs={"prompt": "hi"}, queue="busload.generate.sales")
        assert sent.get(30)["items"][0]["text"] == answer_of("saleshi", 8)
    large = "x" * 100_000
    assert client.generate(large, model="sales").result(30).text == answer_of("sales" + large, 8)


def test_an_adapter_shares_the_steps_of_another_whose_huge_request_fills_the_worker(fleet, client):
    heavy = client.generate("!gate heavy", model="support", n=40)
    wait_until(has_begun(fleet, "!gate heavy"))
    assert client.generate("light", model="sales").result(30).text == answer_of("saleslight", 8)
    assert any({"light", "!gate heavy"} <= set(call) for call in fleet.calls())
    held = {"busload.generate.base": 0, "busload.generate.support": 1, "busload.generate.sales": 0}
    wait_until(lambda: {w.queue: w.held for w in fleet.survey().workers if w.name == fleet.both.node} == held)
    heavy.cancel()
    wait_until(lambda: not any(worker.held for worker in fleet.survey().workers))


@pytest.mark.slow
def test_listings_metrics_celery_and_usage_show_adapters(fleet):
    with busload.Client(fleet.url, tenant="counsel") as client:
        client.generate("a bus", model="legal").result(30)
    with connect(fleet) as connection:
        assert [(row.model, row.completion_tokens) for row in read_usage(connection, "counsel")] == [
            ("legal", 8)
        ]

    rows = json.loads(fleet.run("models", "list", "--json").stdout)
    listed = {row["name"]: (row["base"], row["workers"]) for row in rows}
    assert listed == {"base": (None, 2), **dict.fromkeys(("support", "sales", "legal"), ("base", 1))}
    assert "legal, an adapter of base" in fleet.run("status").stdout

    def scraped():
        return httpx.get(f"{fleet.other.metrics_url}/metrics", trust_env=False).text

    wait_until(lambda: 'busload_items_total{kind="generate",model="legal"} 0' not in scraped())
    assert 'busload_items_total{kind="generate",model="legal"}' in scraped()
    assert scraped().count("# TYPE busload_items_total") == 1
    with stock_celery(fleet.url) as celery:
        queues = celery.control.inspect([fleet.other.node], timeout=10, limit=1).active_queues()[
            fleet.other.node
        ]
    assert [queue["name"] for queue in queues] == ["busload.generate.base", "busload.generate.legal"]


@pytest.mark.slow
def test_a_tenant_that_is_held_to_an_adapter_sees_and_reaches_no_other(fleet):
    assert fleet.run("tenants", "set", "shop", "--models", "sales").returncode == 0
    with busload.Client(fleet.url, tenant="shop") as client:
        assert client.generate("hi", model="sales").result(30).text == answer_of("saleshi", 8)
        for name in ("base", "legal"):
            with pytest.raises(busload.BusloadError, match=name):
                client.generate("hi", model=name).result(30)
    listed = start_gateway(fleet).http.get("/v1/models").json()["data"]
    assert {model["id"]: model["base"] for model in listed}["legal"] == "base"


@pytest.mark.slow
def test_a_stream_resumes_only_on_a_worker_that_has_its_adapter(stack):
    first = stack.cheap("generate", "base", adapter="legal=l1", lease=1, **OPTIONS)
    for worker in (first, stack.cheap("generate", "base", lease=1, **OPTIONS)):
        stack.ready(worker)
    with busload.Client(stack.url) as client:
        chunks = client.generate("!gate resume", model="legal").stream()
        text = next(chunks).text
        first.kill()
        stack.open_gate("resume")
        wait_until(lambda: stack.survey().queues["busload.generate.legal"].lanes[0].length)
        stack.cheap("generate", "base", adapter="legal=l1")
        assert text + "".join(chunk.text for chunk in chunks) == answer_of("legal!gate resume", 8)


@pytest.mark.slow
def test_a_retrained_adapter_stands_by_and_a_tenants_stream_by_an_alias_stays_on_its_version(stack):
    old = stack.cheap("generate", "base", adapter="legal=old", grace_period=0)
    stack.cheap("generate", "base", adapter="legal=new")
    set_tenant(stack, "counsel", models=["legal"])
    edit_model(stack, edits.set_alias, "generate", "legal", alias="gpt")
    with busload.Client(stack.url, tenant="counsel") as client:
        ask = partial(client.generate, model="gpt")
        assert {ask("hi").result(30).fingerprint for _ in range(10)} == {"old"}
        assert ask("hi", fingerprint="new").result(30).fingerprint == "new"

        begun = ask("!gate retrained")
        next(begun.stream())
        assert old.stop() == 0
        assert ask("hi").result(30).fingerprint == "new"
        stack.open_gate("retrained")
        stack.cheap("generate", "base", adapter="legal=old")
        result = begun.result(30)
        assert (result.fingerprint, result.text) == ("old", answer_of("legal!gate retrained", 8))

        stack.redis.client.flushall()
        wait_until(lambda: catalog_of(stack).get("generate", "gpt"))
        assert {ask("hi").result(30).fingerprint for _ in range(10)} == {"new"}


@pytest.mark.slow
def test_a_request_that_has_killed_workers_waits_until_no_other_queue_has_work_in_hand(stack):
    stack.cheap("generate", "base", adapter="legal=l1,sales=s1").stop()
    with busload.Client(stack.url) as client:
        suspect = twice_killed(stack, client.generate("suspect", model="sales"))
        running = client.generate("!gate running", model="legal")
        stack.cheap("generate", "base", adapter="legal=l1,sales=s1", env={"CHEAP_RECORD": "1"})
        wait_until(lambda: suspect.status() != "queued" and stack.calls())
        stack.open_gate("running")
        assert running.result(30).text and suspect.result(30).text
    assert all(call == ["suspect"] for call in stack.calls() if "suspect" in call)


def test_adapters_come_from_flags_or_from_one_variable(monkeypatch):
    monkeypatch.setenv("BUSLOAD_ADAPTER", "a=./x,y, b = org/lora")
    assert WorkerSettings.read(generate="base").adapter == {"a": "./x,y", "b": "org/lora"}
    assert WorkerSettings.read(generate="base", adapter=["c=/runs/lr=1,r=8"]).adapter == {
        "c": "/runs/lr=1,r=8"
    }


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"adapter": ["./lora"]}, "--adapter: write NAME=PATH"),
        ({"adapter": ["a=x", "a=y"]}, "two adapters are named 'a'"),
        ({"adapter": ["base=x"]}, "the name of its base"),
        ({"adapter": ["a\x06=x"]}, "printable"),
        ({"adapter": ["a=x"], "generate": None, "embed": "e"}, "goes with --generate"),
        ({"adapter": ["a=x"], "backend_url": "http://127.0.0.1:1"}, "in that server"),
    ],
)
def test_a_bad_adapter_flag_is_refused_before_anything_starts(flags, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        WorkerSettings.read(**{"generate": "base", **flags}).served()
