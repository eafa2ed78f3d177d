"""A field of OpenAI's API reaches the engine, or cannot change the answer, or is refused by name."""

import json

import pytest
from openai.types import CompletionCreateParams, EmbeddingCreateParams
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as ResponseParams

import busload
from tests.producers.gateway.test_batches import create as create_batch
from tests.producers.gateway.test_batches import ended, line, lines_of
from tests.producers.gateway.test_responses import RESPONSES, create, echoed, said
from tests.support.cheap import script
from tests.support.gateway import error_of
from tests.support.stock import stock_celery

CHAT = "/v1/chat/completions"
BOIL, POUR = ({"type": "function", "function": {"name": name}} for name in ("boil", "pour"))
CALL = {"id": "call_a", "type": "function", "function": {"name": "boil", "arguments": "{}"}}
TURN = {"role": "assistant", "content": "", "reasoning_content": "Tea needs water.", "tool_calls": [CALL]}
OUTPUT = {"role": "tool", "content": "!echo", "tool_call_id": "call_a"}
PLAIN = {
    "messages": [*said("Tea?"), TURN, OUTPUT],
    "tools": [BOIL],
    "reasoning_effort": "none",
    "repetition_penalty": 1,
    "top_k": 0,
    "min_p": 0,
}
PART = {"type": "text", "text": "Tea?", "prompt_cache_breakpoint": {"mode": "explicit"}}
LABELLED = PLAIN | {
    "messages": [
        {"role": "user", "content": [PART], "id": "m1", "metadata": {"source": "forum"}, "images": []},
        {
            "role": "assistant",
            "content": None,
            "reasoning": "Tea needs water.",
            "tool_calls": [CALL | {"index": 0, "extra_content": {"signature": "x"}}],
            "weight": 0,
            "provider_specific_fields": {"reasoning": "Tea needs water."},
            "function_call": None,
            "prefix": False,
        },
        OUTPUT | {"cache_control": {"type": "ephemeral"}},
    ],
    "tools": [BOIL | {"defer_loading": False, "cache_control": {"type": "ephemeral"}}],
    "client_metadata": {"window": "1"},
    "verbosity": "low",
}
BREAKS = "one\u2028two\u2029three\u0085four"

# A value for each of OpenAI's fields, of the kind that a client sends unbidden.
ORDINARY = {
    "access_programs": {"cyber": "standard"},
    "background": False,
    "background_options": {"completion_window": "soonest"},
    "best_of": 1,
    "context_management": [],
    "dimensions": 2,
    "echo": False,
    "encoding_format": "float",
    "frequency_penalty": 0,
    "function_call": "none",
    "functions": [],
    "image": {"context_compression": "auto"},
    "include": ["reasoning.encrypted_content"],
    "input": "a",
    "instructions": "Be brief.",
    "logit_bias": {},
    "logprobs": False,
    "max_completion_tokens": 2,
    "max_output_tokens": 2,
    "max_tokens": 2,
    "max_tool_calls": 3,
    "messages": said("a"),
    "metadata": {"cup": "1"},
    "modalities": ["text"],
    "n": 1,
    "parallel_tool_calls": True,
    "prediction": {"type": "content", "content": "a"},
    "presence_penalty": 0,
    "prompt_cache_key": "k",
    "prompt_cache_options": {"mode": "implicit", "ttl": "30m"},
    "prompt_cache_retention": "24h",
    "reasoning": {"effort": "high", "summary": "auto", "context": "auto", "mode": "standard"},
    "reasoning_effort": "high",
    "response_format": {"type": "text"},
    "safety_identifier": "me",
    "seed": 1,
    "service_tier": "flex",
    "stop": [],
    "storage_routing": {"routing_key": "k"},
    "store": True,
    "stream": False,
    "stream_options": {"include_obfuscation": False},
    "suffix": "",
    "temperature": 1,
    "text": {"format": {"type": "text"}, "verbosity": "low"},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_p": 1,
    "truncation": "disabled",
    "user": "me",
    "verbosity": "low",
}
# These are unset unless a caller wants the feature.
ON_REQUEST = {
    "audio",
    "conversation",
    "model",
    "moderation",
    "previous_response_id",
    "prompt",
    "web_search_options",
}


def chat_echo(gateway, **body):
    reply = gateway.http.post(CHAT, json=body)
    assert reply.is_success, reply.text
    return json.loads(reply.json()["choices"][0]["message"]["content"])


