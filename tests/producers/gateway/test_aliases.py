"""Aliases and versions, from the commands that set them to each way in."""

import json

import pytest
from celery import signature
from prometheus_client.parser import text_string_to_metric_families

import busload
from busload.store.catalog import edits
from tests.producers.gateway.test_batches import create, ended, line, lines_of, under_way
from tests.producers.jobs.files import rows_done, write_texts
from tests.support.gateway import error_of, start_gateway
from tests.support.stock import stock_celery
from tests.support.stored import edit_model
from tests.support.tenants import set_tenant

pytestmark = pytest.mark.slow

ALIAS = "text-embedding-3-small"


def set_alias(stack, alias, kind, name):
    edit_model(stack, edits.set_alias, kind, name, alias=alias)


@pytest.fixture(scope="module")
def stack(shared_stack):
    shared_stack.cheap(name="first")
    tokenizer = {"CHEAP_TOKENIZER": "1"}
    workers = [
        shared_stack.cheap(
            name="first", wait=False, env={"CHEAP_FINGERPRINT": "cheap-2", "CHEAP_DIMENSIONS": "4"}
        ),
        shared_stack.cheap(name="second", wait=False, env=tokenizer),
        *(shared_stack.cheap(kind, wait=False) for kind in ("generate", "rerank", "classify")),
    ]
    for worker in workers:
        shared_stack.ready(worker)
    shared_stack.run("models", "alias", ALIAS, "second", check=True)
    for kind in ("generate", "rerank", "classify"):
        set_alias(shared_stack, f"my-{kind}", kind, "cheap")
    return shared_stack


@pytest.fixture(scope="module")
def gateway(stack):
    return start_gateway(stack)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"model": ALIAS, "input": "a"}),
        ("/v1/chat/completions", {"model": "my-generate", "messages": [{"role": "user", "content": "a"}]}),
        ("/v1/completions", {"model": "my-generate", "prompt": "a", "stream": True}),
        ("/v1/responses", {"model": "my-generate", "input": "a"}),
        ("/v1/classify", {"model": "my-classify", "input": "a"}),
        ("/v2/rerank", {"model": "my-rerank", "query": "a", "documents": ["a"]}),
        (f"/embed?model={ALIAS}", {"inputs": "a"}),
        (f"/tokenize?model={ALIAS}", {"inputs": "a"}),
        ("/?model=my-classify", {"inputs": "a"}),
    ],
)
def test_a_route_takes_an_alias(gateway, path, body):
    reply = gateway.http.post(path, json=body)
    assert (reply.status_code, reply.headers.get("x-busload-fingerprint")) == (200, "cheap-1"), reply.text


def test_so_do_the_request_api_jobs_and_stock_celery(stack, gateway, tmp_path):
    accepted = gateway.http.post(
        "/v1/requests", json={"kind": "embed", "body": {"model": ALIAS, "input": "a"}}
    )
    assert (
        gateway.http.get(f"/v1/requests/{accepted.json()['id']}?wait=30").json()["result"]["model"]
        == "second"
    )
    source = write_texts(tmp_path / "in.jsonl", ["a"])
    assert busload.embed_file(source, tmp_path / "out.npy", model=ALIAS, url=stack.url).model == "second"
    with stock_celery(stack.url) as app:
        direct = app.send_task("busload.embed", kwargs={"input": "a"}, queue=f"busload.embed.{ALIAS}")
        assert direct.get(60)["model"] == "second"
        first = signature("busload.embed", kwargs={"input": "a"}, queue="busload.embed.first", app=app)
        then = signature("busload.embed", kwargs={"input": "a", "model": ALIAS}, immutable=True, app=app)
        assert (first | then).apply_async().get(60)["model"] == "second"


def test_aliases_are_listed_with_the_models(gateway):
    listed = {model.id: model.alias_of for model in gateway.openai.models.list()}
    assert (listed[ALIAS], listed["second"]) == ("second", None)
    assert gateway.openai.models.retrieve(ALIAS).alias_of == "second"


