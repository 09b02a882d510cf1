"""Formula functions in terms of simpler ones, for dialects that have no op for them.

Both arms of a choice are computed for every element, so an arm may hold rubbish where it is not
chosen, but it must not do what a dialect leaves undefined.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from opforge.core import dtypes

from .value import Value

NEEDLESS_FOR_INTEGERS = ("floor", "ceil", "trunc", "round", "isnan", "isinf")
_EXP_NEARS_OVERFLOW = 80.0  # in float32
_SQUARE_HIDES_ONE = 2.0**27  # in float64


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _sign(x: Value) -> Value:
    return x.builder.convert(x > 0, x.dtype) - x.builder.convert(x < 0, x.dtype)


def _leans_the_wrong_way(rest: Value, divisor: Value) -> Value:
    return rest.apply("ne", 0) & ((rest < 0) ^ (divisor < 0))


# Floats


def _mod(a: Value, b: Value) -> Value:
    rest = a.apply("fmod", b)
    moved = _leans_the_wrong_way(rest, b).choose(rest + b, rest)
    return rest.equals(0).choose((b < 0).choose(a.like(-0.0), 0), moved)


def _floor_div(a: Value, b: Value) -> Value:
    """Not floor(a / b), whose quotient may round up to a whole number."""
    rest, quotient = a.apply("fmod", b), a / b
    nearly_whole = (a - rest) / b - a.builder.convert(_leans_the_wrong_way(rest, b), a.dtype)
    below = nearly_whole.apply("floor")
    whole = (nearly_whole - below > 0.5).choose(below + 1, below)
    return b.equals(0).choose(quotient, nearly_whole.equals(0).choose(quotient * 0, whole))


def _other_leg(x: Value) -> Value:
    return ((1 - x) * (1 + x)).apply("sqrt")


def _half_exp(size: Value) -> Value:
    """exp(size) / 2, which is finite for a little longer than exp(size) is."""
    root = (0.5 * size).apply("exp")
    return (0.5 * root) * root


def _sinh(x: Value) -> Value:
    grown = x.apply("expm1")
    shrunk = (-x).apply("expm1")
    large = _half_exp(abs(x))
    return (abs(x) > _EXP_NEARS_OVERFLOW).choose(
        (x < 0).choose(-large, large), x.equals(0).choose(x, 0.5 * (grown - shrunk))
    )


def _cosh(x: Value) -> Value:
    grown = abs(x).apply("exp")
    return (abs(x) > _EXP_NEARS_OVERFLOW).choose(_half_exp(abs(x)), 0.5 * (grown + 1 / grown))


def _odd(x: Value, of_size: Value) -> Value:
    return (x < 0).choose(-of_size, x.equals(0).choose(x, of_size))


def _log_of_double(size: Value) -> Value:
    return size.apply("log") + math.log(2)


def _asinh(x: Value) -> Value:
    size, square = abs(x), x * x
    usual = (size + square / (1 + (1 + square).apply("sqrt"))).apply("log1p")
    return _odd(x, (size > _SQUARE_HIDES_ONE).choose(_log_of_double(size), usual))


def _acosh(x: Value) -> Value:
    usual = (x - 1 + ((x - 1) * (x + 1)).apply("sqrt")).apply("log1p")
    return (x < 1).choose(math.nan, (x > _SQUARE_HIDES_ONE).choose(_log_of_double(x), usual))


OF_FLOATS: dict[str, Callable[..., Value]] = {
    "sign": _sign,
    "isnan": lambda x: x.apply("ne", x),
    "isinf": lambda x: abs(x).equals(math.inf),
    "trunc": lambda x: (x < 0).choose(x.apply("ceil"), x.apply("floor")),
    "mod": _mod,
    "floor_div": _floor_div,
    "log2": lambda x: x.apply("log") * (1 / math.log(2)),
    "log10": lambda x: x.apply("log") * (1 / math.log(10)),
    "atan": lambda x: x.apply("atan2", 1),
    "asin": lambda x: x.apply("atan2", _other_leg(x)),
    "acos": lambda x: _other_leg(x).apply("atan2", x),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: _odd(x, 0.5 * (2 * abs(x) / (1 - abs(x))).apply("log1p")),
    "divide": lambda a, b: a / b,
}

# erf is 1 to the last bit from here on; the terms of its series; the degree of its tail's fit.
_ERF_PRECISION = {"float32": (4.0, 10, 5), "float64": (6.0, 18, 14)}


@functools.cache
def _erf_tail(end: float, degree: int) -> tuple[float, float, list[float]]:
    """erfc(x) exp(x^2) on [1, end], as a polynomial in offset + scale / (x + 2)."""
    scale = 2 / (1 / 3 - 1 / (end + 2))
    offset = 1 - scale / 3
    # Chebyshev interpolation. NumPy's own rounds too much for float64.
    angles = [math.pi * (i + 0.5) / (degree + 1) for i in range(degree + 1)]
    points = (scale / (math.cos(angle) - offset) - 2 for angle in angles)
    samples = [(a, math.erfc(x) * math.exp(x * x)) for a, x in zip(angles, points, strict=True)]
    series = [
        math.fsum(y * math.cos(k * angle) for angle, y in samples) * (2 if k else 1) / (degree + 1)
        for k in range(degree + 1)
    ]
    return offset, scale, [float(c) for c in np.polynomial.chebyshev.cheb2poly(series)]


def erf(x: Value) -> Value:
    end, terms, degree = _ERF_PRECISION[x.dtype]
    factor = 2 / math.sqrt(math.pi)
    series = [factor * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(terms)]
    offset, scale, tail = _erf_tail(end, degree)
    size = abs(x).apply("min", end)
    square = size * size
    far = 1 - (-square).apply("exp") * polynomial(offset + scale / (size + 2), tail)
    return (size < 1).choose(x * polynomial(square, series), (x < 0).choose(-far, far))


# Integers. "quotient" and "remainder" truncate, and are undefined where C's division is. So are
# the "bare_" shifts where C's are.


def _harmless(divisor: Value) -> Value:
    """0 and -1 become 1, which leaves the right remainder."""
    is_zero = divisor.equals(0)
    return (is_zero if divisor.dtype in dtypes.UNSIGNED else is_zero | divisor.equals(-1)).choose(
        1, divisor
    )


def _integer_divide(a: Value, b: Value) -> Value:
    quotient = a.apply("quotient", _harmless(b))
    if a.dtype in dtypes.SIGNED:
        quotient = b.equals(-1).choose(-a, quotient)
    return b.equals(0).choose(0, quotient)


def _integer_mod(a: Value, b: Value) -> Value:
    rest = a.apply("fmod", b)
    return _leans_the_wrong_way(rest, b).choose(rest + b, rest)


def _integer_floor_div(a: Value, b: Value) -> Value:
    is_above = _leans_the_wrong_way(a.apply("fmod", b), b)
    return _integer_divide(a, b) - a.builder.convert(is_above, a.dtype)


def _integer_pow(base: Value, power: Value) -> Value:
    """By squaring. A negative power is a fraction, and so 0, unless the base is 1 or -1."""
    result, factor = base.like(1), base
    for bit in range(dtypes.integer_range(base.dtype)[1].bit_length()):
        result = power.apply("bit_and", 1 << bit).equals(0).choose(result, result * factor)
        factor = factor * factor
    if base.dtype in dtypes.UNSIGNED:
        return result
    return ((power < 0) & abs(base).apply("ne", 1)).choose(0, result)


def _shifted(name: str, a: Value, count: Value) -> Value:
    """A count that is negative or past the top bit shifts every bit out."""
    possible = count.apply("max", 0).apply("min", 8 * dtypes.ITEM_SIZE[a.dtype] - 1)
    rest = a.like(0) if name == "bare_shift_left" else (a < 0).choose(a.like(-1), 0)
    return possible.equals(count).choose(a.apply(name, possible), rest)


OF_INTEGERS: dict[str, Callable[..., Value]] = {
    "sign": _sign,
    "abs": lambda x: x if x.dtype in dtypes.UNSIGNED else x.apply("max", -x),
    "fmod": lambda a, b: a.apply("remainder", _harmless(b)),
    "divide": _integer_divide,
    "mod": _integer_mod,
    "floor_div": _integer_floor_div,
    "pow": _integer_pow,
    "shift_left": functools.partial(_shifted, "bare_shift_left"),
    "shift_right": functools.partial(_shifted, "bare_shift_right"),
}
