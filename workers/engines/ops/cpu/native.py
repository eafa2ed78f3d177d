"""Adds LLVM's own types and instructions to Numba, starting with raw pointers. Nothing checks a bound."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import templates
from numba.extending import intrinsic, lower_builtin, models, register_model

Pointer: TypeAlias = Any  # in a kernel. It is indexed and advanced by elements, and is false if it is null
Builder: TypeAlias = Any  # llvmlite's, which writes instructions
Value: TypeAlias = Any  # the result of one
Emitter = Callable[..., Value]

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()


class Native(types.Type):
    """A Numba type that is just an LLVM one."""

    def __init__(self, llvm: Any) -> None:
        self.llvm = llvm
        super().__init__(str(llvm))


register_model(Native)(lambda manager, native: models.PrimitiveModel(manager, native, native.llvm))

_ELEMENTS = {torch.float32: F32, torch.float16: F16, torch.bfloat16: I16, torch.uint8: I8, torch.int64: I64}
POINTERS = {dtype: Native(element.as_pointer()) for dtype, element in _ELEMENTS.items()}
FLOATS, WORDS = POINTERS[torch.float32], POINTERS[torch.int64]


def primitive(result: Any) -> Callable[[Emitter], Callable[..., Any]]:
    """Kernels call the function without its first argument, the builder, and get its instructions inline.

    `result` is the Numba type that it returns, or a function from its arguments' types to that.
    """

    def register(emit: Emitter) -> Any:
        return intrinsic(
            functools.wraps(emit)(lambda _, *given: (_signature(result, given), _lowering(emit)))
        )

    return register


def define(operations: Sequence[Any], on: Sequence[Native], result: Any, emit: Emitter) -> None:
    """The same for Python's operators, where the first operand's type is among `on`."""

    class Typing(templates.AbstractTemplate):
        def generic(self, given: Sequence[Any], _: Any) -> Any:
            return _signature(result, [*map(types.unliteral, given)]) if given and given[0] in on else None

    for operation in operations:
        templates.infer_global(operation)(Typing)
        for first in on:
            lower_builtin(operation, first, types.VarArg(types.Any))(_lowering(emit))


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _signature(result: Any, given: Sequence[Any]) -> Any:
    return (result if isinstance(result, types.Type) else result(*given))(*given)


def _lowering(emit: Emitter) -> Callable[..., Value]:
    return lambda context, builder, signature, values: emit(builder, *values)


@primitive(lambda pointer, like: like)
def view(builder: Builder, pointer: Value, like: Value) -> Value:
    return builder.bitcast(pointer, like.type)


@primitive(types.int64)
def per_line(builder: Builder, pointer: Value) -> Value:
    """How many of its elements a cache line holds."""
    return I64(
        64 // next(dtype.itemsize for dtype, kind in _ELEMENTS.items() if kind == pointer.type.pointee)
    )


def _advance(builder: Builder, pointer: Value, elements: Value) -> Value:
    return builder.gep(pointer, [elements])


def _read(builder: Builder, pointer: Value, index: Value) -> Value:
    return builder.load(_advance(builder, pointer, index))


def _write(builder: Builder, pointer: Value, index: Value, value: Value) -> None:
    narrowed = builder.fptrunc(value, F32) if pointer.type.pointee == F32 else value
    builder.store(narrowed, _advance(builder, pointer, index))


define([bool], list(POINTERS.values()), types.boolean, cgutils.is_not_null)
define([operator.add, operator.iadd], list(POINTERS.values()), lambda pointer, _: pointer, _advance)
define([operator.getitem], [FLOATS], types.float32, _read)
define([operator.getitem], [WORDS], types.int64, _read)
define([operator.setitem], [FLOATS, WORDS], types.none, _write)
