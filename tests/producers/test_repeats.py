"""A repeat under one id is the same request, whatever its model's name stands for by then."""

import pytest

import busload
from tests.support.gateway import error_of, events, start_gateway

CHAT = {"messages": [{"role": "user", "content": "hi"}]}
CALLS = {
    "chat": ("/v1/chat/completions", CHAT),
    "streamed-chat": ("/v1/chat/completions", CHAT | {"stream": True}),
    "response": ("/v1/responses", {"input": "hi"}),
    "unstored-response": ("/v1/responses", {"input": "hi", "store": False}),
}
NAMES = ["moved", "removed", None]  # two aliases, and the default


def call(gateway, route, model):
    """The id and the model of the reply."""
    path, body = CALLS[route]
    body = body | ({"model": model} if model else {})
    with gateway.http.stream(
        "POST", path, json=body, headers={"Idempotency-Key": f"{route}-{model}"}
    ) as reply:
        assert reply.status_code == 200, reply.read()
        answer = next(events(reply))["data"] if body.get("stream") else reply.read() and reply.json()
    return answer["id"], answer["model"]


@pytest.fixture(scope="module")
def gateway(shared_stack):
    """Each call has been answered by "first", which none of its names stands for any more."""
    stack = shared_stack
    stack.cheap("generate", "first")
    stack.cheap("generate", "second")
    gateway = start_gateway(stack)
    for alias in ("moved", "removed"):
        stack.run("models", "alias", alias, "first", check=True)
    gateway.answers = {(route, model): call(gateway, route, model) for route in CALLS for model in NAMES}
    with busload.Client(stack.url) as client:
        for model in NAMES:
            client.generate("hi", model=model, request_id=f"client-{model}").result(60)
    for command in (["alias", "moved", "second"], ["unalias", "removed"], ["default", "second"]):
        stack.run("models", *command, check=True)
    return gateway


@pytest.fixture
def client(shared_stack, gateway):
    with busload.Client(shared_stack.url) as client:
        yield client


@pytest.mark.parametrize("model", NAMES)
@pytest.mark.parametrize("route", CALLS)
def test_a_repeat_over_http_gets_the_first_answer(gateway, route, model):
    first_id, _ = gateway.answers[route, model]
    assert call(gateway, route, model) == (first_id, "first")


@pytest.mark.parametrize("model", NAMES)
def test_a_repeat_from_the_client_gets_the_first_answer(client, model):
    assert client.generate("hi", model=model, request_id=f"client-{model}").result(60).model == "first"


def test_a_repeat_may_use_the_own_name_of_the_model_that_answered(client):
    assert client.generate("hi", model="first", request_id="client-moved").result(60).model == "first"


@pytest.mark.parametrize(("prompt", "model"), [("ho", "moved"), ("hi", "second"), ("hi", None)])
def test_another_body_or_another_model_is_no_repeat(client, prompt, model):
    with pytest.raises(busload.Conflict):
        client.generate(prompt, model=model, request_id="client-moved")


def test_a_new_request_under_a_removed_alias_is_refused(gateway):
    reply = gateway.http.post("/v1/responses", json={"input": "hi", "model": "removed"})
    assert error_of(reply, 404)["code"] == "model_not_found"
