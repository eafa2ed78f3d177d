"""Nothing of one tenant's can be reached with another's key."""

import pytest

from busload import Client
from busload.producers.gateway.batches.tenant_folder import TenantFolder
from busload.store import keys, tenants
from busload.store.history import find_histories
from busload.store.records import parse_line
from tests.producers.gateway.test_batches import create, ended, line, lines_of
from tests.support.cheap import script
from tests.support.gateway import KEY, error_of, events, start_gateway
from tests.support.scrapes import Scrape
from tests.support.stored import record_of
from tests.support.tenants import Caller, connect, new_key, set_tenant, status_with
from tests.support.waiting import wait_until

SETTINGS = {
    "search": {},
    "Search": {},
    "held": {"models": ["second", "writer"], "top_priority": 6},
    "leaving": {},
    "waiting": {},
}


@pytest.fixture(scope="module")
def gateway(shared_stack):
    """Before the embedding models "first", which is the default, and "second", and the generator "writer"."""
    first = shared_stack.cheap("embed", "first", wait=False)
    writer = shared_stack.cheap("generate", "writer", wait=False)
    made = {name: new_key(shared_stack, name, **settings) for name, settings in SETTINGS.items()}
    shared_stack.ready(first)
    second = shared_stack.cheap("embed", "second", wait=False)
    gateway = start_gateway(shared_stack, key=KEY)
    gateway.keys = made | {"default": KEY}
    for worker in (writer, second):
        shared_stack.ready(worker)
    return gateway


@pytest.fixture(scope="module")
def callers(gateway):
    return {name: Caller(gateway, key) for name, key in gateway.keys.items()}


@pytest.mark.parametrize("owner", ["search", "default"])
def test_another_tenants_request_or_stream_is_a_404_however_it_is_spelled(shared_stack, callers, owner):
    mine = callers[owner].http
    body = {"prompt": f"!gate {owner}", "max_tokens": 5}
    sent = mine.post("/v1/requests", json={"kind": "generate", "request_id": owner, "body": body})
    assert (sent.json()["id"], sent.headers["location"]) == (owner, f"/v1/requests/{owner}")

    def nobody_else_finds_it():
        for other in {"search", "Search", "default"} - {owner}:
            for spelling in (owner, f"@{owner}:{owner}", f"{owner}:{owner}"):
                for method, suffix in [("GET", ""), ("GET", "?wait=5"), ("GET", "/events"), ("DELETE", "")]:
                    reply = callers[other].http.request(method, f"/v1/requests/{spelling}{suffix}")
                    assert error_of(reply, 404)["code"] == "request_not_found"

    nobody_else_finds_it()
    shared_stack.open_gate(owner)
    with mine.stream("GET", f"/v1/requests/{owner}/events") as reply:
        *_, done = events(reply)
    nobody_else_finds_it()
    assert done["data"] == mine.get(f"/v1/requests/{owner}").json()
    assert (done["data"]["id"], done["data"]["status"]) == (owner, "succeeded")


def test_another_tenants_response_cannot_be_read_ended_or_continued(callers):
    mine = callers["search"].openai.responses.create(input="a", max_output_tokens=3)
    assert "search" not in mine.id
    for other in ("Search", "default"):
        http = callers[other].http
        for spelling in (mine.id, mine.id.replace("resp_", "resp_@search:")):
            for method, suffix in [("GET", ""), ("GET", "?stream=true"), ("POST", "/cancel"), ("DELETE", "")]:
                error_of(http.request(method, f"/v1/responses/{spelling}{suffix}"), 404)
            reply = http.post("/v1/responses", json={"input": "b", "previous_response_id": spelling})
            assert error_of(reply, 400)["code"] == "previous_response_not_found"
    assert callers["search"].openai.responses.retrieve(mine.id) == mine


def test_an_idempotency_key_is_each_tenants_own(callers):
    def embed(name, text):
        return callers[name].http.post(
            "/v1/embeddings", json={"input": text}, headers={"idempotency-key": "k"}
        )

    replies = [embed("search", "a"), embed("Search", "a b"), embed("default", "a b c")]
    assert [reply.json()["usage"]["prompt_tokens"] for reply in replies] == [1, 2, 3]
    assert {reply.headers["x-request-id"] for reply in replies} == {"k"}
    assert "the id 'k'" in error_of(embed("search", "a b"), 409)["message"]


