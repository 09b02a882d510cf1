"""The float64 arithmetic that TOSA's float32 can stand in for.

Dynamic quantization stores float32 scales as float64, and rounds each use of them to float32 again.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import converted
from opforge.core.expr import TESTS

from ..ir.constants import is_lossless
from ..ir.value import Value

if TYPE_CHECKING:
    from opforge.core.graph import Step

    from .builder import Tosa

NO_FLOAT64 = "TOSA 1.0 has no float64"
_EXACT = ("min", "max", "neg", "abs", "round", "floor", "ceil", "trunc", "select")
# float64 has over twice the digits, so rounding one of these to it first changes no float32.
_ROUNDED_ONCE = ("add", "sub", "mul", "div")


def as_float32(value: Value) -> Value | None:
    """A float64 value, if float32 holds each of its elements."""
    source = value.widened_from
    if value.known is not None:
        is_held = np.array_equal(converted(value.known, "float32"), value.known, equal_nan=True)
    else:
        is_held = source is not None and _is_held(source.dtype)
    return value.builder.convert(value, "float32") if is_held else None


def _is_held(dtype: str) -> bool:
    return dtype == "float32" or is_lossless(dtype, "float32")


def applied(tosa: Tosa, name: str, args: list[Value]) -> Value | None:
    """None unless the operands are float32 numbers, and float32 can give the result."""
    if name not in (*_EXACT, *_ROUNDED_ONCE, *TESTS) or all(a.known is not None for a in args):
        return None
    narrow = list(filter(None, (as_float32(a) if a.dtype == "float64" else a for a in args)))
    if len(narrow) < len(args):
        return None
    result = tosa.apply(name, *narrow)
    if name not in _ROUNDED_ONCE:
        return result if name in TESTS else tosa.convert(result, "float64")
    wide = tosa.impossible(NO_FLOAT64, result.shape, "float64", *args)
    wide.rounded = result
    return wide


def is_stored(step: Step | None) -> bool:
    """Whether it has a float64 result, which would show the last bit of a float32 quotient."""
    return step is not None and any(tensor.dtype == "float64" for tensor in step.plan.outputs)


def convert(tosa: Tosa, value: Value, dtype: str) -> Value:
    """To or from float64."""
    if value.rounded and dtype == "float32":
        return value.rounded
    result = tosa.impossible(NO_FLOAT64, value.shape, dtype, value)
    if value.dtype in dtypes.INTEGERS and max(map(abs, tosa.bounds_of(value))) <= 2**24:
        result.widened_from = tosa.convert(value, "float32")
    return result
