"""Tool calls in chats, and the Responses API: through OpenAI's client, and held to its types."""

import json
from itertools import groupby, islice
from typing import get_args

import openai
import pytest
from openai.types.responses import Response, ResponseErrorEvent, ResponseStreamEvent
from pydantic import BaseModel

from tests.support.cheap import answer_of, script
from tests.support.gateway import KEY, error_of, events, start_gateway
from tests.support.waiting import wait_until

RESPONSES = "/v1/responses"
EVENT_TYPES = {
    get_args(event.model_fields["type"].annotation)[0]: event
    for event in get_args(get_args(ResponseStreamEvent)[0])
}


class Boil(BaseModel):
    litres: int


BOIL = {"type": "function", "name": "Boil", "parameters": Boil.model_json_schema(), "strict": False}
CALLS = [("call_a", "Boil", '{"litres": 1}'), ("call_b", "Boil", '{"litres": 2}')]
CALLING = script(
    {"reasoning": "Tea needs "},
    {"reasoning": "water."},
    "One ",
    "moment.",
    {"tool_calls": [[0, "call_a", "Boil"]]},
    {"tool_calls": [[0, None, None, '{"litres"']]},
    {"tool_calls": [[0, None, None, ": 1}"], [1, "call_b", "Boil", '{"litres"']]},
    {"tool_calls": [[1, None, None, ": 2}"]]},
)


def said(text):
    return [{"role": "user", "content": text}]


def typed(reply):
    """A stream's events, each held to OpenAI's type for it, which must know every field."""
    for event in events(reply):
        assert event["event"] == event["data"]["type"]
        strictly = event["data"]
        if "response" in strictly:
            strictly = strictly | {"response": without_store(strictly["response"])}
        EVENT_TYPES[event["event"]].model_validate_json(json.dumps(strictly), strict=True, extra="forbid")
        yield event["data"]


def without_store(response):
    """OpenAI sends this too, though its client has no field for it."""
    return {name: value for name, value in response.items() if name != "store"}


def create(gateway, **body):
    reply = gateway.http.post(RESPONSES, json=body)
    assert reply.is_success, reply.text
    Response.model_validate_json(json.dumps(without_store(reply.json())), strict=True, extra="forbid")
    return reply.json()


def streamed(gateway, **body):
    with gateway.http.stream("POST", RESPONSES, json=body | {"stream": True}) as reply:
        return list(typed(reply))


def resumed(gateway, response_id, **query):
    with gateway.http.stream("GET", f"{RESPONSES}/{response_id}", params={"stream": True, **query}) as reply:
        return list(typed(reply))


def echoed(response):
    """The body that the cheap engine got."""
    return json.loads(response["output"][0]["content"][0]["text"])


def has_written(gateway, response_id, text):
    return wait_until(lambda: gateway.openai.responses.retrieve(response_id).output_text == text)


def test_a_chat_gives_the_same_tool_calls_whole_and_streamed(gateway):
    chat = gateway.openai.chat.completions
    call = {
        "model": "writer",
        "messages": said(CALLING),
        "tools": [openai.pydantic_function_tool(Boil)],
        "n": 2,
    }
    with chat.stream(**call) as stream:
        joined = stream.get_final_completion()
    for choice in (*chat.parse(**call).choices, *joined.choices):
        made = choice.message.tool_calls
        assert [(each.id, each.function.name, each.function.arguments) for each in made] == CALLS
        assert [each.function.parsed_arguments.litres for each in made] == [1, 2]
        assert (choice.message.content, choice.message.reasoning) == ("One moment.", "Tea needs water.")
        assert choice.finish_reason == "tool_calls"


def test_a_chats_calls_go_back_as_history_and_the_request_api_shows_them(gateway):
    chat = gateway.openai.chat.completions
    asked = said(script({"tool_calls": [[0, *CALLS[0]]]}))
    message = (
        chat.create(model="writer", messages=asked, extra_headers={"Idempotency-Key": "calls"})
        .choices[0]
        .message
    )
    assert message.content is None
    output = {"role": "tool", "tool_call_id": "call_a", "content": "!echo"}
    reply = chat.create(model="writer", messages=[*asked, message, output])
    assert json.loads(reply.choices[0].message.content)["messages"][1:] == [
        {"role": "assistant", "content": "", "tool_calls": [message.tool_calls[0].model_dump()]},
        output,
    ]
    stored = dict(zip(("id", "name", "arguments"), CALLS[0], strict=True))
    with gateway.http.stream("GET", "/v1/requests/calls/events") as stream:
        chunk, done = (event["data"] for event in events(stream))
    assert chunk["tool_calls"] == [{"index": 0, **stored}]
    assert done["result"]["items"] == [{"text": "", "finish_reason": "tool_calls", "tool_calls": [stored]}]


