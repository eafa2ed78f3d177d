"""Bytes and NumPy arrays in JSON. Each is an object with exactly these keys, which is called a tag:

    {"__type__": "base64", "__value__": BASE64}              bytes, as kombu writes and reads them
    {"__type__": "bytes", "__value__": TEXT}                 the same, where they are UTF-8
    {"__array__": BYTES, "dtype": "<f4", "shape": [2, 3]}    an array, in C order
    {"__dict__": [[KEY, VALUE], ...]}                        an object that would be taken for a tag

An array has no `__type__` of its own, since stock Celery refuses a result with one that it does not know.
"""

import math
import re
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from pydantic import BaseModel

from busload.wire import fast_base64
from busload.wire.json_writer import dataclass_fields
from busload.wire.limits import MAX_NESTING

_BYTES_KEYS = {"__type__", "__value__"}
_ARRAY_KEYS = {"__array__", "dtype", "shape"}
_ESCAPE_KEYS = {"__dict__"}
_TAG_MARKS = {"__type__", "__array__", "__dict__"}
_SCALARS = frozenset({str, int, float, bool, type(None), np.float32, np.float64, np.int64})
_JSON_TYPES = _SCALARS | {dict, list}

# NumPy's own parser takes much more, such as lists of fields.
_DTYPE = re.compile(r"[<>|=]?[A-Za-z]{1,12}[0-9]{0,7}(\[([1-9][0-9]{0,5})?[A-Za-z]{1,2}\])?")
_DTYPE_KINDS = "biufcmMSU"
_DTYPE_RULE = "an array must hold numbers, booleans, times or strings of a fixed width"
_MAX_DIMENSIONS = 32
# An empty array takes no bytes whatever its other lengths are, but its `tolist()` or `sum(0)` does.
_MAX_EMPTY_EXTENT = 2**25


class TooLarge(Exception):
    """The bytes and arrays alone are past the limit."""


class Packer:
    """Turns one value into what `write_json` takes. Raises `ValueError`, `RecursionError` or `TooLarge`."""

    def __init__(self, limit: int, *, arrays_as_lists: bool = False) -> None:
        self.has_tagged = False
        self._room = limit
        self._arrays_as_lists = arrays_as_lists

    def pack(self, value: Any) -> Any:
        if isinstance(value, dict):
            members = {key: self.pack(member) for key, member in value.items()}
            return self._tag({"__dict__": list(members.items())}) if _is_tag(value) else members
        if isinstance(value, list | tuple):
            return value if _are_scalars(value) else [self.pack(member) for member in value]
        if type(value) in _SCALARS:
            return value
        if isinstance(value, bytes | bytearray):
            self._spend(len(value))
            return self._pack_bytes(bytes(value))
        if isinstance(value, np.ndarray):
            return self._pack_array(value)
        if isinstance(value, BaseModel):
            return self.pack(value.model_dump())
        fields = dataclass_fields(value)
        return self.pack(fields) if fields else value

    def _pack_bytes(self, data: bytes) -> dict[str, Any]:
        return self._tag({"__type__": "base64", "__value__": fast_base64.encode(data)})

    def _pack_array(self, array: np.ndarray) -> Any:
        if array.dtype.kind not in _DTYPE_KINDS:
            held = "records" if array.dtype.kind == "V" else array.dtype.name
            raise ValueError(f"{_DTYPE_RULE}, not {held}; convert it with .astype() or .tolist()")
        if np.ma.isMaskedArray(array):
            raise ValueError("a masked array would lose its mask; convert it with .filled()")
        _check_shape(array.shape)
        self._spend(array.nbytes)
        if not self._arrays_as_lists:
            data = self._pack_bytes(array.tobytes())
            return {"__array__": data, "dtype": array.dtype.str, "shape": array.shape}
        if array.dtype.kind not in "biufM":
            return self.pack(array.tolist())
        # orjson writes no other layout. `[()]` makes a scalar of an array with no dimensions.
        return np.asarray(array, array.dtype.newbyteorder("="), order="C")[()]

    def _tag(self, tag: dict[str, Any]) -> dict[str, Any]:
        self.has_tagged = True
        return tag

    def _spend(self, size: int) -> None:
        """Before anything is copied, since a view or a repeated reference may stand for any amount."""
        self._room -= size
        if self._room < 0:
            raise TooLarge


