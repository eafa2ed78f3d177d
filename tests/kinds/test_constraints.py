"""Which constraints are taken, what their grammars allow, and how the rest are refused."""

import json
from concurrent.futures import Future
from datetime import date, datetime
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import psutil
import pytest
from pydantic import UUID4, BaseModel, Field

from busload.errors import InvalidRequest
from busload.kinds.generate import GenerateBody, checker, trial
from busload.kinds.generate.grammars import grammar, rule
from tests.support.schemas import answers

CHAT = {"messages": [{"role": "user", "content": "a"}]}
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
# In draft 4, this "#" is the part that has the id. Elsewhere it is the root.
LABELLED = {"type": "array", "maxItems": 1, "items": {"id": "Inner", "type": "array", "items": {"$ref": "#"}}}


def body(**outputs):
    return GenerateBody.parse(CHAT | {"structured_outputs": outputs})


def check(body):
    if started := body.start_check():
        started.result(60)


def with_a(schema, **more):
    return {"type": "object", "properties": {"a": schema}, **more}


def enforced(**outputs):
    check(asked := body(**outputs))
    return asked.as_enforced().constraint


def refusal(**outputs):
    with pytest.raises(InvalidRequest) as caught:
        check(body(**outputs))
    return caught.value.message.partition(": ")[2]


def with_tools(*schemas, strict):
    functions = [{"name": f"t{n}", "parameters": each, "strict": strict} for n, each in enumerate(schemas)]
    return GenerateBody.parse(CHAT | {"tools": [{"type": "function", "function": f} for f in functions]})


def takes(function, arguments):
    return trial.accepts(grammar(function.constraint), json.dumps(arguments))


class Colour(Enum):
    RED = "red"
    GREEN = "green"


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"
    weight: int = Field(1, ge=0, le=2**63 - 1, description="In grams.")


class Twig(BaseModel):
    kind: Literal["twig", "stick"] = "twig"
    bears: Annotated["Leaf | Twig", Field(discriminator="kind")] | None


class Tree(BaseModel):
    """A model with what pydantic spells in unusual ways."""

    top: Annotated[Leaf | Twig, Field(discriminator="kind")]
    colour: Colour = Field(Colour.RED, description="Of its leaves.")
    planted: date
    seen: datetime
    id: UUID4
    photo: Path
    place: tuple[int, bool]
    tags: set[Literal["old", "tall"]]
    counts: dict[Literal["nests", "holes"], int]
    code: str = Field(pattern=r"^[A-Z]\d{2}$", examples=["A12"])