def test_a_response_has_its_reasoning_text_and_calls_as_items_and_is_retrieved_unchanged(gateway):
    asked = {"instructions": "Be brief.", "tools": [BOIL], "metadata": {"cup": "1"}, "temperature": 0.5}
    asked |= {"tool_choice": {"type": "function", "name": "Boil"}, "parallel_tool_calls": False}
    asked |= {"text": {"format": {"type": "json_schema", "name": "b", "schema": BOIL["parameters"]}}}
    response = create(gateway, input=CALLING, **asked)
    reasoning, message, *calls = response["output"]
    assert (reasoning["content"][0]["text"], message["content"][0]["text"]) == (
        "Tea needs water.",
        "One moment.",
    )
    assert [(call["call_id"], call["name"], call["arguments"]) for call in calls] == CALLS
    assert {name: response[name] for name in asked} == asked
    assert (response["status"], response["model"]) == ("completed", "writer")
    assert (response["usage"]["output_tokens"], response["usage"]["output_tokens_details"]) == (
        8,
        {"reasoning_tokens": 2},
    )
    assert gateway.http.get(f"{RESPONSES}/{response['id']}").json() == response


def test_a_streams_events_come_in_openais_order_and_resume_from_any_of_them(gateway):
    seen = streamed(gateway, input=CALLING, tools=[BOIL])
    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
    part = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done "
    expected = "created in_progress " + part.format("reasoning_text") + part.format("output_text")
    expected += "output_item.added function_call_arguments.delta " * 2
    expected += "function_call_arguments.done output_item.done " * 2 + "completed"
    assert [
        kind for kind, _ in groupby(event["type"].removeprefix("response.") for event in seen)
    ] == expected.split()
    response = seen[-1]["response"]
    assert [event["item"] for event in seen if event["type"] == "response.output_item.done"] == response[
        "output"
    ]
    assert resumed(gateway, response["id"]) == seen
    for after in range(len(seen)):
        assert resumed(gateway, response["id"], starting_after=after) == seen[after + 1 :]


def test_openais_helpers_parse_a_response_whole_and_streamed(gateway):
    call = {"model": "writer", "input": script('{"litres"', ": 3}"), "text_format": Boil}
    with gateway.openai.responses.stream(**call) as stream:
        assert stream.get_final_response().output_parsed == Boil(litres=3)
    assert gateway.openai.responses.parse(**call).output_parsed == Boil(litres=3)


def test_text_after_a_call_and_calls_that_interleave_stay_whole(gateway):
    steps = [[[0, "a", "Boil", "{"]], [[1, "b", "Boil", "{"]], [[0, None, None, "}"]], [[1, None, None, "}"]]]
    asked = script("Before.", *({"tool_calls": step} for step in steps), "After.")
    with gateway.openai.responses.stream(model="writer", input=asked) as stream:
        response = stream.get_final_response()
    assert [getattr(item, "arguments", None) for item in response.output] == [None, "{}", "{}", None]
    assert response.output_text == "Before.After."
    later = gateway.openai.responses.create(input=[*response.output, *said("!echo")])
    turn, _ = json.loads(later.output_text)["messages"]
    assert (turn["content"], len(turn["tool_calls"])) == ("Before.After.", 2)


def test_a_response_and_a_chat_make_the_same_request(gateway):
    shared = {"seed": 7, "top_p": 0.5, "min_p": 0.1, "parallel_tool_calls": False, "tool_choice": "required"}
    earlier = create(gateway, input=CALLING, store=False)["output"]
    parts = [{"type": "input_text", "text": "sun"}, {"type": "input_text", "text": "flower"}]
    outputs = [("call_a", "done"), ("call_b", "!echo")]
    response = create(
        gateway,
        instructions="Be brief.",
        input=[
            *said(parts),
            *earlier,
            *({"type": "function_call_output", "call_id": id, "output": text} for id, text in outputs),
        ],
        tools=[BOIL | {"description": None}],
        text={"format": {"type": "json_object"}},
        max_output_tokens=9,
        include=["reasoning.encrypted_content", "message.output_text.logprobs"],
        reasoning={"summary": "auto", "effort": "none"},
        **shared,
    )
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": text}}
        for id, name, text in CALLS
    ]
    chat = gateway.openai.chat.completions.create(
        model="writer",
        messages=[
            {"role": "system", "content": "Be brief."},
            *said("sun\nflower"),
            {
                "role": "assistant",
                "content": "One moment.",
                "reasoning": "Tea needs water.",
                "tool_calls": calls,
            },
            *({"role": "tool", "tool_call_id": id, "content": text} for id, text in outputs),
        ],
        tools=[{"type": "function", "function": {name: BOIL[name] for name in BOIL.keys() - {"type"}}}],
        response_format={"type": "json_object"},
        max_tokens=9,
        logprobs=True,
        reasoning_effort="none",
        extra_body=shared,
    )
    assert echoed(response) == json.loads(chat.choices[0].message.content)


