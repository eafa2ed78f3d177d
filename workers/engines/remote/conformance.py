"""Whether a backend's finished answer is what was asked for. Some backends ignore what they lack."""

import asyncio
import json
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from pydantic_core import SchemaError, SchemaValidator, core_schema

from busload.errors import ItemError
from busload.kinds.generate import Constraint, GenerateBody, ToolCall, checker, grammars, trial
from busload.kinds.generate.schemas import Unsupported, drop, reduced
from busload.kinds.generate.strings import FORMAT_PATTERNS, LLGUIDANCE_FORMATS, without_needless_escapes


async def violation(body: GenerateBody, text: str, calls: Sequence[ToolCall]) -> ItemError | None:
    """The error for a whole answer, unless it is as the request demands."""
    functions = {function.name: function for function in body.callable_functions}
    if body.must_call and not calls:
        return _ignored("tool_choice", "it called no tool")
    if any(call.name not in functions for call in calls):
        return _ignored("tool_choice", "it called a tool that was not on offer")
    if len(calls) > 1 and not body.parallel_tool_calls:
        return _ignored("parallel_tool_calls", "it made several calls")
    if calls:
        param, texts = "tools", [(functions[call.name].constraint, call.arguments) for call in calls]
    elif constraint := body.constraint:
        param = "response_format" if body.response_format else "structured_outputs"
        texts = [(constraint, text)]
    else:
        return None
    # A tool that is not strict may have a schema that cannot be checked, so those come last.
    texts.sort(key=lambda pair: not pair[0].is_strict)
    verdict = await asyncio.wrap_future(checker.run(check_answer, texts))
    is_excused = verdict.is_unfinished and not texts[len(verdict.results)][0].is_strict
    return _ignored(param, verdict.problem) if verdict.problem and not is_excused else None


def _ignored(param: str, symptom: str) -> ItemError:
    message = f"the backend's answer does not follow {param}: {symptom}"
    return ItemError(message, code="constraint_ignored", param=param)


def check_answer(constraint: Constraint, text: str) -> None:
    """Raise how a text breaks a constraint, in words that quote neither. For a checker's process only."""
    if constraint.kind != "json":
        if not trial.accepts(grammars.grammar(constraint), text):
            raise Unsupported(f"it does not match the {constraint.kind}")
        return
    # Not by our grammar, since a backend may order and space its JSON as it likes.
    try:
        value = json.loads(text, parse_constant=int)  # which raises for NaN and Infinity
    except ValueError:
        raise Unsupported("it is not JSON") from None
    if error := next(_Validator(reduced(json.loads(constraint.source), drop)).iter_errors(value), None):
        raise Unsupported(f"it breaks the schema's {error.validator or 'false'}")


def _pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _is_found(without_needless_escapes(pattern), value):
        yield ValidationError("")


def _is_found(pattern: str, text: str) -> bool:
    """By Rust's rules, as llguidance has them: Python's `$` would let a newline follow."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(text)
    except SchemaError:  # the look-ahead in pydantic's pattern for a Decimal
        return re.search(pattern, text) is not None


def _format(_: Any, name: str, value: Any, __: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _has_format(name, value):
        yield ValidationError("")


def _has_format(name: str, text: str) -> bool:
    if name in LLGUIDANCE_FORMATS:
        return trial.accepts(f"start: {grammars.json_rule({'format': name})}", json.dumps(text))
    return name not in FORMAT_PATTERNS or re.fullmatch(FORMAT_PATTERNS[name], text) is not None


def _multiple_of(_: Any, step: float, value: Any, __: Any) -> Iterator[ValidationError]:
    """In decimal, as they were written: as floats, 0.3 is no multiple of 0.1."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("")


_Validator = validators.extend(
    Draft202012Validator, {"pattern": _pattern, "format": _format, "multipleOf": _multiple_of}
)
