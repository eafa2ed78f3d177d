"""What a release left in Redis, migrated, and opened by today's client, commands, gateway and workers."""

import json
import signal

import pytest

import busload
from busload.store import keys
from busload.wire.tokenizers import TokenizerSpec
from tests.compatibility.old_store import LARGE_WORDS, LINE_LENGTH, PRIORITIES, QUEUE, restore, run_commands
from tests.compatibility.releases import Tree, latest_release_only
from tests.compatibility.traffic import REQUESTS, lost, read, start_workers, submit
from tests.support.cheap import answer_of, vector_of
from tests.support.gateway import start_gateway
from tests.support.processes import ROOT, Stack
from tests.support.waiting import wait_until


def migrated(folder, old_store):
    with Stack(folder) as stack:
        restore(stack.redis.client, old_store.contents)
        stack.run("migrate", check=True)
        yield stack


@pytest.fixture(scope="module")
def idle(old_store, tmp_path_factory):
    """The migrated store, on which no worker runs."""
    yield from migrated(tmp_path_factory.mktemp("idle"), old_store)


@pytest.fixture(scope="module")
def served(old_store, tmp_path_factory):
    """The same, with today's workers."""
    for stack in migrated(tmp_path_factory.mktemp("served"), old_store):
        stack.open_gate("old")
        start_workers(stack)
        yield stack


@pytest.fixture(scope="module")
def reports(idle, old_store):
    commands = [[*command.split(), "--json"] for command in old_store.reports]
    printed = Tree(ROOT).call(run_commands, commands, env=idle.env)
    return dict(zip(old_store.reports, map(json.loads, printed), strict=True))


def read_by_id(url, ids, prefix=""):
    return dict(zip(ids, read(url, [prefix + name for name in ids]), strict=True))


def vector(stack, request_id, tenant=None):
    with busload.Client(stack.url, tenant=tenant) as client:
        return client.handle(request_id).result(60).vectors[0].tolist()


def ids_in_line(stack, lane):
    """From the front."""
    messages = stack.redis.client.lrange(keys.line_key(QUEUE, lane), 0, -1)
    return [json.loads(message)["headers"]["id"] for message in reversed(messages)]


def embed_model(status):
    return next(model for model in status["models"] if (model["kind"], model["name"]) == ("embed", "cheap"))


def test_commands_report_what_they_did(old_store, reports):
    before = {command: report for command, report in old_store.reports.items() if command != "status"}
    assert all(before.values())
    assert lost(before, reports, ignoring={"pinned", "max_kept_bytes"}) == []


def test_the_counters_go_on(old_store, reports):
    before = embed_model(old_store.reports["status"])["totals"]
    assert before["accepted"] > LINE_LENGTH
    assert lost(before, embed_model(reports["status"])["totals"]) == []


def test_each_lane_counts_what_waited_or_was_running(old_store, reports):
    before, after = (embed_model(each["status"])["lanes"] for each in (old_store.reports, reports))
    assert [lane["length"] for lane in after] == [lane["length"] + 1 for lane in before]


def test_results_count_as_kept(reports):
    assert embed_model(reports["status"])["lanes"][0]["kept_bytes"] > 0


def test_an_embedding_model_is_pinned_and_so_is_one_that_was(old_store, reports):
    pinned = {model["kind"] for model in reports["models list"] if model["pinned"]}
    assert pinned == ({"embed", "generate"} if old_store.is_format_2 else {"embed"})


def test_a_model_keeps_its_limits(idle):
    with busload.Client(idle.url) as client:
        client.embed("fills the lane", model="first")
        with pytest.raises(busload.Overloaded):
            client.embed("one too many", model="first")


def test_results_errors_and_streams_read_as_they_did(idle, old_store):
    statuses = {outcome["status"] for outcome in old_store.outcomes.values()}
    assert statuses == {"succeeded", "failed", "cancelled", "expired"}
    assert old_store.outcomes["generate"]["stream"][0]["logprobs"]
    # A message may be put better. Programs match the code.
    assert lost(old_store.outcomes, read_by_id(idle.url, old_store.outcomes), ignoring={"message"}) == []


def test_every_final_request_expires(idle, old_store):
    assert all(idle.redis.client.ttl(keys.RECORD + name) > 0 for name in old_store.outcomes)


@pytest.mark.parametrize("prefix", ["", "queued-"])
def test_a_repeat_is_a_duplicate(idle, prefix):
    accepted = idle.survey().queues[QUEUE].totals["accepted"]
    submit(idle.url, REQUESTS, prefix)
    assert idle.survey().queues[QUEUE].totals["accepted"] == accepted


def test_a_repeat_that_names_the_old_default_of_truncate_is_a_duplicate(idle):
    method, arguments = REQUESTS["embed"]
    assert submit(idle.url, {"embed": (method, arguments | {"truncate": True})}) == ["embed"]


def test_another_body_under_a_known_id_is_a_conflict(idle):
    with pytest.raises(busload.Conflict):
        submit(idle.url, {"embed": ("embed", {"input": "another body"})})


def test_a_line_keeps_its_order_behind_what_was_running(idle):
    waiting = [f"line-{n}" for n in range(LINE_LENGTH)]
    assert ids_in_line(idle, 2) == ["running-6", "lane-6", "stock-6", *waiting]


