"""One worker with several models, and room for fewer."""

import time
from collections import Counter

import httpx
import numpy as np
import pytest

import busload
from busload.store.workers import Workers
from tests.support.cheap import answer_of, vector_of
from tests.support.processes import Stack
from tests.support.stock import stock_celery
from tests.support.stored import record_of, twice_killed
from tests.support.tenants import connect
from tests.support.waiting import wait_until

RECORD = {"CHEAP_RECORD": "1"}


def listing(stack, **models):
    """Each is "KIND QUERY", with any further lines of its table after it."""
    tables = []
    for name, entry in models.items():
        first, _, more = entry.partition("\n")
        kind, _, query = first.partition(" ")
        source = query if kind == "task" else f"{name}?{query}"
        tables.append(f'[models.{name}]\n{kind} = "{source}"\n{more}\n')
    path, draft = stack.folder / "models.toml", stack.folder / "draft.toml"
    draft.write_text("\n".join(tables))
    return draft.replace(path)


def standings(stack):
    return {worker.queue.split(".", 2)[2]: worker for worker in stack.survey().workers}


def state(stack, name):
    return (standing := standings(stack).get(name)) and standing.state


def loads(stack):
    return Counter(source.partition("?")[0] for what, source in stack.loads() if what == "load")


def most_at_once(stack):
    return np.cumsum([1 if what == "load" else -1 for what, _ in stack.loads()]).max()


class TestRoomForTwo:
    @pytest.fixture(scope="class")
    @classmethod
    def stack(cls, shared_stack):
        models = listing(
            shared_stack,
            a="embed bytes=40&fingerprint=fa&device=1",
            b="embed bytes=40&fingerprint=fb&device=1",
            c="rerank bytes=40&device=1",
            chat="generate bytes=40&device=1",
            jobs="task tests.support.service:odd_jobs",
        )
        shared_stack.host = shared_stack.cheap(models=models, model_memory=100, env=RECORD)
        return shared_stack

    def test_each_request_is_answered_by_its_own_model(self, stack, client):
        handles = [client.embed(f"text {n}", model="ab"[n % 2]) for n in range(40)]
        others = client.rerank("a", ["a b"], model="c"), client.generate("hello", model="chat")
        assert [handle.result(60).fingerprint for handle in handles] == ["fa", "fb"] * 20
        assert [handle.result(60).model for handle in others] == ["c", "chat"]
        assert most_at_once(stack) == 2

    def test_stock_celery_makes_a_model_load(self, stack):
        stack.run("models", "unload", "b", check=True)
        with stock_celery(stack.url) as app:
            sent = app.send_task("busload.embed", kwargs={"input": ["bus"]}, queue="busload.embed.b")
            assert sent.get(60)["items"][0]["embedding"] == vector_of("bus").tolist()

    def test_a_model_that_is_not_listed_is_refused(self, client):
        with pytest.raises(busload.UnknownModel):
            client.embed("bus", model="a?bytes=1")

    def test_the_metrics_name_each_family_once(self, stack):
        lines = httpx.get(f"{stack.host.metrics_url}/metrics").text.splitlines()
        assert max(Counter(line for line in lines if line.startswith("# TYPE")).values()) == 1
        assert sum(line.startswith("busload_model_loaded{") for line in lines) == 5


def test_an_evicted_answer_goes_on_from_its_tokens(stack, client):
    models = listing(stack, chat="generate", search="embed")
    stack.cheap(models=models, max_loaded_models=1, env=RECORD)
    handle = client.generate("!gate g", max_tokens=8)
    stream = handle.stream(timeout=60)
    first = next(stream)
    client.embed("bus").result(60)
    stack.open_gate("g")
    assert "".join(chunk.text for chunk in [first, *stream]) == answer_of("!gate g", 8)
    assert loads(stack)["chat"] >= 2


def test_a_request_that_spans_batches_is_finished_before_its_model_goes(stack, client):
    stack.cheap(
        models=listing(stack, a="embed", b="embed"), max_loaded_models=1, max_batch_size=1, env=RECORD
    )
    large = client.embed(["first", "!gate g", "last"], model="a")
    wait_until(lambda: ["!gate g"] in stack.calls())
    other = client.embed("other", model="b")
    wait_until(lambda: state(stack, "a") == "unloaded")  # as it shows once it takes no more
    stack.open_gate("g")
    list(client.as_completed([large, other], 60))
    assert stack.calls() == [["first"], ["!gate g"], ["last"], ["other"]]


