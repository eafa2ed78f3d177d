"""From a response's input items to a chat's messages. No I/O."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from busload.errors import InvalidRequest
from busload.wire.bodies import Text
from busload.wire.limits import MAX_ITEMS
from busload.wire.results import Json

MAX_INPUT_ITEMS = 4 * MAX_ITEMS  # several can make one message

# The kinds of part that are text, and the field that holds it.
_TEXT_PARTS = {
    **dict.fromkeys(("input_text", "output_text", "reasoning_text", "summary_text", "text"), "text"),
    "refusal": "refusal",
}


class Unsupported(InvalidRequest):
    code = "unsupported_parameter"


def _as_text(content: Any) -> Any:
    return "\n".join(map(_part_text, content)) if isinstance(content, list | tuple) else content


def _part_text(part: Any) -> str:
    if not (isinstance(part, dict) and isinstance(kind := part.get("type"), str)):
        raise ValueError('each part must be like {"type": "input_text", "text": "..."}')
    if kind not in _TEXT_PARTS:
        raise Unsupported(f"only text is supported, not {kind[:40]!r}")
    if not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
        raise ValueError(f"a part of the type {kind} needs a string as its {_TEXT_PARTS[kind]}")
    return text


_Content = Annotated[Text, BeforeValidator(_as_text)]


class _Item(BaseModel):
    """Output items come back as input with ids, statuses and what an SDK added, so the rest is ignored."""

    model_config = ConfigDict(strict=True)


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _FunctionCall(_Item):
    call_id: Text
    name: Text
    arguments: Text


class _FunctionOutput(_Item):
    call_id: Text
    output: _Content


class _Reasoning(_Item):
    content: _Content | None = None
    summary: _Content | None = None  # all that some clients keep of it


ITEM_TYPES: dict[str, type[_Item]] = {
    "message": _Message,
    "function_call": _FunctionCall,
    "function_call_output": _FunctionOutput,
    "reasoning": _Reasoning,
}


def is_reference(item: Any) -> bool:
    """One may leave out its type, as a message may."""
    if not isinstance(item, dict):
        return False
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def _item(fields: Any) -> _Item:
    if is_reference(fields):  # the route has resolved its own
        raise Unsupported("a batch's line must hold whole items, not an item_reference")
    if not (isinstance(fields, dict) and isinstance(kind := fields.get("type") or "message", str)):
        raise ValueError('an item must be like {"role": "user", "content": "..."}')
    if kind not in ITEM_TYPES:
        raise Unsupported(f"{kind[:40]!r} is not supported; send whole items of {', '.join(ITEM_TYPES)}")
    if chats := [name for name in ("tool_calls", "reasoning_content") if fields.get(name)]:
        raise Unsupported(f"{chats[0]} belongs to a chat; here, calls and reasoning are items of their own")
    return ITEM_TYPES[kind].model_validate(fields)


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Items = Annotated[
    list[Annotated[_Item, PlainValidator(_item)]],
    Field(max_length=MAX_INPUT_ITEMS, fail_fast=True),
    BeforeValidator(_as_items),
]


def as_messages(items: list[_Item]) -> list[Json]:
    """An answer's reasoning, text and calls are items of their own here, and one message in a chat."""
    messages: list[Json] = []  # each with its texts in pieces
    for item in items:
        turn = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
        # It has yet to speak, or it has made calls, which nothing may part from their outputs.
        open_turn = turn if turn and ("tool_calls" in turn or not turn["content"]) else None
        match item:
            case _Reasoning() if thought := item.content or item.summary:
                if open_turn is None:
                    messages.append(open_turn := {"role": "assistant", "content": []})
                open_turn.setdefault("reasoning", []).append(thought)
            case _Message(role="assistant") if open_turn:
                open_turn["content"].append(item.content)
            case _Message():
                messages.append({"role": item.role, "content": [item.content]})
            case _FunctionCall():
                if turn is None:
                    messages.append(turn := {"role": "assistant", "content": []})
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                turn.setdefault("tool_calls", []).append(call)
            case _FunctionOutput():
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": [item.output]})
    return [
        message | {name: "".join(message.get(name, ())) for name in ("content", "reasoning")}
        for message in messages
    ]
