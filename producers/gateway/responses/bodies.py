"""From the body of POST /v1/responses to a chat's. No I/O."""

import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationError, model_validator

from busload.errors import BusloadError, InvalidRequest
from busload.kinds.generate import GenerateBody
from busload.kinds.generate.constraints import without_nulls
from busload.producers.gateway.http.endpoint import ApiCall, flag_of, model_of
from busload.producers.gateway.http.schemas import Metadata
from busload.producers.gateway.responses.items import Items, Unsupported, as_messages
from busload.producers.gateway.responses.stored import Note
from busload.wire.bodies import StrictModel, Text, check_nesting, explain
from busload.wire.limits import MAX_TOOLS
from busload.wire.results import Json

# A chat's fields that have another name here, as the starts of errors' `param`. The first match counts.
_NAMES = {
    r"messages.*": "input",
    r"max_(completion_)?tokens": "max_output_tokens",
    r"response_format(\.json_schema)?": "text.format",
    r"reasoning_effort": "reasoning.effort",
    r"logprobs": "top_logprobs",
    r"(tools\[\d+\])\.function": r"\1",
    r"tool_choice.*": "tool_choice",
}


def _as_chat_tool(tool: Json) -> Json:
    """Either one of `tools`, or the one that `tool_choice` names."""
    if (kind := tool.get("type")) != "function":
        raise Unsupported(f'only the type "function" is supported, not {str(kind)[:40]!r}')
    function = {name: value for name, value in tool.items() if name != "type" and value is not None}
    return {"type": "function", "function": function}


def _as_chat_choice(choice: Any) -> Any:
    match choice:
        case {"type": "allowed_tools", "tools": list(tools)} if all(isinstance(tool, dict) for tool in tools):
            allowed = {"mode": choice.get("mode"), "tools": [*map(_as_chat_tool, tools)]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        case dict():
            return _as_chat_tool(choice)
    return choice


def _as_chat_format(wanted: Json) -> Json:
    if wanted.get("type") != "json_schema":
        return wanted
    return {"type": "json_schema", "json_schema": {k: v for k, v in wanted.items() if k != "type"}}


def _without_old_reasoning(messages: list[Json]) -> list[Json]:
    """Only what follows the user's last message keeps its reasoning."""
    last = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    blank = {"reasoning": None, "reasoning_content": None}
    return [message | blank for message in messages[:last]] + messages[last:]


class _Options(StrictModel):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return without_nulls(fields)


class _TextOptions(_Options):
    format: Annotated[Json, AfterValidator(_as_chat_format)] | None = None
    verbosity: str | None = None  # ignored, as in a chat


class _ReasoningOptions(_Options):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"
    # These cannot change the answer: reasoning is given in full, and never as a summary.
    summary: str | None = None
    generate_summary: str | None = None


class _ResponseBody(_Options):
    """The fields that a chat lacks, or spells otherwise. `GenerateBody` checks what they come to."""

    input: Items = Field(default_factory=list)
    instructions: Text | None = None
    previous_response_id: str | None = None
    background: bool = False
    store: bool = True
    metadata: Metadata = Field(default_factory=dict)
    include: list[str] = Field(default_factory=list, fail_fast=True)
    max_output_tokens: int | None = None
    top_logprobs: int | None = None
    tools: list[Annotated[Json, AfterValidator(_as_chat_tool)]] = Field(
        default_factory=list, max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Annotated[Any, AfterValidator(_as_chat_choice)] = None
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    truncation: Literal["auto", "disabled"] = "disabled"  # either way, too long a conversation is refused
    max_tool_calls: int | None = None  # limits hosted tools only
    image: Json | None = None  # how to compress images, which are refused

    def as_chat(self, earlier: list[Json]) -> Json:
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        has_logprobs = "message.output_text.logprobs" in self.include
        messages = [*instructions, *earlier, *as_messages(self.input)]
        if self.reasoning.context == "current_turn":
            messages = _without_old_reasoning(messages)
        return {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "logprobs": (self.top_logprobs or 0) if has_logprobs else None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "response_format": self.text.format,
            "reasoning_effort": self.reasoning.effort,
        }


# The other fields of a chat, such as `temperature` and `seed`, mean the same here.
CHAT_ONLY_FIELDS = (
    "messages",
    "prompt",
    "n",
    "max_tokens",
    "max_completion_tokens",
    "logprobs",
    "response_format",
    "verbosity",
    "reasoning_effort",
)


@dataclass(slots=True, kw_only=True)
class ResponseCall(ApiCall):
    note: Note

    def callers_names(self) -> AbstractContextManager[None]:
        return _responses_names()


def parse_response(fields: Json, earlier: list[Json] | None = None) -> ResponseCall:
    """`earlier` is the conversation that its `previous_response_id` stands for."""
    own = _own_fields(fields)
    if own.previous_response_id and earlier is None:
        raise Unsupported("a batch's line must hold its whole conversation", param="previous_response_id")
    if not (own.input or earlier or own.instructions):
        raise InvalidRequest("input is required", param="input")
    shared = {name: value for name, value in fields.items() if name not in _ResponseBody.model_fields}
    with _responses_names():
        body = GenerateBody.parse(shared | own.as_chat(earlier or []))
    _check_outputs(body)
    is_narrowed = isinstance(own.tool_choice, dict) and "allowed_tools" in own.tool_choice
    as_sent = {name: fields[name] for name in ("tools", "tool_choice")} if is_narrowed else {}
    check_nesting(as_sent)  # nothing else has looked at the fields that are ignored
    note = Note(
        created_at=int(time.time()),
        has_instructions=bool(own.instructions),
        as_sent=as_sent,
        **own.model_dump(include={"background", "store", "metadata", "previous_response_id"}),
    )
    return ResponseCall(body, model_of(fields), "messages", stream=flag_of(fields, "stream"), note=note)


def _own_fields(fields: Json) -> _ResponseBody:
    for name in CHAT_ONLY_FIELDS:
        if fields.get(name) is not None:
            raise Unsupported(f"{name} is not supported in a response; /docs lists its fields", param=name)
    try:
        own = _ResponseBody.model_validate({name: fields.get(name) for name in _ResponseBody.model_fields})
    except ValidationError as error:
        raise explain(error) from None
    if own.background and not own.store:
        raise InvalidRequest("a background response must be stored, or nobody could read it", param="store")
    return own


def _check_outputs(body: GenerateBody) -> None:
    """Catches a forgotten `previous_response_id`, without which a model would see only the output."""
    calls = set[str]()
    for message in body.messages or ():
        calls.update(call.id for call in message.tool_calls or ())
        if message.tool_call_id is not None and message.tool_call_id not in calls:
            raise InvalidRequest(
                f"no function_call has the call_id {message.tool_call_id[:100]!r}; "
                "send the call before its output, or name its response as previous_response_id",
                param="input",
            )


@contextmanager
def _responses_names() -> Iterator[None]:
    """An error about a chat's field leaves this block naming the field that was sent."""
    try:
        yield
    except BusloadError as error:
        for pattern, name in _NAMES.items():
            if error.param and (found := re.match(pattern, error.param)):
                error.param = found.expand(name) + error.param[found.end() :]
                error.message = error.message.replace(found[0], found.expand(name), 1)
                break
        raise