def batch_of_one(gateway, body):
    return ended(gateway.openai, create_batch(gateway.openai, [line("a", CHAT, **body)], CHAT))


@pytest.mark.parametrize(
    ("path", "params", "needed"),
    [
        (CHAT, ChatParams, {}),
        ("/v1/completions", CompletionCreateParams.__args__[0], {"prompt": "a"}),
        ("/v1/embeddings", EmbeddingCreateParams, {}),
        (RESPONSES, ResponseParams, {}),
    ],
    ids=["chat", "completions", "embeddings", "responses"],
)
def test_every_parameter_of_openais_client_is_taken_with_an_ordinary_value(gateway, path, params, needed):
    body = {name: None if name in ON_REQUEST else ORDINARY[name] for name in params.__annotations__}
    reply = gateway.http.post(path, json=body | needed)
    assert reply.is_success, reply.text


def test_every_way_in_gives_the_engine_reasoning_and_settings_but_no_labels(shared_stack, gateway):
    (row,) = lines_of(gateway.openai, batch_of_one(gateway, LABELLED).output_file_id)
    texts = [row["response"]["body"]["choices"][0]["message"]["content"]]
    with busload.Client(shared_stack.url) as client, stock_celery(shared_stack.url) as app:
        texts.append(client.generate(**LABELLED).result(60).text)
        stock = app.send_task("busload.generate", kwargs=LABELLED, queue="busload.generate.writer")
        texts.append(stock.get(60)["items"][0]["text"])
    pinned, *bodies = map(json.loads, texts)
    del pinned["fingerprint"]  # a Batch stays with one version
    assert [chat_echo(gateway, **LABELLED), pinned, *bodies] == [PLAIN] * 4


def test_a_results_message_takes_its_reasoning_back_to_the_engine(shared_stack, gateway):
    asked = said(script({"reasoning": "Tea needs water."}, {"tool_calls": [[0, "call_a", "boil", "{}"]]}))
    with busload.Client(shared_stack.url) as client:
        turn = client.generate(messages=asked).result(60).message
        later = client.generate(messages=[*asked, turn, OUTPUT]).result(60)
    assert json.loads(later.text)["messages"][1] == TURN


def test_a_file_job_gives_the_engine_a_rows_reasoning_but_no_labels(shared_stack, gateway, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": LABELLED["messages"]}))
    busload.generate_file(tmp_path / "in.jsonl", tmp_path / "out.jsonl", url=shared_stack.url)
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert json.loads(row["text"])["messages"] == PLAIN["messages"]


@pytest.mark.parametrize(
    "field",
    [{"audio": {"id": "a"}}, {"function_calls": [CALL]}, {"images": ["aGk="]}, {"prefix": True}],
    ids=lambda field: next(iter(field)),
)
def test_a_messages_field_that_would_change_the_answer_is_refused_by_name(gateway, field):
    reply = gateway.http.post(CHAT, json={"messages": [*said("a"), {"role": "assistant", **field}]})
    assert error_of(reply, 400)["param"] == f"messages[1].{next(iter(field))}"


def test_a_call_that_only_warms_the_cache_is_refused(gateway):
    reply = gateway.http.post(RESPONSES, json={"input": "a", "prompt_cache_options": {"prewarm": True}})
    assert error_of(reply, 400)["param"] == "prompt_cache_options"


@pytest.mark.parametrize("turn", [{"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}])
def test_an_earlier_refusal_is_what_the_assistant_said(gateway, turn):
    got = chat_echo(gateway, messages=[{"role": "assistant", **turn}, *said("!echo")])
    assert got["messages"][0] == {"role": "assistant", "content": "No."}


def test_a_responses_idle_fields_leave_its_request_as_it_was(gateway):
    tool = {"type": "function", "name": "boil"}
    idle = {"defer_loading": False, "async": False, "allowed_callers": ["direct"], "output_schema": {}}
    labelled = create(gateway, input="!echo", tools=[tool | idle], client_metadata={"window": "1"})
    assert echoed(labelled) == echoed(create(gateway, input="!echo", tools=[tool]))


def test_a_tools_labels_are_ignored_among_the_tools_and_in_the_choice(gateway):
    labels = {"title": "Boil", "annotations": {"readOnlyHint": False}, "response": {"type": "string"}}
    tool = BOIL | {"function": BOIL["function"] | labels}
    got = chat_echo(gateway, messages=said("!echo"), tools=[tool], tool_choice=tool)
    assert (got["tools"], got["tool_choice"]) == ([BOIL], BOIL)


def test_a_responses_tools_have_the_fields_that_openais_spec_requires(gateway):
    tools = [{"type": "function", "name": "boil"}, {"type": "function", "name": "pour", "strict": True}]
    assert create(gateway, input="a", tools=tools)["tools"] == [
        {"type": "function", "name": "boil", "parameters": None, "strict": False},
        {"type": "function", "name": "pour", "parameters": None, "strict": True},
    ]


def test_only_a_chats_allowed_tools_reach_the_engine(gateway):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [POUR]}}
    got = chat_echo(gateway, messages=said("!echo"), tools=[BOIL, POUR], tool_choice=choice)
    assert (got["tools"], got["tool_choice"]) == ([POUR], "required")


def test_a_response_with_allowed_tools_still_shows_all_that_it_was_given(gateway):
    tools = [
        {"type": "function", "name": name, "parameters": None, "strict": False} for name in ("boil", "pour")
    ]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "pour"}]}
    response = create(gateway, input="!echo", tools=tools, tool_choice=choice)
    assert [tool["function"]["name"] for tool in echoed(response)["tools"]] == ["pour"]
    stored = gateway.http.get(f"{RESPONSES}/{response['id']}").json()
    assert (stored["tools"], stored["tool_choice"]) == (tools, choice)


