"""What a real Flower with no login refuses."""

import pytest

from busload import Client
from tests.support.flower_api import Flower
from tests.support.gateway import KEY, start_gateway
from tests.support.stock import stock_celery
from tests.support.tenants import new_key
from tests.support.waiting import wait_until

LOGIN = "admin", "secret"
REFUSED = [
    ("GET", "/api/task/result/@acme:early"),
    ("POST", "/api/task/send-task/busload.embed"),
    ("POST", "/api/task/async-apply/celery.accumulate"),
    ("POST", "/api/task/apply/celery.accumulate"),
    ("POST", "/api/task/abort/@acme:early"),
]


@pytest.fixture(scope="module")
def worker(shared_stack):
    return shared_stack.cheap()


@pytest.fixture(scope="module")
def acme(shared_stack, worker):
    with Client(shared_stack.url, tenant="acme") as client:
        yield client


@pytest.fixture(scope="module")
def flower(shared_stack, acme):
    """It saw a request of acme's before the first key was made. `keyless` has its replies from then."""
    flower = Flower.start(shared_stack)
    acme.embed("a kettle", request_id="early").result(60)
    flower.task_in("SUCCESS", "@acme:early")
    flower.keyless = {path: flower.call(method, path) for method, path in REFUSED}
    new_key(shared_stack, "acme")
    wait_until(lambda: not flower.tasks())
    return flower


@pytest.mark.parametrize("path", [path for _, path in REFUSED])
def test_even_with_no_key_it_shows_no_result_and_sends_no_task(flower, path):
    reply = flower.keyless[path]
    assert (reply.status_code, "BUSLOAD_FLOWER_LOGIN" in reply.text) == (403, True)


@pytest.mark.parametrize("control", ["task/revoke", "worker/shutdown", "worker/pool/grow", "task/timeout"])
def test_once_keys_exist_it_changes_nothing(flower, worker, control):
    reply = flower.post(f"/api/{control}", worker.node)
    assert (reply.status_code, "API keys are in force" in reply.text) == (403, True)


def test_once_keys_exist_requests_are_listed_under_no_tenants_name(shared_stack, flower, worker, acme):
    acme.embed("!gate listed", request_id="late")
    [listed] = wait_until(lambda: [name for name in flower.tasks() if name.endswith(":late")])
    flower.get("/api/workers", workername=worker.node, refresh=1)
    paths = ["/api/tasks", "/api/workers", "/metrics", f"/task/{listed}", f"/worker/{worker.node}"]
    pages = "".join(flower.call("GET", path).raise_for_status().text for path in paths)
    shared_stack.open_gate("listed")
    assert "acme" not in pages


def test_the_events_of_another_celery_app_are_listed_without_their_text(shared_stack, flower):
    with stock_celery(shared_stack.url, task_send_sent_event=True) as stock:
        sent = stock.send_task("store_answer", args=["private words"], kwargs={"more": "private words"}).id
    assert "private words" not in str(flower.task_in("PENDING", sent))


@pytest.mark.parametrize("path", ["/", "/api/tasks", "/metrics", "/static/favicon.ico"])
def test_a_foreign_host_is_refused(flower, path):
    assert flower.call("GET", path, headers={"host": "rebound.example:5555"}).status_code == 403


@pytest.mark.slow
def test_a_login_reads_results_under_any_name(shared_stack, flower):
    admin = Flower.start(shared_stack, LOGIN, flower_login=":".join(LOGIN))
    reply = admin.call("GET", "/api/task/result/@acme:early", headers={"host": "flower.example"})
    assert reply.json()["state"] == "SUCCESS"


@pytest.mark.slow
def test_a_key_that_only_a_gateway_knows_locks_the_controls(stack):
    flower = Flower.start(stack)
    start_gateway(stack, key=KEY)
    wait_until(lambda: flower.post("/api/task/revoke", "some-request").status_code == 403)


@pytest.mark.slow
def test_a_wiped_redis_does_not_unlock_the_controls(stack):
    new_key(stack, "acme")
    flower = Flower.start(stack)
    stack.redis.client.flushall()
    assert flower.post("/api/task/revoke", "some-request").status_code == 403
