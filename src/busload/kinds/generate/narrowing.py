"""The schema that llguidance is given. It may take fewer values than the caller's, and never takes more."""

import math
import re
from itertools import combinations, product
from typing import Any, NamedTuple

import orjson

from busload.kinds.generate.schemas import TYPES, GiveUp, reachable, reduced, referred_to
from busload.kinds.generate.strings import FORMAT_PATTERNS, for_llguidance, narrow_string
from busload.wire.results import Json

# llguidance holds numbers as floats.
_EXACT = 2**53 - 1
_MARGIN = 1e-9  # of a range, or of 1 if that is less

# Some versions of pydantic let a Decimal be a number, or a string with a pattern that begins so.
_DECIMAL_PATTERN = "^(?!^[-+.]*$)"

# What JSON writes with \u. Those with a short escape do not count.
_CONTROL_IN_JSON = re.compile(rb"\\\\|(\\u00|\x7f)")
_CONTROL_IN_PATTERN = re.compile(
    r"\[\^[^\]]*\]|\\([av]|(?:x|u00)(?:[01]|7[fF])|[xu]\{0*(?:1?[1-9a-fA-F]|10|7[fF])\})|\\."
)

_ABOUT_PARTS = frozenset({
    "properties", "patternProperties", "additionalProperties", "propertyNames", "required", "minProperties",
    "items", "prefixItems", "const", "enum",
})  # fmt: skip


def narrowed(schema: Json, give_up: GiveUp) -> Json:
    """A reduced schema, all of which llguidance can enforce exactly."""
    root = reduced(schema, give_up)
    nodes = reachable([root], root)
    # First, since it must know all that the caller's branches take.
    for node in nodes:
        if "oneOf" in node and not _keep_branches_apart(node, root):
            branches = node["oneOf"]
            why = "needs branches that differ in type, in value or in a constant property; use anyOf"
            give_up(node, "oneOf", why)
            _also_any_of(node, branches)
    combined = {id(node) for node in reachable([node for node in nodes if _combines(node)], root)}
    for node in nodes:
        if "propertyNames" in node:
            _spell_out_names(node, root, give_up)
    for node in reachable([root], root):
        _narrow_object(node, give_up, may_close=id(node) not in combined)
        _narrow_numbers(node, give_up)
        if "anyOf" in node:
            node["anyOf"] = [branch for branch in node["anyOf"] if not _is_decimal_text(branch)]
        if "oneOf" in node:
            _also_any_of(node, node.pop("oneOf"))
        if "string" in _types(node):
            narrow_string(node, give_up)
        else:
            node.pop("format", None)
        if _repeats_its_targets_type(node, root):
            del node["type"]
    if has_control_characters(root):
        for node in filter(_has_other_properties, reachable([root], root)):
            why = "must be false, since the schema asks for a control character"
            give_up(node, "additionalProperties", why)
            node["additionalProperties"] = False
    return root


def has_control_characters(schema: Json) -> bool:
    """Whether it needs the escape \\u. What a search matches outside its group is skipped."""
    nodes = reachable([schema], schema)
    patterns = (
        each for node in nodes for each in (node.get("pattern", ""), *node.get("patternProperties", ()))
    )
    in_patterns = (found for pattern in patterns for found in _CONTROL_IN_PATTERN.findall(pattern))
    return any(_CONTROL_IN_JSON.findall(orjson.dumps(schema))) or any(in_patterns)


def _repeats_its_targets_type(node: Json, root: Json) -> bool:
    """llguidance cannot follow a recursive reference that has anything beside it."""
    target = "$ref" in node and referred_to(node, root)
    return "type" in node and isinstance(target, dict) and target.get("type") == node["type"]


def _has_other_properties(node: Json) -> bool:
    has_named = node.get("properties") or node.get("patternProperties")
    return bool(has_named) and node.get("additionalProperties") is not False


def _also_any_of(node: Json, branches: list[Any]) -> None:
    if "anyOf" in node:
        node["allOf"] = [*node.get("allOf", ()), {"$comment": node["$comment"], "anyOf": branches}]
    else:
        node["anyOf"] = branches


def _combines(node: Json) -> bool:
    """Whether several schemas describe one value, so that none of them knows all of its properties."""
    applied = sum(keyword in node for keyword in ("$ref", "anyOf", "oneOf")) + len(node.get("allOf", ()))
    return "patternProperties" in node or applied + (not _ABOUT_PARTS.isdisjoint(node)) > 1


def _narrow_object(node: Json, give_up: GiveUp, *, may_close: bool) -> None:
    if "patternProperties" in node:
        node["patternProperties"] = {
            for_llguidance(pattern): each for pattern, each in node["patternProperties"].items()
        }
    properties = node.get("properties", {})
    required = set(node.get("required", ()))
    fewest = node.get("minProperties", 0)
    # Left open, an object invites a model to make up properties until its tokens run out.
    if may_close and properties and required <= properties.keys() and fewest <= len(properties):
        node.setdefault("additionalProperties", False)
    is_closed = node.get("additionalProperties") is False and "patternProperties" not in node
    if fewest > max(1, len(required)) and not is_closed:
        give_up(node, "minProperties", "cannot be enforced, since a made-up key may repeat")


