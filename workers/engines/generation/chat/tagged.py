"""Arguments that are written as tags or keywords, not as JSON. Only the model's own parser can read them.

Each function's schema is the enforced one, so it has no annotations, and its references lead into `$defs`.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from busload.kinds.generate import grammars
from busload.kinds.generate.chat import Function
from busload.kinds.generate.constraints import Constraint
from busload.kinds.generate.schemas import referred_to
from busload.wire.results import Json
from busload.workers.engines.generation.chat.lark import Lark
from busload.workers.engines.generation.chat.syntax import ArgumentTags, CallSyntax

_OBJECT_KEYWORDS = {"$defs", "type", "properties", "required", "additionalProperties"}
_STRING_KEYWORDS = {"type", "enum", "const"}
_OTHER_TYPES = ("object", "array", "integer", "number", "boolean", "null")
_MAX_COPIED_CHARS = 2_000_000  # each parameter's rule holds a copy of the definitions
_TO_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


class _Inexpressible(Exception):
    """Tags could not be held to this schema."""


@dataclass(frozen=True, slots=True)
class _Parameter:
    key: str
    required: bool
    schema: Json | None  # None for a string
    choices: Sequence[str] = ()  # a string's, unless it may be any
    nullable: bool = False  # a string's


class CallParser:
    """The model's response parser, for the text of calls."""

    def __init__(self, tokenizer: Any, response_template: Json) -> None:
        self._tokenizer = tokenizer
        self._response_template = response_template

    def parse(self, text: str, functions: Sequence[Function]) -> list[tuple[str, str]]:
        """Each call's name, and its arguments in JSON. There are none if the text is malformed."""
        tools = [{"name": each.name, "parameters": {"properties": _types(each)}} for each in functions]
        try:
            parser = self._tokenizer.get_response_parser(self._response_template, prefix="", tools=tools)
            parser.feed(text)
            calls = [call["function"] for call in parser.finalize()[0]["tool_calls"]]
            by_name = {each.name: each for each in functions}
            if not all(_is_intact(call["arguments"], by_name[call["name"]]) for call in calls):
                return []
            return [(call["name"], _TO_JSON.encode(call["arguments"])) for call in calls]
        except Exception:  # the response template is the model's own program
            return []

    def can_follow(self, syntax: CallSyntax, function: Function) -> bool:
        """Whether a call to this function can be both held to its schema and read."""
        try:
            _parameters(function)
        except _Inexpressible:
            return False
        name = function.name
        return self.parse(syntax.write([(name, "")]), [Function(name=name)]) == [(name, "{}")]

    def reads(self, syntax: CallSyntax) -> bool:
        """Whether it reads back a call as `grammar` would have it written."""
        tags = syntax.tags
        assert tags
        arguments = {"text": "a, b", "rows": [{"n": 1.5, "t": "c"}, True, None]}
        schema = {"properties": {"text": {"type": "string"}, "rows": {"type": "array"}}}
        text = json.dumps("a, b") if _quotes_like_json(tags) else f"{tags.quote}a, b{tags.unquote}"
        written = (
            f"{tags.first_lead}text{tags.after_key}{text}{tags.after_value}"
            f"{tags.lead}rows{tags.after_key}{json.dumps(arguments['rows'])}{tags.after_value}"
        )
        calls = self.parse(syntax.write([("f", written)]), [Function(name="f", parameters=schema)])
        return calls == [("f", json.dumps(arguments))]


def grammar(function: Function, tags: ArgumentTags, lark: Lark) -> str:
    """The function's arguments in the schema's order, of which the optional ones may be left out."""
    from_start = later = lark.rule('""')
    for parameter in reversed(_parameters(function)):
        pair = lark.rule(f"{lark.exactly(parameter.key + tags.after_key)} ({_value(parameter, tags, lark)})")
        first = f"{lark.exactly(tags.first_lead)} {pair} {later}"
        from_start = lark.rule(first if parameter.required else f"{first} | {from_start}")
        later = lark.rule(f"({lark.exactly(tags.lead)} {pair}){'' if parameter.required else '?'} {later}")
    return from_start


