"""Magnitudes for a reference that states none, such as a user's.

Nothing is known of its formula, so it is measured: what moves a result when the inputs change in
their last bits also moves it when the steps are rounded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...generator.errors import OpError
from ..arrays import Array
from ..op import Op
from ..references.magnitudes import leaning
from .compare import float_limits

PROBES = 8
NUDGE_ULPS = 8
# Covers an unlucky set of probes, and errors that pile up along a sum.
SLACK = 32
# Near a jump the measured slope is huge. This keeps an error of 0.05% in sight even there.
HIGHEST_RATIO = 256


def measured_magnitudes(
    op: Op,
    evaluate: Callable[[dict[str, Any]], list[Array]],
    arguments: dict[str, Any],
    expected: Sequence[Array],
) -> list[Array | None]:
    """`evaluate` runs the reference, and gave `expected` for `arguments`."""
    tensors = [x for value in arguments.values() for x in _items(value) if _is_float(x)]
    nudge = NUDGE_ULPS * max((_eps(x) for x in tensors), default=1.0)
    rng = np.random.default_rng(0)
    slopes = [np.zeros(result.shape) for result in expected]
    probes: list[tuple[float, float]] = [(-1, SLACK)] * PROBES
    if op.schema.family != "map":
        # A sum's equal terms all round one way. So does this probe, where random ones would cancel.
        probes.append((1, leaning(_most_terms(tensors, expected))))
    with np.errstate(all="ignore"):
        for least, weight in probes:
            try:
                moved = evaluate({k: _nudged(x, nudge, least, rng) for k, x in arguments.items()})
            except OpError:  # the rules may read the values
                continue
            for slope, before, after in zip(slopes, expected, moved, strict=True):
                change = _size(after.astype(np.float64) - before.astype(np.float64))
                np.maximum(slope, weight * change / nudge, out=slope)

        magnitudes: list[Array | None] = []
        for slope, result in zip(slopes, expected, strict=True):
            # No probe shows a cancellation against a constant, as in x * (1 + tanh(x)).
            reach = np.ones(result.shape)
            for x in tensors:
                if _broadcasts_into(x.shape, result.shape):
                    reach = np.maximum(reach, _size(x))
            ceiling = HIGHEST_RATIO * np.maximum(reach, _size(result).max(initial=0))
            magnitudes.append(np.minimum(np.maximum(slope, 4 * reach), ceiling))
    return magnitudes


def _most_terms(tensors: Sequence[Array], results: Sequence[Array]) -> int:
    """A guess: a whole dim, or all the elements that there are for each result."""
    fewest = max(min((result.size for result in results), default=1), 1)
    return max((max([*x.shape, x.size // fewest]) for x in tensors), default=1)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "biu"


def _eps(x: Array) -> float:
    return float(float_limits(x.dtype).eps)


def _size(x: Array) -> Array:
    return np.asarray(np.nan_to_num(np.abs(x.astype(np.float64)), posinf=0))


def _broadcasts_into(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(n in (1, m) for n, m in pairs)


def _nudged(value: Any, nudge: float, least: float, rng: np.random.Generator) -> Any:
    if isinstance(value, list):
        return [_nudged(item, nudge, least, rng) for item in value]
    if not _is_float(value):
        return value
    factors = 1 + nudge * rng.uniform(least, 1, value.shape)
    return np.asarray(value.astype(np.float64) * factors).astype(value.dtype)
