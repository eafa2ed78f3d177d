"""What an answer must look like: the two fields that say so, and the one form that both come to."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated, Any, Literal, NotRequired, Self, TypeGuard

import orjson
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, with_config
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema
from typing_extensions import TypedDict

from busload.wire.bodies import Text, check_nesting, with_one_unknown
from busload.wire.json_writer import write_json
from busload.wire.results import Json

_STRICT = ConfigDict(strict=True, extra="forbid")

ANY_OBJECT = '{"type":"object","additionalProperties":true}'


@dataclass(frozen=True, slots=True)
class Constraint:
    """The texts that an answer may be. Equal constraints have one grammar, so this is the key of caches."""

    kind: Literal["json", "choice", "regex", "grammar"]
    source: str  # a schema or a list of strings, in JSON; a regular expression; a Lark or GBNF grammar
    is_strict: bool = True  # False for a tool's schema of which what cannot be enforced is left out

    @classmethod
    def of_schema(cls, schema: Json, *, is_strict: bool = True) -> Self:
        """Its keys stay in order, since an answer has its properties in the schema's."""
        return cls("json", orjson.dumps(schema).decode(), is_strict)


def _as_json(value: Json) -> Json:
    """A Python caller's dictionary may hold anything."""
    try:
        plain: Json = orjson.loads(write_json(value))
    except (TypeError, RecursionError):
        raise ValueError("it holds what JSON cannot, or is nested too deeply") from None
    check_nesting(plain)
    return plain


class _ForParsing(GenerateJsonSchema):
    def set_schema(self, schema: core_schema.SetSchema) -> JsonSchemaValue:
        """No grammar can keep items unique, and a set drops the repeats as it is parsed."""
        return super().set_schema(schema) | {"uniqueItems": False}

    def frozenset_schema(self, schema: core_schema.FrozenSetSchema) -> JsonSchemaValue:
        return super().frozenset_schema(schema) | {"uniqueItems": False}


def is_model(value: Any) -> TypeGuard[type[BaseModel]]:
    return isinstance(value, type) and issubclass(value, BaseModel)


@lru_cache(256)
def schema_of(model: type[BaseModel]) -> Json:
    """Shared between callers, so it must not be changed."""
    return model.model_json_schema(schema_generator=_ForParsing)


def _schema(value: Any) -> Any:
    if is_model(value):
        return schema_of(value)
    if not isinstance(value, str):
        return value
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError:
        raise ValueError("the schema is not valid JSON") from None


def without_nulls(fields: Any) -> Any:
    return {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else fields


JsonObject = Annotated[dict[str, Any], AfterValidator(_as_json)]
Schema = Annotated[JsonObject, BeforeValidator(_schema, json_schema_input_type=dict[str, Any] | str)]


def _only_fields_of(kind: type) -> BeforeValidator:
    return BeforeValidator(partial(with_one_unknown, kind.__annotations__))


# These are dictionaries because a pydantic model cannot have a field called `schema` or `json`.
@with_config(_STRICT)
class NamedSchema(TypedDict):
    schema: Schema
    name: NotRequired[Text | None]
    description: NotRequired[Text | None]
    strict: NotRequired[bool | None]  # every schema is enforced, whatever this says


@with_config(_STRICT)
class ResponseFormat(TypedDict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NotRequired[Annotated[NamedSchema, _only_fields_of(NamedSchema)]]


@with_config(_STRICT)
class StructuredOutputs(TypedDict, total=False):
    choice: Annotated[list[Text], Field(min_length=1, fail_fast=True)]
    regex: Text
    json: Schema
    grammar: Text


def _response_format(value: Any) -> Any:
    if is_model(value):
        return {"type": "json_schema", "json_schema": {"schema": value}}
    return without_nulls(value)


def _has_its_schema(wanted: ResponseFormat) -> ResponseFormat:
    if (wanted["type"] == "json_schema") != ("json_schema" in wanted):
        raise ValueError('give json_schema if, and only if, the type is "json_schema"')
    return wanted


def _has_one_field(wanted: StructuredOutputs) -> StructuredOutputs:
    if len(wanted) != 1:
        raise ValueError("give exactly one of choice, regex, json and grammar")
    return wanted


ResponseFormatField = Annotated[
    ResponseFormat,
    _only_fields_of(ResponseFormat),
    BeforeValidator(_response_format),
    AfterValidator(_has_its_schema),
]
StructuredOutputsField = Annotated[
    StructuredOutputs,
    _only_fields_of(StructuredOutputs),
    BeforeValidator(without_nulls),
    AfterValidator(_has_one_field),
]


def of_response_format(wanted: ResponseFormat) -> Constraint:
    named = wanted.get("json_schema")
    return Constraint.of_schema(named["schema"] if named else {"type": "object"})


def of_structured_outputs(wanted: StructuredOutputs) -> Constraint:
    if "json" in wanted:
        return Constraint.of_schema(wanted["json"])
    if "choice" in wanted:
        return Constraint("choice", orjson.dumps(wanted["choice"]).decode())
    if "regex" in wanted:
        return Constraint("regex", wanted["regex"])
    return Constraint("grammar", wanted["grammar"])
