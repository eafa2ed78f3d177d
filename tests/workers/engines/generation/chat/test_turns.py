"""Every message reaches the prompt, whichever turns a template takes."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from busload.errors import InvalidRequest
from tests.support.chats import CLOCK, Family

TURN = "[{{ m.role }}:{{ m.content }}]"
DROPS_LATER_SYSTEMS = Family(
    "{% for m in messages %}{% if loop.first or m.role != 'system' %}" + TURN + "{% endif %}{% endfor %}"
)
ALTERNATES = Family(
    "{% set start = (messages[0].role == 'system') | int %}{% for m in messages %}"
    "{% if loop.index0 >= start and m.role != ['user', 'assistant'][(loop.index0 - start) % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}" + TURN + "{% endfor %}"
)
IGNORES_SYSTEM = Family("{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}")
# It shows only a turn's first call, and no text beside that.
ONE_CALL = Family(
    "{{ tools | tojson if tools }}{% for m in messages %}{% if m.tool_calls %}"
    '{% set c = m.tool_calls[0].function %}[assistant:{"name": "{{ c.name }}", "arguments": '
    "{{ c.arguments | tojson }}}]{% else %}" + TURN + "{% endif %}{% endfor %}"
)
READS_PARTS = Family("{% for m in messages %}[{% for p in m.content %}{{ p.text }}{% endfor %}]{% endfor %}")


def chat(*roles):
    """Each message says its own number, and so does each call."""
    messages = []
    for number, role in enumerate(roles):
        message = {"role": role, "content": f"#{number}."}
        if role == "calls":
            functions = [{"name": "clock", "arguments": f'{{"at": "#{number}{each}."}}'} for each in "ab"]
            calls = [{"id": "c", "type": "function", "function": function} for function in functions]
            message |= {"role": "assistant", "tool_calls": calls}
        messages.append(message | {"tool_call_id": "c"} if role == "tool" else message)
    return messages


@pytest.mark.parametrize(
    ("family", "roles", "prompt"),
    [
        (DROPS_LATER_SYSTEMS, "system developer user", "[system:#0.\n\n#1.][user:#2.]"),
        (DROPS_LATER_SYSTEMS, "user developer user", "[system:#1.][user:#0.][user:#2.]"),
        (ALTERNATES, "system developer user", "[system:#0.\n\n#1.][user:#2.]"),
        (ALTERNATES, "user user assistant assistant", "[user:#0.\n\n#1.][assistant:#2.\n\n#3.]"),
        (ALTERNATES, "system assistant user", "[system:#0.][user:][assistant:#1.][user:#2.]"),
        (IGNORES_SYSTEM, "system user assistant system", "[user:#0.\n\n#1.][assistant:#2.][user:#3.]"),
        (READS_PARTS, "system user", "[#0.][#1.]"),
    ],
)
def test_messages_are_merged_where_the_template_takes_one(model, family, roles, prompt):
    assert model(family).prompt_text(chat(*roles.split())) == prompt


def test_a_chat_that_the_template_takes_is_left_as_it_is(model):
    messages = chat("system", "system", "assistant", "user", "user", "system")
    stock = model("qwen").tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert model("qwen").prompt_text(messages) == stock


def test_a_message_that_repeats_another_is_kept_too(model):
    messages = [{"role": role, "content": "Yes"} for role in ("user", "system")]
    assert model(DROPS_LATER_SYSTEMS).prompt_text(messages) == "[system:Yes][user:Yes]"


def test_a_models_own_format_of_calls_stays_while_it_shows_them_all(model):
    *messages, call = chat("user", "calls")
    call |= {"content": "", "tool_calls": call["tool_calls"][:1]}
    prompt = model(ONE_CALL).prompt_text([*messages, call], tools=[CLOCK])
    assert prompt.endswith('[user:#0.][assistant:{"name": "clock", "arguments": {"at": "#1a."}}]')


@pytest.mark.parametrize("family", [DROPS_LATER_SYSTEMS, ALTERNATES, IGNORES_SYSTEM, ONE_CALL, "plain"])
@settings(max_examples=25, deadline=None)
@given(
    st.lists(
        st.sampled_from(["system", "developer", "user", "assistant", "calls", "tool"]), min_size=1, max_size=7
    )
)
def test_any_chat_is_shown_whole(model, family, roles):
    messages = chat(*roles)
    shown, said = (
        sorted(re.findall(r"#\w+\.", text)) for text in (model(family).prompt_text(messages), str(messages))
    )
    assert shown == said


def test_a_template_that_cannot_show_a_message_refuses_the_chat(model):
    with pytest.raises(InvalidRequest, match="would leave out"):
        model(Family("{{ messages[-1].content }}")).prompt(chat("user", "assistant", "user"))
