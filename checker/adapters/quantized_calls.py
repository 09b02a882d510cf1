"""Where PyTorch's quantization ops are defined, and how they differ from ours.
docs/quantized.md lists the same differences."""

from __future__ import annotations

import importlib
import importlib.util

import numpy as np

from opforge.core.arrays import Array, finfo
from opforge.core.binding import Arguments

from ..implementation import Departure, Dispute
from ..tensors import floats_in

# By the start of an op's name. The first that fits defines the op when it is imported.
_MODULES = {
    "quantized_decomposed::embedding": "executorch.exir.passes._quant_patterns_and_replacements",
    "quantized_decomposed::": "torch.ao.quantization.fx._decomposed",
    "torchao::": "torchao.quantization.quant_primitives",
}


def is_written_in_python(op: str) -> bool:
    """Such an op checks few of its arguments."""
    return op.startswith(tuple(_MODULES))


def import_definition(op: str) -> None:
    module = next((module for start, module in _MODULES.items() if op.startswith(start)), None)
    if module and importlib.util.find_spec(module.partition(".")[0]):
        importlib.import_module(module)


def _at_a_rounded_end(arguments: Arguments, result: Dispute) -> Array | bool:
    """PyTorch clamps in a float, which may not hold the end of the levels."""
    dtype = result.expected.dtype
    if dtype.kind not in "iu" or dtype.itemsize == 1:
        return False
    given, widest = (arguments["quant_min"], arguments["quant_max"]), np.iinfo(dtype)
    ends = [a if a is not None else b for a, b in zip(given, (widest.min, widest.max), strict=True)]
    at_the_top = result.expected >= 2**31 - 128
    has_halves = any(x.itemsize == 2 for x in floats_in(arguments))
    return np.asarray(at_the_top | (np.isin(result.expected, ends) & has_halves))


def _subtracted_as_integers(arguments: Arguments, result: Dispute) -> Array | bool:
    levels, zeros = arguments["input"], arguments["zero_points"]
    zeros = np.zeros((), levels.dtype) if zeros is None else zeros
    if zeros.dtype.kind not in "iu" or not zeros.size:
        return False
    limits = np.iinfo(np.promote_types(levels.dtype, zeros.dtype))
    wide = levels.astype(np.float64)
    wraps = (wide - zeros.max() < limits.min) | (wide - zeros.min() > limits.max)
    got, expected = (each.astype(np.float64) for each in (result.got, result.expected))
    eps = max(float(finfo(each.dtype).eps) for each in (result.got, arguments["scales"]))
    is_close = np.abs(got - expected) <= 2 * max(eps, 2.0**-23) * np.abs(expected)
    return np.asarray(wraps | ((np.abs(wide) > 2**24) & is_close))


QUANTIZED_DEPARTURES = (
    Departure(
        "PyTorch rounds the ends of the levels to a float, and may then wrap",
        "quantize_* choose_qparams_affine",
        _at_a_rounded_end,
    ),
    Departure(
        "PyTorch subtracts the zero point as an integer, which can wrap and is rounded later",
        "dequantize_per_channel* dequantize_per_token",
        _subtracted_as_integers,
    ),
    Departure(
        "PyTorch gives the lowest level to what int64 cannot hold",
        "fake_quantize_*",
        lambda a, _: a["self"].astype(np.float64) > 2.0**62 * np.abs(a["scale"]).min(),
    ),
)
