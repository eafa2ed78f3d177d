"""Constraints and tools through a backend: passed on, checked at the end, and kept through a break."""

import threading
from contextlib import closing

import pytest
from pydantic import BaseModel

import busload
from busload.batching.retry import RetryBudget
from busload.kinds.generate import ToolCall
from busload.kinds.generate.answers import join_tool_calls
from busload.workers.engines.protocol import EngineOptions, SavedProgress
from busload.workers.engines.remote.generate import RemoteGenerator
from tests.support.fake_backend import FakeBackend, calling, cut, finish, hold, stream, thought, word
from tests.support.fake_vllm import FakeVllm
from tests.support.remote_answers import generate

CHAT = [{"role": "user", "content": "good morning"}]
SCHEMA = {"type": "object", "properties": {"litres": {"type": "integer"}}, "required": ["litres"]}
BOIL = {"type": "function", "function": {"name": "boil", "parameters": SCHEMA}}
REST = {"type": "function", "function": {"name": "rest"}}
TOOLS = {"tools": [BOIL, REST]}
JSON = {"structured_outputs": {"json": SCHEMA}}


class Kettle(BaseModel):
    litres: int


def load(backend):
    options = EngineOptions("their-model", backend_url=backend.url)
    return closing(RemoteGenerator(options, RetryBudget(attempts=3, first_delay=0.001, burst=1000)))


@pytest.fixture(scope="module")
def backend():
    with FakeBackend() as fake:
        yield fake


@pytest.fixture(scope="module")
def answer(backend):
    with load(backend) as engine:
        backend.loaded()

        def ask(*replies, **fields):
            backend.script.clear()
            backend.script += replies
            return generate(engine, **{"messages": CHAT} | fields)

        yield ask


def says(*pieces, reason="stop"):
    return stream(*(word(each) if isinstance(each, str) else each for each in pieces), finish(reason))


def test_tools_and_the_templates_fields_reach_the_backend_as_they_were_given(answer, backend):
    call = {"id": "1", "type": "function", "function": {"name": "rest", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "done", "tool_call_id": "1"},
        {"role": "assistant", "content": "Now"},
    ]
    fields = TOOLS | {"messages": messages, "tool_choice": REST, "parallel_tool_calls": False}
    fields |= {"chat_template_kwargs": {"enable_thinking": False}, "continue_final_message": True}
    assert answer(says(calling("{}", "rest")), **fields).finish_reason == "tool_calls"
    assert (fields | {"add_generation_prompt": False}).items() <= backend.bodies[-1].items()


def test_a_schema_goes_as_response_format_and_any_other_constraint_as_it_came(answer, backend):
    answer(says("{}"), **JSON)
    named = {"name": "answer", "schema": SCHEMA}
    assert backend.bodies[-1]["response_format"] == {"type": "json_schema", "json_schema": named}
    answer(says("a"), structured_outputs={"choice": ["a"]})
    assert backend.bodies[-1]["structured_outputs"] == {"choice": ["a"]}


@pytest.mark.parametrize(
    ("outputs", "good", "bad"),
    [
        ({"json": SCHEMA}, '{\n "note": 1,  "litres":2\n}\n', '{"litres": "secret"}'),
        ({"json": SCHEMA}, '{"litres": 2}', 'The secret: {"litres": 2}'),
        ({"json": {"type": "number", "multipleOf": 0.1}}, "0.3", "0.35"),
        ({"json": {"type": "number"}}, "1e3", "NaN"),
        ({"json": {"pattern": r"^\p{Lu}"}}, '"É"', '"secret"'),
        ({"json": {"pattern": "^[[:alpha:]]$"}}, '"g"', r'"g\n"'),
        ({"json": {"format": "date-time"}}, '"2026-01-01t00:00:00.123456789Z"', '"secret"'),
        ({"json": {"items": [{"type": "null"}], "additionalItems": False}}, "[null]", "[null, 1]"),
        ({"choice": ["yes", "no"]}, "no", "no secret"),
        ({"regex": r"\d{3}"}, "123", "12"),
        ({"grammar": 'root ::= "a"+'}, "aa", "ab"),
    ],
)
def test_an_answer_fails_only_if_the_backend_ignored_its_constraint(answer, outputs, good, bad):
    kept, failed = (answer(says(text), structured_outputs=outputs) for text in (good, bad))
    assert (kept.text, kept.finish_reason, kept.error) == (good, "stop", None)
    assert (failed.finish_reason, failed.error.code) == (None, "constraint_ignored")
    assert "secret" not in failed.error.message


