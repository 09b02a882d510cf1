"""Functions of complex numbers, as steps on their parts."""

from __future__ import annotations

import cmath
from typing import Any

from opforge.core.errors import Unsupported

from .pairs import Pair, is_complex, split
from .table import Call, Steps


def multiply(call: Call, x: Any, y: Any, op: str = "mul.Tensor") -> Pair:
    """`op` is any product that is linear in each factor."""
    if not is_complex(x):
        return Pair(*(call(op, x, part) for part in split(call, y)))
    if not is_complex(y):
        return Pair(*(call(op, part, y) for part in split(call, x)))
    (a, b), (c, d), t = split(call, x), split(call, y), Steps(call)
    return Pair(t.sub(call(op, a, c), call(op, b, d)), t.add(call(op, a, d), call(op, b, c)))


def add(call: Call, x: Any, y: Any, alpha: Any = 1, op: str = "add.Tensor") -> Pair:
    other = y if alpha == 1 else y * alpha if _is_number(y) else multiply(call, y, alpha)
    return Pair(*(call(op, a, b) for a, b in zip(split(call, x), split(call, other), strict=True)))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex)


def divide(call: Call, x: Any, y: Any) -> Pair:
    """By Smith's method, in which nothing is squared."""
    (a, b), t = split(call, x), Steps(call)
    if not is_complex(y):
        return Pair(t.div(a, y), t.div(b, y))
    if isinstance(y, complex):
        return multiply(call, x, 1 / y) if y else divide(call, x, 0.0)
    c, d = split(call, y)
    is_flat, one = t.ge(t.abs(c), t.abs(d)), t.full_like(c, 1)
    slope = t.where(t.eq(d, 0), t.full_like(c, 0), t.div(d, c))
    p, q = t.where(is_flat, one, t.div(c, d)), t.where(is_flat, slope, one)
    size = t.add(t.mul(c, p), t.mul(d, q))
    return Pair(
        t.div(t.add(t.mul(a, p), t.mul(b, q)), size), t.div(t.sub(t.mul(b, p), t.mul(a, q)), size)
    )


def magnitude(call: Call, x: Any) -> Any:
    return call("hypot", *split(call, x))


def angle(call: Call, x: Any) -> Any:
    """That of a real -0 is 0, as in PyTorch."""
    (a, b), t = split(call, x), Steps(call)
    return t.atan2(b, a if is_complex(x) else t.masked_fill(a, t.eq(a, 0), 0))


def polar(call: Call, length: Any, turn: Any) -> Pair:
    t = Steps(call)
    return Pair(t.mul(length, t.cos(turn)), t.mul(length, t.sin(turn)))


def sign(call: Call, x: Any) -> Pair:
    size = magnitude(call, x)
    return divide(call, x, call("masked_fill.Scalar", size, call("eq.Scalar", size, 0), 1))


def exp(call: Call, x: Any) -> Pair:
    (a, b), t = split(call, x), Steps(call)
    made = polar(call, t.exp(a), b)
    return Pair(made.real, t.where(t.eq(b, 0), b, made.imaginary))  # even if exp(a) is infinite


def log(call: Call, x: Any) -> Pair:
    return Pair(call("log", magnitude(call, x)), angle(call, x))


def sqrt(call: Call, x: Any) -> Pair:
    """The larger part comes from a sum, and the smaller from that, so nothing cancels."""
    (a, b), t = split(call, x), Steps(call)
    larger = t.sqrt(t.add(t.mul(magnitude(call, x), 0.5), t.mul(t.abs(a), 0.5)))
    smaller = t.where(t.eq(larger, 0), larger, t.div(t.abs(b), t.mul(larger, 2)))
    is_right = t.ge(a, 0)
    size = t.where(is_right, smaller, larger)
    return Pair(t.where(is_right, larger, smaller), t.copysign(size, b))


def power(call: Call, x: Any, y: Any) -> Any:
    t = Steps(call)
    if _is_number(y) and y in (0, 1, 2, 3):
        a, _ = split(call, x)
        made = x if y else Pair(t.full_like(a, 1), t.full_like(a, 0))
        for _ in range(1, int(y.real)):
            made = multiply(call, made, x)
        return made
    if _is_number(x):
        if x == 0:
            raise Unsupported("its base is the number 0")
        return exp(call, multiply(call, cmath.log(x), y))
    (a, b), (c, d) = split(call, x), split(call, y)
    if not is_complex(x):  # which may hold integers
        a, b = t.mul(a, 1.0), t.mul(b, 1.0)
    size, turn = magnitude(call, Pair(a, b)), t.atan2(b, a)
    length, whole_turn = call("pow.Tensor_Tensor", size, c), t.mul(turn, c)
    if is_complex(y):
        length = t.mul(length, t.exp(t.neg(t.mul(turn, d))))
        logarithm = t.log(t.masked_fill(size, t.eq(size, 0), 1))
        whole_turn = t.add(whole_turn, t.mul(logarithm, d))
    return polar(call, length, whole_turn)


def sine(call: Call, x: Any) -> Pair:
    (a, b), t = split(call, x), Steps(call)
    return Pair(t.mul(t.sin(a), t.cosh(b)), t.mul(t.cos(a), t.sinh(b)))


def cosine(call: Call, x: Any) -> Pair:
    (a, b), t = split(call, x), Steps(call)
    return Pair(t.mul(t.cos(a), t.cosh(b)), t.neg(t.mul(t.sin(a), t.sinh(b))))


def equal(call: Call, x: Any, y: Any) -> Any:
    (a, b), (c, d), t = split(call, x), split(call, y), Steps(call)
    return t.logical_and(t.eq(a, c), t.eq(b, d))
