"""The lowest and the highest value that each operation on integers can give."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from . import dtypes

Bounds = tuple[int, int]
INT64 = dtypes.integer_range("int64")
INT32 = dtypes.integer_range("int32")
BIT = 0, 1


def within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def hull(many: Iterable[Bounds]) -> Bounds:
    lows, highs = zip(*many, strict=True)
    return min(lows), max(highs)


def of_dtypes(names: Iterable[str]) -> Bounds:
    """Of those that are not floats."""
    ranges = (dtypes.integer_range(name) for name in names if name in dtypes.INTEGERS)
    return hull([BIT, *ranges])


def after(name: str, args: Sequence[Bounds]) -> Bounds:
    """A result that may wrap can be any int64."""
    exact = unwrapped(name, args[0], args[-1])
    return exact if within(exact, INT64) else INT64


def unwrapped(name: str, a: Bounds, b: Bounds) -> Bounds:
    """For a formula's operation, as if integers had no limit. One of one argument ignores `b`."""
    size = max(map(abs, a))
    match name:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "mul":
            return hull((p * q, p * q) for p in a for q in b)
        case "neg":
            return -a[1], -a[0]
        case "abs":
            return 0, size
        case "sign":
            return -1, 1
        case "bit_not":
            return ~a[1], ~a[0]
        case "min" | "max" | "select" | "floor" | "ceil" | "trunc" | "round":
            return hull([a, b])
        case "floor_div" | "divide":
            return -size, size
        case "mod":
            return hull([(0, 0), b])
        case "fmod" | "shift_right":
            return hull([(0, 0), a])
        case "shift_left":
            count = min(max(b[1], 0), 64)
            return min(a[0], 0) << count, max(a[1], 0) << count
        case "bit_and" if a[0] >= 0 or b[0] >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case "bit_and" | "bit_or" | "bit_xor":
            end = 1 << max(max(n, ~n) for n in (*a, *b)).bit_length()
            return -end if min(*a, *b) < 0 else 0, end - 1
        case "pow":
            top: int = max(size, 1) ** min(b[1], 64)
            return -top, top
    return INT64