def test_whatever_a_pydantic_models_grammar_allows_is_parsed_by_that_model():
    constraint = GenerateBody.parse(CHAT | {"response_format": Tree}).as_enforced().constraint
    trees = [Tree.model_validate_json(text) for text in answers(constraint)]
    assert {type(tree.top) for tree in trees} == {Leaf, Twig}


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [TEXT, WHOLE, {"type": "null"}]},
        {"oneOf": [{"const": 1}, {"enum": [2, 3]}], "anyOf": [{"const": 1}, {"const": 2}]},
        {"type": "object", "oneOf": [{"properties": {"a": {"const": n}}} for n in (1, 2)]},
        {"allOf": [with_a(WHOLE, required=["a"]), {"properties": {"b": WHOLE}, "required": ["b"]}]},
        with_a(WHOLE, anyOf=[{"required": ["a"]}, {"required": ["b"]}]),
        with_a(WHOLE, required=["b"]),
        with_a({"$ref": "#/definitions/a~1b%20c"}, definitions={"a/b c": WHOLE, "unused": {"not": {}}}),
        {"type": "object", "properties": {"not": WHOLE, "title": WHOLE}, "required": ["title"], "x-note": 1},
        {"$schema": "http://json-schema.org/draft-07/schema#", "type": "array", "items": [WHOLE, TEXT]},
        {
            "$schema": DRAFT_4,
            **WHOLE,
            "minimum": 0,
            "maximum": 1,
            "exclusiveMinimum": True,
        },
        {"type": "object", "propertyNames": TEXT, "additionalProperties": {**WHOLE, "format": "int32"}},
        {"anyOf": [WHOLE, {**TEXT, "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]},
        {"const": "\x01"},
        with_a({"enum": [r"C:\apps\u00"], "pattern": r"[^\x00-\x1f]\\a"}, additionalProperties=WHOLE),
        {"type": "object", "additionalProperties": WHOLE, "minProperties": 1, "maxProperties": 2},
    ],
)
def test_whatever_a_schemas_grammar_allows_fits_that_schema(schema):
    judge = jsonschema.validators.validator_for(schema)(schema)
    for text in answers(enforced(json=schema), 10):
        judge.validate(json.loads(text))


@pytest.mark.parametrize(
    ("outputs", "good", "bad"),
    [
        ({"json": {"properties": {"b": WHOLE, "a": WHOLE}}}, '{"b": 1, "a": 2}', '{"a": 2, "b": 1}'),
        ({"json": with_a(WHOLE)}, '{"a": 1}', '{"a":  1}'),
        ({"json": with_a(WHOLE)}, '{"a": 1}', '{"a": 1, "b": 1}'),
        ({"json": with_a(WHOLE, additionalProperties=True)}, '{"b": ""}', r'{"\u0061": ""}'),
        ({"json": json.dumps({**TEXT, "format": "date"})}, '"2024-02-29"', '"2023-02-29"'),
        ({"json": {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}}, "0.001", "0"),
        ({"json": {"type": "number", "minimum": -7.5, "exclusiveMaximum": -7}}, "-7.1", "-7"),
        ({"json": {"allOf": [{"exclusiveMinimum": 0}, {"maximum": 0.5}]}}, "0.5", "0"),
        ({"json": {"exclusiveMinimum": 7, "anyOf": [{"maximum": 7.5}]}}, "7.01", "7"),
        ({"json": {"exclusiveMinimum": 0, "multipleOf": 0.01}}, "0.01", "0"),
        ({"json": {**WHOLE, "exclusiveMinimum": 0}}, "1", "0"),
        ({"json": {"pattern": '^"[^"]+"$'}}, r'"\"a\\\n\""', r'"\"a\"b\""'),
        ({"json": {"pattern": r"^\[[^\]\\]\P{P}$"}}, '"[ab"', r'"[\\b"'),
        ({"json": {"pattern": r"^\P{P}$"}}, '"a"', r'"\""'),
        (
            {"json": {"patternProperties": {'^[^"]$': WHOLE}, "additionalProperties": False}},
            '{"a": 1}',
            r'{"\"": 1}',
        ),
        ({"json": {"pattern": r"^a\x01$"}}, r'"a\u0001"', '"a"'),
        ({"json": {"const": "a\x7f"}}, r'"a\u007f"', '"a"'),
        ({"json": with_a(WHOLE, id="a.json", enumDescriptions=[], _vendor={"not": {}})}, '{"a": 1}', "1"),
        ({"json": {**WHOLE, "x-guidance": {"whitespace_flexible": True}, "nullable": True}}, "1", "null"),
        ({"json": {**WHOLE, "enum": None, "then": TEXT, "minContains": 1, "dependencies": {}}}, "1", '""'),
        ({"json": {**TEXT, "format": "colour", "maxLength": 1.0}}, '"a"', '"ab"'),
        ({"json": {"format": "uri-reference"}}, '"../a%20b?c#d"', '"a b"'),
        ({"json": {"format": "json-pointer"}}, '"/a~1b/0"', '"/a~2"'),
        ({"json": {"format": "idn-email"}}, '"a@b.c"', '"a"'),
        ({"json": {"unevaluatedProperties": False, "required": []}}, "{}", '{"a": 1}'),
        ({"json": {"$ref": "#n", "definitions": {"n": {**WHOLE, "id": "#n"}}}}, "1", '""'),
        ({"json": with_a({"type": "object", "$ref": "#"})}, '{"a": {"a": {}}}', '{"a": {"a": 1}}'),
        ({"json": LABELLED}, "[[[[]]]]", "[[[[], []]]]"),
        ({"json": LABELLED | {"$schema": DRAFT_4}}, "[[[[], []]]]", "[[], []]"),
        ({"json": {"$ref": "#n", "$defs": {"n": {**WHOLE, "$anchor": "n"}}}}, "1", '""'),
        ({"json": {"$id": "x://a/b", "$ref": "x://a/b#/$defs/n", "$defs": {"n": WHOLE}}}, "1", '""'),
        ({"json": {"items": {"$id": "/items", "$ref": "#/$defs/n"}, "$defs": {"n": WHOLE}}}, "[1]", '[""]'),
        (
            {
                "json": {
                    "items": {"$id": "i", "$ref": "#/$defs/n", "$defs": {"n": TEXT}},
                    "$defs": {"n": WHOLE},
                }
            },
            '[""]',
            "[1]",
        ),
        ({"choice": ["a.b/\\ [é]\n", ""]}, "a.b/\\ [é]\n", "axb/\\ [é]\n"),
        ({"choice": [f"label {n}" for n in range(3000)]}, "label 2999", "label 3000"),
        ({"regex": r"^a/\d+$"}, "a/12", "a/١"),
        ({"grammar": 'root ::= "a" [0-9]+'}, "a1", "a"),
        ({"grammar": '?start: "<b> stop=" N  // <a>\nN: /<\\d>/'}, "<b> stop=<1>", "<b> stop="),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_grammar_allows_the_same_alone_and_inside_another(outputs, good, bad):
    constraint = enforced(**outputs)
    for lark, frame in ((grammar(constraint), "%s"), (f'start: "(" a ")"\na: {rule(constraint)}', "(%s)")):
        assert trial.accepts(lark, frame % good)
        assert not trial.accepts(lark, frame % bad)


MALFORMED = [
    {"type": "text"},
    {"type": [{}]},
    {"required": "a"},
    {"properties": []},
    {"minLength": -1},
    {"multipleOf": 0},
]
# Each with a value that fits it.
UNENFORCEABLE = [
    ({"uniqueItems": True}, [1, 2]),
    ({"not": TEXT}, 1),
    ({"if": {}, "then": {"properties": {"c": TEXT}}, "properties": {"b": WHOLE}}, {"b": 1, "c": ""}),
    ({"dependencies": {"b": ["c"]}}, {}),
    ({"contains": WHOLE}, [1]),
    ({"unevaluatedProperties": False, "allOf": [{}]}, {}),
    ({"$ref": "http://127.0.0.1:9/a"}, 1),
    ({"$ref": "#/$defs/absent"}, 1),
    ({"format": "regex"}, "a+"),
    ({"minProperties": 2}, {"b": 1, "c": 1}),
    ({"maxProperties": 2, "properties": dict.fromkeys("bcd", WHOLE)}, {"b": 1}),
    ({"additionalProperties": True, "properties": {"b": {"const": "\x01"}}}, {"b": "\x01"}),
    ({"propertyNames": {"maxLength": 1, "pattern": "b"}}, {"b": 1}),
    ({"const": 2**53 + 1}, 2**53 + 1),
    ({"oneOf": [WHOLE, {"type": "number"}]}, 0.5),
    ({"oneOf": [with_a(WHOLE, required=["a"]), {"type": "object", "properties": {"b": WHOLE}}]}, {"b": 1}),
    ({"oneOf": [{"properties": {"a": {"const": n}}} for n in (1, 2)]}, {"a": 2}),  # any string fits both
    ({"pattern": "("}, ""),
    ({"pattern": "(?!b)a"}, "a"),
    ({"pattern": r"\ba\b"}, "a"),
    ({"patternProperties": {"(?!b)": TEXT}, "additionalProperties": False}, {"a": ""}),
]


@pytest.mark.parametrize("schema", MALFORMED + [schema for schema, _ in UNENFORCEABLE], ids=str)
def test_a_keyword_that_cannot_be_enforced_is_refused_by_name_and_place(schema):
    assert refusal(json=with_a(schema)).startswith(f"the keyword {next(iter(schema))!r} at #/properties/a ")


@pytest.mark.parametrize(("schema", "value"), UNENFORCEABLE, ids=str)
def test_a_tool_that_is_not_strict_is_held_to_the_rest_of_its_schema(schema, value):
    parameters = {"properties": {"a": schema, "n": {**WHOLE, "maximum": 3}}, "required": ["a", "n"]}
    (function,) = with_tools(parameters, strict=None).as_enforced().callable_functions
    assert [takes(function, {"a": value, "n": n}) for n in (3, 4)] == [True, False]


def test_only_the_keyword_that_cannot_be_enforced_is_left_out_of_a_tool():
    parameters = with_a({**TEXT, "maxLength": 2, "pattern": "(?!b)", "minLength": 1})
    (function,) = with_tools(parameters, strict=False).as_enforced().callable_functions
    assert [takes(function, {"a": "a" * length}) for length in range(4)] == [False, True, True, False]


@pytest.mark.parametrize("parameters", [{"$ref": "#"}, {"$ref": "a.json"}, {"not": {}}], ids=str)
def test_a_tools_arguments_are_an_object_whatever_else_is_left_out(parameters):
    (function,) = with_tools(parameters, strict=False).as_enforced().callable_functions
    assert (takes(function, {"a": 1}), takes(function, 1)) == (True, False)


def test_a_malformed_schema_is_refused_in_any_tool():
    with pytest.raises(InvalidRequest, match="'type' at #/properties/a has an invalid value"):
        check(with_tools(with_a({"type": "str"}), strict=False))


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        ({"json": {**TEXT, "minLength": 3, "maxLength": 1}}, "minLength"),
        ({"json": {"enum": []}}, "'enum'"),
        ({"json": {"$ref": "#"}}, "no text can satisfy it"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "a\\"}, "backslash"),
        ({"grammar": "start: absent"}, "absent"),
        ({"grammar": "root ::= ("}, "line 1"),
        ({"grammar": 'start: "a"\n} "b" %lark {\nstart: "c"'}, "}"),
        ({"grammar": "start: %json {}"}, "%json"),
        ({"grammar": "start: <|end|>"}, "<|end|>"),
        ({"grammar": "start: a\na[max_tokens=2]: /a+b/"}, "max_tokens"),
        ({"grammar": '%llguidance {"no_forcing": true}\nstart: "a"'}, "%llguidance"),
    ],
    ids=str,
)
def test_any_other_fault_is_refused_with_its_cause(outputs, words):
    assert words in refusal(**outputs)


