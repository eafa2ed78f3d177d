"""An output's columns and their types, and the values that fill them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import orjson

from busload.errors import JobError
from busload.wire import fast_base64
from busload.wire.json_writer import one_line
from busload.wire.tagged import Packer, is_plain, unpack

# One of `str`, `bytes`, `int`, `float`, `bool` and `NUMPY_TYPES`; `[type]` for a list; `{name: type}` for a
# record; `object` for values that have no type in common; or None, for whatever they turn out to have.
ColumnType = Any

_MAX_FIELDS = 64  # of a record whose type is inferred; with more, its keys are data
_MAX_DEPTH = 16


class LongInt:
    """The inferred type of integers that a float would round, and so cannot share a column with one."""


# The numbers that a column can have, each with the type that it falls back on among others.
NUMPY_TYPES: dict[type, type] = {
    **dict.fromkeys((np.float16, np.float32, np.float64), float),
    **dict.fromkeys((np.int8, np.int16, np.int32, np.uint8, np.uint16, np.uint32), int),
    np.int64: LongInt,
    np.uint64: object,
    np.bool_: bool,
}
_WIDER: dict[type, set[type]] = {bool: {bool}, int: {int}, float: {int, float}, LongInt: {int, LongInt}}


@dataclass(frozen=True)
class Column:
    name: str
    type: ColumnType = None
    arrow_type: Any = None  # of a column kept from Parquet, whose values are `ArrowCell`s


ID = Column("id")
EMBEDDING = Column("embedding", [float])
TRUNCATED = Column("truncated", bool)
TASK_OUTPUT = Column("output")  # whose cells are `tagged`


@dataclass(slots=True)
class ArrowCell:
    """A value from Parquet: as JSON and bytes can hold it, and the place of the exact one."""

    value: Any
    array: Any
    index: int


def plain(cell: Any) -> Any:
    return cell.value if isinstance(cell, ArrowCell) else cell


def output_columns(kept: Sequence[Column], made: Sequence[Column]) -> list[Column]:
    """The id, the columns that come from the input, and those that the job makes. Raises if two clash.

    Letter case does not tell columns apart, since it does not in SQL or in a spreadsheet.
    """
    own_id = next((column for column in kept if column.name == ID.name), ID)
    columns = [own_id, *(column for column in kept if column is not own_id), *made]
    seen = set()
    for column in columns:
        if column.name.casefold() in seen:
            advice = "rename one, or drop it from --keep or the schema"
            raise JobError(f"the output would have two columns named {column.name!r}; {advice}")
        seen.add(column.name.casefold())
    return columns


def to_json(value: Any, *, line: bool = False) -> bytes:
    """Cells as JSON, with every digit of a `Decimal`. Raises `TypeError` if they are nested too deeply."""
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_PASSTHROUGH_DATACLASS
    encoded = orjson.dumps(value, _for_json, options)
    return one_line(encoded) + b"\n" if line else encoded


def _for_json(cell: Any) -> Any:
    match cell:
        case ArrowCell():
            return cell.value
        case Decimal():
            return orjson.Fragment(format(cell, "f"))
        case bytes():
            return fast_base64.encode(cell)
        case np.ndarray() if cell.dtype.type in NUMPY_TYPES or cell.dtype.kind in "SU":
            return cell.tolist()
    raise TypeError


def tagged(value: Any) -> Any:
    """A value as JSON that gives it back exactly, bytes and arrays included."""
    return value if is_plain(value) else Packer(sys.maxsize).pack(value)


def readable(cell: Any) -> Any:
    """A `tagged` cell for `to_json` or `to_text`. It keeps its tags if it has no other form."""
    if is_plain(cell):
        return cell
    try:
        to_json(value := unpack(cell))
    except TypeError:
        return cell
    return value


def to_text(cell: Any) -> str:
    """A cell as it stands in a prompt or a table: a string as it is, nothing for null, and else its JSON."""
    value = plain(cell)
    if value is None:
        return ""
    if isinstance(value, bytes):
        return fast_base64.encode(value)
    return value if isinstance(value, str) else to_json(value).decode()


def widened(known: ColumnType, value: Any, depth: int = 0) -> ColumnType:
    """The narrowest type that holds both the values of the type `known` and this one."""
    if value is None or known is object:
        return known
    if depth > _MAX_DEPTH:
        return object
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "SU":
            return widened(known, value.tolist(), depth)
        if value.dtype.type not in NUMPY_TYPES:
            return object
        value = list(value[:1]) if value.ndim else value[()]  # one number tells the type of all
    if isinstance(value, list) and isinstance(known, list | None):
        item_type = known[0] if known else None
        for item in value:
            item_type = widened(item_type, item, depth + 1)
        return [item_type]
    if isinstance(value, dict) and isinstance(known, dict | None):
        fields = dict(known or {})
        for name, field in value.items():
            fields[name] = widened(fields.get(name), field, depth + 1)
        return fields if len(fields) <= _MAX_FIELDS else object
    found = _type_of(value)
    if known is None or known is found:
        return found
    if isinstance(known, list | dict):
        return object
    both = {NUMPY_TYPES.get(known, known), NUMPY_TYPES.get(found, found)}
    return next((wide for wide in _WIDER if both <= _WIDER[wide]), object)


def _type_of(value: Any) -> type:
    if type(value) is not int or abs(value) <= 2**53:
        return type(value)
    return LongInt if -(2**63) <= value < 2**63 else object
