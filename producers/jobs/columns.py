"""An output's columns and their types, and the values that fill them."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import orjson

from busload.errors import JobError
from busload.wire.json_writer import one_line

# One of `str`, `int`, `float` and `bool`; `[type]` for a list; `{name: type}` for a record; `object` for
# values that have no type in common; or None, for whatever the values turn out to have.
ColumnType = Any

_MAX_FIELDS = 64  # of a record whose type is inferred; with more, its keys are data
_MAX_DEPTH = 16


class LongInt:
    """The inferred type of integers that a float would round, and so cannot share a column with one."""


@dataclass(frozen=True)
class Column:
    name: str
    type: ColumnType = None
    arrow_type: Any = None  # of a column kept from Parquet, whose values are `ArrowCell`s


ID = Column("id")
EMBEDDING = Column("embedding", [float])
TRUNCATED = Column("truncated", bool)


@dataclass(slots=True)
class ArrowCell:
    """A value from Parquet: as JSON can hold it, and the place of the exact one."""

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


def _for_json(cell: ArrowCell | Decimal) -> Any:
    return orjson.Fragment(format(cell, "f")) if isinstance(cell, Decimal) else cell.value


def to_text(cell: Any) -> str:
    """A cell as it stands in a prompt or a table: a string as it is, nothing for null, and else its JSON."""
    value = plain(cell)
    if value is None:
        return ""
    return value if isinstance(value, str) else to_json(value).decode()


def widened(known: ColumnType, value: Any, depth: int = 0) -> ColumnType:
    """The narrowest type that holds both the values of the type `known` and this one."""
    if value is None or known is object:
        return known
    if depth > _MAX_DEPTH:
        return object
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
    found = LongInt if type(value) is int and abs(value) > 2**53 else type(value)
    if known is None or known is found:
        return found
    for wider in (float, LongInt):
        if known in (int, wider) and found in (int, wider):
            return wider
    return object
