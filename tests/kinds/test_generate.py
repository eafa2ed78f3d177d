"""What a generation's body takes, and the bound on its result. Every way in parses the same body."""

import orjson
import pytest

from busload.errors import InvalidRequest, RequestTooLarge
from busload.kinds.embed import EmbedBody
from busload.kinds.generate import GenerateBody, ToolCall, ToolCallDelta
from busload.producers.submission import Submission
from busload.store.catalog import edits
from busload.store.catalog.entries import Catalog
from busload.wire.limits import MAX_RESULT_BYTES
from busload.wire.models import ModelInfo
from busload.wire.tenants import Tenant
from busload.workers.engines.protocol import Delta
from busload.workers.runtime import streams
from busload.workers.runtime.request import Request

CHAT = {"messages": [{"role": "user", "content": "a"}]}


def admission(body, model):
    catalog = edits.register(Catalog(), model.model_copy(update={"kind": body.kind}))
    return Submission(body).admission(catalog, Tenant(name="default"))


def model(**facts):
    limits = {"max_queued_items": 1, "max_queued_bytes": 1, "result_ttl": 1}
    return ModelInfo(kind="any", name="any", **{"fingerprint": "f", **limits, **facts})


def sent(fields):
    return Submission(GenerateBody.parse(fields)).kwargs


@pytest.mark.parametrize("idle", [{"stop": ""}, {"stop": [""]}])
def test_what_asks_for_nothing_never_reaches_a_worker(idle):
    assert sent(CHAT | idle) == sent(CHAT)


@pytest.mark.parametrize(
    "off", [{"min_p": 0}, {"top_k": 0}, {"repetition_penalty": 1}, {"presence_penalty": 0}], ids=str
)
def test_a_sampler_that_is_turned_off_reaches_the_worker_since_a_remote_model_may_default_to_it(off):
    assert orjson.loads(sent(CHAT | off)) == CHAT | off


def test_an_empty_stop_string_leaves_the_others():
    assert GenerateBody.parse(CHAT | {"stop": ["", "x"]}).stop == ["x"]


@pytest.mark.parametrize("blank", [{"content": None}, {}, {"content": None, "tool_calls": [], "audio": None}])
def test_an_assistants_turn_without_content_is_sent_as_empty(blank):
    assert sent({"messages": [{"role": "assistant", **blank}]}) == sent(
        {"messages": [{"role": "assistant", "content": ""}]}
    )


@pytest.mark.parametrize(
    ("message", "param"),
    [
        ({"role": "user", "content": None}, "content"),
        ({"role": "assistant", "tool_calls": [{}]}, "tool_calls[0].id"),
    ],
)
def test_a_turn_that_would_lose_its_meaning_is_still_refused(message, param):
    with pytest.raises(InvalidRequest) as refusal:
        GenerateBody.parse({"messages": [message]})
    assert refusal.value.param == f"messages[0].{param}"


@pytest.mark.parametrize(
    ("body", "facts"),
    [
        (EmbedBody.parse({"input": ["a"] * 2048}), {"dimensions": 4096}),
        (GenerateBody.parse(CHAT), {"max_tokens": 10**7}),
        (GenerateBody.parse(CHAT), {}),
        (GenerateBody.parse(CHAT | {"n": 64, "max_tokens": 32768}), {"max_tokens": 2**17}),
        (GenerateBody.parse(CHAT | {"max_tokens": 2**31}), {"max_tokens": 2**17}),
        (GenerateBody.parse(CHAT | {"max_tokens": 2**31}), {"fingerprint": None}),
    ],
)
def test_large_but_real_requests_are_admitted(body, facts):
    assert admission(body, model(**facts)).items == body.item_count


@pytest.mark.parametrize(
    ("body", "facts"),
    [
        (EmbedBody.parse({"input": ["a"] * 2048}), {"dimensions": 8192}),
        (GenerateBody.parse(CHAT | {"n": 128, "logprobs": 20}), {"max_tokens": 8192}),
        (GenerateBody.parse(CHAT | {"max_tokens": 2**31}), {}),
    ],
)
def test_a_result_past_the_limit_is_refused_at_the_door(body, facts):
    with pytest.raises(RequestTooLarge, match="the limit is 128"):
        admission(body, model(**facts))


def test_answers_without_max_tokens_share_the_limit_only_if_the_context_would_pass_it():
    long = model(max_tokens=2**20)
    assert GenerateBody.parse(CHAT).bounded(long).max_tokens is None
    many = GenerateBody.parse(CHAT | {"n": 8, "logprobs": 5}).bounded(long)
    assert 0.99 * MAX_RESULT_BYTES < many.expected_result_bytes(long) <= MAX_RESULT_BYTES