def test_a_load_does_not_stall_the_loaded_models(stack, client):
    stack.cheap(models=listing(stack, a="embed device=1", b="embed device=1&gate=g"), wait=False, env=RECORD)
    wait_until(lambda: loads(stack)["b"])
    waiting = client.embed("bus", model="b")
    client.embed("bus", model="a").result(60)
    assert waiting.status() == "queued"
    stack.open_gate("g")
    assert waiting.result(60).model == "b"


def test_models_take_turns_on_the_device_by_lane(stack, client):
    models = listing(stack, bulk="embed device=1", urgent="embed device=1")
    stack.cheap(models=models, max_batch_size=1, lower_lane_share=0, env=RECORD | {"CHEAP_CALL_MS": "30"})
    bulk = client.embed(["!gate g", *["bulk"] * 30], model="bulk", priority=9)
    wait_until(stack.calls)
    urgent = client.embed(["urgent"] * 4, model="urgent", priority=0)
    wait_until(lambda: urgent.status() == "running")
    assert stack.calls() == [["!gate g"]]
    stack.open_gate("g")
    list(client.as_completed([bulk, urgent], 60))
    assert "uuuub" in "".join(text[0] for [text] in stack.calls())


def test_an_idle_model_is_unloaded_unless_it_is_kept(stack, client):
    stack.cheap(
        models=listing(stack, kept="embed \nkeep_loaded = true", idle="embed"), idle_unload=0.2, env=RECORD
    )
    wait_until(lambda: ("close", "idle?") in stack.loads())
    client.embed("bus", model="idle").result(60)
    assert loads(stack)["idle"] > loads(stack)["kept"] == 1


def test_a_model_that_fails_to_load_harms_no_other_and_is_tried_again(stack, client):
    host = stack.cheap(models=listing(stack, bad="embed fail=mended&gate=g", good="embed"), wait=False)
    wait_until(lambda: state(stack, "bad"))
    handle = client.embed("bus", model="bad")
    stack.open_gate("g")
    with pytest.raises(busload.BusloadError, match="these weights are damaged"):
        handle.result(60)
    client.embed("bus", model="good").result(60)
    stack.open_gate("mended")
    host.wait_for(lambda: state(stack, "bad") == "ready")


def test_a_model_past_a_stated_budget_is_refused(stack):
    host = stack.cheap(models=listing(stack, huge="embed bytes=4194304"), model_memory="2MiB", wait=False)
    assert host.wait() == 1
    assert "it needs 4 MiB, and --model-memory is 2 MiB" in host.log


def test_a_task_that_cannot_be_imported_harms_no_other(stack):
    stack.cheap(models=listing(stack, broken="task nowhere:function", sound="embed"))
    with connect(stack) as connection:
        [broken] = Workers.read(connection).live("busload.task.broken")
    assert (broken.state, state(stack, "sound")) == ("failed", "ready")
    assert "cannot import nowhere:function" in broken.engine


def test_a_kv_cache_leaves_room_for_models_that_outgrow_their_estimates(stack):
    models = listing(stack, search="embed bytes=100&holds=500", chat="generate bytes=100")
    stack.cheap(models=models, model_memory=1000)
    assert (state(stack, "search"), state(stack, "chat")) == ("ready", "ready")


def test_a_hung_call_ends_the_worker_even_after_its_model_was_told_to_go(stack, client):
    models = listing(stack, a="embed", b="embed")
    host = stack.cheap(models=models, max_loaded_models=1, batch_timeout=3, env=RECORD)
    hung = client.embed("!hang", model="a")
    wait_until(stack.calls)
    hung.cancel()
    client.embed("bus", model="b")
    assert host.wait() == 1


def test_a_refused_model_evicts_no_other(stack):
    models = listing(stack, good="embed bytes=10", huge="embed bytes=900\nkeep_loaded = true")
    host = stack.cheap(models=models, model_memory=100, env=RECORD)
    host.wait_for(lambda: host.log.count("cannot load huge") >= 2)
    assert stack.loads() == [("load", "good?bytes=10")]


def test_a_load_that_ran_out_of_memory_is_tried_again_with_more_room(stack, client):
    models = listing(stack, small="embed bytes=10", large="embed bytes=60&oom=freed")
    stack.cheap(models=models, model_memory=100, env=RECORD)
    handle = client.embed("bus", model="large")
    stack.open_gate("freed")
    handle.result(60)
    assert ("close", "small?bytes=10") in stack.loads()


