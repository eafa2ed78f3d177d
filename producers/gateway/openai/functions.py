"""`functions` and `function_call`: OpenAI's older spelling of tools, with one call to an answer. No I/O."""

from typing import Any

from busload.errors import InvalidRequest
from busload.wire.results import Json


def as_tools(fields: Json) -> Json:
    """A chat's fields in today's spelling. Whatever is malformed is left for `GenerateBody` to refuse."""
    fields = dict(fields)
    if isinstance(fields.get("messages"), list):
        fields["messages"] = _with_call_ids(fields["messages"])
    if (functions := fields.get("functions")) and isinstance(functions, list):
        if fields.get("tools"):
            raise InvalidRequest("give either tools or functions", param="functions")
        del fields["functions"]
        choice = fields.pop("function_call", None)
        fields["tools"] = [*map(_as_tool, functions)]
        fields["tool_choice"] = _as_tool(choice) if isinstance(choice, dict) else choice
        fields["parallel_tool_calls"] = False
    return fields


def _as_tool(function: Any) -> Json:
    return {"type": "function", "function": function}


def _with_call_ids(messages: list[Any]) -> list[Any]:
    """A function's message answers the last call before it."""
    respelled, call_id = [], "call"
    for place, message in enumerate(messages):
        match message:
            case {"function_call": dict(function), **rest} if function and not rest.get("tool_calls"):
                call_id = f"call_{place}"
                respelled.append(rest | {"tool_calls": [{"id": call_id, **_as_tool(function)}]})
            case {"role": "function", **rest}:
                content = rest.get("content") or ""
                respelled.append(rest | {"role": "tool", "tool_call_id": call_id, "content": content})
            case _:
                respelled.append(message)
    return respelled


def as_function_call(choice: Json) -> Json:
    """A reply's choice, or a chunk's, in the older spelling."""
    said = choice.get("message") or choice["delta"]
    calls = said.pop("tool_calls", None)
    if calls and not calls[0].get("index"):  # a remote backend may make more calls than it was allowed
        said["function_call"] = calls[0]["function"]
    if choice.get("finish_reason") == "tool_calls":
        choice["finish_reason"] = "function_call"
    return choice
