"""`busload tenants remove acme` frees what acme held, and a new acme inherits none of it."""

import json
from types import SimpleNamespace

import pytest

from busload import Client
from busload.store import tenants
from tests.producers.gateway.test_batches import create, ended, line
from tests.support.fake_vllm import FakeVllm
from tests.support.gateway import KEY, start_gateway
from tests.support.stock import stock_celery
from tests.support.tenants import Caller, connect, new_key
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

SECRET = "the old acme's words"
LONG_LINE = 700  # a cancelled message stays in a list of this length


def remove(stack):
    assert stack.run("tenants", "remove", "acme").returncode == 0


def request(caller, request_id, text, model):
    body = {"input": text, "model": model}
    return caller.http.post("/v1/requests", json={"kind": "embed", "request_id": request_id, "body": body})


@pytest.fixture(scope="module")
def fleet(shared_stack, gateway):
    """What an acme left behind, what remained once it was removed while no gateway ran, and a new acme."""
    stack = shared_stack
    stack.cheap(name="idle").stop()
    old = Caller(gateway, new_key(stack, "acme", requests_per_minute=LONG_LINE + 100))
    bystander = Caller(gateway, new_key(stack, "acme2"))
    done = ended(old.openai, create(old.openai, [line("one", input=SECRET, model="embedder")]))
    stuck = create(old.openai, [line("one", input=SECRET, model="idle")])
    response = old.openai.responses.create(model="writer", input=SECRET)
    for caller in (old, bystander):
        request(caller, "done", SECRET, "embedder")
        caller.http.get("/v1/requests/done?wait=60")
        request(caller, "queued", SECRET, "idle")
    with Client(stack.url, tenant="acme") as client, stock_celery(stack.url) as stock:
        for number in range(LONG_LINE):
            client.embed(SECRET, model="idle", request_id=f"line-{number}")
        options = {"queue": "busload.embed.idle", "headers": {"busload_tenant": "acme"}}
        stock.send_task("busload.embed", kwargs={"input": SECRET}, **options)
        options |= {"queue": "busload.embed.embedder", "task_id": "@acme:stock"}
        stock.send_task("busload.embed", kwargs={"input": SECRET}, **options).get(60)
    request(old, "running", "!gate removal", "embedder")
    kept_file = bystander.openai.files.create(file=("in.jsonl", b"{}"), purpose="batch").id

    gateway.kill()
    remove(stack)
    stack.open_gate("removal")
    left = SimpleNamespace(keys=stack.redis.client.keys("*@acme:*"), status=status_of(stack))
    key, gateway = new_key(stack, "acme", requests_per_minute=100), start_gateway(stack, key=KEY)
    paths = {
        "input": f"/v1/files/{done.input_file_id}/content",
        "output": f"/v1/files/{done.output_file_id}/content",
        "batch": f"/v1/batches/{stuck.id}",
        "response": f"/v1/responses/{response.id}",
        **{name: f"/v1/requests/{name}" for name in ("done", "queued", "running", "stock")},
    }
    new, bystander = Caller(gateway, key), Caller(gateway, bystander.openai.api_key)
    usage = {"new": new.http.get("/v1/usage").json()["data"], "metrics": gateway.http.get("/metrics").text}
    return SimpleNamespace(
        new=new, bystander=bystander, kept_file=kept_file, paths=paths, left=left, usage=usage
    )


def status_of(stack):
    return {model["name"]: model for model in json.loads(stack.run("status", "--json").stdout)["models"]}


@pytest.mark.parametrize(
    "what", ["input", "output", "batch", "response", "done", "queued", "running", "stock"]
)
def test_the_new_tenant_finds_nothing_of_the_old_one(fleet, what):
    assert fleet.new.http.get(fleet.paths[what]).status_code == 404


def test_removal_leaves_no_request_of_the_tenant_in_redis(fleet):
    assert fleet.left.keys == []


def test_removal_leaves_only_the_other_tenants_request_in_line(fleet):
    lanes = fleet.left.status["idle"]["lanes"]
    assert (sum(lane["length"] for lane in lanes), sum(lane["items"] for lane in lanes)) == (1, 1)


def test_the_next_gateway_deletes_the_old_tenants_files(shared_stack, fleet):
    wait_until(lambda: not (shared_stack.folder / "data/tenants/acme").exists())


