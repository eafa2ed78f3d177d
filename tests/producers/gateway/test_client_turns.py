"""Three turns with a tool, as agent frameworks hold them at their defaults.

The shapes are those of Vercel's AI SDK 6.0 (its OpenAI provider 3.0, and openai-compatible 2.0) and of
LiteLLM 1.115. OpenAI's Agents SDK runs for real.
"""

import json

import openai
import pytest

from tests.producers.gateway.test_responses import create, echoed, said
from tests.support.cheap import script
from tests.support.gateway import KEY

TURNS = range(3)
DONE = script("Tea is ready.")
BOIL = {
    "name": "boil",
    "description": "Boil water.",
    "parameters": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {"litres": {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}},
        "required": ["litres"],
        "additionalProperties": False,
    },
}


def asking(turn):
    call = [0, f"call_{turn}", "boil", '{"litres": 1}']
    return script({"reasoning": f"Thought {turn}."}, "One moment.", {"tool_calls": [call]})


def conversation():
    """What the engine should be given after the three turns."""
    messages = []
    for turn in TURNS:
        function = {"name": "boil", "arguments": '{"litres": 1}'}
        calling = {"tool_calls": [{"id": f"call_{turn}", "type": "function", "function": function}]}
        thought = {"reasoning_content": f"Thought {turn}."}
        messages += [
            *said(asking(turn)),
            {"role": "assistant", "content": "One moment.", **thought, **calling},
            {"role": "tool", "content": DONE, "tool_call_id": f"call_{turn}"},
            {"role": "assistant", "content": "Tea is ready."},
        ]
    return [*messages, *said("!echo")]


def bare_call(item):
    return {name: item[name] for name in ("type", "call_id", "name", "arguments")}


def as_vercel_sends(item):
    return (
        bare_call(item) if item["type"] == "function_call" else {"type": "item_reference", "id": item["id"]}
    )


def as_litellms_chat_sends(item):
    if item["type"] == "reasoning":
        return {"type": "reasoning", "id": item["id"], "summary": []}
    if item["type"] == "message":
        parts = [{"type": "output_text", "text": item["content"][0]["text"]}]
        return {"type": "message", "role": "assistant", "content": parts}
    return bare_call(item)


def as_litellms_responses_sends(item):
    return item | dict.fromkeys(("phase", "async_", "caller", "namespace"))


@pytest.mark.parametrize("resend", [as_vercel_sends, as_litellms_chat_sends, as_litellms_responses_sends])
def test_the_engine_gets_the_whole_conversation_from_responses(gateway, resend):
    items = []

    def respond_to(item):
        items.append(item)
        response = create(gateway, input=items, tools=[{"type": "function", **BOIL}], tool_choice="auto")
        items.extend(map(resend, response["output"]))
        return response

    for turn in TURNS:
        respond_to({"role": "user", "content": [{"type": "input_text", "text": asking(turn)}]})
        respond_to({"type": "function_call_output", "call_id": f"call_{turn}", "output": DONE})
    assert echoed(respond_to(*said("!echo")))["messages"] == conversation()


def as_vercels_compatible_provider_sends(message):
    kept = {name: message[name] for name in ("role", "content", "tool_calls") if name in message}
    return kept | ({"reasoning_content": message["reasoning"]} if "reasoning" in message else {})


def as_litellm_sends(message):
    own = {name: message[name] for name in ("refusal", "reasoning") if name in message}
    return as_vercels_compatible_provider_sends(message) | {"provider_specific_fields": own}


@pytest.mark.parametrize("resend", [as_vercels_compatible_provider_sends, as_litellm_sends])
def test_the_engine_gets_the_whole_conversation_from_chats(gateway, resend):
    messages = []

    def answer(message):
        messages.append(message)
        body = {
            "messages": messages,
            "tools": [{"type": "function", "function": BOIL}],
            "tool_choice": "auto",
        }
        reply = gateway.http.post("/v1/chat/completions", json=body).raise_for_status()
        messages.append(resend(reply.json()["choices"][0]["message"]))
        return messages[-1]["content"]

    for turn in TURNS:
        answer(*said(asking(turn)))
        answer({"role": "tool", "tool_call_id": f"call_{turn}", "content": DONE})
    assert json.loads(answer(*said("!echo")))["messages"] == conversation()


@pytest.fixture(scope="module")
def agents(shared_stack, gateway):
    """OpenAI's SDK, whose default model is an alias of ours, so that it sends that model's settings."""
    import agents
    from agents.models import get_default_model

    agents.set_tracing_disabled(True)
    shared_stack.run("models", "alias", get_default_model(), "writer", check=True)
    return agents


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("use_responses", [True, False], ids=["responses", "chats"])
async def test_the_engine_gets_the_whole_conversation_from_an_agent(gateway, agents, use_responses, stream):
    @agents.function_tool
    def boil(litres: int) -> str:
        """Boil water."""
        return DONE

    agent, items = agents.Agent(name="cook", tools=[boil]), []
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=KEY, max_retries=0) as api:
        provider = agents.OpenAIProvider(openai_client=api, use_responses=use_responses)
        config = agents.RunConfig(model_provider=provider)
        for text in (*map(asking, TURNS), "!echo"):
            if stream:
                result = agents.Runner.run_streamed(agent, items + said(text), run_config=config)
                async for _ in result.stream_events():
                    pass
            else:
                result = await agents.Runner.run(agent, items + said(text), run_config=config)
            items = result.to_input_list()
    assert json.loads(result.final_output)["messages"] == conversation()
