"""Tools for a model that has no format of its own for them: a chat that any template can render."""

import json
from collections.abc import Sequence

from busload.kinds.generate.chat import ChatMessage, Function
from busload.wire.results import Json
from busload.workers.engines.generation.chat.syntax import CallSyntax

SYNTAX = CallSyntax(
    opening='<tool_call>{"name": "',
    middle='", "arguments": ',
    between='}</tool_call>\n<tool_call>{"name": "',
    closing="}</tool_call>",
)

_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, reply with <tool_call>, a JSON object with its name and arguments, and </tool_call>. \
If no tool helps, answer in plain text."""
_RESULT = "The tool {name} returned: {result}"

# On instructions alone, a small model never calls a tool; and after one call, it never stops calling.
_EXAMPLES = (
    ("user", "Turn on the kitchen lights."),
    ("assistant", SYNTAX.write([("lights", '{"room": "kitchen"}')])),
    ("user", _RESULT.format(name="lights", result="done")),
    ("assistant", "The kitchen lights are on."),
    ("user", "Thanks!"),
    ("assistant", "You are welcome."),
    ("user", "How much is 30 miles in km?"),
    ("assistant", SYNTAX.write([("convert", '{"miles": 30}')])),
    ("user", _RESULT.format(name="convert", result="48.3")),
    ("assistant", "30 miles is 48.3 km."),
    ("user", "Tell me a fun fact."),
    ("assistant", "Honey never spoils."),
    ("user", "What time is it in Lima?"),
    ("assistant", SYNTAX.write([("clock", '{"place": "Lima"}')])),
    ("user", _RESULT.format(name="clock", result="14:05")),
    ("assistant", "It is 14:05 in Lima."),
)


def turns(messages: Sequence[ChatMessage], functions: Sequence[Function]) -> list[Json]:
    """The chat in plain turns."""
    names = called_names(messages)
    said: list[Json] = []
    for message in messages:
        role, text = _plain(message, names)
        thought = message.model_dump(include={"reasoning_content"}, exclude_none=True)
        said.append({"role": role, "content": text} | thought)
    if functions:
        start = next((at for at, turn in enumerate(said) if turn["role"] != "system"), len(said))
        instructions = _INSTRUCTIONS.format(tools="\n".join(map(_describe, functions)))
        lesson = [("system", instructions), *_EXAMPLES]
        said[start:start] = [{"role": role, "content": text} for role, text in lesson]
    return said


def called_names(messages: Sequence[ChatMessage]) -> dict[str | None, str]:
    """The tool that each earlier call named, by the call's id."""
    return {call.id: call.function.name for message in messages for call in message.tool_calls or ()}


def _describe(function: Function) -> str:
    """A small model picks a tool better from a sketch of its call, so a schema is added if it says more."""
    schema = function.parameters or {}
    properties = schema.get("properties") or {}
    types = {key: each.get("type") if isinstance(each, dict) else None for key, each in properties.items()}
    sketch = ", ".join(f'"{key}": {name if isinstance(name, str) else "..."}' for key, name in types.items())
    parts = ["-", function.description, SYNTAX.write([(function.name, f"{{{sketch}}}")])]
    if not _is_plain(schema):
        parts.append(f"Schema: {json.dumps(schema, ensure_ascii=False)}")
    return " ".join(filter(None, parts))


def _is_plain(schema: Json) -> bool:
    """Whether it only lists required properties, and gives each one type."""
    properties = schema.get("properties") or {}
    return (
        schema.keys() <= {"type", "title", "description", "properties", "required", "additionalProperties"}
        and not schema.get("additionalProperties")
        and set(schema.get("required") or ()) == properties.keys()
        and all(
            isinstance(each, dict) and each.keys() <= {"type", "title"} and isinstance(each.get("type"), str)
            for each in properties.values()
        )
    )


def _plain(message: ChatMessage, names: dict[str | None, str]) -> tuple[str, str]:
    if message.role == "tool":
        name = names.get(message.tool_call_id) or message.name or "that you called"
        return "user", _RESULT.format(name=name, result=message.content)
    if message.tool_calls:
        calls = [(call.function.name, call.function.arguments or "{}") for call in message.tool_calls]
        return "assistant", f"{message.content}\n{SYNTAX.write(calls)}".lstrip()
    return "system" if message.role == "developer" else message.role, message.content
