"""Tools that are not strict, with schemas of which only a part can be enforced."""

import json

import pytest

from tests.support.chats import Forbidden, tool

TAGS = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "enumDescriptions": ["Odd."]}
TOOLS = [tool("label", ["tags"], tags=TAGS)]
CALLS = {
    "qwen": '<tool_call>\n{"name": "label", "arguments": {"tags": %s}}\n</tool_call>',
    "xml": "<tool_call>\n<function=label>\n<parameter=tags>\n%s\n</parameter>\n</function>\n</tool_call>",
    "plain": '<tool_call>{"name": "label", "arguments": {"tags": %s}}</tool_call>',
}


@pytest.mark.parametrize("family", CALLS)
def test_a_call_is_held_to_what_can_be_enforced(model, family):
    said = model(family).says(CALLS[family] % "[1, 2]", tools=TOOLS, tool_choice="required")
    assert said.parts[2] == [("label", '{"tags": [1, 2]}')]
    with pytest.raises(Forbidden):
        model(family).says(CALLS[family] % '["a"]', tools=TOOLS, tool_choice="required")


def test_the_model_is_shown_the_whole_schema(model):
    assert json.dumps(TAGS) in model("plain").prompt_text(tools=TOOLS)
