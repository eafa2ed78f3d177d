"""A constraint as a grammar in llguidance's dialect of Lark. llguidance is imported on first use.

Only a constraint that has passed `checks` is safe to compile, and a schema only as that has left it.
"""

import json
import re
from functools import lru_cache

import orjson

from busload.kinds.generate.constraints import Constraint
from busload.kinds.generate.narrowing import has_control_characters
from busload.wire.results import Json

# JSON is laid out as `json.dumps` does it. A model then cannot spend tokens on whitespace, and all that
# lies between two values is forced, so it takes no steps.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# With \u, a model could respell a property's name, and so escape that property's schema.
_SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}


_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_ASCII_SIGN = re.compile(r"[\x00-/:-@\[-`{-\x7f]")


def grammar(constraint: Constraint) -> str:
    """A whole grammar, as `llguidance.LLMatcher` takes it."""
    return f"start: {rule(constraint)}\n"


@lru_cache(256)
def rule(constraint: Constraint) -> str:
    """What stands after the colon of a rule in a larger grammar: `f"answer: {rule(constraint)}\\n"`.

    It brings no names of its own into that grammar.
    """
    from llguidance import regex_to_lark

    match constraint.kind:
        case "json":
            return json_rule(orjson.loads(constraint.source))
        case "choice":
            # One expression, since a rule can have only 2,000 alternatives.
            return "/" + "|".join(map(_escaped, orjson.loads(constraint.source))) + "/"
        case "regex":
            return f"/{regex_to_lark(constraint.source, 'dw')}/"
        case "grammar":
            return f"%lark {{\n{as_lark(constraint.source)}\n}}"


def json_rule(schema: Json) -> str:
    """For a schema that is narrowed already."""
    options = _LAYOUT if has_control_characters(schema) else _LAYOUT | _SHORT_ESCAPES
    return "%json " + orjson.dumps(schema | {"x-guidance": options}).decode()


def is_gbnf(source: str) -> bool:
    return _GBNF_ROOT.search(source) is not None


def as_lark(source: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    return gbnf_to_lark(source) if is_gbnf(source) else source


def literal(text: str) -> str:
    """What matches just this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _escaped(text: str) -> str:
    return _ASCII_SIGN.sub(lambda sign: f"\\x{ord(sign[0]):02x}", text)