def test_a_client_follows_a_move_at_once_but_never_past_its_tenants_models(stack):
    set_tenant(stack, "narrow", models=["first", "moving"])
    with busload.Client(stack.url) as client, busload.Client(stack.url, tenant="narrow") as narrow:
        set_alias(stack, "moving", "embed", "first")
        assert {each.embed("a", model="moving").result(60).model for each in (client, narrow)} == {"first"}
        set_alias(stack, "moving", "embed", "second")
        assert client.embed("a", model="moving").result(60).model == "second"
        with pytest.raises(busload.UnknownModel, match=r"the known ones are 'first'$"):
            narrow.embed("a", model="moving").result(60)
        stack.run("models", "unalias", "moving", check=True)
        with pytest.raises(busload.UnknownModel):
            client.embed("a", model="moving").result(60)


def test_a_batch_stays_with_the_model_and_the_version_that_it_began_with(stack, gateway):
    set_alias(stack, "batched", "embed", "first")
    texts = [f"row {n}" for n in range(3000)]
    texts[300] = "!gate batch"
    lines = [line(str(n), input=text, model="batched") for n, text in enumerate(texts)]
    batch = create(gateway.openai, lines)
    under_way(gateway.openai, batch)
    set_alias(stack, "batched", "embed", "second")
    assert "is now cheap-2" in stack.run("models", "promote", "first", "cheap-2", check=True).stdout
    stack.open_gate("batch")
    rows = lines_of(gateway.openai, ended(gateway.openai, batch).output_file_id)
    replies = [row["response"]["body"] for row in rows]
    assert [(each["model"], len(each["data"][0]["embedding"])) for each in replies] == [("first", 8)] * 3000
    assert 'busload_version_current{fingerprint="cheap-2",kind="embed",model="first"} 1' in metrics(gateway)
    stack.run("models", "promote", "first", "cheap-1", check=True)


def test_a_job_resumes_on_the_model_that_its_alias_has_left(stack, tmp_path):
    set_alias(stack, "resumed", "embed", "first")
    texts, output = [f"row {n}" for n in range(2000)], tmp_path / "out.npy"
    texts[1000] = "!gate resumed"
    source = write_texts(tmp_path / "in.jsonl", texts)
    stack.run("models", "promote", "first", "cheap-2", check=True)
    job = stack.start("embed", source, output=output, model="resumed", max_in_flight=256)
    job.wait_for(lambda: rows_done(output) > 500)
    job.stop()
    stack.open_gate("resumed")
    stack.run("models", "promote", "first", "cheap-1", check=True)
    set_alias(stack, "resumed", "embed", "second")
    summary = busload.embed_file(source, output, model="resumed", url=stack.url)
    assert (summary.model, summary.fingerprint, summary.resumed > 500) == ("first", "cheap-2", True)


def metrics(gateway):
    return gateway.http.get("/metrics").text


def test_the_list_the_status_and_the_metrics_show_versions_and_standbys(stack, gateway):
    table = [row.split() for row in stack.run("models", "list", check=True).stdout.splitlines()]
    assert [(row[4], row[7]) for row in table if row[0] == "first"] == [
        ("cheap-1", "pinned"),
        ("cheap-2", "standby"),
    ]
    listed = {model["name"]: model for model in json.loads(stack.run("models", "list", "--json").stdout)}
    assert [version["workers"] for version in listed["first"]["versions"]] == [1, 1]
    assert ALIAS in listed["second"]["aliases"]
    assert stack.run("status", check=True).stdout.count("standby") == 2  # the version, and its worker
    (workers,) = (
        each for each in text_string_to_metric_families(metrics(gateway)) if each.name == "busload_workers"
    )
    states = {
        sample.labels["state"]: sample.value
        for sample in workers.samples
        if sample.labels["model"] == "first"
    }
    assert states == {"unloaded": 0, "loading": 0, "ready": 1, "standby": 1, "failed": 0, "stopping": 0}


def test_no_worker_starts_under_an_alias_and_no_pin_makes_up_a_version(stack, gateway):
    refused = stack.cheap(name=ALIAS, wait=False)
    assert refused.wait() != 0 and "is an alias of another model" in refused.log
    reply = gateway.http.post("/v1/embeddings", json={"model": ALIAS, "input": "a", "fingerprint": "cheap-2"})
    assert error_of(reply, 409)["code"] == "fingerprint_mismatch"
