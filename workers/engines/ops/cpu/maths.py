"""Functions of vectors, to about float32's precision. Each leaves a NaN as it is."""

from typing import get_args

from busload.workers.engines.ops.cpu.compiler import kernel
from busload.workers.engines.ops.cpu.simd import Vector, absolute, fma, splat, to_exponent, where_less
from busload.workers.engines.ops.interface import Activation

ACTIVATIONS = (None, *get_args(Activation))
_NONE, _GELU, _RELU, _SILU = map(ACTIVATIONS.index, (None, "gelu", "relu", "silu"))

# Adding this rounds a float32 to a whole number, and leaves that number's exponent field in the low bits.
_ROUNDER = 1.5 * 2**23 + 127


@kernel
def exp(x: Vector) -> Vector:
    """As 2 to a whole power, times a series in what is left. It is exactly 0 from -88 down."""
    x = where_less(x, -88.0, -88.0, where_less(88.0, x, 88.0, x))
    shifted = fma(x, 1.442695041, _ROUNDER)
    power = shifted - _ROUNDER
    rest = fma(power, 2.12194440e-4, fma(power, -0.693359375, x))  # ln 2, in two parts
    series = fma(fma(fma(rest, 1 / 720, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    return fma(fma(fma(series, rest, 0.5), rest, 1.0), rest, 1.0) * to_exponent(shifted)


@kernel
def tanh(x: Vector) -> Vector:
    return splat(1.0) - splat(2.0) / (exp(x + x) + 1.0)


@kernel
def activate(x: Vector, activation: int) -> Vector:
    """`activation` is an index of `ACTIVATIONS`."""
    if activation == _NONE:
        return x
    if activation == _RELU:
        return where_less(x, 0.0, 0.0, x)
    if activation == _GELU:
        return _gelu(x)
    # GELU's tanh form is a sigmoid too.
    slope = splat(-1.0) if activation == _SILU else fma(x * x, -0.0713548163, -1.5957691216)
    return x / (exp(x * slope) + 1.0)


@kernel
def _gelu(x: Vector) -> Vector:
    """The normal distribution's tail is formula 26.2.19 of Abramowitz and Stegun, which needs no `exp`."""
    size = absolute(x)
    root = fma(fma(fma(size, 5.383e-6, 4.88906e-5), size, 3.80036e-5), size, 3.2776263e-3)
    root = fma(fma(fma(root, size, 2.11410061e-2), size, 4.9867347e-2), size, 1.0)
    for _ in range(4):
        root *= root
    return where_less(x, 0.0, 0.0, x) - size * 0.5 / root
