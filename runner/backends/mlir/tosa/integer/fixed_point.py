"""Quantizes a sum of integer terms with RESCALE, and bounds how far that is from the float graph.

The bound, or slack, is in steps of the result, and holds before the last rounding. A level can
therefore differ from the graph's only where the graph's quotient is within the slack of a tie.
"""

from __future__ import annotations

import math

import numpy as np

from opforge.core.arrays import Array

from ...ir.value import Value
from .forms import Grid, Sum, Term
from .ops import combined, rescaled, tosa_of

# The graph rounds to float32 when it dequantizes two factors, stores their sum, inverts the scale
# and multiplies by that. Each costs at most 2^-24 of the terms' sizes, and a multiplier 2^-31.
_RELATIVE = 2.0**-21
_FARTHEST = 2.0**18  # in steps; beyond it, those roundings could cost over 1/8 of a step
_COARSEST_BIAS = 1 / 8  # the most steps that one unit of an int32 bias may be worth
_FRACTION_BITS, _PRODUCT_BITS = 20, 29


def quantized_sum(total: Sum, grid: Grid) -> tuple[Value, Array] | None:
    """The int8 levels and their slack, unless int32 cannot hold the terms finely enough."""
    ratios = [term.scale / grid.scale for term in total.terms]
    offset = total.constant / grid.scale
    sizes = (np.abs(ratio) * term.largest for ratio, term in zip(ratios, total.terms, strict=True))
    reach = sum(sizes, np.abs(offset))
    if not reach.max() < _FARTHEST or max(np.abs(ratio).max() for ratio in ratios) > _FARTHEST:
        return None
    is_one = len(ratios) == 1 and ratios[0].min() > 0
    at_once = _at_once(total.terms[0], ratios[0], offset, grid.zero) if is_one else None
    levels, rounding = at_once or _in_fractions(total, ratios, offset, reach.max(), grid.zero)
    return levels.builder.broadcast(levels, total.shape), rounding + _RELATIVE * reach


def _at_once(term: Term, ratio: Array, offset: Array, zero: int) -> tuple[Value, Array] | None:
    """One RESCALE. An offset becomes the layer's bias, and is rounded by up to half a unit."""
    if not offset.any():
        count, average = term.averaged or (0, None)
        is_mean = average and abs(ratio.item() * count - 1) < 2.0**-40
        mean = average(zero) if average and is_mean else None
        return mean or rescaled(term.integers, term.zero, ratio, "int8", zero), np.zeros(())
    bias = np.rint(offset / ratio)
    fits = bias.size == ratio.size and (np.abs(bias) + term.largest).max() < 2**31
    if not (term.biased and fits and ratio.max() <= _COARSEST_BIAS):
        return None
    return rescaled(term.biased(bias.astype(np.int32).ravel()), 0, ratio, "int8", zero), ratio / 2


def _in_fractions(
    total: Sum, ratios: list[Array], offset: Array, reach: float, zero: int
) -> tuple[Value, Array]:
    """Each term and the offset is rounded to a small fraction of a step, and they are added."""
    tosa = tosa_of(total.terms[0].integers)
    largest = max(reach, 1, *(np.abs(ratio).max() for ratio in ratios))
    bits = min(_PRODUCT_BITS - 1 - math.floor(math.log2(largest)), _FRACTION_BITS)
    start = np.asarray(np.rint(offset * 2.0**bits), np.int32)
    has_start = start.any() or all(ratio.max() < 0 for ratio in ratios)
    result = tosa.known(start, start.shape) if has_start else None
    for term, ratio in sorted(zip(total.terms, ratios, strict=True), key=lambda x: x[1].max() < 0):
        part = rescaled(term.integers, term.zero, np.abs(ratio) * 2.0**bits, "int32")
        result = combined("sub" if ratio.max() < 0 else "add", result, part) if result else part
    assert result is not None
    rounding = np.array((len(ratios) + 1) / 2 * 2.0**-bits)
    return rescaled(result, 0, 2.0**-bits, "int8", zero), rounding