def nested(levels):
    return {"items": nested(levels - 1), "type": "array"} if levels else WHOLE


def test_a_schema_at_the_limit_of_depth_is_taken_and_one_past_a_limit_is_not():
    check(body(json=nested(62)))
    with pytest.raises(InvalidRequest, match=r"structured_outputs\.json: .* more than 64 levels"):
        body(json=nested(64))
    with pytest.raises(InvalidRequest, match=r"structured_outputs\.regex: .* the limit is 500,000"):
        check(body(regex="a" * 500_001))


def long_chain():
    links = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(3000)}
    return with_a({"$ref": "#/$defs/0"}) | {"$defs": links | {"3000": WHOLE}}


def test_a_chain_that_overflows_llguidances_stack_is_refused_and_the_next_check_works():
    assert "too deep" in refusal(json=long_chain())
    check(body(regex="after the chain"))


def test_a_tool_that_is_not_strict_and_past_a_limit_takes_any_object():
    before, past = with_tools(with_a(WHOLE), long_chain(), strict=False).as_enforced().callable_functions
    assert (takes(before, {"a": ""}), takes(past, {"a": ""})) == (False, True)


def test_a_constraint_is_checked_once_and_a_refusal_names_its_tool(monkeypatch):
    good, bad = with_a(TEXT), with_a({"not": TEXT})
    for _ in range(2):
        check(with_tools(good, strict=True))
        with pytest.raises(InvalidRequest, match="'not'") as caught:
            check(with_tools(good, bad, strict=True))
        assert caught.value.param == "tools[1].function.parameters"
        monkeypatch.setattr(checker, "run", None)


