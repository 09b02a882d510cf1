"""The float32 functions that TOSA 1.0 lacks, or defines for only some arguments."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from ..ir.maths import polynomial
from ..ir.value import Value

_LN2_TOP = 2839 / 4096
_BINADES = 277  # from the smallest float32 denormal to the largest finite number


def _has_sign_bit(x: Value) -> Value:
    return (x < 0) | (1 / x < 0)


def _is_odd(whole: Value) -> Value:
    return (whole - (whole * 0.5).apply("floor") * 2).equals(1)


def _div(a: Value, b: Value) -> Value:
    if a.is_all(1):
        return b.apply("reciprocal")
    # The reciprocal of an extreme divisor would overflow or lose bits.
    size = abs(b)
    scale = (size < 2.0**-100).choose(2.0**64, (size > 2.0**100).choose(b.like(2.0**-64), 1))
    return (a * scale) * (1 / (b * scale))


def _divide(a: Value, b: Value) -> Value:
    """A whole quotient comes out whole, so that it can be truncated."""
    quotient = a / b
    whole = (quotient + 0.5).apply("floor")
    return ((whole * b).equals(a) & (abs(quotient) > 0.5)).choose(whole, quotient)


def _round(x: Value) -> Value:
    below = x.apply("floor")
    rest = x - below
    return ((rest > 0.5) | (rest.equals(0.5) & _is_odd(below))).choose(x.apply("ceil"), below)


def _fmod(a: Value, b: Value) -> Value:
    """Long division, one bit at a time: each subtraction is exact."""
    multiples = [abs(b)]
    while len(multiples) < _BINADES and not multiples[-1].is_all(math.inf):
        multiples.append(multiples[-1] + multiples[-1])
    rest = abs(a)
    for multiple in reversed(multiples):
        rest = (rest >= multiple).choose(rest - multiple, rest)
    is_defined = (abs(a) < math.inf) & (abs(b) > 0)
    return is_defined.choose(_has_sign_bit(a).choose(rest * -1, rest), math.nan)


def _expm1(x: Value) -> Value:
    series = polynomial(x, [1 / math.factorial(n + 1) for n in range(9)])
    return (abs(x) < 0.5).choose(x * series, x.apply("exp") - 1)


def _log1p(x: Value) -> Value:
    """The factor makes up for the rounding of 1 + x."""
    grown = 1 + x
    log = grown.apply("log")
    return grown.equals(1).choose(x, (x > 2.0**24).choose(log, log * (x * (1 / (grown - 1)))))


def _tanh(x: Value) -> Value:
    """TOSA bounds only the absolute error of tanh, so a Pade approximant stands in near zero."""
    square = x * x
    shortfall = polynomial(square, [315, 14]) * (1 / polynomial(square, [945, 420, 15]))
    return (abs(x) < 0.75).choose(x * (1 - square * shortfall), x.apply("bare_tanh"))


def _angle(slope: Value) -> Value:
    """atan of a number that is not negative, by its series after a turn of 0, 45 or 90 degrees."""
    is_steep, is_flat = slope > math.tan(3 * math.pi / 8), slope < math.tan(math.pi / 8)
    rest = is_flat.choose(slope, is_steep.choose(-(1 / slope), (slope - 1) * (1 / (slope + 1))))
    turn = is_flat.choose(0, is_steep.choose(slope.like(math.pi / 2), math.pi / 4))
    return turn + rest * polynomial(rest * rest, [(-1) ** n / (2 * n + 1) for n in range(9)])


def _atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    is_level = rise.equals(0) & run.equals(0)
    angle = _angle(is_level.choose(0, rise.equals(run).choose(1, rise / run)))
    angle = _has_sign_bit(x).choose(math.pi - angle, angle)
    return _has_sign_bit(y).choose(angle * -1, angle)


def _top_half(x: Value) -> Value:
    """The leading 12 bits, so that a product of two such is exact."""
    spread = x * (2.0**12 + 1)
    return spread - (spread - x)


def _nearest_div(a: Value, b: Value) -> Value:
    """A quotient that is corrected by its exact remainder, and so rounds as IEEE's does unless it
    is subnormal or all but a tie. The operands are scaled, so that no step leaves the range."""
    a_root, b_root = (
        (abs(x) > 2.0**40).choose(2.0**-44, (abs(x) < 2.0**-40).choose(x.like(2.0**44), 1))
        for x in (a, b)
    )
    top, bottom = a * a_root * a_root, b * b_root * b_root
    inverse = 1 / bottom
    rough = top * inverse
    rough_top, bottom_top = _top_half(rough), _top_half(bottom)
    rest = top
    for left in (rough_top, rough - rough_top):
        rest = rest - left * bottom_top - left * (bottom - bottom_top)
    back = b_root * (1 / a_root)
    is_usual = (abs(rough) > 0) & (abs(rough) < math.inf)
    return is_usual.choose((rough + rest * inverse) * back * back, rough)


def _long_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive finite number, as its top half and a rest: about 30 bits."""
    binades = x.like(0)
    for step in (64, 64, 32, 16, 8, 4, 2, 1):
        is_large, is_small = x >= 2.0 ** (step - 0.5), x < 2.0 ** (0.5 - step)
        x = x * is_large.choose(2.0**-step, is_small.choose(x.like(2.0**step), 1))
        binades = binades + is_large.choose(step, is_small.choose(x.like(-step), 0))
    # log(x) is 2 atanh(s), for s = f / (2 + f).
    f = x - 1
    inverse = 1 / (2 + f)
    s, f_top = _top_half(f * inverse), _top_half(f)
    s_rest = (((f - 2 * s) - s * f_top) - s * (f - f_top)) * inverse
    square = (s + s_rest) * (s + s_rest)
    curve = (s + s_rest) * square * polynomial(square, [2 / (2 * n + 3) for n in range(5)])
    whole, rest = binades * _LN2_TOP, 2 * s_rest + curve + binades * (math.log(2) - _LN2_TOP)
    top = _top_half(whole + 2 * s + rest)
    return top, ((whole - top) + 2 * s) + rest


