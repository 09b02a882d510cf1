"""Where PyTorch answers a valid call otherwise on purpose. Each difference says which elements it
explains, so that it cannot excuse any other value."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from opforge.core.arrays import Array, finfo
from opforge.core.binding import Arguments
from opforge.runner.references.resampling import grid_sample

from ..implementation import Departure, Dispute
from ..tensors import tensors_in
from ..verdict.bounds import is_half, working_limits


def _real(x: Any) -> Array:
    return np.asarray(x, np.float64)


def _any_not_finite(arguments: Arguments) -> bool:
    return not all(np.isfinite(tensor).all() for tensor in tensors_in([*arguments.values()]))


def _added_instead(arguments: Arguments, result: Dispute) -> Array | bool:
    if arguments["alpha"] != -(2**63) or result.got.dtype.kind in "biu":
        return False
    got, expected = _real(result.got), _real(result.expected)
    unscaled = np.maximum(np.abs(_real(arguments["self"])), np.abs(_real(arguments["other"])))
    close = np.abs(got + expected) <= 4 * unscaled + np.abs(expected) / 64
    return np.asarray(close | ~np.isfinite(got) | ~np.isfinite(expected))


def _quotient_overflows(arguments: Arguments, result: Dispute) -> Array | bool:
    if result.got.dtype.kind in "biu":
        return False
    quotient = np.abs(_real(arguments["self"]) / _real(arguments["other"]))
    return np.asarray(np.isnan(result.got) & (quotient > working_limits(result.got.dtype).max))


def _quotient_rounded(arguments: Arguments, result: Dispute) -> Array | bool:
    """Off by one, or by the spacing of 16-bit floats. The steps can overflow too."""
    if not (is_half(result.got.dtype) and arguments.get("rounding_mode", "floor")):
        return False
    limits, got, expected = finfo(result.got.dtype), _real(result.got), _real(result.expected)
    close = np.abs(got - expected) <= 1 + 4 * float(limits.eps) * np.abs(expected)
    sizes = np.abs(_real(arguments["self"])) + np.abs(_real(arguments["other"]))
    overflows = np.maximum(sizes, np.abs(expected)) > 0.99 * float(limits.max)
    return np.asarray(close | (overflows & ~(np.isfinite(got) & np.isfinite(expected))))


def _squares_cancel(arguments: Arguments, result: Dispute) -> Array | bool:
    x1, x2, mode = _real(arguments["x1"]), _real(arguments["x2"]), arguments["compute_mode"]
    rows = max(x1.shape[-2], x2.shape[-2])
    if arguments["p"] != 2 or not (mode == 1 or (not mode and rows > 25)):
        return False
    limits = finfo(result.got.dtype)
    squares = np.square(x1).sum(-1)[..., :, None] + np.square(x2).sum(-1)[..., None, :]
    lost = (8 + x1.shape[-1]) * (float(limits.eps) * squares + float(limits.tiny))
    gap = np.abs(np.square(_real(result.got)) - np.square(_real(result.expected)))
    return np.asarray((gap <= lost) | ~(2 * squares < float(limits.max)))


def _coordinates_rounded(arguments: Arguments, result: Dispute) -> Array | bool:
    """Among the values that lie within a 16-bit rounding of the coordinates."""
    if not is_half(result.got.dtype):
        return False
    image, grid, *options = arguments.values()
    image, grid, got = _real(image), _real(grid), _real(result.got)
    eps = float(finfo(result.got.dtype).eps)
    slip = 2 * eps * (np.abs(grid) + 1)
    nearby = [
        grid_sample(image, grid + slip * offsets, *options)
        for offsets in itertools.product((-1, 0, 1), repeat=2)
    ]
    largest = np.abs(image).max((2, 3), keepdims=True)
    # An extreme may lie between those samples.
    pixels = np.minimum(slip.max(-1) * max(image.shape[2:]) / 2, 1)[:, None]
    margin = largest * (8 * eps + 2 * pixels)
    inside = (got >= np.min(nearby, 0) - margin) & (got <= np.max(nearby, 0) + margin)
    in_range = (4 * largest < float(finfo(result.got.dtype).max)) & (slip < 1).all(-1)[:, None]
    return np.asarray(inside | ~in_range)


def _bins_overflow(arguments: Arguments, result: Dispute) -> Array | bool:
    span = np.ptp(_real(arguments["self"])) if arguments["min"] == arguments["max"] else 0
    return bool(span * arguments["bins"] > float(finfo(result.got.dtype).max))


def _growth_overflows(arguments: Arguments, result: Dispute) -> Array:
    largest = float(working_limits(result.got.dtype).max)
    return np.asarray(np.abs(_real(arguments["self"])) > np.log(largest))


DEPARTURES = (
    Departure(
        "PyTorch's sort for mode has no order for NaN",
        "mode",
        lambda a, result: (
            np.isnan(_real(a["self"])).any(a["dim"] if np.ndim(a["self"]) else None)
        ).reshape(result.got.shape),
    ),
    Departure(
        "PyTorch finds bins and counts in 16 bits, where opforge uses float32 and integers",
        "histc",
        lambda _, result: is_half(result.got.dtype),
    ),
    Departure(
        "opforge finds the right bin even where a step would overflow", "histc", _bins_overflow
    ),
    Departure(
        "PyTorch negates alpha as an int64, so the lowest one makes it add floats",
        "sub.* rsub.*",
        _added_instead,
    ),
    Departure(
        "opforge is exact even where the quotient overflows",
        "fmod.* remainder.*",
        _quotient_overflows,
    ),
    Departure(
        "opforge skips a tap of weight 0, where PyTorch makes NaN of an infinite one",
        "*upsample_bilinear2d*",
        lambda a, result: _any_not_finite(a) & np.isnan(result.got),
    ),
    Departure(
        "opforge passes NaN on when p is infinite",
        "_cdist_forward",
        lambda a, result: (a["p"] == np.inf) & np.isnan(result.expected),
    ),
    Departure(
        "PyTorch may find distances by a matrix product, in which squares cancel",
        "_cdist_forward",
        _squares_cancel,
    ),
    Departure(
        "PyTorch finds coordinates in 16 bits, where opforge uses float32",
        "grid_sampler_2d",
        _coordinates_rounded,
    ),
    Departure(
        "PyTorch rounds a 16-bit quotient before cutting it to a whole number",
        "div.*_mode floor_divide*",
        _quotient_rounded,
    ),
    Departure(
        "opforge takes every NaN to be positive",
        "copysign.*",
        lambda a, r: np.isnan(_real(a["other"])) & (np.abs(r.got) == np.abs(r.expected)),
    ),
    Departure(
        "PyTorch's exp(x) overflows before the Bessel function does",
        "i0",
        _growth_overflows,
    ),
    Departure(
        "PyTorch rounds pi times a negative x, and so misses the poles of polygamma(1, x)",
        "polygamma",
        lambda a, r: (a["n"] == 1) & (_real(a["self"]) < 0),
    ),
    Departure(
        "PyTorch gives NaN for the zeta function's limits at infinity",
        "special_zeta polygamma",
        lambda a, r: _any_not_finite(a) & (np.isnan(r.got) | np.isnan(r.expected)),
    ),
    Departure(
        "PyTorch's incomplete gamma functions have about 9 digits in float64, and 4 in float32",
        "igamma igammac",
        lambda _, r: np.isclose(
            _real(r.got), _real(r.expected), 1e-8 if r.got.itemsize == 8 else 1e-4, 0
        ),
    ),
    Departure(
        "PyTorch's reflection of a negative x loses a digit in float64",
        "digamma",
        lambda a, r: (_real(a["self"]) < 0) & np.isclose(_real(r.got), _real(r.expected), 2e-14, 0),
    ),
    Departure(
        "PyTorch's series for i1e loses a digit near 8 in float32",
        "special_i1e",
        lambda _, r: (r.got.itemsize == 4) & np.isclose(_real(r.got), _real(r.expected), 3e-6, 0),
    ),
    Departure(
        "with alpha 0, PyTorch skips the product for only some dtypes",
        "addmm addmv",
        lambda a, result: (a["alpha"] == 0 and _any_not_finite(a)) & np.isnan(result.got),
    ),
    Departure(
        "PyTorch's order of steps turns some infinities into NaN",
        "_native_batch_norm_legit* native_layer_norm native_group_norm var_mean.* var.*",
        lambda a, r: _any_not_finite(a) & ~np.isfinite(r.got) & ~np.isfinite(r.expected),
    ),
)
