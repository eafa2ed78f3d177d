"""The keywords of JSON Schema that busload enforces, and a schema reduced to them."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urljoin

from busload.wire.results import Json

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames")
_LISTS_OF_SCHEMAS = ("prefixItems", "anyOf", "oneOf", "allOf")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_PLAIN = ("type", "const", "enum", "pattern", "format", "required", *_COUNTS, *_NUMBERS)

# These apply further schemas to the same value, and so may name more of an object's properties.
_IN_PLACE = frozenset({
    "$ref", "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentSchemas", "$dynamicRef",
    "$recursiveRef",
})  # fmt: skip
# Every assertion of drafts 4 to 2020-12 that we lack. Any other keyword that we do not know asserts nothing.
_LACKING = frozenset({
    "not", "if", "dependencies", "dependentSchemas", "dependentRequired", "$dynamicRef", "$recursiveRef",
    "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties",
})  # fmt: skip
_NO_OPS: dict[str, tuple[Any, ...]] = {
    "not": (False,),
    "uniqueItems": (False,),
    **dict.fromkeys(("dependencies", "dependentSchemas", "dependentRequired"), ({},)),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    "propertyNames": (True, {}, {"type": "string"}),
}

_PLACE_CHARS = 200


class Unsupported(ValueError):
    """A constraint is invalid, or cannot be enforced."""


# What to do about a subschema's keyword that cannot be enforced, given why: `refuse` or `drop`.
GiveUp = Callable[[Json, str, str], None]


def refuse(node: Json, keyword: str, why: str) -> None:
    raise Unsupported(f"the keyword {keyword!r} at {node['$comment']} {why}")


def drop(node: Json, keyword: str, why: str) -> None:
    """The properties that the keyword allowed stay allowed."""
    node.pop(keyword, None)
    if keyword in _MAPS_OF_SCHEMAS:
        node["additionalProperties"] = True
    elif keyword in _IN_PLACE:
        node.setdefault("additionalProperties", True)


def reduced(schema: Json, give_up: GiveUp) -> Json:
    """A schema of draft 2020-12 that takes the same values. Raises `Unsupported` for a malformed one.

    It has no annotations, but for each subschema's place in the original, as its `$comment`. What its
    references lead to is in its `$defs`.
    """
    reducer = _Reducer(schema, give_up)
    if (root := reducer.reduce(schema, "#")) is False:
        give_up(root := {"$comment": "#"}, "not", "allows no value")
    definitions: Json = {}
    # A loop, since a chain of references may be longer than Python's stack.
    while len(definitions) < len(reducer.targets):
        place, target = reducer.targets[len(definitions)]
        definitions[str(len(definitions))] = reducer.reduce(target, place)
    return {**root, "$defs": definitions}


def children(node: Json) -> Iterator[Json]:
    """A reduced schema's own subschemas, other than `true` and `false`."""
    found = [node.get(keyword) for keyword in _ONE_SCHEMA]
    for keyword in _LISTS_OF_SCHEMAS:
        found += node.get(keyword, ())
    for keyword in _MAPS_OF_SCHEMAS:
        found += node.get(keyword, {}).values()
    return (child for child in found if isinstance(child, dict))


def referred_to(node: Json, root: Json) -> Json | bool:
    target: Json | bool = root["$defs"][node["$ref"].removeprefix("#/$defs/")]
    return target


def reachable(starts: list[Json], root: Json) -> list[Json]:
    """These parts of a reduced schema, and all that they hold or refer to, each once."""
    found: dict[int, Json] = {}
    left = starts[::-1]
    while left:
        if id(node := left.pop()) not in found:
            found[id(node)] = node
            left += reversed(list(children(node)))
            if "$ref" in node and isinstance(target := referred_to(node, root), dict):
                left.append(target)
    return list(found.values())


