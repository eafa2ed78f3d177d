"""Whether a backend's finished answer is what was asked for. Some backends ignore what they lack."""

import asyncio
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

from jsonschema import Draft202012Validator, ValidationError, validators
from pydantic_core import SchemaError, SchemaValidator, core_schema

from busload.errors import ItemError
from busload.kinds.generate import Constraint, GenerateBody, ToolCall, checker, grammars, trial
from busload.kinds.generate.schemas import Unsupported, drop, reduced
from busload.kinds.generate.strings import FORMAT_PATTERNS, LLGUIDANCE_FORMATS, without_needless_escapes


@dataclass(frozen=True, slots=True)
class Expectation:
    """What a request demands of each answer."""

    constraint: Constraint | None
    constraint_field: str
    functions: dict[str, Constraint]  # those that it may call, by name
    must_call: bool
    may_call_several: bool

    @classmethod
    def of(cls, body: GenerateBody) -> Self | None:
        if not (body.tools or body.constraint):
            return None
        field = "response_format" if body.response_format else "structured_outputs"
        functions = {function.name: function.constraint for function in body.callable_functions}
        return cls(body.constraint, field, functions, body.must_call, body.parallel_tool_calls)

    async def breach(self, text: str, calls: Sequence[ToolCall]) -> ItemError | None:
        """The error for a whole answer, unless it is as demanded."""
        if self.must_call and not calls:
            return _ignored("tool_choice", "it called no tool")
        if any(call.name not in self.functions for call in calls):
            return _ignored("tool_choice", "it called a tool that was not on offer")
        if len(calls) > 1 and not self.may_call_several:
            return _ignored("parallel_tool_calls", "it made several calls")
        if calls:
            param, texts = "tools", [(self.functions[call.name], call.arguments) for call in calls]
        elif self.constraint:
            param, texts = self.constraint_field, [(self.constraint, text)]
        else:
            return None
        # A tool that is not strict may have a schema that cannot be checked, so those come last.
        texts.sort(key=lambda pair: not pair[0].is_strict)
        verdict = await asyncio.wrap_future(checker.run(check_answer, texts))
        is_excused = verdict.is_unfinished and not texts[len(verdict.results)][0].is_strict
        return _ignored(param, verdict.problem) if verdict.problem and not is_excused else None


def check_answer(constraint: Constraint, text: str) -> None:
    """For a checker's process only."""
    if symptom := mismatch(constraint, text):
        raise Unsupported(symptom)


def _ignored(param: str, symptom: str) -> ItemError:
    message = f"the backend's answer does not follow {param}: {symptom}"
    return ItemError(message, code="constraint_ignored", param=param)


def mismatch(constraint: Constraint, text: str) -> str | None:
    """How a text breaks a constraint, in words that quote neither."""
    if constraint.kind != "json":
        fits = trial.accepts(grammars.grammar(constraint), text)
        return None if fits else f"it does not match the {constraint.kind}"
    # Not by our grammar, since a backend may order and space its JSON as it likes.
    try:
        value = json.loads(text, parse_constant=int)  # which raises for NaN and Infinity
    except ValueError:
        return "it is not JSON"
    error = next(_Validator(reduced(json.loads(constraint.source), drop)).iter_errors(value), None)
    return None if error is None else f"it breaks the schema's {error.validator or 'false'}"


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
