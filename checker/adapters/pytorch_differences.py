"""Calls that only one of PyTorch and opforge takes. docs/registry.md gives the reasons."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge.core.arrays import Array
from opforge.core.binding import Arguments
from opforge.core.op import OpDef

from ..implementation import is_among
from ..tensors import tensors_in


class Difference(NamedTuple):
    reason: str
    ops: str  # names or globs, apart by spaces
    applies: Callable[[Arguments, str], object]  # is given the refusal or the problem too


def find(table: Sequence[Difference], op: OpDef, arguments: Arguments, words: str) -> str | None:
    for reason, ops, applies in table:
        if is_among(op, ops) and applies(arguments, words):
            return reason
    return None


def _tensors(arguments: Arguments) -> list[Array]:
    return tensors_in(list(arguments.values()))


def _overflows_integer(source: Any, dtype: np.dtype[Any] | None) -> bool:
    if dtype is None or dtype.kind not in "iu" or np.asarray(source).dtype.kind in "biu":
        return False
    whole, limits = np.trunc(np.asarray(source, np.float64)), np.iinfo(dtype)
    return not ((limits.min <= whole) & (whole < limits.max + 1)).all()


def _wrong_channel_count(arguments: Arguments) -> bool:
    image, *per_channel = _tensors(arguments)
    return image.ndim >= 2 and any(tensor.shape != image.shape[1:2] for tensor in per_channel)


ONLY_WE_REFUSE = (
    Difference(
        "in opforge a bool is true or false, and has no bits to view",
        "view_copy.dtype",
        lambda _, words: "bool" in words,
    ),
    Difference(
        "PyTorch lets a bool pass where it is promoted, or has no dims",
        "kthvalue median.dim nanmedian.dim searchsorted.Tensor",
        lambda _, words: "must not be bool" in words,
    ),
    Difference(
        "opforge takes no mean of bools, and one name for each reduction",
        "scatter_reduce.two index_reduce segment_reduce",
        lambda _, words: re.search(r": (reduce is |self .* has no mean)", words),
    ),
    Difference(
        "PyTorch leaves the dtypes to the function that calls the op",
        "_trilinear",
        lambda _, words: "dtype" in words,
    ),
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
        "convolution_backward embedding_dense_backward col2im",
        lambda _, words: "must have a float dtype" in words,
    ),
    Difference(
        "for opforge, being empty excuses no invalid argument",
        "rand randn *adaptive_*_pool?d",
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
        "_native_batch_norm_legit*",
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
    Difference(
        "opforge checks scales and zero points, and quantizes no float64",
        "fake_quantize_* _weight_int8pack_mm",
        lambda _, words: re.search(r": (scales?|zero_point|the levels) |must be float32,", words),
    ),
    Difference(
        "opforge checks scales, and its bias and result are floats of 32 bits or fewer",
        "_scaled_mm",
        lambda _, words: re.search("zero or NaN|: out_dtype is |: bias .* must be float16", words),
    ),
)
ONLY_IT_REFUSES = (
    Difference(
        "opforge takes parts with any strides",
        "view_as_complex_copy view_copy.dtype",
        lambda _, words: "stride" in words,
    ),
    Difference(
        "opforge ignores the frequencies that a signal of that length does not have",
        "_fft_c2r",
        lambda a, _: a["self"].shape[a["dim"][-1]] > a["last_dim_size"] // 2 + 1,
    ),
    Difference(
        "PyTorch takes a mask together with is_causal only in its fused kernel",
        "scaled_dot_product_attention",
        lambda _, words: "Explicit attn_mask" in words,
    ),
    Difference(
        "opforge takes scales with any strides, and a single one with any rank",
        "_scaled_mm",
        lambda a, words: (
            re.search(r"\.stride\(\d\) to be|t\(\) expects", words)
            or not all(a[name].flags.c_contiguous for name in ("scale_a", "scale_b"))
        ),
    ),
    Difference(
        "opforge takes rows with no elements",
        "_embedding_bag*",
        lambda a, _: a["weight"].shape[1] == 0,
    ),
    Difference(
        "opforge takes a negative axis, and any strides",
        "fake_quantize_per_channel_affine _weight_int8pack_mm",
        lambda _, words: "`axis` must be" in words or "contiguous" in words,
    ),
    Difference(
        "opforge gives NaN the level 0, as both do for a token",
        "quantize_per_channel_group",
        lambda _, words: "must not contain NaNs" in words,
    ),
    Difference(
        "opforge takes scales and zero points with any strides",
        "*quantize_affine",
        lambda _, words: "view size is not compatible" in words,
    ),
    Difference(
        "ExecuTorch's definition lacks the default of its schema",
        "embedding_*.dtype",
        lambda a, _: a["dtype"] is None,
    ),
    Difference(
        "torchao adds a zero point even when it is None",
        "quantize_affine",
        lambda a, _: a["zero_point"] is None or a["zero_point"].size == 0,
    ),
    Difference(
        "opforge takes int32 indices, as both do in scatter_add",
        "scatter_reduce.two",
        lambda a, _: a["index"].dtype == np.int32,
    ),
    Difference(
        "PyTorch takes the dtype of the statistics, and the form of a gradient, from the weight",
        "native_*_norm_backward",
        lambda a, words: a["weight"] is None and re.search("scalar type|have a device", words),
    ),
    Difference(
        "opforge lets a window be larger than the input, as both do in two dims",
        "avg_pool3d",
        lambda _, words: "smaller than kernel size" in words,
    ),
    Difference(
        "opforge ignores output_padding unless the convolution is transposed",
        "convolution_backward",
        lambda _, words: "output_padding is not supported" in words,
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
)