@pytest.mark.slow
def test_a_slow_check_ends_at_the_limit_and_holds_up_no_known_constraint():
    check(body(regex="a checker has started"))
    long = with_a({**TEXT, "pattern": "^(a{1000}){200}$"}, required=["a"])  # a third of a second each
    slow = with_tools(*[long] * 128, strict=True).start_check()
    assert body(regex="a checker has started").start_check() is None
    with pytest.raises(InvalidRequest, match="the limit of 2 s"):
        slow.result(120)


@pytest.fixture
def endless_checks(monkeypatch):
    """The verdict of each check that has begun. None ends until the test ends it."""
    verdicts = []

    def run(check, calls):
        verdicts.append(Future())
        return verdicts[-1]

    monkeypatch.setattr(checker, "run", run)
    yield verdicts
    for verdict in verdicts:
        if not verdict.done():
            verdict.set_result(checker.Verdict([], "the test is over"))


def test_a_tenants_line_of_checks_holds_up_no_other_tenants(endless_checks):
    greedy = [body(regex=f"greedy {n}").start_check("greedy") for n in range(20)]
    modest = body(regex="modest").start_check("modest")
    assert modest.running() and not greedy[-1].running()


def test_a_check_that_nobody_waits_for_is_never_begun(endless_checks):
    *_, last = [body(regex=f"impatient {n}").start_check() for n in range(checker.AT_ONCE)]
    last.cancel()
    endless_checks[0].set_result(checker.Verdict(["a"]))
    assert len(endless_checks) == checker.AT_ONCE - 1


@pytest.mark.slow
def test_a_checker_that_was_killed_is_replaced_and_no_constraint_is_blamed():
    check(body(regex="before"))
    mine = [child for child in psutil.Process().children() if "checker.serve" in " ".join(child.cmdline())]
    assert mine
    for child in mine:
        child.kill()
    check(body(regex="after"))