def unpack(value: Any) -> Any:
    """The reverse of `Packer.pack`, with arrays that can be written to. Raises `ValueError` at a bad tag."""
    if isinstance(value, list | tuple):
        return value if _are_scalars(value) else [unpack(member) for member in value]
    if not isinstance(value, dict):
        return value
    if not _is_tag(value):
        return {key: unpack(member) for key, member in value.items()}
    if "__array__" in value:
        return _unpack_array(value)
    return _unpack_pairs(value["__dict__"]) if "__dict__" in value else _unpack_bytes(value)


def is_plain(value: Any) -> bool:
    """Whether it is JSON with no tag, within the limit on nesting. Quick, and may say no when it is."""
    if type(value) in _SCALARS:
        return True
    level = [value]
    for _ in range(MAX_NESTING):
        types = set(map(type, level))
        if types <= _SCALARS:
            return True
        dicts, lists = _of_type(dict, level, types), _of_type(list, level, types)
        if not (types <= _JSON_TYPES and _TAG_MARKS.isdisjoint(chain.from_iterable(dicts))):
            break
        level = [*chain.from_iterable(lists), *chain.from_iterable(map(dict.values, dicts))]
    return False


def _of_type(wanted: type, values: list[Any], types: set[type]) -> list[Any]:
    if wanted not in types:
        return []
    return values if len(types) == 1 else [each for each in values if type(each) is wanted]


def _are_scalars(members: list[Any] | tuple[Any, ...]) -> bool:
    return _SCALARS.issuperset(map(type, members))


def _is_tag(value: dict[Any, Any]) -> bool:
    keys = value.keys()
    if keys == _BYTES_KEYS:
        return isinstance(value["__type__"], str) and value["__type__"] in ("base64", "bytes")
    return keys in (_ARRAY_KEYS, _ESCAPE_KEYS)


def _unpack_bytes(tag: dict[str, Any]) -> bytes:
    text = tag["__value__"]
    if not isinstance(text, str):
        raise ValueError("the __value__ of bytes must be a string")
    if tag["__type__"] == "bytes":
        return text.encode()
    try:
        return fast_base64.decode(text)
    except ValueError:
        raise ValueError("the __value__ of bytes must be base64, with padding and no line breaks") from None


def _unpack_pairs(pairs: Any) -> dict[str, Any]:
    if not (isinstance(pairs, list) and all(map(_is_pair, pairs))):
        raise ValueError("__dict__ must be a list of [key, value] pairs")
    return {key: unpack(member) for key, member in pairs}


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str)


def _unpack_array(tag: dict[str, Any]) -> np.ndarray:
    dtype, shape = _read_dtype(tag["dtype"]), tag["shape"]
    _check_shape(shape)
    if not isinstance(data := unpack(tag["__array__"]), bytes):
        raise ValueError('__array__ must be bytes, as in {"__type__": "base64", "__value__": "AAA="}')
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"an array of that shape and dtype takes {size:,} bytes, but it has {len(data):,}")
    return np.ndarray(shape, dtype, bytearray(data))


def _read_dtype(name: Any) -> np.dtype[Any]:
    if isinstance(name, str) and _DTYPE.fullmatch(name):
        with suppress(TypeError, ValueError, DeprecationWarning):
            dtype = np.dtype(name)
            if dtype.kind in _DTYPE_KINDS and dtype.itemsize:
                return dtype
    raise ValueError(f"{_DTYPE_RULE}, with a dtype such as 'float32' or '<f4'")


def _check_shape(shape: Any) -> None:
    is_short = isinstance(shape, list | tuple) and len(shape) <= _MAX_DIMENSIONS
    if not (is_short and all(type(length) is int and 0 <= length < 2**63 for length in shape)):
        raise ValueError(f"an array's shape must be a list of up to {_MAX_DIMENSIONS} lengths")
    if 0 in shape and math.prod(filter(None, shape)) > _MAX_EMPTY_EXTENT:
        raise ValueError(f"an empty array's other lengths may multiply to at most {_MAX_EMPTY_EXTENT:,}")
