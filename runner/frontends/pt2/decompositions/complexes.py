"""The ops of a model that take or make complex values."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from opforge.core.errors import Unsupported
from opforge.core.tensor import Tensor

from . import complex_maths as maths
from .pairs import Pair, Stacked, is_complex, part_dtype, split, stacked
from .table import Call, Steps, decomposes, qualified

MAKERS = qualified("view_as_complex view_as_complex_copy polar complex _fft_r2c _conj angle")
# These do the same to each part, given that part of each argument that holds values.
_ON_EACH_PART = qualified(
    "alias_copy cat clone constant_pad_nd copy cumsum detach_copy diagonal_copy diagonal_scatter"
    " embedding empty.memory_format expand_copy fill.Scalar fill.Tensor flip full full_like gather"
    " index.Tensor index_put index_select lift_fresh_copy masked_fill.Scalar masked_select mean"
    " mean.dim narrow_copy neg permute_copy reflection_pad1d reflection_pad2d repeat"
    " replication_pad1d replication_pad2d roll scalar_tensor scatter.src scatter.value scatter_add"
    " select_copy.int select_scatter slice_copy.Tensor slice_scatter split_copy.Tensor"
    " split_with_sizes_copy squeeze_copy.dim squeeze_copy.dims stack sum.dim_IntList t_copy"
    " transpose_copy.int tril unbind_copy.int unfold_copy unsqueeze_copy view_copy where.self zeros"
)
_VALUES = ("self", "other", "src", "tensors", "values", "value", "fill_value", "s", "weight")
_FUNCTIONS = {
    "abs": maths.magnitude,
    "angle": maths.angle,
    "cos": maths.cosine,
    "div": maths.divide,
    "eq": maths.equal,
    "exp": maths.exp,
    "log": maths.log,
    "mul": maths.multiply,
    "polar": maths.polar,
    "pow": maths.power,
    "sgn": maths.sign,
    "sin": maths.sine,
    "sqrt": maths.sqrt,
}


def on_complex(call: Call, op: str, arguments: Mapping[str, Any]) -> Any:
    if op in _ON_EACH_PART:
        return _on_each_part(call, op, arguments)
    name, t, alpha = op.removeprefix("aten::").partition(".")[0], Steps(call), 1
    if name in ("add", "sub", "rsub", "addmm"):
        alpha = arguments.get("alpha", 1)
    called: list[Any] = [name, *arguments.values()]
    match called:
        case _, *operands if name in _FUNCTIONS and "rounding_mode" not in arguments:
            return _FUNCTIONS[name](call, *operands)  # type: ignore[operator]
        case "_fft_c2c" | "_fft_r2c" | "_fft_c2r", x, dim, normalization, option:
            return _transformed(call, name, x, dim, normalization, option)
        case "view_as_complex" | "view_as_complex_copy", parts:
            return Stacked(parts)
        case "view_as_real_copy", x:
            return stacked(call, x)
        case "complex", a, b:
            shape = call("add.Tensor", a, b).shape if a.shape != b.shape else a.shape
            return Pair(*(x if x.shape == shape else t.expand_copy(x, shape) for x in (a, b)))
        case "_to_copy", x, *_:
            return _converted(call, x, arguments.get("dtype"))
        case "_conj" | "_conj_physical", x:
            a, b = split(call, x)
            return Pair(a, t.neg(b)) if is_complex(x) else x
        case ("add" | "sub", x, y, *_) | ("rsub", y, x, *_):
            return maths.add(call, x, y, alpha, "add.Tensor" if name == "add" else "sub.Tensor")
        case "mm" | "bmm", x, y:
            return maths.multiply(call, x, y, name)
        case "addmm", bias, x, y, *_:
            product = maths.multiply(call, maths.multiply(call, x, y, "mm"), alpha)
            beta = arguments.get("beta", 1)
            return maths.add(call, product, bias, beta) if beta else product
        case "reciprocal", x:
            return maths.divide(call, 1.0, x)
        case "ne", x, y:
            return t.logical_not(maths.equal(call, x, y))
        case "isnan" | "isinf", x:
            return t.logical_or(*(call(name, part) for part in split(call, x)))
        case "linalg_vector_norm", x, *_:
            rest = {"self": maths.magnitude(call, x), "dtype": part_dtype(arguments.get("dtype"))}
            return call(op, **{**arguments, **rest})
        case "ones", size, *_:
            return _on_each_part(call, "full", {**arguments, "size": size, "fill_value": 1})
        case "randn", size, *_:
            parts = call("randn", [*size, 2], dtype=part_dtype(arguments["dtype"]))
            return Stacked(t.mul(parts, math.sqrt(0.5)))
    raise Unsupported("it takes no complex numbers here; use it on the parts, from view_as_real")


def _on_each_part(call: Call, op: str, arguments: Mapping[str, Any]) -> Any:
    def parts(key: str, value: Any) -> tuple[Any, Any]:
        if key not in _VALUES or value is None:
            return (part_dtype(value),) * 2
        if isinstance(value, list):
            real, imaginary = zip(*map(functools.partial(split, call), value), strict=True)
            return list(real), list(imaginary)
        return split(call, value)

    if op == "aten::copy" and not is_complex(arguments["self"]):
        return call(op, arguments["self"], _converted(call, arguments["src"], None).real)
    each = {key: parts(key, value) for key, value in arguments.items()}
    a, b = (call(op, **{key: pair[part] for key, pair in each.items()}) for part in (0, 1))
    return list(map(Pair, a, b)) if isinstance(a, list) else Pair(a, b)


def _converted(call: Call, x: Any, dtype: Any) -> Any:
    if dtype is None or is_complex(dtype):
        return Pair(*(call("_to_copy", part, dtype=part_dtype(dtype)) for part in split(call, x)))
    if dtype.kind == "b":
        return call("logical_or", *split(call, x))
    return call("_to_copy", split(call, x)[0], dtype=dtype)


def _transformed(
    call: Call, name: str, x: Any, dim: list[int], normalization: int, option: int
) -> Any:
    """`option` is the op's last argument."""
    if not dim:
        return x
    parts: Tensor = call("unsqueeze_copy", x, -1) if name == "_fft_r2c" else stacked(call, x)
    transform = functools.partial(call, "_fft_parts", parts, dim, normalization)
    if name == "_fft_c2r":
        return call("squeeze_copy.dim", transform("to_real", option), -1)
    size = parts.shape[:-1][dim[-1]]
    if name == "_fft_r2c":
        return Stacked(transform("from_real", size // 2 + 1 if option else size))
    return Stacked(transform("forward" if option else "inverse", size))


@decomposes("fft_fftfreq")
def _frequencies(call: Call, n: int, d: float = 1.0, dtype: Any = None) -> Any:
    t, places = Steps(call), call("arange", n)
    signed = t.where(t.lt(places, (n + 1) // 2), places, t.sub(places, n))
    return t.div(t._to_copy(signed, dtype="float32" if dtype is None else dtype), n * d)


@decomposes("fft_rfftfreq")
def _frequencies_from_zero(call: Call, n: int, d: float = 1.0, dtype: Any = None) -> Any:
    places = call("arange", n // 2 + 1, dtype="float32" if dtype is None else dtype)
    return call("div.Tensor", places, n * d)
