"""`--schema`: the columns that a JSON schema's fields make, and their types."""

from copy import deepcopy
from functools import reduce
from typing import Any

from busload.errors import JobError
from busload.kinds.generate.schemas import Addresses
from busload.producers.jobs.columns import ColumnType, LongInt, widened

_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool, "null": None}
# With one of these, an object may need fields that its `properties` do not list.
_ADDS_FIELDS = {"$ref", "allOf", "anyOf", "oneOf", "if", "patternProperties", "minProperties"}
_MAX_DEPTH = 32
_MAX_VISITS = 20_000  # references can make a small schema describe a huge type


class AnswerSchema:
    """A schema of an object, and `closed`, the same with no room for fields that would have no column."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.closed = deepcopy(schema)
        self._visits = 0
        try:
            self._addresses = Addresses(self.closed)
            self._top = self._resolved(self.closed)
            self._required = list(self._top.get("required") or ())
            types = self._type_of(self._top, ())
        except (AttributeError, LookupError, TypeError, ValueError):
            raise JobError("--schema: it is no JSON schema, or has a $ref to something outside it") from None
        if not isinstance(types, dict):
            raise JobError(
                '--schema must describe an object that has only its "properties", which become the columns, '
                'as in {"type": "object", "properties": {"stars": {"type": "integer"}}}'
            )
        self.types: dict[str, ColumnType] = types

    def cells(self, answer: Any) -> dict[str, Any]:
        """A cell for each column. Raises `ValueError` or `OverflowError` if the columns cannot hold them."""
        if not isinstance(answer, dict) or not all(name in answer for name in self._required):
            raise ValueError("lacks a required field")
        return {name: _typed(answer.get(name), column_type) for name, column_type in self.types.items()}

    def _type_of(self, node: Any, within: tuple[int, ...]) -> ColumnType:
        """`within` names the nodes that this one lies in. A schema that holds itself has no fixed type."""
        self._visits += 1
        is_too_large = len(within) > _MAX_DEPTH or self._visits > _MAX_VISITS
        if isinstance(node, bool) or id(node) in within or is_too_large:
            return object
        within += (id(node),)
        if "enum" in node or "const" in node:
            return reduce(widened, node["enum"] if "enum" in node else [node["const"]], None)
        if "properties" not in node and (resolved := self._resolved(node)) is not node:
            return self._type_of(resolved, within)
        if "type" not in node and (options := node.get("anyOf") or node.get("oneOf")):
            return _common([self._type_of(option, within) for option in options])
        names = node.get("type", "object")
        names = [names] if isinstance(names, str) else names
        return _common([self._type_named(name, node, within) for name in names])

    def _type_named(self, name: str, node: dict[str, Any], within: tuple[int, ...]) -> ColumnType:
        if name == "array":
            items = node.get("items", True)
            is_tuple = "prefixItems" in node or isinstance(items, list)
            return [object if is_tuple else self._type_of(items, within)]
        if name in _SCALARS:
            return _SCALARS[name]
        if name != "object":
            raise JobError(f"--schema: {name!r} is no type; use object, array, {', '.join(_SCALARS)}")
        fields = node.get("properties") or {}
        # Other fields that are allowed outright stay, in a column of JSON. At the top, they would have none.
        takes_others = node.get("additionalProperties", False) is not False and node is not self._top
        is_open = takes_others or not _ADDS_FIELDS.isdisjoint(node)
        if is_open or not fields or not set(node.get("required") or ()) <= set(fields):
            return object
        node["additionalProperties"] = False
        return {field: self._type_of(value, within) or object for field, value in fields.items()}

    def _resolved(self, node: dict[str, Any]) -> Any:
        """What a node stands for, if it only points to another."""
        if len(node.get("allOf", ())) == 1 and "properties" not in node:  # pydantic 1 wraps a reference so
            return node["allOf"][0]
        if "$ref" not in node:
            return node
        if (target := self._addresses.target_of(node)) is None:
            raise LookupError
        return target


def _common(types: list[ColumnType]) -> ColumnType:
    """The type of a value that has one of these. Any column can hold null."""
    first, *others = [each for each in types if each is not None] or [None]
    if all(other == first for other in others):
        return first
    return float if all(each in (int, float) for each in (first, *others)) else object


def _typed(value: Any, column_type: ColumnType) -> Any:
    if value is None or column_type in (object, None):
        return value
    if isinstance(column_type, list) and isinstance(value, list):
        return [_typed(item, column_type[0]) for item in value]
    if isinstance(column_type, dict) and isinstance(value, dict):
        return {name: _typed(value[name], field) for name, field in column_type.items() if name in value}
    if type(value) in (int, float) and column_type is float:
        return float(value)
    if type(value) in (int, float) and column_type in (int, LongInt) and value == int(value):
        if not -(2**63) <= value < 2**63:
            raise OverflowError
        return int(value)
    if type(value) is not column_type:
        raise ValueError("has a field of the wrong type")
    return value
