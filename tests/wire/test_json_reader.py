import json
import tracemalloc

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from busload.errors import InvalidRequest, RequestTooLarge
from busload.kinds.generate import GenerateBody
from busload.kinds.task import TaskBody
from busload.producers.submission import Submission
from busload.wire.json_reader import count_nodes, read_json
from busload.wire.limits import MAX_JSON_NODES
from busload.wire.messages import decode_message, encode_message
from busload.wire.text import mend_all

texts = st.lists(st.sampled_from([*'\\"[{:ué', "\ud83d", "\ude00", "ud83d", "ude00"])).map("".join)
values = st.recursive(
    st.none() | st.integers(0, 9) | texts,
    lambda inner: st.lists(inner) | st.dictionaries(texts, inner),
    max_leaves=5,
)


def nodes_in(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(nodes_in, value.values()))
    return 1 + sum(map(nodes_in, value)) if isinstance(value, list) else int(isinstance(value, str))


def peak_of_refusal(error, work, *arguments):
    tracemalloc.start()
    try:
        with pytest.raises(error):
            work(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@given(values)
def test_nodes_are_counted_whatever_the_strings_hold(value):
    assert count_nodes(json.dumps(value).encode()) == nodes_in(value)


@given(values, st.booleans(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
@example(["\\ud83d\ude00", "\ud83d\\ude00", "\ud83d\ud83d\ude00\ude00"], True, "utf-8")
def test_mending_the_json_equals_mending_its_values(value, escaped, encoding):
    raw = json.dumps(value, ensure_ascii=escaped).encode(encoding, "surrogatepass")
    assert read_json(raw) == mend_all(value)


@pytest.mark.parametrize("member", [b"[]", b'"ab"', b'{"a":1}'])
def test_a_million_nodes_are_refused_without_being_built(member):
    raw = b'[%b"\\ud800"]' % ((member + b",") * 10**6)
    assert peak_of_refusal(RequestTooLarge, read_json, raw) < 4 * len(raw)


def test_numbers_and_the_brackets_in_a_text_do_not_count():
    value = ['[{"' * MAX_JSON_NODES, *[0] * 2 * MAX_JSON_NODES]
    assert read_json(json.dumps(value).encode()) == value


UNKNOWN = {f"k{n}": 1 for n in range(20_000)}


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "user", "content": "a"} | UNKNOWN]},
        {"messages": [{"role": "assistant", "tool_calls": [{}] * len(UNKNOWN)}]},
        {"logit_bias": UNKNOWN},
        {"response_format": {"type": "json_object"} | UNKNOWN},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {}} | UNKNOWN}},
        {"structured_outputs": UNKNOWN},
        {"structured_outputs": {"choice": [1] * len(UNKNOWN)}},
    ],
)
def test_many_faults_cost_no_complaint_each(fields):
    assert peak_of_refusal(InvalidRequest, GenerateBody.parse, fields) < len(UNKNOWN) * 100


def test_the_client_and_the_worker_draw_the_line_at_the_same_place():
    most = [""] * (MAX_JSON_NODES - 3)
    kwargs = Submission(TaskBody(input=most)).kwargs
    assert (
        decode_message(encode_message("id", "d", "task", "queue", 0, kwargs, {})).body(TaskBody).input == most
    )
    with pytest.raises(RequestTooLarge):
        Submission(TaskBody(input=[*most, ""]))
    with pytest.raises(RequestTooLarge):
        one_more = kwargs.replace(b'""', b'[""]', 1)
        decode_message(encode_message("id", "d", "task", "queue", 0, one_more, {})).body(TaskBody)