class _Reducer:
    def __init__(self, root: Json, give_up: GiveUp) -> None:
        self.targets: list[tuple[str, Any]] = []
        self._give_up = give_up
        self._addresses = Addresses(root)
        self._references: dict[int, str] = {}  # by the id of their target

    def reduce(self, schema: Any, place: str) -> Any:
        place = place if len(place) <= _PLACE_CHARS else "..." + place[-_PLACE_CHARS:]
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise Unsupported(f"{place} must be a schema, which is an object or a boolean")
        if schema.get("not") in ({}, True):  # zod's `undefined`
            return False
        node: Json = {"$comment": place}
        for keyword, value in _modernised(schema).items():
            inside = f"{place}/{keyword}"
            if keyword in _LACKING:
                self._give_up(node, keyword, "is not supported")
            elif keyword in _ONE_SCHEMA:
                node[keyword] = self.reduce(value, inside)
            elif keyword in _LISTS_OF_SCHEMAS and isinstance(value, list):
                node[keyword] = [self.reduce(each, f"{inside}/{n}") for n, each in enumerate(value)]
            elif keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
                node[keyword] = {name: self.reduce(each, f"{inside}/{name}") for name, each in value.items()}
            elif keyword == "$ref" and isinstance(value, str):
                self._refer(node, schema)
            elif keyword in _PLAIN and _is_valid(keyword, value):
                node[keyword] = int(value) if keyword in _COUNTS else value
            elif keyword in ("$ref", *_PLAIN, *_LISTS_OF_SCHEMAS, *_MAPS_OF_SCHEMAS):
                refuse(node, keyword, "has an invalid value")
        return node

    def _refer(self, node: Json, schema: Json) -> None:
        target = self._addresses.target_of(schema)
        if target is None:
            why = 'must point to a part of this schema, as "#/$defs/name" does; nothing is fetched'
            self._give_up(node, "$ref", why)
            return
        if id(target) not in self._references:
            self._references[id(target)] = f"#/$defs/{len(self.targets)}"
            self.targets.append((schema["$ref"], target))
        node["$ref"] = self._references[id(target)]


class Addresses:
    """What a schema's references may name: its root, and each part that has an id or an anchor."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._is_draft_4 = "draft-04" in str(root.get("$schema"))
        self._named: dict[tuple[str, str], Json] = {("", ""): root}  # by address and anchor
        self._bases: dict[int, str] = {}  # the address that each part's references start from, by its id
        self._index(root, "")

    def target_of(self, schema: Json) -> Any:
        """What a part's `$ref` points to. None if that is not in this schema."""
        address, fragment = _joined(self._bases[id(schema)], schema["$ref"])
        if not fragment.startswith("/"):
            return self._named.get((address, fragment))
        target = _follow(fragment, self._named.get((address, "")))
        # Generators give parts an id, and still write their pointers from the root.
        return _follow(fragment, self._root) if target is None and schema["$ref"][0] == "#" else target

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, dict):
            if isinstance(name := value.get("$id", value.get("id")), str):
                address, anchor = _joined(base, name)
                self._named.setdefault((address, anchor), value)
                # In later drafts a part's `id` is only a label, so "#" inside it is the root.
                if "$id" in value or self._is_draft_4 or value is self._root:
                    base = address
            if isinstance(name := value.get("$anchor"), str):
                self._named.setdefault((base, name), value)
            self._bases[id(value)] = base
            value = list(value.values())
        for each in value if isinstance(value, list) else ():
            self._index(each, base)


def _joined(base: str, reference: str) -> tuple[str, str]:
    """An address, and the fragment after it."""
    address, _, fragment = reference.partition("#")
    try:
        return urljoin(base, address), unquote(fragment)
    except ValueError:
        return address, fragment


def _follow(pointer: str, target: Any) -> Any:
    try:
        for step in pointer.split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) else name]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def _modernised(schema: Json) -> Json:
    """With today's spelling of what older drafts spell otherwise, and without what asks for nothing."""
    node = {
        keyword: value
        for keyword, value in schema.items()
        if (value is not None or keyword == "const") and value not in _NO_OPS.get(keyword, ())
    }
    if node.keys().isdisjoint({"then", "else"}):
        node.pop("if", None)
    if isinstance(node.get("items"), list):
        node |= {"prefixItems": node["items"], "items": node.get("additionalItems", True)}
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if node.get(flag) is False:
            del node[flag]
        elif node.get(flag) is True and bound in node:
            node[flag] = node.pop(bound)
    for keyword, alone in (("unevaluatedItems", "items"), ("unevaluatedProperties", "additionalProperties")):
        if keyword in node and _IN_PLACE.isdisjoint(node):
            node.setdefault(alone, node.pop(keyword))
    return node


def _is_valid(keyword: str, value: Any) -> bool:
    if keyword in _COUNTS:
        return type(value) in (int, float) and value >= 0 and value % 1 == 0
    if keyword in _NUMBERS:
        return type(value) in (int, float) and (keyword != "multipleOf" or value > 0)
    match keyword:
        case "type":
            return all(name in TYPES for name in (value if isinstance(value, list) and value else [value]))
        case "required":
            return isinstance(value, list) and all(isinstance(name, str) for name in value)
        case "enum":
            return isinstance(value, list)
        case "pattern" | "format":
            return isinstance(value, str)
    return keyword == "const"
