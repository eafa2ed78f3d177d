"""`busload models load` and `unload`, and what shows of them, on a worker with room for two models."""

import json
import re

import pytest
import typer
from rich.console import Console

from busload import Client
from busload.cli import models
from busload.cli.request import request
from busload.cli.views.status import view
from busload.errors import ConfigurationError, RequestFailed, UnknownModel
from busload.store.connection.address import Address
from busload.store.status import read_status
from tests.support.flower_api import Flower
from tests.support.gateway import start_gateway
from tests.support.scrapes import Scrape
from tests.support.waiting import wait_until

SOURCES = {
    "kept": "kept?bytes=400",
    "broken": "broken?bytes=0&fail=never",
    "huge": "huge?bytes=900",
    **{name: f"{name}?bytes=600" for name in ("a", "b", "c", "untouched")},
}


@pytest.fixture(scope="module")
def worker(shared_stack):
    tables = [
        f'[models.{name}]\nembed = "{source}"\nkeep_loaded = {json.dumps(name == "kept")}\n'
        for name, source in SOURCES.items()
    ]
    (path := shared_stack.folder / "models.toml").write_text("\n".join(tables))
    worker = shared_stack.cheap(models=path, model_memory=1000)
    worker.models_file = path
    return worker


@pytest.fixture
def order(shared_stack, worker, capsys):
    """Runs one of the two commands, and returns its exit status and what it said."""

    def order(verb, name, **options):
        status = 0
        try:
            getattr(models, verb)(name, redis_url=shared_stack.url, **{"timeout": 30} | options)
        except typer.Exit as exit:
            status = exit.exit_code
        return status, "".join(capsys.readouterr())

    return order


@pytest.fixture(scope="module")
def gateway(shared_stack, worker):
    return start_gateway(shared_stack)


@pytest.fixture
def a_is_loaded(order):
    assert order("load", "a")[0] == 0
    yield
    order("unload", "a")


def status(stack):
    return read_status(Address.parse(stack.url))


def listed(stack, name):
    return next(model for model in status(stack).workers[0].models if model.name == name)


def status_text(stack, *names):
    console = Console(width=1000)
    with console.capture() as capture:
        console.print(view(status(stack), names))
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def test_load_returns_once_the_model_is_loaded_and_kept(shared_stack, a_is_loaded):
    model = listed(shared_stack, "a")
    assert (model.state, model.keep_loaded) == ("ready", True)


def test_unload_returns_once_the_model_is_unloaded(shared_stack, worker, order, a_is_loaded):
    assert order("unload", "a") == (0, f"{worker.node}: a is unloaded, until a request needs it.\n")
    assert listed(shared_stack, "a").state == "unloaded"


def test_an_alias_stands_for_its_model(shared_stack, order, a_is_loaded):
    models.alias("other", "a", redis_url=shared_stack.url)
    assert ": a is unloaded" in order("unload", "other")[1]


def test_load_tries_a_failed_model_again_and_says_why_it_failed(order):
    order("load", "broken")
    code, said = order("load", "broken")
    order("unload", "broken")
    assert code == 1 and "broken has failed to load: cannot load broken" in said


def test_a_caller_is_told_why_a_listed_model_is_unknown(shared_stack, worker):
    wait_until(lambda: listed(shared_stack, "broken").state == "failed")

    def refusal():
        with Client(shared_stack.url) as client, pytest.raises((UnknownModel, RequestFailed)) as raised:
            client.embed("a bus", model="broken").result(30)
        return raised.value.message

    wait_until(lambda: "'broken' has failed: cannot load broken" in refusal())


def test_a_load_that_has_no_room_is_taken_back(shared_stack, order):
    code, said = order("load", "huge")
    assert code == 1 and "does not fit beside the models that are kept loaded" in said
    wait_until(lambda: not listed(shared_stack, "huge").keep_loaded)


def test_an_unload_during_a_load_takes_effect_after_it(stack):
    (path := stack.folder / "models.toml").write_text(
        '[models.slow]\nembed = "s?gate=go"\nkeep_loaded = true'
    )
    stack.cheap(models=path, wait=False)
    wait_until(lambda: [worker for worker in stack.survey().workers if worker.state == "loading"])
    unloading = stack.start("models", "unload", "slow")
    wait_until(lambda: not listed(stack, "slow").keep_loaded)
    stack.open_gate("go")
    assert (unloading.wait(), listed(stack, "slow").state) == (0, "unloaded")


@pytest.mark.parametrize(
    ("name", "options", "error", "phrase"),
    [
        ("nobody", {}, UnknownModel, "no model named 'nobody'"),
        ("a", {"worker": "elsewhere"}, ConfigurationError, "no worker named 'elsewhere' lists 'a'; these do"),
    ],
)
def test_an_order_that_no_worker_could_take_is_refused(order, name, options, error, phrase):
    with pytest.raises(error, match=phrase):
        order("load", name, **options)


def test_status_gives_a_workers_memory_and_loaded_models(shared_stack, worker, a_is_loaded):
    row = re.compile(rf"{re.escape(worker.node)} 1000 B of 1000 B \d a \(kept\), kept \(kept\)")
    wait_until(lambda: any(map(row.fullmatch, status_text(shared_stack))))


def test_status_gives_each_of_many_models_one_row(shared_stack, worker):
    wait_until(lambda: "kept embed 1 ready 0 0 - 0 0 -" in status_text(shared_stack))


def test_status_says_why_a_model_outside_the_catalog_failed(shared_stack, worker):
    note = f"broken has failed on {worker.node}: cannot load broken"
    wait_until(lambda: any(line.startswith(note) for line in status_text(shared_stack)))


def test_status_says_why_the_file_was_refused(shared_stack, worker):
    good = worker.models_file.read_text()
    worker.models_file.write_text("[models.a\n")
    wait_until(lambda: any("models.toml, line 1" in line for line in status_text(shared_stack)))
    worker.models_file.write_text(good)


def test_a_request_that_cannot_be_loaded_for_says_so(shared_stack, worker, capsys):
    wait_until(lambda: listed(shared_stack, "huge").no_room)
    with Client(shared_stack.url) as client:
        handle = client.embed("a", model="huge")
        request(handle.id, redis_url=shared_stack.url)
        handle.cancel()
    assert "does not fit beside the models that are kept loaded" in capsys.readouterr().out


def test_the_gateway_lists_what_is_loaded(gateway, a_is_loaded):
    loaded = {model["id"]: model["loaded"] for model in gateway.http.get("/v1/models").json()["data"]}
    assert [loaded[name] for name in ("a", "b", "kept")] == [True, False, True]


def test_asking_about_a_model_that_has_never_loaded_loads_it(gateway):
    wait_until(lambda: gateway.http.get("/info", params={"model": "untouched"}).is_success, timeout=20)


def test_the_gateways_metrics_show_states_and_memory(shared_stack, gateway, a_is_loaded):
    wait_until(lambda: Scrape(gateway.url)("workers", model="broken", state="failed") == 1)
    scrape = Scrape(gateway.url)
    assert scrape("workers", model="b", state="unloaded") == 1
    assert [scrape("workers_memory_bytes", model=name) for name in "ab"] == [600, 0]
    assert scrape("workers_memory_limit_bytes") == 1000


def test_flower_shows_a_model_that_was_loaded_since_the_last_visit(shared_stack, worker, order):
    flower = Flower.start(shared_stack)
    flower.inspected(worker.node)
    order("load", "b")
    page = flower.call("GET", f"/worker/{worker.node}").text.replace("&#x27;", "'")
    order("unload", "b")
    assert "'busload.embed.b': 'ready'" in page
