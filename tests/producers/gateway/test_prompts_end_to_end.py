"""What a call says reaches a real engine's prompt, from a chat and from a response alike."""

import pytest
import transformers

from tests.producers.gateway.test_responses import create, said
from tests.support.chats import save_chat_model
from tests.support.gateway import start_gateway

pytestmark = pytest.mark.slow

THOUGHT = "Tea needs water."
CALL = {"name": "boil", "arguments": "{}"}


@pytest.fixture(scope="module")
def gateway(shared_stack, tmp_path_factory):
    """Its template is like Qwen3's, but shows a system message only if that comes first, like gpt-oss's."""
    folder = save_chat_model(tmp_path_factory.mktemp("thinker"), "qwen")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    loop = "{% for m in messages %}"
    assert loop in tokenizer.chat_template
    first_only = "{% for m in messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list %}"
    tokenizer.chat_template = tokenizer.chat_template.replace(loop, first_only)
    tokenizer.save_pretrained(folder)
    worker = shared_stack.worker(generate=folder, device="cpu", dtype="float32", threads=1, wait=False)
    gateway = start_gateway(shared_stack)
    shared_stack.ready(worker)
    return gateway


def chats_prompt_tokens(gateway, messages, **fields):
    reply = gateway.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1, **fields})
    return reply.raise_for_status().json()["usage"]["prompt_tokens"]


def responses_prompt_tokens(gateway, items, **fields):
    return create(gateway, input=items, max_output_tokens=1, **fields)["usage"]["input_tokens"]


def test_instructions_and_a_developers_item_both_reach_the_prompt(gateway):
    items = [{"role": "developer", "content": "Use litres."}, *said("Tea?")]
    merged = [{"role": "system", "content": "Be brief.\n\nUse litres."}, *said("Tea?")]
    assert responses_prompt_tokens(gateway, items, instructions="Be brief.") == chats_prompt_tokens(
        gateway, merged
    )


def test_the_reasoning_behind_a_call_reaches_the_prompt(gateway):
    turn = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": CALL}]}
    output = {"role": "tool", "tool_call_id": "a", "content": "done"}
    items = [
        *said("Tea?"),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": THOUGHT}]},
        {"type": "function_call", "call_id": "a", **CALL},
        {"type": "function_call_output", "call_id": "a", "output": "done"},
    ]
    assert (
        responses_prompt_tokens(gateway, items)
        == chats_prompt_tokens(gateway, [*said("Tea?"), turn | {"reasoning_content": THOUGHT}, output])
        > chats_prompt_tokens(gateway, [*said("Tea?"), turn, output])
    )


def test_the_effort_none_closes_the_thought_as_the_templates_own_switch_does(gateway):
    assert (
        responses_prompt_tokens(gateway, "Tea?", reasoning={"effort": "none"})
        == chats_prompt_tokens(gateway, said("Tea?"), reasoning_effort="none")
        == chats_prompt_tokens(gateway, said("Tea?"), chat_template_kwargs={"enable_thinking": False})
        > chats_prompt_tokens(gateway, said("Tea?"))
    )
