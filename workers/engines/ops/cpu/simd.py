"""What the kernels are written in: vectors of `LANES` floats, and tiles of sums.

Only `_dot` names a CPU's own instructions. LLVM fits all the rest to whatever registers there are.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from busload.workers.engines.ops.cpu.native import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Builder,
    Native,
    Value,
    call,
    define,
    primitive,
)
from busload.workers.engines.ops.cpu.target import AVX2, AVX512, LANES, VNNI

Vector: TypeAlias = Any  # in a kernel. It has + - * /, with a vector or a number on the right
Tile: TypeAlias = Any

_FLOATS, _WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_HALF = LANES // 2
VECTOR = Native(_FLOATS)


def _like(value: Value, element: Any) -> Any:
    return ir.VectorType(element, value.type.count)


def _shuffled(builder: Builder, first: Value, second: Value, lanes: Any) -> Value:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def _spread(builder: Builder, value: Value) -> Value:
    lone = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, I32(0))
    return _shuffled(builder, lone, lone, [0] * LANES)


def _vector(builder: Builder, value: Value) -> Value:
    """A number stands for itself in every lane."""
    if isinstance(value.type, ir.IntType):
        value = builder.sitofp(value, F32)
    return value if value.type == _FLOATS else _spread(builder, builder.fptrunc(value, F32))


# Memory. Whatever a pointer's elements are, they are floats once they are loaded.


def _widened(builder: Builder, stored: Value) -> Value:
    if stored.type.element == I16:
        return builder.bitcast(builder.shl(builder.zext(stored, _WORDS), _WORDS(16)), _FLOATS)
    return builder.fpext(stored, _FLOATS)


def _narrowed(builder: Builder, vector: Value, element: Any) -> Value:
    """Rounded to the nearest. A byte holds a whole number plus 128."""
    if element == I8:
        bits = builder.bitcast(builder.fadd(vector, _FLOATS(2.0**23 + 128)), _WORDS)
        return builder.trunc(bits, _like(bits, I8))
    if element == I16:
        bits = builder.bitcast(vector, _WORDS)
        half = builder.add(builder.and_(builder.lshr(bits, _WORDS(16)), _WORDS(1)), _WORDS(0x7FFF))
        return builder.trunc(builder.lshr(builder.add(bits, half), _WORDS(16)), _like(bits, I16))
    return builder.fptrunc(vector, _like(vector, element))


def _lanes_at(builder: Builder, pointer: Value, lanes: int = LANES) -> Value:
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, lanes).as_pointer())


def _first_lanes(builder: Builder, count: Value) -> Value:
    return builder.icmp_signed("<", _WORDS(list(range(LANES))), _spread(builder, builder.trunc(count, I32)))


@primitive(VECTOR)
def load(builder: Builder, pointer: Value) -> Value:
    return _widened(builder, builder.load(_lanes_at(builder, pointer), align=1))


@primitive(VECTOR)
def load_halves(builder: Builder, low: Value, high: Value) -> Value:
    first, second = (builder.load(_lanes_at(builder, pointer, _HALF), align=1) for pointer in (low, high))
    return _widened(builder, _shuffled(builder, first, second, range(LANES)))


@primitive(VECTOR)
def load_first(builder: Builder, pointer: Value, count: Value) -> Value:
    """Reads no more than `count` lanes. The others are zero."""
    lanes, mask = _lanes_at(builder, pointer), _first_lanes(builder, count)
    name, stored = f"llvm.masked.load.v{LANES}{pointer.type.pointee.intrinsic_name}.p0", lanes.type.pointee
    return _widened(builder, call(builder, name, stored, lanes, I32(1), mask, stored(None)))


@primitive(types.none)
def store(builder: Builder, pointer: Value, vector: Value) -> None:
    builder.store(_narrowed(builder, vector, pointer.type.pointee), _lanes_at(builder, pointer), align=1)


@primitive(types.none)
def store_first(builder: Builder, pointer: Value, vector: Value, count: Value) -> None:
    """Writes no more than `count` lanes. A mask is slow on most CPUs, so only a row's end has one."""
    element = pointer.type.pointee
    narrow, lanes = _narrowed(builder, vector, element), _lanes_at(builder, pointer)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(narrow, lanes, align=1)
        with part:
            name = f"llvm.masked.store.v{LANES}{element.intrinsic_name}.p0"
            call(builder, name, ir.VoidType(), narrow, lanes, I32(1), _first_lanes(builder, count))