@pytest.mark.slow
def test_a_request_pinned_to_a_standby_makes_it_load_after_a_restart(stack, client):
    stack.cheap(name="b", env={"CHEAP_FINGERPRINT": "old"})
    stack.cheap(name="b", env={"CHEAP_FINGERPRINT": "new"}).stop()
    stack.cheap(
        models=listing(stack, a="generate", b="embed fingerprint=new"), max_loaded_models=1, wait=False
    )
    wait_until(lambda: state(stack, "a"))
    client.generate("!gate g", model="a")  # so the worker is never quiet
    assert client.embed("bus", model="b", fingerprint="new").result(60).fingerprint == "new"


def test_a_worker_outlives_a_file_whose_only_model_fails(stack, client):
    host = stack.cheap(models=listing(stack, only="rerank"))
    listing(stack, only="rerank fail=never")
    host.wait_for(lambda: state(stack, "only") == "failed")
    listing(stack, only="rerank")
    assert client.rerank("a", ["a"], model="only").result(60).model == "only"


def test_a_broken_engine_hands_back_its_requests_without_blame(stack, client):
    stack.cheap(models=listing(stack, frail="embed", sound="embed"))
    handle = client.embed("!break", model="frail")
    wait_until(lambda: state(stack, "frail") == "failed")
    client.embed("bus", model="sound").result(60)
    assert "deaths" not in record_of(stack, handle.id)


def test_a_suspect_runs_beside_no_other_models_request(stack, client):
    models = listing(stack, a="embed", b="embed")
    stack.cheap(models=models).stop()
    suspect = twice_killed(stack, client.embed("!gate g", model="a"))
    stack.cheap(models=models, env=RECORD, wait=False)
    wait_until(stack.calls)
    other = client.embed("other", model="b")
    time.sleep(0.5)
    assert other.status() == "queued"
    stack.open_gate("g")
    assert [handle.result(60).model for handle in (suspect, other)] == ["a", "b"]


@pytest.mark.slow
def test_a_request_that_kills_the_process_poisons_no_other_models(stack, client):
    models = listing(stack, deadly="embed", chat="generate")
    host = stack.cheap(models=models, lease=1)
    innocent = client.generate("!gate g", max_tokens=30)
    wait_until(lambda: innocent.status() == "running")
    killer = client.embed("!die")
    host.wait()
    stack.open_gate("g")

    def restart_until_it_is_poisoned():
        nonlocal host
        if not host.alive:
            host = stack.cheap(models=models, lease=1, wait=False, env={"CHEAP_CALL_MS": "100"})
        return killer.status() == "failed"

    wait_until(restart_until_it_is_poisoned, timeout=120)
    assert innocent.result(60).text == answer_of("!gate g", 30)
    assert stack.survey().dead_letters == 1


@pytest.mark.slow
def test_a_load_that_keeps_killing_the_process_is_given_up(stack, client):
    models = listing(stack, deadly="embed die=1", sound="embed")

    def start_one_that_lives():
        host = stack.cheap(models=models, lease=1, wait=False)
        wait_until(lambda: not host.alive or "workers in a row died while they loaded it" in host.log)
        return host.alive

    wait_until(start_one_that_lives, timeout=120)
    assert client.embed("bus", model="sound").result(60).model == "sound"


class TestAChangedFile:
    @pytest.fixture(scope="class")
    @classmethod
    def stack(cls, tmp_path_factory):
        with Stack(tmp_path_factory.mktemp("changed")) as stack:
            models = listing(stack, same="rerank", changed="rerank fingerprint=old", removed="rerank")
            stack.host = stack.cheap(models=models, env=RECORD)
            listing(stack, same="rerank", changed="rerank fingerprint=new", added="rerank")
            wait_until(lambda: state(stack, "added") == "ready" and not state(stack, "removed"))
            wait_until(lambda: stack.survey().queues["busload.rerank.changed"].entry.current == "new")
            yield stack

    def test_only_what_has_changed_is_loaded_again(self, stack):
        assert loads(stack) == {"same": 1, "changed": 2, "removed": 1, "added": 1}
        assert ("close", "removed?") in stack.loads()

    def test_a_bad_one_is_refused_with_its_line(self, stack):
        listing(stack, same="rerank \nkeep_laoded = true")
        assert "line 3" in wait_until(lambda: standings(stack)["added"].models_file_error)
        with busload.Client(stack.url) as client:
            assert client.rerank("a", ["a"], model="changed").result(60).fingerprint == "new"


@pytest.mark.slow
def test_a_load_that_hangs_holds_up_the_others_only_for_a_while(stack, client):
    stack.cheap(models=listing(stack, stuck="embed gate=never", next="embed"), wait=False)
    wait_until(lambda: state(stack, "next"))
    assert client.embed("bus", model="next").result(90).model == "next"
