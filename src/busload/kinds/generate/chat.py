"""A chat's messages, and the tools that its answer may call, in OpenAI's shapes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from busload.kinds.generate.constraints import Constraint, Schema
from busload.wire.bodies import StrictModel, Text, one_complaint
from busload.wire.results import Json

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_SAYS_NO_MORE = {"type", "properties", "title", "description", "$schema"}


class Function(StrictModel):
    name: ToolName
    description: Text | None = None
    parameters: Schema | None = None
    strict: bool | None = Field(None, description="Ignored: arguments always follow the schema.")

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
        if not schema.get("properties") and schema.keys() <= _SAYS_NO_MORE:
            return Constraint.of_schema(_NO_ARGUMENTS)
        # llguidance cannot follow a recursive reference that has a type beside it.
        is_typed = "type" in schema or "$ref" in schema
        return Constraint.of_schema(schema if is_typed else {"type": "object"} | schema)


class Tool(StrictModel):
    type: Literal["function"]
    function: Function


class FunctionName(StrictModel):
    name: ToolName


class NamedToolChoice(StrictModel):
    type: Literal["function"]
    function: FunctionName


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | NamedToolChoice,
    one_complaint('it must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}'),
]


def _without(*names: str) -> BeforeValidator:
    """Drops what OpenAI's SDK adds to a reply, which then comes back as history."""

    def drop(fields: Any) -> Any:
        return {k: v for k, v in fields.items() if k not in names} if isinstance(fields, dict) else fields

    return BeforeValidator(drop)


class CalledFunction(StrictModel):
    name: Text
    arguments: Text  # as the model wrote them, so not always valid JSON


class MessageToolCall(StrictModel):
    """A call that an earlier answer made."""

    id: Text
    type: Literal["function"]
    function: Annotated[CalledFunction, _without("parsed_arguments")]


_MessageToolCalls = Annotated[list[Annotated[MessageToolCall, _without("index")]], Field(fail_fast=True)]


def _content(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    for part in value:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise ValueError('only parts of the form {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in value)


class ChatMessage(StrictModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Text, BeforeValidator(_content, json_schema_input_type=str | list[dict[str, str]])]
    name: Text | None = None
    reasoning_content: Text | None = Field(None, description="An assistant's. Also spelled `reasoning`.")
    tool_calls: _MessageToolCalls | None = None  # an assistant's
    tool_call_id: Text | None = None  # the call that a tool's message answers

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, fields: Any) -> Any:
        """An earlier reply, sent back as history, has a null or empty field for everything that it lacked."""
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None and value != []}
        given.pop("parsed", None)
        spellings = given.pop("reasoning_content", None), given.pop("reasoning", None)
        if fields.get("role") == "assistant" and (thought := spellings[0] or spellings[1]):
            given["reasoning_content"] = thought
        if fields.get("role") == "assistant" or fields.get("content") == []:
            given.setdefault("content", "")
        return given

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message can have tool_calls")
        if (self.tool_call_id is not None) != (self.role == "tool"):
            raise ValueError('give tool_call_id if, and only if, the role is "tool"')
        return self