@primitive(types.none)
def scatter(builder: Builder, pointer: Value, stride: Value, vector: Value, count: Value) -> None:
    """`store_first`, with the lanes `stride` apart."""
    narrow = _narrowed(builder, vector, pointer.type.pointee)
    spilled = builder.bitcast(cgutils.alloca_once_value(builder, narrow), pointer.type)
    lanes = builder.select(builder.icmp_signed("<", count, I64(LANES)), count, I64(LANES))
    with cgutils.for_range(builder, lanes) as lane:
        value = builder.load(builder.gep(spilled, [lane.index]))
        builder.store(value, builder.gep(pointer, [builder.mul(lane.index, stride)]))


@primitive(types.none)
def prefetch(builder: Builder, pointer: Value) -> None:
    """Any address will do."""
    line = builder.bitcast(pointer, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))


# Arithmetic.


def _arithmetic(instruction: str, builder: Builder, first: Value, second: Value) -> Value:
    return getattr(builder, instruction)(first, _vector(builder, second))


define([operator.add, operator.iadd], [VECTOR], VECTOR, functools.partial(_arithmetic, "fadd"))
define([operator.sub, operator.isub], [VECTOR], VECTOR, functools.partial(_arithmetic, "fsub"))
define([operator.mul, operator.imul], [VECTOR], VECTOR, functools.partial(_arithmetic, "fmul"))
define([operator.truediv], [VECTOR], VECTOR, functools.partial(_arithmetic, "fdiv"))


def _fma(builder: Builder, *operands: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *(_vector(builder, x) for x in operands))


def _butterflies(builder: Builder, vector: Value, combine: Callable[[Value, Value, int], Value]) -> Value:
    """Combines each lane with the one whose number differs in a bit, for each bit in turn."""
    for bit in (LANES >> place for place in range(1, LANES.bit_length())):
        vector = combine(vector, _shuffled(builder, vector, vector, [n ^ bit for n in range(LANES)]), bit)
    return vector


@primitive(VECTOR)
def splat(builder: Builder, number: Value) -> Value:
    return _vector(builder, number)


@primitive(VECTOR)
def lane_numbers(builder: Builder) -> Value:
    return _FLOATS(list(map(float, range(LANES))))


@primitive(VECTOR)
def fma(builder: Builder, first: Value, second: Value, addend: Value) -> Value:
    return _fma(builder, first, second, addend)


@primitive(VECTOR)
def where_less(builder: Builder, first: Value, second: Value, if_so: Value, if_not: Value) -> Value:
    first, second, if_so, if_not = (_vector(builder, x) for x in (first, second, if_so, if_not))
    return builder.select(builder.fcmp_ordered("<", first, second), if_so, if_not)


@primitive(VECTOR)
def absolute(builder: Builder, vector: Value) -> Value:
    return call(builder, f"llvm.fabs.v{LANES}f32", _FLOATS, vector)


@primitive(VECTOR)
def to_exponent(builder: Builder, vector: Value) -> Value:
    """The floats whose exponent fields are the low bits of these."""
    return builder.bitcast(builder.shl(builder.bitcast(vector, _WORDS), _WORDS(23)), _FLOATS)


@primitive(VECTOR)
def from_integers(builder: Builder, sums: Value) -> Value:
    return builder.sitofp(builder.bitcast(sums, _WORDS), _FLOATS)


@primitive(VECTOR)
def hadamard(builder: Builder, vector: Value) -> Value:
    def sum_or_difference(own: Value, other: Value, bit: int) -> Value:
        return _fma(builder, own, _FLOATS([-1.0 if n & bit else 1.0 for n in range(LANES)]), other)

    return _butterflies(builder, vector, sum_or_difference)


@primitive(types.float32)
def total(builder: Builder, vector: Value) -> Value:
    sums = _butterflies(builder, vector, lambda own, other, _: builder.fadd(own, other))
    return builder.extract_element(sums, I32(0))


