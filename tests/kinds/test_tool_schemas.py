"""The schemas that pydantic and zod write: as a tool, a strict tool and a response format."""

import datetime
import enum
import ipaddress
import json
import pathlib
import uuid
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
from openai import pydantic_function_tool
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from busload.errors import InvalidRequest
from busload.kinds.generate import GenerateBody, trial
from busload.kinds.generate.grammars import grammar
from tests.support.schemas import answers, check_answer

WAYS = ["tool", "strict tool", "response format"]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = Field([], max_length=1)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Point(NamedTuple):
    x: int
    y: int


class Size(TypedDict, total=False):
    width: int


PYDANTIC = [
    *(str, int, float, bool, bytes, None, Any, Decimal, Colour, Cat, Point, Size, pathlib.Path),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, uuid.UUID, pydantic.UUID4),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, pydantic.IPvAnyAddress),
    *(pydantic.AnyUrl, pydantic.HttpUrl, pydantic.SecretStr, pydantic.Base64Str, pydantic.Base64UrlStr),
    *(pydantic.PositiveInt, pydantic.NegativeFloat, pydantic.Json, pydantic.JsonValue, pydantic.ByteSize),
    *(list[int], tuple[int, str], tuple[int, ...], Literal["a", 1], int | str | None, Dog | None),
    *(dict, dict[str, int], dict[int, str], dict[Colour, int], dict[uuid.UUID, bool]),
    dict[Annotated[str, Field(min_length=1, max_length=3)], int],
    dict[Annotated[str, Field(pattern="^[a-z]+$")], int],
    Annotated[Cat | Dog, Field(discriminator="kind")],
    Annotated[Colour, Field(description="Of the box.", deprecated=True, json_schema_extra={"widget": "a"})],
    Annotated[str, Field(pattern=r"^[A-Z]\d{2}$", max_length=3, examples=["A12"])],
    Annotated[float, Field(gt=0, lt=1, multiple_of=0.25)],
    Annotated[Decimal, Field(max_digits=5, decimal_places=2)],
]

NUMBER = {"type": "number"}
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"


def text(**keywords):
    return {"type": "string", **keywords}


# What zod 3 and zod 4 write, each with a value that fits and one that does not.
ZOD = {
    "startsWith, 3": (text(pattern=r"^https\:\/\/\<\é"), "https://<é>", "https://"),
    "startsWith, 4": (text(format="starts_with", pattern="^a_.*"), "a_b", "b"),
    "two ends": (text(format="ends_with", allOf=[{"pattern": "^a.*"}, {"pattern": ".*z$"}]), "a-z", "a-"),
    "email": (text(format="email", pattern=EMAIL), "a.b@c.de", "a..b@c.de"),
    "duration": (text(format="duration", pattern=DURATION), "P1DT2H", "P1DT"),
    "nanoid": (text(format="nanoid", pattern="^[a-zA-Z0-9_-]{21}$"), "a" * 21, "a"),
    "password": (text(pattern=r"^(?=.*[A-Z])(?=.*\d).{4,}$"), "ab1C", "abCD"),
    "int": ({"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}, 7, 0.5),
    "positive, draft 4": (NUMBER | {"minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
    "nullish": ({"anyOf": [{"anyOf": [{"not": {}}, NUMBER]}, {"type": "null"}]}, None, ""),
    "tuple": ({"type": "array", "minItems": 1, "items": [text()], "additionalItems": NUMBER}, ["", 1], [1]),
    "record": ({"propertyNames": text(minLength=1), "additionalProperties": NUMBER}, {"b": 1}, {"": 1}),
    "meta": (text(id="Name", enum=["a"], enumDescriptions=["The first."]), "a", "b"),
}


def enforced(schema, way):
    if way == "response format":
        fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    else:
        function = {"name": "f", "parameters": schema, "strict": way == "strict tool"}
        fields = {"tools": [{"type": "function", "function": function}]}
    body = GenerateBody.parse({"messages": [{"role": "user", "content": "a"}], **fields}).as_enforced()
    return body.constraint or body.callable_functions[0].constraint


def schemas_of(annotation):
    """As pydantic writes it, and as OpenAI's SDK makes it strict."""
    model = pydantic.create_model("Arguments", a=(annotation, ...))
    return model.model_json_schema(), pydantic_function_tool(model)["function"]["parameters"]


@pytest.mark.parametrize("annotation", PYDANTIC, ids=lambda each: str(each)[:50])
def test_whatever_is_allowed_for_a_pydantic_type_fits_its_schema(annotation):
    for schema in schemas_of(annotation):
        for constraint in {enforced(schema, way).source: enforced(schema, way) for way in WAYS}.values():
            for answer in answers(constraint, 3):
                check_answer(answer, schema)


def test_a_pydantic_set_is_taken_only_by_a_tool_that_is_not_strict():
    schema, _ = schemas_of(set[int])
    assert trial.accepts(grammar(enforced(schema, "tool")), '{"a": [1, 2]}')
    for way in WAYS[1:]:
        with pytest.raises(InvalidRequest, match="'uniqueItems' at #/properties/a"):
            enforced(schema, way)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ZOD)
def test_a_zod_type_is_enforced(name, way):
    field, good, bad = ZOD[name]
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"a": field}}
    lark = grammar(enforced(schema | {"type": "object", "additionalProperties": False}, way))
    texts = (json.dumps({"a": value}, ensure_ascii=False) for value in (good, bad))
    assert [trial.accepts(lark, each) for each in texts] == [True, False]
