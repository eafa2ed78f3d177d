"""A chat's messages, and the tools that its answer may call, in OpenAI's shapes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from busload.kinds.generate.constraints import Constraint, Schema
from busload.wire.bodies import StrictModel, Text, one_complaint
from busload.wire.results import Json

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_EMPTY_SCHEMA_KEYWORDS = {"type", "properties", "title", "description", "$schema"}

# What a tool may say that asks nothing of us: MCP's labels, and the shape of its output.
_IGNORED_IN_A_TOOL = {
    *("_meta", "annotations", "cache_control", "icons", "title"),
    *("output_schema", "outputSchema", "response", "returns"),
}
_NEUTRAL_IN_A_TOOL = {"async": False, "defer_loading": False, "allowed_callers": ["direct"]}

# Clients and data sets label a message with whatever they like, and OpenAI ignores that. But these hold what
# a model should read, or say how it should go on.
_UNSUPPORTED_IN_A_MESSAGE = {
    *("attachments", "audio", "documents", "files", "images", "parts", "contents"),
    *("function_call", "function_calls", "functions", "tool_call", "toolCalls", "tools"),
    *("partial", "prefix"),
}
_MAX_MESSAGE_FIELDS = 64
_REASONING_SPELLINGS = ("reasoning_content", "reasoning", "thinking")


class _ToolPart(StrictModel):
    @model_validator(mode="before")
    @classmethod
    def _without_no_ops(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if name not in _IGNORED_IN_A_TOOL and value not in (None, _NEUTRAL_IN_A_TOOL.get(name))
        }


class Function(_ToolPart):
    name: ToolName
    description: Text | None = None
    parameters: Schema | None = None
    strict: bool | None = Field(None, description="Refuse a schema that cannot be enforced whole.")

    @field_validator("parameters")
    @classmethod
    def _of_an_object(cls, schema: Json | None) -> Json | None:
        if schema and schema.get("type", "object") != "object":
            raise ValueError("the keyword 'type' must be \"object\", since arguments have names")
        return schema

    @property
    def constraint(self) -> Constraint:
        """What a call's arguments must be."""
        schema = self.parameters or {}
        if not schema.get("properties") and schema.keys() <= _EMPTY_SCHEMA_KEYWORDS:
            return Constraint.of_schema(_NO_ARGUMENTS)
        # llguidance cannot follow a recursive reference that has a type beside it.
        if "type" not in schema and "$ref" not in schema:
            schema = {"type": "object"} | schema
        return Constraint.of_schema(schema, is_strict=bool(self.strict))


class Tool(_ToolPart):
    type: Literal["function"]
    function: Function

    def with_parameters(self, schema: Json) -> Self:
        return self.model_copy(update={"function": self.function.model_copy(update={"parameters": schema})})


class _IgnoresExtras(BaseModel):
    """Clients send a call back with whatever they have added to it, and choose a tool by the whole of it."""

    model_config = ConfigDict(strict=True, frozen=True)


class FunctionName(_IgnoresExtras):
    name: ToolName


class NamedToolChoice(_IgnoresExtras):
    type: Literal["function"]
    function: FunctionName


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | NamedToolChoice,
    one_complaint('it must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}'),
]


class CalledFunction(_IgnoresExtras):
    name: Text
    arguments: Text  # as the model wrote them, so not always valid JSON


class MessageToolCall(_IgnoresExtras):
    id: Text
    type: Literal["function"]
    function: CalledFunction


def _content(value: Any) -> Any:
    return "\n".join(map(_part_text, value)) if isinstance(value, list) else value


def _part_text(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise ValueError('only parts of the form {"type": "text", "text": "..."} are supported')


class ChatMessage(StrictModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Text, BeforeValidator(_content, json_schema_input_type=str | list[dict[str, str]])]
    name: Text | None = None
    reasoning_content: Text | None = Field(
        None, description="An assistant's. Also spelled `reasoning` or `thinking`."
    )
    tool_calls: Annotated[list[MessageToolCall], Field(fail_fast=True)] | None = None  # an assistant's
    tool_call_id: Text | None = None  # the call that a tool's message answers

    @model_validator(mode="before")
    @classmethod
    def _without_labels(cls, fields: Any) -> Any:
        """An earlier reply, sent back as history, has a null or empty field for everything that it lacked."""
        if not isinstance(fields, dict):
            return fields
        if len(fields) > _MAX_MESSAGE_FIELDS:
            raise ValueError(f"a message may have up to {_MAX_MESSAGE_FIELDS} fields")
        given = {
            name: value
            for name, value in fields.items()
            if (name in cls.__pydantic_fields__ and value is not None and value != [])
            or (name in _UNSUPPORTED_IN_A_MESSAGE and value)
        }
        given.pop("reasoning_content", None)
        if fields.get("role") == "assistant":
            if given.get("content", "") == "":
                given["content"] = fields.get("refusal") or ""
            thoughts = (
                text for text in map(fields.get, _REASONING_SPELLINGS) if text and isinstance(text, str)
            )
            given["reasoning_content"] = next(thoughts, None)
        elif fields.get("content") == []:
            given["content"] = ""
        return given

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message can have tool_calls")
        if (self.tool_call_id is not None) != (self.role == "tool"):
            raise ValueError('give tool_call_id if, and only if, the role is "tool"')
        return self
