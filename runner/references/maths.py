"""Functions of one element."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .error_scales import size_of
from .numbers import (
    FLOAT64,
    Array,
    alone,
    convert,
    float_or_default,
    is_float,
    operand,
    rounded,
    widen,
)
from .table import reference

Unary = Callable[[Array], Array]


def on_each(function: Callable[[float], float], x: Array) -> Array:
    """For what `math` has and NumPy lacks."""
    return np.fromiter(map(function, np.ravel(x).tolist()), FLOAT64).reshape(x.shape)


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _of_floats(rounding: Unary) -> Unary:
    return lambda x: rounding(x) if is_float(x.dtype) else x


# Integers and bools give float32.
_REAL: dict[str, Unary] = {
    "acos": np.arccos,
    "acosh": np.arccosh,
    "asin": np.arcsin,
    "asinh": np.arcsinh,
    "atan": np.arctan,
    "atanh": np.arctanh,
    "cos": np.cos,
    "cosh": np.cosh,
    "erf": lambda x: on_each(math.erf, x),
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log10": np.log10,
    "log1p": np.log1p,
    "log2": np.log2,
    "reciprocal": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": sigmoid,
    "sin": np.sin,
    "sinh": np.sinh,
    "sqrt": np.sqrt,
    "tan": np.tan,
    "tanh": np.tanh,
}

# The dtype stays, and nothing is lost to rounding.
_EXACT: dict[str, Unary] = {
    "abs": np.abs,
    "bitwise_not": np.invert,
    "ceil": _of_floats(np.ceil),
    "floor": _of_floats(np.floor),
    "neg": np.negative,
    "round": _of_floats(np.rint),
    "sign": lambda x: np.where(x < 0, -1, x > 0),
    "trunc": _of_floats(np.trunc),
}


def of_reals(function: Unary) -> Unary:
    def apply(self: Array) -> Array:
        dtype = float_or_default(self.dtype)
        return rounded(function(widen(convert(self, dtype))), dtype)

    return apply


def _exact(function: Unary) -> Unary:
    return lambda self: convert(function(widen(alone(self))), self.dtype)


for _name, _function in _REAL.items():
    reference(_name)(of_reals(_function))
for _name, _function in _EXACT.items():
    reference(_name, exact=True)(_exact(_function))


@reference("isinf")
def isinf(self: Array) -> Array:
    return np.asarray(np.isinf(widen(alone(self))))


@reference("isnan")
def isnan(self: Array) -> Array:
    return np.asarray(np.isnan(widen(self)))


def _log_odds(self: Array, eps: float | None) -> Array:
    dtype = float_or_default(self.dtype)
    x = widen(convert(self, dtype))
    if eps is not None and eps >= 0:
        # The upper bound is rounded as in PyTorch: in float32, 1 - 1e-9 is 1 and clamps nothing.
        low = operand(eps, dtype)
        high = operand(1 - low, dtype)
        x = np.where(x < low, low, np.where(x > high, high, x))
    return np.asarray(np.log(x / (1 - x)))


def _of_logit(self: Array, eps: float | None) -> list[Array]:
    """Near one half the odds are near 1, and their relative error becomes an absolute one."""
    return [size_of(_log_odds(self, eps)) + 0.5]


@reference("logit", error_scale=_of_logit)
def logit(self: Array, eps: float | None) -> Array:
    return rounded(_log_odds(self, eps), float_or_default(self.dtype))