def test_a_later_response_inherits_the_conversation_but_not_the_instructions(gateway):
    long = "x" * 900_000  # so that the message is uploaded in pieces, and read as a large one
    first = create(gateway, input=long, instructions="First.")
    second = create(gateway, input=CALLING, instructions="Second.", previous_response_id=first["id"])
    gateway.openai.responses.delete(first["id"])
    output = {"type": "function_call_output", "call_id": "call_b", "output": "!echo"}
    third = create(gateway, input=[output], previous_response_id=second["id"])
    messages = echoed(third)["messages"]
    assert [message["content"] for message in messages] == [
        long,
        answer_of(long, 8),
        CALLING,
        "One moment.",
        "!echo",
    ]
    assert [call["id"] for call in messages[3]["tool_calls"]] == ["call_a", "call_b"]
    assert messages[3]["reasoning_content"] == "Tea needs water."
    assert (third["previous_response_id"], third["instructions"]) == (second["id"], None)

    error = error_of(
        gateway.http.post(RESPONSES, json={"input": "a", "previous_response_id": first["id"]}), 400
    )
    assert (error["code"], error["param"]) == ("previous_response_not_found", "previous_response_id")


def test_a_cut_response_is_incomplete_and_so_is_its_last_item(gateway):
    last = streamed(gateway, input=CALLING, max_output_tokens=7)[-1]
    assert (last["type"], last["response"]["status"]) == ("response.incomplete", "incomplete")
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in last["response"]["output"]] == ["completed"] * 3 + ["incomplete"]


def test_logprobs_come_with_the_text_if_they_are_included(gateway):
    seen = streamed(gateway, input="a", include=["message.output_text.logprobs"], top_logprobs=2)
    (part,) = seen[-1]["response"]["output"][0]["content"]
    assert "".join(bytes(token["bytes"]).decode() for token in part["logprobs"]) == answer_of("a", 8)
    deltas = [event["logprobs"] for event in seen if event["type"] == "response.output_text.delta"]
    assert [(token["token"], len(token["top_logprobs"])) for (token,) in deltas] == [
        (token["token"], 2) for token in part["logprobs"]
    ]


def test_a_failure_is_an_http_error_before_the_first_token_and_an_event_after_it(gateway):
    for stream in (False, True):
        error = error_of(gateway.http.post(RESPONSES, json={"input": "word " * 600, "stream": stream}), 400)
        assert (error["code"], error["param"]) == ("input_too_long", "input")
    assert error_of(gateway.http.post(RESPONSES, json={"input": "!raise"}), 500)["code"] == "model_error"

    *_, before, last = streamed(gateway, input=script("Half", {"error": "the model raised"}))
    assert (before["type"], last["type"]) == ("response.output_text.delta", "response.failed")
    assert last["response"]["error"] == {"code": "server_error", "message": "model_error: the model raised"}
    assert gateway.http.get(f"{RESPONSES}/{last['response']['id']}").json() == last["response"]

    queued = create(gateway, input="word " * 600, background=True)
    assert resumed(gateway, queued["id"])[-1]["response"]["error"]["code"] == "invalid_prompt"


def test_a_background_response_is_polled_cancelled_and_deleted(gateway):
    responses = gateway.openai.responses
    queued = create(gateway, input=script("So far", {"gate": "never"}), background=True)
    assert (queued["status"], queued["output"]) == ("queued", [])
    has_written(gateway, queued["id"], "So far")
    assert responses.retrieve(queued["id"]).status == "in_progress"
    with pytest.raises(openai.BadRequestError, match="is running"):
        responses.create(model="writer", input="a", previous_response_id=queued["id"])

    cancelled = responses.cancel(queued["id"])
    assert (cancelled.status, cancelled.output_text) == ("cancelled", "So far")
    assert responses.cancel(queued["id"]) == cancelled
    assert resumed(gateway, queued["id"])[-1]["response"]["status"] == "cancelled"
    responses.delete(queued["id"])
    for call in (responses.retrieve, responses.cancel, responses.delete):
        with pytest.raises(openai.NotFoundError):
            call(queued["id"])


