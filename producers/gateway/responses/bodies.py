"""From the body of POST /v1/responses to a chat's. No I/O."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationError, model_validator

from busload.errors import BusloadError, InvalidRequest
from busload.kinds.generate import GenerateBody
from busload.kinds.generate.constraints import without_nulls
from busload.producers.gateway.call import Call, flag_of
from busload.producers.gateway.http.schemas import Metadata
from busload.producers.gateway.responses.items import Items, Unsupported, as_messages
from busload.producers.gateway.responses.output import ResponseWriter
from busload.producers.gateway.responses.stored import Note, ResponseRequest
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


class ResponseBody(_Options):
    """The fields that a chat lacks, or spells otherwise. `GenerateBody` checks what they come to."""

    input: Items = Field(default_factory=list)
    instructions: Text | None = Field(None, description="A system message, which no later response inherits.")
    previous_response_id: str | None = Field(None, description="Go on from this response's input and answer.")
    background: bool = Field(False, description="Reply at once, and go on whatever becomes of the caller.")
    store: bool = Field(True, description="Keep it for as long as a result is kept.")
    metadata: Metadata = Field(default_factory=dict)
    include: list[str] = Field([], fail_fast=True, examples=[["message.output_text.logprobs"]])
    max_output_tokens: int | None = None
    top_logprobs: int | None = None
    tools: list[Annotated[Json, AfterValidator(_as_chat_tool)]] = Field(
        default_factory=list, max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Annotated[Any, AfterValidator(_as_chat_choice)] = None
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    truncation: Literal["auto", "disabled"] = Field("disabled", description="A conversation is never cut.")
    max_tool_calls: int | None = Field(None, description="Ignored: it limits only hosted tools.")
    image: Json | None = Field(None, description="Ignored: it says how to compress images.")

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


class ResponseCall(Call):
    is_kept = False  # its request is to outlast the call

    def __init__(self, fields: Json, earlier: list[Json] | None = None) -> None:
        """`earlier` is the conversation that its `previous_response_id` stands for."""
        own = _own_fields(fields)
        if own.previous_response_id and earlier is None:
            raise Unsupported("a batch's line must hold its whole conversation", param="previous_response_id")
        if not (own.input or earlier or own.instructions):
            raise InvalidRequest("input is required", param="input")
        shared = {name: value for name, value in fields.items() if name not in ResponseBody.model_fields}
        with self.renaming_fields():
            body = GenerateBody.parse(shared | own.as_chat(earlier or []))
        _check_outputs(body)
        super().__init__(body, fields)
        self.stream = flag_of(fields, "stream")
        is_narrowed = isinstance(own.tool_choice, dict) and "allowed_tools" in own.tool_choice
        as_sent = {name: fields[name] for name in ("tools", "tool_choice")} if is_narrowed else {}
        check_nesting(as_sent)  # nothing else has looked at the fields that are ignored
        self.note = Note(
            created_at=int(time.time()),
            has_instructions=bool(own.instructions),
            as_sent=as_sent,
            **own.model_dump(include={"background", "store", "metadata", "previous_response_id"}),
        )

    def item_name(self, index: int) -> str:
        return "messages"

    @contextmanager
    def renaming_fields(self) -> Iterator[None]:
        try:
            yield
        except BusloadError as error:
            for pattern, name in _NAMES.items():
                if error.param and (found := re.match(pattern, error.param)):
                    error.param = found.expand(name) + error.param[found.end() :]
                    error.message = error.message.replace(found[0], found.expand(name), 1)
                    break
            raise

    def reply(self, result: Json) -> Json:
        """For a batch. It keeps neither a request nor its events, so the whole answer stands as one event."""
        (answer,) = result["items"]
        calls = [call | {"index": index} for index, call in enumerate(answer.get("tool_calls", ()))]
        note = self.note.model_copy(update={"model": result["model"], "background": False, "store": False})
        asked = ResponseRequest(result["id"], note, self.body.as_given())
        writer = ResponseWriter(result["id"], asked.echo())
        writer.add(answer | {"token_ids": (), "tool_calls": calls})
        writer.succeed(result["usage"])
        return writer.response()


def _own_fields(fields: Json) -> ResponseBody:
    for name in CHAT_ONLY_FIELDS:
        if fields.get(name) is not None:
            raise Unsupported(f"{name} is not supported in a response; /docs lists its fields", param=name)
    try:
        own = ResponseBody.model_validate({name: fields.get(name) for name in ResponseBody.model_fields})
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
