"""A client acts as one tenant, and sees nothing of the others."""

import pytest

from busload import Client, ConfigurationError, Conflict, UnknownModel, UnknownRequest
from busload.kinds.embed import EmbedBody
from busload.producers.submission import Submission
from busload.store import keys
from busload.wire.messages import decode_message
from busload.wire.tenants import Tenant
from tests.support.stock import stock_celery
from tests.support.stored import catalog_of
from tests.support.tenants import set_tenant
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def served(shared_stack):
    workers = [shared_stack.cheap("embed", name, wait=False) for name in ("open", "idle")]
    _, idle = map(shared_stack.ready, workers)
    idle.stop()
    wait_until(lambda: len(shared_stack.survey().workers) == 1)
    return shared_stack


def test_each_tenant_has_its_own_ids_and_cannot_spell_anothers(served):
    with (
        Client(served.url, tenant="a") as a,
        Client(served.url, tenant="b") as b,
        Client(served.url) as plain,
    ):
        results = [
            c.embed(text, model="open", request_id="same").result(30) for c, text in [(a, "x"), (b, "y y")]
        ]
        assert [(result.id, result.usage.prompt_tokens) for result in results] == [("same", 1), ("same", 2)]
        with pytest.raises(Conflict, match="the id 'same'"):
            a.embed("other", model="open", request_id="same")
        for client, spelling in [(plain, "same"), (plain, "@a:same"), (b, "@a:same"), (a, "@a:same")]:
            for call in (client.handle(spelling).status, client.handle(spelling).cancel):
                with pytest.raises(UnknownRequest, match=f"the id '{spelling}'"):
                    call()
        assert not plain.handle("same").forget()
        assert a.handle("same").forget()
        assert b.handle("same").result(30).usage.prompt_tokens == 2


def test_a_tenants_stock_task_is_hidden_from_the_others_and_found_under_a_scoped_id(served):
    with stock_celery(served.url) as app, Client(served.url, tenant="a") as a, Client(served.url) as plain:
        kwargs, options = {"input": "x"}, {"queue": "busload.embed.open", "headers": {"busload_tenant": "a"}}
        usual = app.signature("busload.embed", kwargs=kwargs).set(**options).delay()
        scoped = app.send_task("busload.embed", kwargs=kwargs, task_id="@a:stock", **options)
        assert usual.get(30)["items"] == scoped.get(30)["items"]
        assert a.handle("stock").result(30).id == "stock"
        for call in (plain.handle(usual.id).status, plain.handle(usual.id).cancel):
            with pytest.raises(UnknownRequest):
                call()


def test_a_tenant_is_held_to_its_models_and_its_top_priority(served):
    set_tenant(served, "held", models=["idle"], top_priority=6)
    with Client(served.url, tenant="held") as held:
        with pytest.raises(UnknownModel, match=r"the known ones are 'idle'$"):
            held.embed("x", model="open")
        held.embed("x", model="idle")
    message = decode_message(served.redis.client.lindex(keys.line_key("busload.embed.idle", 2, "held"), 0))
    assert (message.tenant, message.properties["priority"]) == ("held", 6)


@pytest.mark.slow
def test_a_dead_letter_is_retried_as_its_tenant(served):
    submission = Submission(EmbedBody(input=["x"]), model="open", request_id="dead")
    admission = submission.admission(catalog_of(served), Tenant(name="a"))
    model, message = admission.model, admission.message
    letter = {"id": "@a:dead", "queue": model.queue, "reason": "poison", "detail": "", "message": message}
    served.redis.client.xadd(keys.DEAD, letter)
    *_, new = served.run("dead", "retry", "@a:dead").stdout.split()
    with Client(served.url, tenant="a") as client:
        assert client.handle(new).result(30).retry_of == "dead"


@pytest.mark.parametrize("name", ["", "a:b", "@a", "-a", "a b", "a\n", "é", "a" * 49, 7])
def test_a_name_that_is_not_plain_is_refused(name):
    with pytest.raises(ConfigurationError, match="cannot name a tenant"):
        Client("redis://127.0.0.1:1", tenant=name)