def test_only_a_stored_response_that_was_delivered_stays_in_redis(gateway):
    def is_dropped(response_id):
        request = gateway.http.get(f"/v1/requests/{response_id.removeprefix('resp_')}").json()
        is_gone = "result" not in request and request["status"] not in ("queued", "running")
        return is_gone and gateway.http.get(f"{RESPONSES}/{response_id}").status_code == 404

    unstored = create(gateway, input="a", store=False)["id"]
    body = {"input": script("So far", {"gate": "never"}), "stream": True}
    with gateway.http.stream("POST", RESPONSES, json=body) as reply:
        hung_up = next(typed(reply))["response"]["id"]
    wait_until(lambda: is_dropped(unstored) and is_dropped(hung_up))


def test_calls_with_one_idempotency_key_get_one_response(gateway):
    def post(path, **body):
        return gateway.http.post(path, json=body, headers={"idempotency-key": "once"})

    first = post(RESPONSES, input="a", metadata={"try": "1"}).json()
    assert (first["id"], first["status"]) == ("resp_once", "completed")
    assert post(RESPONSES, input="a", metadata={"try": "2"}).json() == first
    assert error_of(post(RESPONSES, input="b"), 409)["code"] == "conflict"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": [BOIL, {"type": "web_search"}]}, "tools[1]"),
        ({"tools": [BOIL | {"defer_loading": True}]}, "tools[0].defer_loading"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"input": said([{"type": "input_image", "image_url": "x"}])}, "input[0].content"),
        ({"input": [{"role": "assistant", "content": "", "tool_calls": [{"id": "a"}]}]}, "input[0]"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"n": 2}, "n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_busload_lacks_is_refused_by_name(gateway, body, param):
    error = error_of(gateway.http.post(RESPONSES, json={"input": "a"} | body), 400)
    assert (error["code"], error["param"]) == ("unsupported_parameter", param)
    assert param in error["message"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [7]}, "input[0]"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"type": "function_call_output", "call_id": "call_z", "output": ""}]}, "input"),
        ({"reasoning": {"effort": "heroic"}}, "reasoning.effort"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"tools": [BOIL | {"name": "two words"}]}, "tools[0].name"),
        ({"tools": [BOIL], "tool_choice": {"type": "function", "name": "Pour"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "b"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "kettle"}}}}, "text.format"),
        (
            {"tools": [BOIL | {"parameters": {"properties": {"a": {"type": "kettle"}}}}]},
            "tools[0].parameters",
        ),
        ({"metadata": {"cup": 1}}, "metadata.cup"),
        ({"background": True, "store": False}, "store"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_a_400_that_names_it_as_it_was_sent(gateway, body, param):
    assert error_of(gateway.http.post(RESPONSES, json={"input": "a"} | body), 400)["param"] == param


@pytest.mark.slow
def test_a_stream_keeps_its_numbers_through_a_killed_worker_and_a_killed_or_stopped_gateway(stack):
    worker = stack.cheap("generate", lease=2)
    first, second, third = (start_gateway(stack, key=KEY) for _ in range(3))
    steps = json.loads(CALLING.removeprefix("!script "))
    steps[3], steps[6] = {"text": steps[3], "gate": "text"}, steps[6] | {"gate": "call"}
    body = {"input": script(*steps), "stream": True, "background": True}

    def until(stream, delta):
        for event in stream:
            seen.append(event)
            if event.get("delta") == delta:
                return

    seen = []
    with first.http.stream("POST", RESPONSES, json=body) as reply:
        until(typed(reply), "One ")
        first.kill()
    response_id = seen[0]["response"]["id"]
    stack.open_gate("text")
    query = {"stream": True, "starting_after": seen[-1]["sequence_number"]}
    with second.http.stream("GET", f"{RESPONSES}/{response_id}", params=query) as reply:
        stream = (event["data"] for event in events(reply))
        until(stream, '{"litres"')
        worker.kill()
        second.stop()
        (error,) = map(ResponseErrorEvent.model_validate, islice(stream, 2))
    assert (error.code, error.sequence_number) == ("shutting_down", seen[-1]["sequence_number"])
    stack.open_gate("call")
    stack.cheap("generate", lease=2)
    seen += resumed(third, response_id, starting_after=error.sequence_number)

    assert seen == resumed(third, response_id)
    assert [call["arguments"] for call in seen[-1]["response"]["output"][2:]] == [call[2] for call in CALLS]
