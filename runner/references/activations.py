"""Activation functions and clamps."""

from __future__ import annotations

import math

import numpy as np

from .error_scales import finite, size_of, underflow_in, unless_lost, unless_overflowing
from .maths import on_each, sigmoid
from .numbers import Array, Scalar, convert, operand, promote, rounded, widen
from .table import reference


@reference("relu")
def relu(self: Array) -> Array:
    x = widen(self)
    return convert(np.where(x < 0, 0, x), self.dtype)


@reference("leaky_relu")
def leaky_relu(self: Array, negative_slope: Scalar) -> Array:
    x = widen(self)
    return rounded(np.where(x > 0, x, x * operand(negative_slope, self.dtype)), self.dtype)


def _of_elu(self: Array, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> list[Array]:
    """The exponent is a rounded product, whose error grows with it where it is positive."""
    x, gain = widen(self), size_of(alpha) * size_of(scale)
    exponent = x * input_scale
    curve = size_of(np.expm1(exponent)) * (1.5 + np.maximum(finite(exponent), 0) / 8)
    # Either factor may leave the dtype's range before the other brings it back.
    a, b = (unless_overflowing(f, self.dtype) + underflow_in(self.dtype) for f in (gain, curve))
    of_product = unless_lost(a * b, np.array(alpha * scale, float), curve, self.dtype)
    return [np.where(x > 0, 0, of_product)]


@reference("elu", error_scale=_of_elu)
def elu(self: Array, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Array:
    x, a, outer, inner = (operand(v, self.dtype) for v in (self, alpha, scale, input_scale))
    return rounded(np.where(x >= 0, x * outer, np.expm1(x * inner) * (a * outer)), self.dtype)


@reference("hardtanh")
def hardtanh(self: Array, min_val: Scalar, max_val: Scalar) -> Array:
    x, low, high = (operand(value, self.dtype) for value in (self, min_val, max_val))
    return rounded(np.minimum(np.maximum(x, low), high), self.dtype)


@reference("clamp", "clamp.Tensor")
def clamp(self: Array, min: Array | Scalar | None, max: Array | Scalar | None) -> Array:
    dtype = promote(*(x for x in (self, min, max) if x is not None))
    x = widen(convert(self, dtype))
    if min is not None:
        x = np.maximum(x, widen(convert(min, dtype)))
    if max is not None:
        x = np.minimum(x, widen(convert(max, dtype)))
    return convert(x, dtype)


@reference("gelu", error_scale=lambda self, *, approximate: [size_of(self)])
def gelu(self: Array, *, approximate: str) -> Array:
    """x times the normal distribution function, in forms that do not cancel below zero."""
    x = operand(self, self.dtype)
    if approximate == "tanh":
        share = sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    else:
        share = on_each(math.erfc, -x / math.sqrt(2)) / 2
    return rounded(x * share, self.dtype)


def _of_glu(self: Array, dim: int) -> list[Array]:
    """A gate too small for the dtype may be lost, however large the value that it scales."""
    value, gate = np.split(widen(self), 2, dim)
    share = sigmoid(gate)
    of_product = size_of(value) * (size_of(share) + underflow_in(self.dtype))
    return [unless_lost(of_product, value, share, self.dtype)]


@reference("glu", error_scale=_of_glu)
def glu(self: Array, dim: int) -> Array:
    value, gate = np.split(widen(self), 2, dim)
    return rounded(value * sigmoid(gate), self.dtype)