@primitive(types.float32)
def largest(builder: Builder, vector: Value) -> Value:
    def larger(own: Value, other: Value, _: int) -> Value:
        return builder.select(builder.fcmp_ordered("<", own, other), other, own)

    return builder.extract_element(_butterflies(builder, vector, larger), I32(0))


# Tiles: a few vectors of sums, which stay in registers while a matrix product is added up in them.


def _dot(builder: Builder, element: Any, sums: Value, inputs: Value, weights: Value) -> Value:
    """On one register. Each 32-bit lane holds two bfloat16s, or four bytes, and gains their products."""
    bits, words = 32 * _HALF, _like(sums, I32)
    if element == I16:
        pairs = (builder.bitcast(x, ir.VectorType(I16, 2 * _HALF)) for x in (inputs, weights))
        return call(builder, f"llvm.x86.avx512bf16.dpbf16ps.{bits}", sums.type, sums, *pairs)
    sums = builder.bitcast(sums, words)
    unsigned, signed = (builder.bitcast(x, ir.VectorType(I8, 4 * _HALF)) for x in (inputs, weights))
    if VNNI:
        sums = call(builder, f"llvm.x86.avx512.vpdpbusd.{bits}", words, sums, unsigned, signed)
    elif AVX2:
        bytewise, wordwise = ("pmaddubs.w.512", "pmaddw.d.512") if AVX512 else ("pmadd.ub.sw", "pmadd.wd")
        family, shorts = f"llvm.x86.{'avx512' if AVX512 else 'avx2'}", ir.VectorType(I16, 2 * _HALF)
        pairs = call(builder, f"{family}.{bytewise}", shorts, unsigned, signed)
        sums = builder.add(sums, call(builder, f"{family}.{wordwise}", words, pairs, shorts(1)))
    else:
        wide = _like(signed, I32)
        products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
        for nth in range(4):
            sums = builder.add(sums, _shuffled(builder, products, products, range(nth, 4 * _HALF, 4)))
    return builder.bitcast(sums, _like(sums, F32))


def _multiply_add(builder: Builder, sums: Value, inputs: Value, weights: Value, element: Any) -> Value:
    if element == F32:
        return _fma(builder, inputs, weights, sums)
    low, high = (
        _dot(builder, element, *(_shuffled(builder, x, x, lanes) for x in (sums, inputs, weights)))
        for lanes in (range(_HALF), range(_HALF, LANES))
    )
    return _shuffled(builder, low, high, range(LANES))


def _rows(builder: Builder, tile: Value, first: Value, stride: Value, count: Value) -> Iterator[Value]:
    """A pointer for each of a tile's rows. Those past `count` repeat the last."""
    for row in map(I64, range(tile.type.count)):
        row = builder.select(builder.icmp_signed("<", row, count), row, builder.sub(count, I64(1)))
        yield builder.gep(first, [builder.mul(row, stride)])


def zeros(rows: int) -> Callable[[], Tile]:
    tile = Native(ir.ArrayType(_FLOATS, rows))
    return primitive(tile)(lambda builder: tile.llvm(None))


@primitive(lambda tile, *_: tile)
def add_products(
    builder: Builder, tile: Value, inputs: Value, stride: Value, count: Value, k: Value, weights: Value
) -> Value:
    """Each row of the tile, plus `weights` times the `k`th 32 bits of its row of `inputs`."""
    for row, pointer in enumerate(_rows(builder, tile, inputs, stride, count)):
        word = _spread(builder, builder.load(builder.gep(builder.bitcast(pointer, F32.as_pointer()), [k])))
        sums = _multiply_add(builder, builder.extract_value(tile, row), word, weights, inputs.type.pointee)
        tile = builder.insert_value(tile, sums, row)
    return tile


@primitive(types.none)
def store_tile(builder: Builder, first: Value, stride: Value, count: Value, tile: Value) -> None:
    for row, pointer in enumerate(_rows(builder, tile, first, stride, count)):
        builder.store(builder.extract_value(tile, row), _lanes_at(builder, pointer), align=1)
