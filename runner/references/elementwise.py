"""Ops that treat each element by itself."""

from __future__ import annotations

import math

import numpy as np

from .magnitudes import size_of
from .numbers import FLOAT64, Array, Scalar, convert, float_or_default, operand, promote
from .table import reference


def _two_terms(self: Array, other: Array, *, alpha: Scalar) -> list[Array]:
    return [size_of(self) + size_of(alpha) * size_of(other)]


@reference("add.Tensor", magnitude=_two_terms)
def add(self: Array, other: Array, *, alpha: Scalar) -> Array:
    dtype = promote(self, other)
    return convert(operand(self, dtype) + operand(alpha, dtype) * operand(other, dtype), dtype)


@reference("sub.Tensor", magnitude=_two_terms)
def sub(self: Array, other: Array, *, alpha: Scalar) -> Array:
    dtype = promote(self, other)
    return convert(operand(self, dtype) - operand(alpha, dtype) * operand(other, dtype), dtype)


@reference("mul.Tensor", "mul.Scalar")
def mul(self: Array, other: Array | Scalar) -> Array:
    dtype = promote(self, other)
    return convert(operand(self, dtype) * operand(other, dtype), dtype)


def _in_common_dtype(*operands: Array | Scalar) -> list[Array]:
    dtype = promote(*operands)
    return [convert(x, dtype) for x in operands]


@reference("eq.Scalar")
def eq(self: Array, other: Array | Scalar) -> Array:
    return np.asarray(np.equal(*_in_common_dtype(self, other)))


@reference("ge.Scalar")
def ge(self: Array, other: Array | Scalar) -> Array:
    return np.asarray(np.greater_equal(*_in_common_dtype(self, other)))


@reference("logical_not")
def logical_not(self: Array) -> Array:
    return np.asarray(~self.astype(bool))


@reference("where.self")
def where(condition: Array, self: Array, other: Array) -> Array:
    chosen, otherwise = _in_common_dtype(self, other)
    return np.where(condition.astype(bool), chosen, otherwise)


@reference("hardtanh")
def hardtanh(self: Array, min_val: Scalar, max_val: Scalar) -> Array:
    x, low, high = (operand(value, self.dtype) for value in (self, min_val, max_val))
    return convert(np.minimum(np.maximum(x, low), high), self.dtype)


@reference("tanh")
def tanh(self: Array) -> Array:
    return convert(np.tanh(self.astype(FLOAT64)), float_or_default(self.dtype))


def _erfc(x: Array) -> Array:
    return np.fromiter(map(math.erfc, np.ravel(x).tolist()), FLOAT64).reshape(x.shape)


@reference("gelu", magnitude=lambda self, *, approximate: [size_of(self)])
def gelu(self: Array, *, approximate: str) -> Array:
    """x times the normal distribution function, in forms that do not cancel below zero."""
    x = operand(self, self.dtype)
    if approximate == "tanh":
        share = 1 / (1 + np.exp(-math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)))
    else:
        share = _erfc(-x / math.sqrt(2)) / 2
    return convert(x * share, self.dtype)
