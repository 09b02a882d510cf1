"""Which integers fit in 32 bits, so that a vector of them fills one register."""

from __future__ import annotations

from collections.abc import Mapping

from opforge.core import dtypes, integer_bounds
from opforge.core.expr import Apply, Element, Expr, Number
from opforge.core.integer_bounds import INT32, INT64, Bounds, within
from opforge.core.nest import TO_BITS, Array

from .words import Word


def bounds_of(node: Expr, arrays: Mapping[str, Array]) -> Bounds:
    match node:
        case Number(value):
            return int(value), int(value)
        case Word():
            return 0, 256**node.width - 1
        case Element(name) if arrays[name].dtypes:
            return integer_bounds.of_dtypes(arrays[name].dtypes)
        case Apply("int", (real,)):
            return _truncated(real) or INT64
        case Apply(name) if name.startswith(TO_BITS):
            return 0, 2 ** dtypes.DTYPES[name.removeprefix(TO_BITS)].bits - 1
        case Apply(name, args):
            numbers = [bounds_of(arg, arrays) for arg in args[name == "select" :]]
            if name == "mod" and numbers[1][0] > 0:
                return 0, numbers[1][1] - 1
            if name in ("min", "max"):
                pick = min if name == "min" else max
                return pick(low for low, _ in numbers), pick(high for _, high in numbers)
            return integer_bounds.after(name, numbers)
    return INT64


def _truncated(node: Expr) -> Bounds | None:
    """Of a real that is clamped between constants. NaN becomes 0."""
    match node:
        case Apply("round" | "floor" | "ceil" | "trunc", (inner,)):
            return _truncated(inner)
        case Apply("min", (Apply("max", (_, Number(low))), Number(high))) if (
            abs(low) + abs(high) < 2**30
        ):
            return integer_bounds.hull([(0, 0), (int(low) - 1, int(high) + 1), (int(high) - 1, 0)])
    return None


def is_small(node: Expr, arrays: Mapping[str, Array]) -> bool:
    return within(bounds_of(node, arrays), INT32)


def power_of_two(node: Expr) -> int | None:
    """Its logarithm, for a constant that is one and fits in 32 bits."""
    if isinstance(node, Number) and 0 < node.value < 2**31 and int(node.value).bit_count() == 1:
        return int(node.value).bit_length() - 1
    return None