@latest_release_only
def test_the_lists_of_two_formats_merge_by_arrival(idle):
    assert ids_in_line(idle, 1)[-6:] == [f"mixed-{n}" for n in range(6)]


def test_deadlines_and_etas_keep_their_times(idle, old_store, stack):
    restore(stack.redis.client, old_store.contents)
    deadline, eta = map(
        stack.redis.client.zscore, ["busload:deadlines", "busload:delayed"], ["dated", "delayed"]
    )
    timers = idle.redis.client.zmscore(keys.queue_key(QUEUE, "timers"), ["expire dated", "wake delayed"])
    assert deadline and eta and timers == [deadline, eta]


@latest_release_only
def test_a_tokenizer_is_kept(idle):
    packed = idle.redis.client.get(keys.queue_key(keys.version_queue(QUEUE, "cheap-1"), "tokenizer"))
    assert TokenizerSpec.unpack(packed).prompts == {"query": "search for: "}


def test_queued_requests_get_the_answers_that_the_release_gave(served, old_store):
    expected = {name: old_store.outcomes[name] for name in REQUESTS}
    assert expected["embed"]["result"]["items"][2]["truncated"]  # which was the default
    # How an answer is cut into chunks depends on timing, as does the rest of these.
    unsteady = {"id", "timing", "message", "stream", "resumed stream"}
    assert lost(expected, read_by_id(served.url, REQUESTS, "queued-"), unsteady) == []


@pytest.mark.parametrize("priority", PRIORITIES)
def test_every_lane_is_served(served, priority):
    assert vector(served, f"running-{priority}") == vector_of(f"!gate old {priority}").tolist()
    assert vector(served, f"lane-{priority}") == vector_of(f"lane {priority}").tolist()
    stock = wait_until(lambda: served.redis.client.get(f"{keys.RESULT}stock-{priority}"))
    assert json.loads(stock)["result"]["items"][0]["embedding"] == vector_of(f"stock-{priority}").tolist()


def test_a_half_written_stream_goes_on(served):
    with busload.Client(served.url) as client:
        chunks = client.handle("half-generated").stream(timeout=60)
        assert "".join(chunk.text for chunk in chunks) == answer_of("!gate old", 8)


def test_an_unsent_callback_is_sent(served):
    sent = wait_until(lambda: served.redis.client.lindex("callbacks", 0))
    assert json.loads(sent)["headers"]["parent_id"] == "linked"


def test_only_the_delayed_request_is_charged_or_held_in_the_end(served, old_store):
    if old_store.is_format_2:
        served.cheap(wait=False, env={"CHEAP_FINGERPRINT": "cheap-2"})

    def is_drained():
        lanes = [lane for queue in served.survey().queues.values() for lane in queue.lanes]
        return not any(lane.length or lane.items or lane.bytes for lane in lanes)

    wait_until(is_drained)
    assert served.survey().delayed == 1


@latest_release_only
def test_a_tenants_requests_are_served_as_its_own(served):
    answers = [vector(served, f"lane-{priority}", "red") for priority in PRIORITIES]
    assert answers == [vector_of(f"red {priority}").tolist() for priority in PRIORITIES]


@latest_release_only
def test_a_message_in_pieces_is_served_whole(served):
    assert vector(served, "large") == vector_of("word " * LARGE_WORDS).tolist()


@latest_release_only
def test_a_request_for_a_standby_waits_for_that_version(served):
    served.cheap(wait=False, env={"CHEAP_FINGERPRINT": "cheap-2"})
    with busload.Client(served.url) as client:
        assert client.handle("pinned").result(60).fingerprint == "cheap-2"


@latest_release_only
def test_a_key_and_an_alias_still_work(served, old_store):
    gateway = start_gateway(served, data_dir=served.folder / "keyed")
    body, headers = {"input": "a bus", "model": "search"}, {"authorization": f"Bearer {old_store.key}"}
    reply = gateway.http.post("/v1/embeddings", json=body, headers=headers).raise_for_status()
    assert reply.json()["data"][0]["embedding"] == vector_of("a bus").tolist()


@latest_release_only
def test_a_stored_response_reads_as_it_did(served, old_store):
    gateway = start_gateway(served, key="of-the-default-tenant")
    stored = gateway.http.get(f"/v1/responses/{old_store.response['id']}").raise_for_status().json()
    assert lost(old_store.response, stored) == []


@pytest.mark.slow
@latest_release_only
def test_a_dead_letter_can_be_retried_and_is_cut_as_it_would_have_been(stack, old, client):
    text = "!die " + "word " * 600
    victim = old.cheap(lease=1)
    old.call(submit, old.url, {"poison": ("embed", {"input": text, "priority": 3})})
    for _ in range(2):
        assert victim.wait() == -signal.SIGKILL
        victim = old.cheap(lease=1, wait=False)
    assert victim.wait() == -signal.SIGKILL
    survivor = old.cheap(lease=1)
    survivor.wait_for(lambda: stack.redis.client.exists(keys.DEAD))
    survivor.stop()

    stack.run("migrate", "--wait", "10", check=True)
    stack.cheap(wait=False, env={"CHEAP_HARMLESS": "1"})
    *_, retry = stack.run("dead", "retry", "poison").stdout.split()
    result = client.handle(retry).result(60)
    assert (result.retry_of, result.vectors.tolist()) == ("poison", [vector_of(text).tolist()])
    assert stack.redis.client.get(keys.DEAD_BYTES) == b"0"