def test_the_new_tenant_has_no_usage(fleet):
    assert (fleet.usage["new"], 'tenant="acme"' in fleet.usage["metrics"]) == ([], False)


def test_the_operator_keeps_the_old_tenants_usage(shared_stack, fleet):
    rows = json.loads(shared_stack.run("usage", "--json").stdout)
    assert sum(row["succeeded"] for row in rows if row["tenant"] == "acme (removed)") == 4


def test_the_new_tenant_has_its_whole_allowance_and_the_old_ids_to_use(fleet):
    assert all(
        request(fleet.new, f"line-{number}", "new words", "embedder").is_success for number in range(50)
    )


def test_another_tenant_loses_nothing(fleet):
    paths = [f"/v1/files/{fleet.kept_file}", "/v1/requests/done", "/v1/requests/queued"]
    assert all(fleet.bystander.http.get(path).is_success for path in paths)


def test_a_tenants_file_that_lists_a_removed_name_makes_a_new_tenant(stack, tmp_path):
    stack.cheap()
    new_key(stack, "acme")
    with Client(stack.url, tenant="acme") as client:
        client.embed(SECRET, request_id="done").result(60)
    with connect(stack) as connection:  # only the mark, as when a removal is interrupted
        tenants.change(connection, lambda roster: roster.removing("acme"))
    listed = [{"name": "acme", "keys": [{"sha256": tenants.key_hash(b"new")}]}]
    (file := tmp_path / "tenants.json").write_text(json.dumps(listed))
    new = Caller(start_gateway(stack, tenants_file=file), "new")
    assert new.http.get("/v1/requests/done").status_code == 404


def test_a_second_tenant_of_a_name_keeps_its_files_through_a_loss_of_data(stack):
    new_key(stack, "acme")
    remove(stack)
    gateway = start_gateway(stack)
    files = Caller(gateway, new_key(stack, "acme")).openai.files
    uploaded = files.create(file=("in.jsonl", b"{}"), purpose="batch").id
    gateway.kill()
    stack.redis.client.flushall()
    again = Caller(start_gateway(stack), new_key(stack, "acme"))
    assert [file.id for file in again.openai.files.list()] == [uploaded]


def test_a_backup_from_when_a_name_was_removed_deletes_no_file_of_its_next_tenant(stack):
    new_key(stack, "acme")
    remove(stack)
    backup = stack.redis.client.hgetall("busload:tenants")
    stack.redis.client.flushall()
    key, gateway = new_key(stack, "acme"), start_gateway(stack)
    uploaded = Caller(gateway, key).openai.files.create(file=("in.jsonl", b"{}"), purpose="batch").id
    gateway.kill()
    stack.redis.client.hset("busload:tenants", mapping=backup)
    new_key(stack, "witness")
    (witness := stack.folder / "data/tenants/witness").mkdir()
    with connect(stack) as connection:
        tenants.change(connection, lambda roster: roster.removing("witness"))
    gateway = start_gateway(stack)
    wait_until(lambda: not witness.exists())
    gateway.stop()  # it finishes its round of the folders
    assert list((stack.folder / "data/tenants").glob(f"acme*/files/{uploaded}/content"))


def test_a_new_tenant_does_not_share_its_predecessors_cached_prefixes(stack):
    with FakeVllm("Hello") as backend:
        stack.worker(generate="their-model", backend_url=backend.url)
        for _ in range(2):
            new_key(stack, "acme")
            with Client(stack.url, tenant="acme") as client:
                client.generate(prompt=SECRET).result(60)
            remove(stack)
    old, new = (
        body["cache_salt"] for body in backend.bodies if body.get("prompt") == SECRET and body.get("stream")
    )
    assert old != new


def test_removal_drops_the_tenants_dead_letters_and_no_others(stack):
    stack.cheap()
    new_key(stack, "acme")
    with stock_celery(stack.url) as stock:
        options = {"queue": "busload.embed.cheap", "kwargs": {"input": SECRET}}
        for name in ("acme", "other"):
            stock.send_task(
                "busload.embed", task_id=name, headers={"busload_tenant": name, "eta": "never"}, **options
            )

    def letters():
        return stack.run("dead", "list", "--json").stdout

    wait_until(lambda: len(json.loads(letters())) == 2)
    remove(stack)
    assert [letter["id"] for letter in json.loads(letters())] == ["other"]
