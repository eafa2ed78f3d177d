"""Trying a constraint on llguidance. That may take any time, so all of this is for a checker's process."""

import re
from functools import cache
from typing import TYPE_CHECKING

import orjson

from busload.kinds.generate import grammars
from busload.kinds.generate.constraints import ANY_OBJECT, Constraint
from busload.kinds.generate.narrowing import narrowed
from busload.kinds.generate.schemas import GiveUp, Unsupported, children, drop, reachable, refuse
from busload.wire.results import Json

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_REASON_CHARS = 200

_LARK_TEXT = re.compile(r'"(?:\\.|[^"\\])*"|(?://|#).*|/(?:\\.|[^/\\])+/')
# What would let in an unchecked schema, loosen llguidance, or end a text before the grammar does.
_LARK_EXTENSION = re.compile(
    r"%json|%llguidance(?!\s*\{\s*\})|\b(?:stop|max_tokens|temperature)(?=\s*=)|<[^<>\s]+>"
)
# Where the loss of any one of several keywords would mend a subschema, these are kept longest.
_KEPT_LONGEST = ("required", "prefixItems", "items", "additionalProperties", "properties", "type")


def enforceable(constraint: Constraint) -> str:
    """Its source as it will be enforced: a schema narrowed, and GBNF as Lark. Raises `Unsupported`."""
    from llguidance.gbnf_to_lark import GbnfToLarkError

    if constraint.kind == "json":
        return _enforceable_schema(constraint)
    if constraint.kind == "regex" and re.search(r"(?<!\\)(\\\\)*\\\Z", constraint.source):
        raise Unsupported("it ends in a lone backslash")  # llguidance would drop it
    try:
        if constraint.kind == "grammar":
            constraint = Constraint("grammar", _checked_lark(constraint.source))
        _check(grammars.grammar(constraint))
    except GbnfToLarkError as error:
        raise Unsupported(str(error)) from None
    return constraint.source


def accepts(lark: str, text: str) -> bool:
    """Whether a text is one of a grammar's."""
    matcher = _matcher(lark)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def _enforceable_schema(constraint: Constraint) -> str:
    give_up = refuse if constraint.is_strict else drop
    schema = narrowed(orjson.loads(constraint.source), give_up)
    if reason := _why_not(_lark(schema)):
        # llguidance does not say where it failed, so each part is tried alone, with references to anything.
        blanks = {"$defs": dict.fromkeys(schema["$defs"], True)}
        for part in filter(lambda part: isinstance(part, dict), [schema, *schema["$defs"].values()]):
            _drop_failing_keywords(part, blanks, give_up)
        if constraint.is_strict:
            raise Unsupported(reason)
        if _why_not(_lark(schema)):
            return ANY_OBJECT
    if not constraint.is_strict and "$ref" not in schema:
        schema["type"] = "object"
    for node in reachable([schema], schema):
        node.pop("$comment")
    return orjson.dumps(schema).decode()


def _drop_failing_keywords(node: Json, blanks: Json, give_up: GiveUp) -> None:
    """Give up the keywords on which llguidance fails, the innermost first."""

    def why_not(without: str = "") -> str | None:
        return _why_not(_lark({name: value for name, value in node.items() if name != without} | blanks))

    if not why_not():
        return
    for child in children(node):
        _drop_failing_keywords(child, blanks, give_up)
    others = [name for name in node if name not in ("$comment", "$defs", *_KEPT_LONGEST)]
    keywords = others + [name for name in _KEPT_LONGEST if name in node]
    while keywords and (reason := why_not()):
        keyword = next((name for name in keywords if not why_not(without=name)), keywords[0])
        keywords.remove(keyword)
        give_up(node, keyword, f"cannot be enforced: {reason}")


def _lark(schema: Json) -> str:
    return f"start: {grammars.json_rule(schema)}"


def _checked_lark(source: str) -> str:
    if not grammars.is_gbnf(source) and (found := _LARK_EXTENSION.search(_LARK_TEXT.sub("", source))):
        raise Unsupported(f"{found[0][:50]} is not supported in a grammar")
    lark = grammars.as_lark(source)
    _check(lark)  # by itself too: a stray brace could close the block that it is put in
    return lark


def _check(lark: str) -> None:
    if reason := _why_not(lark):
        raise Unsupported(reason)


def _why_not(lark: str) -> str | None:
    """Why no answer could begin under a grammar."""
    matcher = _matcher(lark)
    if not matcher.is_error():
        matcher.compute_bitmask()
    complaint = matcher.get_error() or "".join(matcher.get_grammar_warnings()[:1])
    if complaint.startswith("NoExtension"):
        return "no text can satisfy it"
    # A complaint about a regular expression draws it first, and any may go on to quote the grammar.
    found = re.search(r"^error: (.*)", complaint, re.MULTILINE)
    reason = found[1] if found else complaint.partition("\n")[0].rpartition("JSON schema: ")[2]
    return reason[:_REASON_CHARS] or None


def _matcher(lark: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher(_bytes(), lark, log_level=0, limits=LLParserLimits(verbose_errors=False))


@cache
def _bytes() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
