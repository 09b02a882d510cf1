"""Values that are known while lowering: their conversion, their arithmetic and their spelling."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import DTYPE_NAMES, NUMPY_DTYPES, Array

_SAME_IN_NUMPY = "abs floor ceil trunc isnan isinf sqrt exp expm1 log log1p log2 log10 mod"
FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    **{f"bit_{name}": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **{name: getattr(np, f"logical_{name}") for name in ("and", "or", "xor", "not")},
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "divide": np.divide,
    "nearest_div": np.divide,
    "fmod": np.fmod,
    "remainder": np.fmod,
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "bare_shift_left": np.left_shift,
    "bare_shift_right": np.right_shift,
    "bare_shift_right_logical": lambda a, b: a.astype(np.uint32) >> b.astype(np.uint32),
    "neg": np.negative,
    "floor_div": np.floor_divide,
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "select": np.where,
}
MOST_LISTED = 64  # a longer constant is spelled as hexadecimal bytes


def folded(name: str, args: list[Array], dtype: str) -> Array:
    with np.errstate(all="ignore"):
        wide = (a.astype(np.float64) if DTYPE_NAMES[a.dtype] in dtypes.FLOATS else a for a in args)
        return np.asarray(FOLDS[name](*wide)).astype(NUMPY_DTYPES[dtype])


@functools.cache
def is_lossless(source: str, target: str) -> bool:
    if source == "bool" or target == "bool":
        return source == "bool"
    if source in dtypes.INTEGERS and target in dtypes.INTEGERS:
        return dtypes.promote_pair(source, target) == target
    return target in dtypes.FLOATS and dtypes.ITEM_SIZE[target] > dtypes.ITEM_SIZE[source]


def identity(reducer: str, dtype: str) -> float:
    if reducer in ("sum", "prod"):
        return int(reducer == "prod")
    if dtype in dtypes.FLOATS:
        return -math.inf if reducer == "max" else math.inf
    low, high = dtypes.integer_range(dtype)
    return low if reducer == "max" else high


def has_denormals(array: Array) -> bool:
    """float16's do not count: they are normal in float32, where they are computed."""
    dtype = DTYPE_NAMES[array.dtype]
    if dtype not in ("bfloat16", "float32", "float64"):
        return False
    size = np.abs(array)
    with np.errstate(invalid="ignore"):
        return bool(((size > 0) & (size < 2.0 ** (-1022 if dtype == "float64" else -126))).any())


def literal(array: Array) -> str:
    """An MLIR `dense` attribute, less its type."""
    if array.dtype == np.bool_:
        return f"dense<{str(array.tolist()).lower()}>"
    if array.size > MOST_LISTED:
        return f'dense<"0x{array.tobytes().hex().upper()}">'
    return f"dense<{_listed(array)}>"


def _listed(array: Array) -> str:
    if array.ndim:
        return f"[{', '.join(_listed(array[i, ...]) for i in range(len(array)))}]"
    if not dtypes.is_float(DTYPE_NAMES[array.dtype]):
        return str(array.item())
    if not math.isfinite(number := float(array)):
        return f"0x{array.view(f'u{array.itemsize}').item():X}"
    text = repr(number)
    # MLIR reads a float64 and then rounds, which can spoil float32's shortest spelling.
    if array.dtype == np.float32 and np.float32(float(short := str(array[()]))) == array:
        text = short
    return text if "." in text else text.replace("e", ".0e")