def test_a_synchronous_call_leaves_no_result_behind_under_its_tenants_id(shared_stack, callers):
    for stream in (False, True):
        body = {"prompt": "a", "max_tokens": 2, "stream": stream}
        reply = callers["search"].http.post("/v1/completions", json=body)
        assert reply.is_success and "search" not in reply.text
        stored_id = f"@search:{reply.headers['x-request-id']}"
        assert shared_stack.redis.client.exists(keys.RECORD + stored_id)
        wait_until(lambda key=keys.RESULT + stored_id: not shared_stack.redis.client.exists(key))


@pytest.mark.parametrize("owner", ["search", "default"])
def test_another_tenants_file_or_batch_is_a_404_and_in_no_list(callers, owner):
    api = callers[owner].openai
    batch = ended(api, create(api, [line("one", input="a")]))
    assert batch.request_counts.completed == 1
    files = [batch.input_file_id, batch.output_file_id]
    calls = [("GET", f"/v1/batches/{batch.id}"), ("POST", f"/v1/batches/{batch.id}/cancel")]
    calls += [
        (m, f"/v1/files/{file}{end}")
        for file in files
        for m, end in [("GET", ""), ("GET", "/content"), ("DELETE", "")]
    ]
    for other in {"search", "Search", "default"} - {owner}:
        http = callers[other].http
        for method, path in calls:
            assert error_of(http.request(method, path), 404)["code"] == "not_found"
        error_of(
            http.post("/v1/batches", json={"input_file_id": files[0], "endpoint": "/v1/embeddings"}), 404
        )
        listed = http.get("/v1/files").text + http.get("/v1/batches").text
        assert not any(each in listed for each in (batch.id, *files))
    assert {file.id for file in api.files.list()} == set(files)
    assert [each.id for each in api.batches.list()] == [batch.id]


def test_names_that_differ_in_case_get_folders_that_differ_in_more(tmp_path):
    for name in ("search", "Search", "SEARCH"):
        files = TenantFolder(tmp_path, name).files
        files.make_folder(files.new_id())
    assert len({path.name.lower() for path in tmp_path.glob("*/*")}) == 3
    assert {data.tenant for data in TenantFolder.of_every_tenant(tmp_path)} == {
        "default",
        "search",
        "Search",
        "SEARCH",
    }


def test_a_tenant_neither_sees_nor_reaches_other_models_than_its_own(shared_stack, callers):
    held = callers["held"]
    assert [model.id for model in held.openai.models.list()] == ["second", "writer"]
    error_of(held.http.get("/v1/models/first"), 404)
    for body in ({"input": "a", "model": "first"}, {"input": "a"}):
        error_of(held.http.post("/v1/requests", json={"kind": "embed", "body": body}), 404)
        assert error_of(held.http.post("/v1/embeddings", json=body), 404)["code"] == "model_not_found"
    assert "first" not in held.http.post("/v1/embeddings", json={"input": "a"}).text

    lines = [
        line("named", input="a", model="first"),
        line("unnamed", input="a"),
        line("own", input="a", model="second"),
    ]
    batch = ended(held.openai, create(held.openai, lines))
    assert [row["custom_id"] for row in lines_of(held.openai, batch.output_file_id)] == ["own"]
    assert [row["error"]["code"] for row in lines_of(held.openai, batch.error_file_id)] == [
        "model_not_found"
    ] * 2


def test_a_priority_above_a_tenants_top_is_lowered_and_one_below_is_kept(shared_stack, callers):
    for asked, lane in [(0, 2), (9, 3)]:
        new = {"kind": "embed", "priority": asked, "body": {"input": "a", "model": "second"}}
        sent = callers["held"].http.post("/v1/requests", json=new).json()
        assert parse_line(record_of(shared_stack, f"@held:{sent['id']}")["line"]).lane == lane


@pytest.mark.slow
def test_one_tenants_batches_hold_up_no_others_and_end_when_it_is_removed(shared_stack, gateway, callers):
    leaving, waiting = callers["leaving"].openai, callers["waiting"].openai
    for _ in range(9):
        create(leaving, [line("one", input="!gate never", model="second")])
    wait_until(lambda: sum(batch.status == "in_progress" for batch in leaving.batches.list()) == 8)
    assert ended(waiting, create(waiting, [line("one", input="a")])).status == "completed"

    with connect(shared_stack) as connection:
        tenants.change(connection, lambda roster: roster.removing("leaving"))
    wait_until(lambda: not (shared_stack.folder / "data/tenants/leaving").exists())
    shared_stack.open_gate("never")

    again = new_key(shared_stack, "leaving")
    wait_until(lambda: status_with(gateway, again) == 200)
    assert status_with(gateway, gateway.keys["leaving"]) == 401


