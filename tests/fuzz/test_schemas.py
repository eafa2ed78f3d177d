"""Damaged JSON schemas."""

import random

from hypothesis import assume
from hypothesis import strategies as st

from busload.errors import InvalidRequest
from busload.kinds.generate import GenerateBody, trial
from busload.kinds.generate.schemas import Unsupported
from tests.fuzz.fuzzing import altered, fuzz
from tests.support.schemas import random_schema

PARTS = [
    {"$id": "x://a/b", "$ref": "#/properties/a"},
    {"$anchor": "n", "items": {"$ref": "#n"}, "unevaluatedItems": False},
    {"oneOf": [{"properties": {"k": {"const": 1}}}, {"type": "object"}], "if": {}, "then": {}},
    {"propertyNames": {"minLength": 1, "format": "uuid"}, "minProperties": 2},
    {"propertyNames": {"$ref": "#/properties/a"}, "patternProperties": {"[": {}}},
    {"pattern": r"^(?=[(]\))(?!a)\<", "format": "regex", "not": {"type": "null"}},
]
sound = st.builds(
    lambda seed, part: (
        {"properties": {"a": (a := random_schema(random.Random(seed))), "b": part}} | {"$defs": a["$defs"]}
    ),
    st.integers(0, 999),
    st.sampled_from(PARTS),
)


@fuzz(schema=altered(sound))
def test_a_tool_that_is_not_strict_is_refused_only_for_a_malformed_schema(schema):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    try:
        body = GenerateBody.parse({"messages": [{"role": "user", "content": "a"}], "tools": tools})
    except InvalidRequest:
        assume(False)
    try:
        trial.enforceable(body.tools[0].function.constraint)
    except Unsupported as error:
        reason = str(error)
    else:
        return
    assert reason.endswith(("has an invalid value", "an object or a boolean"))