def _value(parameter: _Parameter, tags: ArgumentTags, lark: Lark) -> str:
    end = lark.exactly(tags.after_value)
    schema = parameter.schema
    if schema is None and _quotes_like_json(tags):
        schema = {"enum": list(parameter.choices)} if parameter.choices else {"type": "string"}
    if schema is not None:
        options = [f"{lark.rule(grammars.rule(Constraint.of_schema(schema)))} {end}"]
    elif parameter.choices:
        options = [
            lark.exactly(f"{tags.quote}{c}{tags.unquote}{tags.after_value}") for c in parameter.choices
        ]
    else:
        options = [f"{lark.exactly(tags.quote)} {lark.until(tags.unquote or tags.after_value)}"]
    if parameter.nullable:
        options.append(lark.exactly(f"null{tags.after_value}"))
    return " | ".join(options)


def _quotes_like_json(tags: ArgumentTags) -> bool:
    return tags.quote in ('"', "'")


def _is_intact(arguments: Json, function: Function) -> bool:
    """A value that spells a closing tag ends early. Then an argument is missing, or JSON is left as text."""
    return all(
        not (each.schema and isinstance(arguments[each.key], str))
        if each.key in arguments
        else not each.required
        for each in _parameters(function)
    )


def _types(function: Function) -> Json:
    """The parser casts a value to the first of its types that fits, and leaves a string alone."""
    return {
        each.key: {"type": list(_OTHER_TYPES) if each.schema else ["string", *["null"] * each.nullable]}
        for each in _parameters(function)
    }


def _parameters(function: Function) -> list[_Parameter]:
    root = function.parameters or {}
    properties, required = root.get("properties", {}), root.get("required", [])
    if root.get("additionalProperties") or root.keys() - _OBJECT_KEYWORDS:
        raise _Inexpressible
    if len(properties) * len(json.dumps(root.get("$defs"))) > _MAX_COPIED_CHARS:
        raise _Inexpressible
    if not (set(required) <= properties.keys() and all(re.fullmatch(r"\w+", key) for key in properties)):
        raise _Inexpressible
    return [_parameter(key, key in required, schema, root) for key, schema in properties.items()]


def _parameter(key: str, required: bool, schema: Any, root: Json) -> _Parameter:
    options = _options(schema, root)
    others = [option for option in options if option["type"] != "string"]
    if len(others) == len(options):
        return _Parameter(key, required, schema | {"$defs": root.get("$defs", {})})
    # Nothing tells a string from another value here, nor holds it to a pattern or a length.
    string, *more = (option for option in options if option["type"] == "string")
    if more or string.keys() - _STRING_KEYWORDS or any(option["type"] != "null" for option in others):
        raise _Inexpressible
    listed = [string["const"]] if "const" in string else string.get("enum", [])
    choices = [choice for choice in listed if isinstance(choice, str)]
    if listed and not (choices and all(choice == choice.strip() for choice in choices)):
        raise _Inexpressible
    nullable = any(option.keys() == {"type"} or None in option.get("enum", ()) for option in others)
    return _Parameter(key, required, None, choices, nullable)


def _options(schema: Any, root: Json, depth: int = 0) -> list[Json]:
    """The schema as alternatives that each have one type."""
    if not isinstance(schema, dict) or depth > 4:
        raise _Inexpressible
    keywords = schema.keys()
    if keywords == {"$ref"}:
        return _options(referred_to(schema, root), root, depth + 1)
    if keywords == {"anyOf"}:
        return [option for each in schema["anyOf"] for option in _options(each, root, depth + 1)]
    types = schema.get("type")
    if types is None and keywords == {"enum"} and all(isinstance(choice, str) for choice in schema["enum"]):
        types = "string"
    if not types:
        raise _Inexpressible
    return [schema | {"type": name} for name in ([types] if isinstance(types, str) else types)]