@pytest.mark.slow
def test_a_change_of_settings_reaches_a_running_gateway(shared_stack, callers):
    http = callers["waiting"].http
    assert http.post("/v1/embeddings", json={"input": "a"}).is_success
    set_tenant(shared_stack, "waiting", models=["writer"])
    wait_until(lambda: http.post("/v1/embeddings", json={"input": "a"}).status_code == 404)


def test_usage_is_ones_own_and_the_metrics_name_only_the_rosters_tenants(shared_stack, gateway, callers):
    def tokens(tenant):
        return Scrape(gateway.url, KEY)("tenant_prompt_tokens_total", tenant=tenant, model="first")

    counted = Caller(gateway, new_key(shared_stack, "counted"))
    assert counted.http.get("/v1/usage").json() == {"object": "list", "data": []}
    counted.openai.embeddings.create(model="first", input=["a red bus", "a kettle"])
    for name in ("stray-1", "stray-2"):
        with Client(shared_stack.url, tenant=name) as client:
            client.embed("a bus", model="first").result(60)

    [row] = counted.http.get("/v1/usage", params={"tenant": "stray-1"}).json()["data"]
    assert (row["tenant"], row["model"], row["requests"], row["prompt_tokens"]) == ("counted", "first", 1, 5)
    assert counted.http.get("/v1/usage", params={"until": "2020-01-01"}).json()["data"] == []
    assert {row["tenant"] for row in callers["default"].http.get("/v1/usage").json()["data"]} <= {"default"}
    for wrong in ({"since": "yesterday"}, {"since": "2020-01-02", "until": "2020-01-01"}):
        assert error_of(counted.http.get("/v1/usage", params=wrong), 400)["param"] == "since"
    assert status_with(gateway, "wrong", "/v1/usage") == 401

    # A day that expires takes nothing from a counter, and a tenant that leaves adds nothing to another.
    shared_stack.redis.client.delete(*shared_stack.redis.client.keys(f"{keys.USAGE}*"))
    assert (tokens("counted"), tokens("stray-1"), tokens("(unlisted)")) == (5, None, 4)
    assert Scrape(gateway.url, KEY)("tenant_requests_total", tenant="counted", state="succeeded") == 1
    with connect(shared_stack) as connection:
        tenants.change(connection, lambda roster: roster.removing("counted"))
    assert (tokens("counted"), tokens("(unlisted)")) == (None, 4)


def durations(reply):
    metrics = (metric.split(";dur=") for metric in reply.headers["server-timing"].split(", "))
    return {name: float(milliseconds) for name, milliseconds in metrics}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"input": "!sleep 0.02"}),
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/responses", {"input": "a", "store": False}),
    ],
)
def test_a_reply_has_the_times_that_its_id_shows_once_the_result_is_dropped(
    shared_stack, callers, path, body
):
    reply = callers["search"].http.post(path, json=body)
    request_id = reply.headers["x-request-id"]
    wait_until(lambda: not shared_stack.redis.client.exists(f"{keys.RESULT}@search:{request_id}"))
    with connect(shared_stack) as connection:
        [history] = find_histories(connection, request_id)
    assert durations(reply) == {"queue": history.queue_ms, "compute": history.compute_ms}
    assert history.tenant == "search"
    assert history.compute_ms >= 20 or path != "/v1/embeddings"


@pytest.mark.parametrize(("path", "field"), [("/v1/completions", "prompt"), ("/v1/responses", "input")])
def test_a_stream_has_the_times_to_its_first_token_and_a_later_reading_has_them_all(
    shared_stack, callers, path, field
):
    http, name = callers["search"].http, f"timed-{field}"
    body = {field: script("first", {"gate": name}), "stream": True}
    with http.stream("POST", path, json=body, headers={"idempotency-key": name}) as reply:
        early = durations(reply)
        wait_until(lambda: http.get(f"/v1/requests/{name}").json()["status"] == "running")
        assert "server-timing" not in http.get(f"/v1/requests/{name}").headers
        shared_stack.open_gate(name)
        reply.read()
    polled = http.get(f"/v1/requests/{name}")
    timing = polled.json()["result"]["timing"]
    assert durations(polled) == {"queue": timing["queue_ms"], "compute": timing["compute_ms"]}
    assert early["queue"] == timing["queue_ms"] and early["compute"] <= timing["compute_ms"]
    with http.stream("GET", f"/v1/requests/{name}/events") as subscription:
        assert next(events(subscription))["data"].keys() == {"index", "text", "token_ids"}
    if field == "input":
        assert durations(http.get(f"/v1/responses/resp_{name}")) == durations(polled)
