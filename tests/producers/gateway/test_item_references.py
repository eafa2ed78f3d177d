"""A response's input may name the items of stored responses, as Vercel's AI SDK does at its defaults."""

import pytest

from tests.producers.gateway.test_batches import create as create_batch
from tests.producers.gateway.test_batches import ended, line, lines_of
from tests.producers.gateway.test_responses import CALLING, RESPONSES, create, echoed, has_written, said
from tests.support.cheap import script
from tests.support.gateway import error_of
from tests.support.tenants import Caller, new_key

OUTPUTS = [
    {"type": "function_call_output", "call_id": "call_a", "output": "done"},
    {"type": "function_call_output", "call_id": "call_b", "output": "!echo"},
]


def references(response):
    return [{"type": "item_reference", "id": item["id"]} for item in response["output"]]


@pytest.mark.parametrize("kind", [{"type": "item_reference"}, {"type": None}, {}], ids=str)
def test_references_to_reasoning_text_and_calls_make_the_same_request_as_the_items(gateway, kind):
    output = create(gateway, input=CALLING)["output"]
    whole = create(gateway, input=[*said("Tea?"), *output, *OUTPUTS])
    named = create(gateway, input=[*said("Tea?"), *(kind | {"id": item["id"]} for item in output), *OUTPUTS])
    assert echoed(named) == echoed(whole)


def test_a_response_keeps_the_items_that_it_referred_to(gateway):
    first = create(gateway, input=script("Tea."))
    second = create(gateway, input=[*references(first), *said("More?")])
    gateway.openai.responses.delete(first["id"])
    third = create(gateway, input="!echo", previous_response_id=second["id"])
    assert echoed(third)["messages"][0] == {"role": "assistant", "content": "Tea."}


def test_an_item_is_found_when_its_idempotency_key_looks_like_an_items_id(gateway):
    first = gateway.http.post(
        RESPONSES, json={"input": script("Tea.")}, headers={"idempotency-key": "msg_a_1"}
    )
    later = create(gateway, input=[*references(first.json()), *said("!echo")])
    assert echoed(later)["messages"][0]["content"] == "Tea."


def test_reasoning_that_comes_back_as_an_id_alone_is_recalled_while_it_is_stored(gateway):
    first = create(gateway, input=script({"reasoning": "Hm."}, "Tea."))
    reasoning, message = first["output"]
    items = [{"type": "reasoning", "id": reasoning["id"], "summary": []}, message, *said("!echo")]
    assert echoed(create(gateway, input=items))["messages"][0]["reasoning_content"] == "Hm."
    gateway.openai.responses.delete(first["id"])
    assert echoed(create(gateway, input=items))["messages"][0] == {"role": "assistant", "content": "Tea."}


def test_an_item_that_is_not_stored_and_finished_is_a_404_that_names_its_place(gateway):
    stored, deleted = create(gateway, input="a"), create(gateway, input="a")
    gateway.openai.responses.delete(deleted["id"])
    gateway.http.post("/v1/completions", json={"prompt": "a"}, headers={"idempotency-key": "plain"})
    running = create(gateway, input=script("So far", {"gate": "never"}), background=True)
    has_written(gateway, running["id"], "So far")
    unstored = create(gateway, input="a", store=False)
    ids = [response["id"].replace("resp_", "msg_") + "_0" for response in (deleted, running, unstored)]
    known = stored["output"][0]["id"]
    for item_id in [*ids, "msg_plain_0", known + "1", known.replace("msg_", "fc_"), "msg_1", "", None, [7]]:
        items = [*said("a"), {"type": "item_reference", "id": item_id}]
        assert error_of(gateway.http.post(RESPONSES, json={"input": items}), 404)["param"] == "input[1]"
    gateway.openai.responses.delete(running["id"])


def test_another_tenants_item_is_a_404_however_it_is_spelled(shared_stack, gateway):
    owner, other = (Caller(gateway, new_key(shared_stack, name)) for name in ("owner", "other"))
    item_id = owner.openai.responses.create(input="a").output[0].id

    def status(caller, spelling):
        items = [{"type": "item_reference", "id": spelling}, *said("a")]
        return caller.http.post(RESPONSES, json={"input": items}).status_code

    assert status(owner, item_id) == 200
    for spelling in (item_id, item_id.replace("msg_", "msg_@owner:"), item_id.replace("msg_", "msg_owner:")):
        assert (status(other, spelling), status(gateway, spelling)) == (404, 404)


def test_a_small_call_cannot_recall_more_than_a_request_may_hold(gateway):
    large = references(create(gateway, input=script("x" * 300_000)))
    assert create(gateway, input=[*large, *said("a")])["status"] == "completed"
    assert error_of(gateway.http.post(RESPONSES, json={"input": large * 60}), 413)["param"] == "input"


def test_a_large_previous_response_and_large_items_go_in_one_call(gateway):
    large = create(gateway, input=script("x" * 300_000))
    later = create(gateway, input=[*references(large), *said("a")], previous_response_id=large["id"])
    assert later["status"] == "completed"


def test_a_batchs_line_is_told_to_hold_whole_items(gateway):
    items = [*references(create(gateway, input="a")), *said("a")]
    batch = ended(
        gateway.openai, create_batch(gateway.openai, [line("a", RESPONSES, input=items)], RESPONSES)
    )
    (failed,) = lines_of(gateway.openai, batch.error_file_id)
    assert "whole items" in failed["error"]["message"]