@pytest.mark.parametrize(
    "allowed", [None, {"mode": "auto", "tools": [POUR]}, {"mode": "none", "tools": [BOIL]}]
)
def test_allowed_tools_that_cannot_be_followed_are_refused(gateway, allowed):
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    reply = gateway.http.post(CHAT, json={"messages": said("a"), "tools": [BOIL], "tool_choice": choice})
    assert error_of(reply, 400)["param"] == "tool_choice"


def test_allowed_tools_that_are_too_deeply_nested_to_store_are_refused(gateway):
    tool = {"type": "function", "name": "boil", "output_schema": json.loads("[" * 300 + "]" * 300)}
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [tool]}
    reply = gateway.http.post(RESPONSES, json={"input": "a", "tools": [tool], "tool_choice": choice})
    assert error_of(reply, 413)["code"] == "request_too_large"


def test_a_conversation_that_may_be_cut_is_answered_whole(gateway):
    response = create(gateway, input=[*said("Tea?"), *said("!echo")], truncation="auto")
    assert echoed(response)["messages"] == [*said("Tea?"), *said("!echo")]


@pytest.mark.parametrize(("context", "kept"), [("current_turn", ["New."]), ("all_turns", ["Old.", "New."])])
def test_the_context_says_which_turns_keep_their_reasoning(gateway, context, kept):
    def turn(thought):
        return create(gateway, input=script({"reasoning": thought}, {"tool_calls": [[0, "a", "boil", "{}"]]}))

    output = {"type": "function_call_output", "call_id": "a", "output": "!echo"}
    items = [output, *said("Again."), *turn("New.")["output"], output]
    options = {"previous_response_id": turn("Old.")["id"], "reasoning": {"context": context}}
    messages = echoed(create(gateway, input=items, **options))["messages"]
    assert [each["reasoning_content"] for each in messages if "reasoning_content" in each] == kept


def test_no_event_stream_holds_what_a_reader_of_lines_would_break_at(gateway):
    asked = script({"reasoning": BREAKS}, BREAKS)
    submitted = gateway.http.post("/v1/requests", json={"kind": "generate", "body": {"prompt": asked}})
    for method, path, body in [
        ("POST", CHAT, {"messages": said(asked), "stream": True}),
        ("POST", "/v1/completions", {"prompt": asked, "stream": True}),
        ("POST", RESPONSES, {"input": asked, "instructions": BREAKS, "stream": True}),
        ("GET", f"{submitted.headers['location']}/events", None),
    ]:
        with gateway.http.stream(method, path, json=body) as reply:
            data = [each.removeprefix("data: ") for each in reply.iter_lines() if each.startswith("data: {")]
        assert json.dumps(BREAKS) in json.dumps([*map(json.loads, data)])


def test_a_batchs_output_has_one_line_a_row_for_any_reader_of_lines(gateway):
    batch = batch_of_one(gateway, {"messages": said(script(BREAKS))})
    (row,) = map(json.loads, gateway.openai.files.content(batch.output_file_id).text.splitlines())
    assert row["response"]["body"]["choices"][0]["message"]["content"] == BREAKS
