"""Random JSON schemas that some value satisfies, random answers to a constraint, and a judge of them."""

import json
import random
import re
from decimal import Decimal

import jsonschema
from llguidance import LLMatcher, LLTokenizer

from busload.kinds.generate.grammars import grammar

_BYTES = LLTokenizer("byte")
_NAMES = [
    "a",
    "ab",
    "id",
    "größe",
    "two words",
    'q"uote',
    "back\\slash",
    "名",
    "line\nbreak",
    "<|endoftext|>",
]
_CONSTANTS = [None, True, 0, -7, 2.5, "", "é", "e\u0301", "\t", "🚌", [1, "x"], {"k": []}]
_PATTERNS = ["^[a-f]{2,5}$", r"^\d{3}-\w$", "^(on|off)+$", "^é.$", '^["/]$', "^b"]
_SHARED = {"$defs": {"tree": {"type": "array", "maxItems": 2, "items": {"$ref": "#/$defs/tree"}}}}


def random_schema(chance):
    return _SHARED | _schema(chance, depth=2)


def answers(constraint, count=25):
    """Texts that a model might give if it chose each byte at random, with a liking for ending things."""
    rng, start = random.Random(0), LLMatcher(_BYTES, grammar(constraint))
    for _ in range(count):
        matcher, text = start.deep_copy(), bytearray()
        while not matcher.is_stopped():
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            closers = [token for token in allowed if token in (*b'"]},', _BYTES.eos_token)]
            token = rng.choice(closers if closers and rng.random() < 0.3 else allowed)
            assert matcher.consume_token(token), matcher.get_error()
            text += bytes([token]) if token != _BYTES.eos_token else b""
        yield text.decode()


def check_answer(text, schema):
    """Numbers are read exactly, since a float would round one that lies just inside a bound."""
    value, exact = (json.loads(each, parse_float=_exact) for each in (text, json.dumps(schema)))
    jsonschema.Draft202012Validator(exact, format_checker=jsonschema.FormatChecker(["ipv4"])).validate(value)


def _exact(number):
    return Decimal(re.sub(r"([eE][-+]?\d{4})\d+", r"\1", number))  # a Decimal's exponent has a limit


def _schema(chance, depth):
    def inner():
        return _schema(chance, depth - 1)

    low = chance.randint(-30, 30)
    size = chance.randint(0, 3)
    names = chance.sample(_NAMES, size + 1)
    leaves = [
        lambda: {
            "type": chance.choice(["boolean", "null", "integer", "number", "string", ["null", "string"]])
        },
        lambda: {"type": "integer", "minimum": low, "maximum": low + chance.randint(0, 200)},
        lambda: {
            "type": "integer",
            "exclusiveMinimum": low,
            "maximum": 99,
            "multipleOf": chance.randint(2, 9),
        },
        lambda: {
            "type": "number",
            "minimum": low / 4,
            "exclusiveMaximum": low / 4 + chance.choice([0.5, 20]),
        },
        lambda: {"type": "string", "minLength": size, "maxLength": size + chance.randint(0, 4)},
        lambda: {"type": "string", "pattern": chance.choice(_PATTERNS)},
        lambda: {"type": "string", "format": "ipv4"},
        lambda: {"enum": chance.sample(_CONSTANTS, size + 1)},
        lambda: {"const": chance.choice(_CONSTANTS)},
        lambda: {"$ref": "#/$defs/tree"},
    ]
    branches = [
        lambda: {"type": "array", "items": inner(), "minItems": size // 2, "maxItems": size},
        lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": False, "minItems": 1},
        lambda: {"anyOf": [inner(), inner()]},
        lambda: {
            "type": "object",
            "properties": {name: inner() for name in names},
            "required": chance.sample(names, chance.randint(0, len(names))),
            "additionalProperties": chance.choice([False, False, {"type": "boolean"}]),
        },
    ]
    return chance.choice(branches if chance.random() < 0.4 * depth else leaves)()