def _spell_out_names(node: Json, root: Json, give_up: GiveUp) -> None:
    """The keys of pydantic's dictionaries and zod's records: a list of names, or one pattern."""
    forms = _forms(node["propertyNames"], root)
    asked = {key: value for form in forms for key, value in form.items() if key != "$comment"}
    value = node.get("additionalProperties", True)
    is_plain = len(forms) == 1 and asked.pop("type", "string") == "string"
    if is_plain and node.keys().isdisjoint({"properties", "patternProperties"}):
        if asked.keys() in ({"enum"}, {"const"}):
            node["properties"] = {name: value for name in _listed(asked) or () if isinstance(name, str)}
            node["additionalProperties"] = False
        elif pattern := _as_one_pattern(asked):
            node["patternProperties"] = {pattern: value}
            node["additionalProperties"] = False
        else:
            give_up(node, "propertyNames", "is supported only as an enum, a pattern or a length")
    else:
        give_up(node, "propertyNames", "is supported only for strings, and in place of properties")
    node.pop("propertyNames", None)


def _as_one_pattern(asked: Json) -> str | None:
    if asked.keys() <= {"minLength", "maxLength"}:
        return f"^(?s:.){{{asked.get('minLength', 0)},{asked.get('maxLength', '')}}}$"
    if asked.keys() == {"format"} and asked["format"] in FORMAT_PATTERNS:
        return f"^{FORMAT_PATTERNS[asked['format']]}$"
    return asked["pattern"] if asked.keys() == {"pattern"} else None


def _narrow_numbers(node: Json, give_up: GiveUp) -> None:
    for keyword in ("maximum", "exclusiveMaximum"):
        if node.get(keyword, 0) > _EXACT:
            node[keyword] = _EXACT
    for keyword in ("minimum", "exclusiveMinimum"):
        if node.get(keyword, 0) < -_EXACT:
            node[keyword] = -_EXACT
    for keyword in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "const", "enum"):
        if _is_inexact(node.get(keyword)):
            give_up(node, keyword, "has a number past 2**53, which cannot be enforced exactly")
    _mend_exclusive_bounds(node)


def _mend_exclusive_bounds(node: Json) -> None:
    """llguidance takes 7 as over 7 if the other bound is below 8, so add an inclusive bound just inside.

    Always, since the other bound may come from another schema, through `allOf`, `anyOf` or `$ref`.
    """
    low = max(node.get("exclusiveMinimum", -math.inf), node.get("minimum", -math.inf))
    high = min(node.get("exclusiveMaximum", math.inf), node.get("maximum", math.inf))
    if high <= low:
        return
    margin = min(high - low, 1) * _MARGIN
    if low == node.get("exclusiveMinimum") and low >= 0 and low % 1 == 0:
        node["minimum"] = max(low + margin, math.nextafter(low, high))
    if high == node.get("exclusiveMaximum") and high <= 0 and high % 1 == 0:
        node["maximum"] = min(high - margin, math.nextafter(high, low))


def _is_inexact(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _EXACT


def _is_decimal_text(branch: Json | bool) -> bool:
    return isinstance(branch, dict) and branch.get("pattern", "").startswith(_DECIMAL_PATTERN)


class _Shape(NamedTuple):
    """What is known of the values that a schema takes."""

    node: Json
    types: frozenset[str]
    values: frozenset[Any] | None  # all of them, if it lists them
    tags: dict[str, frozenset[Any]]  # the same for each property that does


def _keep_branches_apart(node: Json, root: Json) -> bool:
    """A grammar can only pick a branch, so `oneOf` needs branches of which no value can fit two."""
    branches = [[_shape(form, root) for form in _forms(branch, root)] for branch in node["oneOf"]]
    types = _types(node)
    pairs = (pair for two in combinations(branches, 2) for pair in product(*two))
    return all(_keep_apart(one, other, types) for one, other in pairs)


def _keep_apart(one: _Shape, other: _Shape, types: frozenset[str]) -> bool:
    """Whether no value can fit both. A property that tells them apart becomes required."""
    shared = types & one.types & other.types
    if not shared or (one.values is not None and other.values is not None and not one.values & other.values):
        return True
    for name, values in one.tags.items():
        if shared == {"object"} and values.isdisjoint(other.tags.get(name, values)):
            for node in (one.node, other.node):
                if name not in (required := node.get("required", [])):
                    node["required"] = [*required, name]
            return True
    return False


def _forms(schema: Json | bool, root: Json) -> list[Json]:
    """Schemas of which each of this one's values fits one or more, found through references and unions."""
    forms: list[Json] = []
    seen: set[int] = set()
    left = [schema]
    while left:
        node = left.pop()
        if isinstance(node, bool):
            forms += [{}] if node else []
        elif id(node) not in seen:
            seen.add(id(node))
            union = node.get("anyOf") or node.get("oneOf") or node.get("allOf", [])[:1]
            inner = [referred_to(node, root)] if "$ref" in node else union
            if inner and node.keys().isdisjoint({"type", "const", "enum", "properties"}):
                left += inner
            else:
                forms.append(node)
    return forms


def _shape(node: Json, root: Json) -> _Shape:
    tags = {name: _values(_forms(each, root)) for name, each in node.get("properties", {}).items()}
    return _Shape(node, _types(node), _values([node]), {name: tag for name, tag in tags.items() if tag})


def _values(forms: list[Json]) -> frozenset[Any] | None:
    lists = [_listed(form) for form in forms]
    if None in lists:
        return None
    # All arrays count as one value, and so do all objects, which errs towards refusing.
    return frozenset(type(v) if isinstance(v, list | dict) else v for listed in lists for v in listed or ())


def _listed(node: Json) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")


def _types(node: Json) -> frozenset[str]:
    """An integer counts as a number."""
    names = node.get("type", TYPES)
    return frozenset(
        "number" if name == "integer" else name for name in ([names] if isinstance(names, str) else names)
    )