def test_an_answer_that_is_cut_by_its_limit_or_a_stop_string_ends_with_length(answer):
    assert answer(says('{"lit', reason="length"), **JSON).finish_reason == "length"
    stopped = answer(says('{"litres"', ": 2}"), **JSON, stop=":")
    assert (stopped.text, stopped.finish_reason) == ('{"litres"', "length")


@pytest.mark.parametrize(
    "pieces",
    [
        [
            calling("", "boil", id="a"),
            calling('{"litres"'),
            calling(": 2}"),
            calling("{}", "rest", id="b", index=1),
        ],
        [calling('{"litres"', "boil", id="a"), calling(": 2}", "boil", id="a"), calling("", "rest", id="b")],
        [calling('{"litres": 2}', "boil", id="a", index=None), calling("{}", "rest", id="b", index=None)],
    ],
    ids=["as OpenAI", "repeating itself", "without indexes"],
)
def test_tool_calls_come_in_one_form_however_the_backend_streams_them(answer, pieces):
    whole = answer(says("Right.", *pieces, reason="tool_calls"), **TOOLS, **JSON)
    assert (whole.text, whole.finish_reason) == ("Right.", "tool_calls")
    assert [delta.id for delta in whole.tool_calls if delta.id or delta.name] == ["a", "b"]
    assert join_tool_calls(whole.tool_calls) == [
        ToolCall("a", "boil", '{"litres": 2}'),
        ToolCall("b", "rest", "{}"),
    ]


@pytest.mark.parametrize(
    ("pieces", "fields", "param"),
    [
        (["No."], {"tool_choice": "required"}, "tool_choice"),
        ([calling("{}", "rest")], {"tool_choice": "none"}, "tool_choice"),
        ([calling("{}", "fry")], {}, "tool_choice"),
        ([calling("{}", "boil")], {}, "tools"),
        ([calling("{", "rest")], {}, "tools"),
        (
            [calling("{}", "rest", index=n) for n in (0, 1)],
            {"parallel_tool_calls": False},
            "parallel_tool_calls",
        ),
    ],
)
def test_calls_that_were_not_asked_for_fail_the_answer(answer, pieces, fields, param):
    error = answer(says(*pieces), **TOOLS, **fields).error
    assert (error.code, error.param) == ("constraint_ignored", param)


def test_a_call_to_a_tool_that_is_not_strict_is_held_to_what_can_be_checked(answer):
    tags = {"type": "array", "uniqueItems": True, "items": {"pattern": r"^\<"}, "enumDescriptions": []}
    tools = [{"type": "function", "function": {"name": "tag", "parameters": {"properties": {"a": tags}}}}]
    good, bad = (answer(says(calling(f'{{"a": ["{each}"]}}', "tag")), tools=tools) for each in "<>")
    assert (good.finish_reason, bad.error.code) == ("tool_calls", "constraint_ignored")


def spelled(call_id):
    return [
        thought("Hm"),
        thought("m."),
        word("Ri"),
        word("ght."),
        calling("", "boil", id=call_id),
        calling('{"litres"'),
        calling(": 2}"),
    ]


@pytest.mark.parametrize("sent", range(1, 8))
def test_after_a_break_at_any_point_nothing_is_lost_or_repeated(answer, sent):
    again = says(thought("Hmm."), "R", "ight.", calling('{"lit', "boil", id="new"), calling('res": 2}'))
    whole = answer(stream(*spelled("old")[:sent], then=cut), again, **TOOLS)
    assert (whole.reasoning, whole.text, whole.finish_reason) == ("Hmm.", "Right.", "tool_calls")
    assert join_tool_calls(whole.tool_calls) == [
        ToolCall("old" if sent > 4 else "new", "boil", '{"litres": 2}')
    ]


@pytest.mark.parametrize(
    "again",
    [['{"litres": 3}'], ['{"litres"'], [thought("Hm."), '{"litres": 2}'], [calling("{}", "rest")]],
    ids=["other text", "less", "thinks first", "calls"],
)
def test_an_answer_that_is_not_repeated_fails_and_none_of_the_other_is_sent(answer, again):
    rest = answer(says(*again), **JSON, **TOOLS, progress=SavedProgress(text='{"litres": 2'))
    assert (rest.text, rest.reasoning, list(rest.tool_calls), rest.error.code) == (
        "",
        "",
        [],
        "stream_interrupted",
    )


