"""Where our ops differ from PyTorch's on purpose. docs/registry.md gives the reasons."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..binding import Arguments
from ..checking.tensors import tensors_in
from ..op import Op


class Difference(NamedTuple):
    reason: str
    ops: str  # names or globs, apart by spaces
    applies: Callable[[Arguments, str], object]  # is given the refusal or the problem too


def find(table: Sequence[Difference], op: Op, arguments: Arguments, words: str) -> str | None:
    for reason, ops, applies in table:
        named = any(fnmatch.fnmatchcase(op.schema.short_name, name) for name in ops.split())
        if named and applies(arguments, words):
            return reason
    return None


def _tensors(arguments: Arguments) -> list[Array]:
    return tensors_in(list(arguments.values()))


def _any_not_finite(arguments: Arguments) -> bool:
    return not all(np.isfinite(tensor).all() for tensor in _tensors(arguments))


def _any_16_bit(arguments: Arguments) -> bool:
    return any(tensor.dtype.name.endswith("float16") for tensor in _tensors(arguments))


def _quotient_overflows(dividend: Any, divisor: Any) -> bool:
    is_wide = any(getattr(each, "dtype", None) == np.float64 for each in (dividend, divisor))
    a, b = np.asarray(dividend, np.float64), np.asarray(divisor, np.float64)
    with np.errstate(all="ignore"):
        overflows = np.abs(a / b) > np.finfo(np.float64 if is_wide else np.float32).max
    return bool((overflows & np.isfinite(a) & (b != 0)).any())


def _overflows_integer(source: Any, dtype: np.dtype[Any] | None) -> bool:
    if dtype is None or dtype.kind not in "iu" or np.asarray(source).dtype.kind in "biu":
        return False
    whole, limits = np.trunc(np.asarray(source, np.float64)), np.iinfo(dtype)
    return not ((limits.min <= whole) & (whole < limits.max + 1)).all()


def _wrong_channel_count(arguments: Arguments) -> bool:
    image, *per_channel = _tensors(arguments)
    return image.ndim >= 2 and any(tensor.shape != image.shape[1:2] for tensor in per_channel)


def _by_matrix_product(arguments: Arguments) -> bool:
    rows, mode = max(x.shape[-2] for x in _tensors(arguments)), arguments["compute_mode"]
    return bool(arguments["p"] == 2 and (mode == 1 or (not mode and rows > 25)))


_BATCH_NORMS = "_native_batch_norm_legit*"

ONLY_WE_REFUSE = (
    Difference(
        "PyTorch leaves this check to the functions that call the op",
        "_pdist_forward native_dropout grid_sampler_2d",
        lambda _, words: re.search(r": (p|\w+_mode|self|input) ", words),
    ),
    Difference(
        "PyTorch checks only what the wanted gradients use",
        "convolution_backward",
        lambda a, _: not all(a["output_mask"]),
    ),
    Difference(
        "opforge finds gradients only of floats",
        "convolution_backward",
        lambda _, words: "must have a float dtype" in words,
    ),
    Difference(
        "for opforge, being empty excuses no invalid argument",
        "rand randn _adaptive_avg_pool2d",
        lambda a, _: min(a.get("size") or a.get("output_size") or [1]) == 0,
    ),
    Difference(
        "opforge resizes no uint8 bilinearly",
        "*upsample_bilinear2d*",
        lambda a, _: _tensors(a)[0].dtype == np.uint8,
    ),
    Difference(
        "in opforge a mask with no dims cannot index",
        "index.Tensor index_put index_put_",
        lambda a, _: any(t.ndim == 0 and t.itemsize == 1 for t in tensors_in(a["indices"])),
    ),
    Difference(
        "PyTorch does not check the number of channels",
        _BATCH_NORMS,
        lambda a, _: _wrong_channel_count(a),
    ),
    Difference(
        "PyTorch checks the bias's dtype on only some of its paths",
        "convolution",
        lambda a, _: a["bias"] is not None and a["bias"].dtype != a["input"].dtype,
    ),
    Difference(
        "PyTorch lets one 16-bit element overflow, but not two",
        "scalar_tensor full full_like fill.Scalar",
        lambda a, words: (
            re.search("fit b?float16", words) and all(t.size == 1 for t in _tensors(a))
        ),
    ),
    Difference(
        "opforge has only the cpu device and the strided layout",
        "*",
        lambda _, words: re.search(r": (device|layout) is ", words),
    ),
    Difference(
        "PyTorch's copy_ casts to any dtype",
        "split_with_sizes_copy.out",
        lambda a, _: any(buffer.dtype != a["self"].dtype for buffer in a["out"]),
    ),
)
ON_VALID_CALLS = (
    Difference(
        "PyTorch negates alpha as an int64, so the lowest one makes it add floats",
        "sub.* rsub.*",
        lambda a, words: a["alpha"] == -(2**63) and " wrong; " in words,
    ),
    Difference(
        "opforge is exact even where the quotient overflows",
        "fmod.* remainder.*",
        lambda a, words: "nan" in words and _quotient_overflows(a["self"], a["other"]),
    ),
    Difference(
        "opforge skips a tap of weight 0, where PyTorch makes NaN of an infinite one",
        "*upsample_bilinear2d*",
        lambda a, words: _any_not_finite(a) and "nan" in words,
    ),
    Difference(
        "opforge passes NaN on when p is infinite",
        "_cdist_forward",
        lambda a, words: a["p"] == np.inf and _any_not_finite(a) and "nan" in words,
    ),
    Difference(
        "PyTorch may find distances by a matrix product, in which squares cancel",
        "_cdist_forward",
        lambda a, words: " wrong; " in words and _by_matrix_product(a),
    ),
    Difference(
        "PyTorch finds coordinates in 16 bits, where opforge uses float32",
        "grid_sampler_2d",
        lambda a, words: _any_16_bit(a) and " wrong; " in words,
    ),
    Difference(
        "opforge ignores output_padding unless the convolution is transposed",
        "convolution_backward",
        lambda _, words: "output_padding is not supported" in words,
    ),
    Difference(
        "PyTorch rounds a 16-bit quotient before cutting it to a whole number",
        "div.*_mode floor_divide*",
        lambda a, words: a.get("rounding_mode", "floor") and _any_16_bit(a) and " wrong; " in words,
    ),
    Difference(
        "opforge cuts beta to an integer even when the product is empty",
        "addmm",
        lambda a, words: a["mat1"].size == 0 and "can't be cast" in words,
    ),
    Difference(
        "PyTorch leaves undefined the cast of a float that the integer dtype cannot hold",
        "_to_copy",
        lambda a, _: _overflows_integer(a["self"], a["dtype"]),
    ),
    Difference(
        "with alpha 0, PyTorch skips the product for only some dtypes",
        "addmm",
        lambda a, words: a["alpha"] == 0 and _any_not_finite(a) and "nan" in words,
    ),
    Difference(
        "PyTorch's order of steps turns some infinities into NaN",
        f"{_BATCH_NORMS} native_layer_norm native_group_norm var_mean.* var.*",
        lambda a, words: _any_not_finite(a) and "inf" in words and "nan" in words,
    ),
)