@pytest.mark.parametrize(
    "part", [{"text": "x" * 2**20}, {"tool_calls": [ToolCallDelta(0, arguments="x" * 2**20)]}]
)
def test_an_answer_that_nothing_else_ends_fails_at_the_limit(part):
    request = Request(None, None, body=GenerateBody.parse(CHAT), values=[None], unanswered=1)
    delta = Delta(0, **part)
    for _ in range(255):
        streams.record(request, 0, delta)
        request.stream.unsent.clear()
    assert not request.done
    streams.record(request, 0, delta)
    assert request.error.code == "result_too_large"


BOIL = {"type": "function", "function": {"name": "boil"}}
CALL = {"id": "1", "type": "function", "function": {"name": "boil", "arguments": "{}"}}
ASKED = {"role": "assistant", "content": None, "tool_calls": [CALL]}


@pytest.mark.parametrize(
    "idle",
    [
        {"response_format": {"type": "text"}, "logit_bias": {}, "chat_template_kwargs": {}},
        {"tools": [], "tool_choice": "none", "parallel_tool_calls": False},
        {"tool_choice": "auto", "parallel_tool_calls": True, "continue_final_message": False},
    ],
)
def test_fields_that_ask_for_nothing_are_not_sent(idle):
    submission = Submission(GenerateBody.parse(CHAT | idle))
    assert submission.kwargs == sent(CHAT)


@pytest.mark.parametrize(
    "fields",
    [
        {"min_p": 0.1},
        {"logit_bias": {5: 1, "6": -100}},
        {"response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}},
        {"structured_outputs": {"json": {"const": None}, "regex": None}},
        {"tools": [BOIL], "tool_choice": BOIL},
        {"tools": [BOIL], "tool_choice": "none"},
        {"tools": [BOIL], "parallel_tool_calls": False},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"messages": [{"role": "assistant"}], "continue_final_message": True},
        {"messages": [ASKED]},
        {"messages": [{"role": "tool", "tool_call_id": "1", "content": "hot"}]},
    ],
)
def test_a_field_reaches_the_worker_whole(fields):
    body = GenerateBody.parse(CHAT | fields)
    submission = Submission(body)
    assert GenerateBody.parse(orjson.loads(submission.kwargs)) == body


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (
            {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
            "structured_outputs",
        ),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"structured_outputs": {"whitespace_pattern": " *"}}, "structured_outputs.whitespace_pattern"),
        ({"structured_outputs": {"json": {"const": object()}}}, "structured_outputs.json"),
        ({"tools": [BOIL, BOIL]}, "tools"),
        ({"tools": [BOIL], "messages": None, "prompt": "a"}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [BOIL], "tool_choice": {"type": "function", "function": {"name": "fry"}}}, "tool_choice"),
        ({"tools": [BOIL], "tool_choice": "any"}, "tool_choice"),
        ({"tools": [BOIL], "tool_choice": {"type": "function"}}, "tool_choice"),
        ({"logit_bias": {"five": 1}}, "logit_bias"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"messages": [{"role": "tool", "content": "hot"}]}, "messages[0]"),
    ],
)
def test_new_fields_that_make_no_sense_are_refused_by_name(fields, param):
    with pytest.raises(InvalidRequest) as refusal:
        GenerateBody.parse(CHAT | fields)
    assert refusal.value.param == param


def test_a_schema_in_another_order_makes_another_request():
    schemas = [{"properties": dict.fromkeys(names, True)} for names in ("ab", "ba")]
    bodies = [GenerateBody.parse(CHAT | {"structured_outputs": {"json": schema}}) for schema in schemas]
    assert len({Submission(body).digest for body in bodies}) == 2


def test_the_next_worker_learns_of_the_tool_calls_that_were_sent():
    first, second = (
        Request(None, None, body=GenerateBody.parse(CHAT), values=[None], unanswered=1) for _ in "12"
    )
    pieces = ToolCallDelta(0, "a", "boil", "{"), ToolCallDelta(0, arguments="}"), ToolCallDelta(1, "b", "fry")
    for piece in pieces:
        streams.record(first, 0, Delta(0, tool_calls=[piece]))
    streams.replay(second, first.stream.unsent)
    assert streams.progress(second, 0).tool_calls == [ToolCall("a", "boil", "{}"), ToolCall("b", "fry", "")]