def _usual_pow(a: Value, b: Value) -> Value:
    log, log_rest = _long_log(a)
    b = b.apply("max", -(2.0**40)).apply("min", 2.0**40)
    b_top = _top_half(b)
    # The second factor is near 1 unless the result is 0 or infinite anyway.
    root = (0.5 * (log * b_top)).apply("exp")
    nudge = (log * (b - b_top) + log_rest * b).apply("max", -1).apply("min", 1)
    return (root * nudge.apply("exp")) * root


def _pow(a: Value, b: Value) -> Value:
    """tosa.pow is defined only for finite operands and a positive base, and may lose as much as
    exp(b * log(a)) does in float32: dozens of ulp."""
    for factors in (1, 2, 3, 4):
        if b.is_all(factors):
            return functools.reduce(operator.mul, [a] * factors)
    size = abs(a)
    is_usual_base, is_usual_power = (size > 0) & (size < math.inf), abs(b) < math.inf
    usual = _usual_pow(is_usual_base.choose(size, 1), is_usual_power.choose(b, 1))
    power = (is_usual_base & is_usual_power).choose(usual, (b * size.apply("log")).apply("exp"))
    power = (_has_sign_bit(a) & _is_odd(b)).choose(power * -1, power)
    power = (b.apply("floor").apply("ne", b) & is_usual_base & (a < 0)).choose(math.nan, power)
    return (b.equals(0) | a.equals(1) | (b.apply("isinf") & size.equals(1))).choose(1, power)


DECOMPOSED: dict[str, Callable[..., Value]] = {
    "div": _div,
    "divide": _divide,
    "nearest_div": _nearest_div,
    "round": _round,
    "fmod": _fmod,
    "sqrt": lambda x: 1 / x.apply("rsqrt"),
    "expm1": _expm1,
    "log1p": _log1p,
    "tan": lambda x: x.apply("sin") * (1 / x.apply("cos")),
    "tanh": _tanh,
    "atan2": _atan2,
    "pow": _pow,
}
