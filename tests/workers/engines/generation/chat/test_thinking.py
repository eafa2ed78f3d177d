"""What a template is told of earlier thoughts, and of how hard to think."""

import pytest

from tests.support.chats import CLOCK, QUESTION, Family

TURNS = "{% for m in messages %}[{{ m.content.split('</think>')[-1] }}]{% endfor %}"
# It takes only some efforts, and writes an answer in a channel that follows the thought's.
CHANNELS = Family(
    "{% set effort = reasoning_effort or 'medium' %}"
    "{% if effort not in ('low', 'medium', 'high') %}{{ raise_exception('unknown effort') }}{% endif %}"
    "{{ effort }}{% for m in messages %}[{{ m.role }}{{ ' final' if m.role == 'assistant' }}:{{ m.content }}]"
    "{% endfor %}{{ '[assistant' if add_generation_prompt }}"
)
ALWAYS_THINKS = Family(TURNS + "{{ '<think>' if add_generation_prompt }}")
HAS_NO_SWITCH = Family(TURNS)
ONLY_OPENS = Family("{% for m in messages %}[{{ m.content }}]{% endfor %}<think>")
THINKS_IF_ASKED = Family(TURNS + "{{ '<think>' if thinking }}")


@pytest.mark.parametrize("family", ["qwen", "xml with no parser"])
def test_the_thought_before_a_call_reaches_the_template(model, family):
    call = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    messages = [
        *QUESTION,
        {"role": "assistant", "reasoning_content": "I need the time.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Noon"},
    ]
    assert "<think>\nI need the time.\n</think>\n\n<tool_call>" in model(family).prompt_text(
        messages, tools=[CLOCK]
    )


@pytest.mark.parametrize("field", ["thinking", "reasoning"])
def test_a_thought_reaches_a_template_that_has_another_name_for_it(model, field):
    family = Family(
        "{% for m in messages %}[{{ m.FIELD }}|{{ m.content }}]{% endfor %}".replace("FIELD", field)
    )
    messages = [*QUESTION, {"role": "assistant", "reasoning_content": "Be kind.", "content": "Hello"}]
    assert model(family).prompt_text(messages) == "[|Hi][Be kind.|Hello]"


def test_no_effort_is_the_templates_own_switch(model):
    off = model("qwen").prompt_text(chat_template_kwargs={"enable_thinking": False})
    assert model("qwen").prompt_text(reasoning_effort="none") == off != model("qwen").prompt_text()


@pytest.mark.parametrize(
    ("family", "effort", "prompt"),
    [
        (ALWAYS_THINKS, "none", "[Hi]<think></think>\n\n"),
        (ONLY_OPENS, "none", "[Hi]<think></think>\n\n"),
        (HAS_NO_SWITCH, "none", "[Hi]<think></think>\n\n"),
        (HAS_NO_SWITCH, "high", "[Hi]"),
        (THINKS_IF_ASKED, "none", "[Hi]"),
        (THINKS_IF_ASKED, "low", "[Hi]<think>"),
        (CHANNELS, "none", "low[user:Hi][assistant final:"),
        (CHANNELS, "low", "low[user:Hi][assistant"),
        (CHANNELS, "max", "high[user:Hi][assistant"),
        (CHANNELS, None, "medium[user:Hi][assistant"),
    ],
)
def test_an_effort_is_put_in_the_templates_words(model, family, effort, prompt):
    assert model(family).prompt_text(reasoning_effort=effort) == prompt


def test_with_no_effort_a_model_that_always_thinks_gives_only_text(model):
    assert model(ALWAYS_THINKS).says("Hello", reasoning_effort="none").parts == ("", "Hello", [], "stop")


@pytest.mark.parametrize("effort", ["none", "high"])
def test_an_effort_is_nothing_to_a_model_that_cannot_think(model, effort):
    assert model("plain").prompt_text(reasoning_effort=effort) == model("plain").prompt_text()


def test_the_callers_own_variables_come_before_an_effort(model):
    prompt = model("qwen").prompt_text(
        reasoning_effort="none", chat_template_kwargs={"enable_thinking": True}
    )
    assert prompt == model("qwen").prompt_text()