def test_a_backend_that_takes_token_ids_is_still_asked_for_the_whole_answer():
    fields = {"messages": CHAT, "logprobs": 0, **JSON}
    with FakeVllm('{"', "litres", '":', " 2", "}") as vllm, load(vllm) as engine:
        vllm.loaded()
        whole = generate(engine, **fields)
        rest = generate(engine, **fields, progress=SavedProgress(whole.token_ids[:2], '{"litres'))
    assert "resumes streams" in engine.info.description and vllm.bodies[0] == vllm.bodies[1]
    assert (rest.text, rest.token_ids, rest.logprobs) == ('": 2}', whole.token_ids[2:], whole.logprobs[2:])
    assert (rest.finish_reason, rest.completion_tokens) == ("stop", whole.completion_tokens)


def test_vllm_is_told_that_every_tool_is_strict():
    with FakeVllm("No.") as vllm, load(vllm) as engine:
        generate(engine, messages=CHAT, **TOOLS)
    assert [tool["function"]["strict"] for tool in vllm.bodies[-1]["tools"]] == [True, True]


@pytest.fixture(scope="module")
def served(shared_stack):
    with FakeBackend() as backend, busload.Client(shared_stack.url) as client:
        shared_stack.worker(generate="their-model", backend_url=backend.url, backend_concurrency=1)
        backend.loaded()
        yield client, backend.script


def test_each_whole_answer_is_parsed_and_a_cut_one_never_is(served):
    client, script = served
    script += [says('{"litres": 1}'), says('{"litres": 2}'), says('{"litres": 3}', reason="length")]
    handle = client.generate(messages=CHAT, response_format=Kettle, n=3)
    result = next(client.as_completed([handle], 60)).result()
    assert [result.parsed, result.items[1].parsed] == [Kettle(litres=1), Kettle(litres=2)]
    with pytest.raises(busload.ItemError) as refusal:
        _ = result.items[2].parsed
    assert refusal.value.code == "answer_cut"
    assert client.handle(handle.id).result(60).parsed == {"litres": 1}
    assert client.handle(handle.id, response_format=Kettle).result(60).parsed == Kettle(litres=1)


async def test_the_asyncio_client_takes_a_model_or_a_bare_schema(served, shared_stack):
    served[1].extend([says('{"litres": 1}')] * 2)
    async with busload.AsyncClient(shared_stack.url) as client:
        handles = [await client.generate("a", response_format=wanted) for wanted in (Kettle, SCHEMA)]
        assert [(await handle.result(60)).parsed for handle in handles] == [
            Kettle(litres=1),
            {"litres": 1},
        ]


def test_a_tool_call_is_streamed_stored_and_sent_back_as_history(served):
    client, script = served
    script += [says(*spelled("a"))]
    handle = client.generate(messages=CHAT, tools=(BOIL,))
    result, calls = handle.result(60), [ToolCall("a", "boil", '{"litres": 2}')]
    assert (result.tool_calls, result.finish_reason, result.parsed) == (calls, "tool_calls", None)
    assert join_tool_calls(call for chunk in handle.stream(timeout=60) for call in chunk.tool_calls) == calls
    history = [*CHAT, result.message, {"role": "tool", "tool_call_id": "a", "content": "boiled"}]
    assert client.generate(messages=history, tools=[BOIL]).result(60).text == "boiled "


def test_a_client_that_cannot_check_leaves_that_to_the_worker(served, monkeypatch):
    monkeypatch.setattr("busload.kinds.generate.checker._mine", threading.local())
    monkeypatch.setattr("sys.executable", "/usr/bin/uwsgi")
    handle = served[0].generate("a", structured_outputs={"regex": "(embedded"})
    with pytest.raises(busload.RequestFailed, match="unclosed group"):
        handle.result(60)


@pytest.mark.slow
def test_a_tool_call_goes_on_through_a_killed_worker(stack, client):
    with FakeBackend() as backend:
        settings = {"generate": "their-model", "backend_url": backend.url, "lease": 5}
        worker = stack.worker(**settings)
        backend.loaded()
        backend.script += [stream(*spelled("old")[:-1], then=hold), says(*spelled("new"))]
        handle = client.generate(messages=CHAT, tools=[BOIL])
        next(chunk for chunk in handle.stream(timeout=60) if chunk.tool_calls)
        worker.kill()
        stack.worker(**settings)
        assert handle.result(120).tool_calls == [ToolCall("old", "boil", '{"litres": 2}')]
