"""The verdict on one result of a program, given how far rounding may move it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opforge.core.arrays import Array

from ..bounds import ULPS, Bound, in_statistics, last_place, rounding_error
from ..compare import Comparison, compare
from ..decoys import TWO_SIDED_DECOYS, decoy_of, is_surely_sharp
from .probes import Probed
from .spread import DEVIATIONS, allowed_errors, finite_part, gaps_in

_RMS_SLACK = 2
_LEAST_BIAS = 2.0**-13  # float32 kernels have biases of their own, which the probes do not


@dataclass(frozen=True)
class Result:
    name: str
    got: Array
    right: Array  # from the program as it is written
    saved: Array | None  # from elsewhere, to compare with instead
    undefined: Array | None  # a mask
    eps: float  # of the narrowest dtype that was rounded to on its way, or 0

    @property
    def expected(self) -> Array:
        return self.right if self.saved is None else self.saved

    @property
    def is_float(self) -> bool:
        return self.got.dtype.kind in "fV"

    def exactly(self, accepted: Array | None = None) -> Comparison:
        got = self.got
        for mask in (self.undefined, accepted):
            got = got if mask is None else np.where(mask, self.expected, got)
        return compare([got], [self.expected], exact=True, names=[self.name])


def by_drift(result: Result, steps: int) -> Comparison:
    """Spares most float32 models any probe: each step's error is a step of a random walk, on the
    scale of the largest element. Masks and outliers are kept from setting that of the rest."""
    size = np.abs(finite_part(result.right.astype(np.float64)))
    size = size if result.undefined is None else np.where(result.undefined, 0, size)
    sizes = np.sort(size[size > 0])
    kinds = np.split(sizes, gaps_in(sizes)) if sizes.size else [np.zeros(1)]
    scales = np.array([min(kind[-1], 100 * kind[kind.size // 10]) for kind in kinds])
    scale = scales[np.searchsorted([kind[-1] for kind in kinds], size)]
    allowed = rounding_error(result.eps, size, scale, ULPS * math.sqrt(steps))
    limits = _Limits(allowed + last_place(size, result.got.dtype))
    return _within(
        result, result.expected.astype(np.float64), limits, result.undefined, bool(size.any())
    )


def by_probes(result: Result, probed: Probed) -> Comparison:
    return _floats(result, probed) if result.is_float else _integers(result, probed)


@dataclass(frozen=True)
class _Limits:
    """Those after the first hold for the whole tensor, in units of each element's `allowed`."""

    allowed: Array
    rms: float | None = None
    trends: Sequence[_Trend] = ()


@dataclass(frozen=True)
class _Trend:
    """A least-squares fit of the errors to a pattern, which finds what is too small to see in any
    one element."""

    wording: str
    weights: Array
    limit: float

    @staticmethod
    def of(
        wording: str, pattern: Array, allowed: Array, errors: Sequence[Array], least: Array
    ) -> _Trend:
        """`least` is the error by element that is allowed even if it all leans one way."""
        scaled = pattern / allowed
        unit = np.abs(scaled).max(initial=0)
        scaled = scaled / unit
        weights = finite_part(scaled / allowed / unit / np.square(scaled).sum())
        seen = _rms(np.array([np.sum(weights * error) for error in errors]))
        return _Trend(wording, weights, DEVIATIONS * seen + float(np.sum(np.abs(weights) * least)))

    def problem(self, error: Array) -> str | None:
        found = float(np.sum(self.weights * error))
        return self.wording.format(found, self.limit) if abs(found) > self.limit else None


def _floats(result: Result, probed: Probed) -> Comparison:
    dtype, centre, samples = result.got.dtype, probed.centre, [result.right, *probed.probes]
    if result.undefined is not None:
        centre, *samples = (np.where(result.undefined, 0, x) for x in (centre, *samples))
    centre = np.where(np.isinf(rounded := centre.astype(dtype)), rounded.astype(float), centre)
    errors = [finite_part(x.astype(np.float64) - centre) for x in samples]
    size = np.abs(finite_part(centre))
    # The reference's own rounding can lean one way, where that of the probes cannot.
    allowed = np.maximum(allowed_errors(centre, samples, dtype), _RMS_SLACK * np.abs(errors[0]))

    # Two evaluations that both round differ by more than either does from the centre.
    apart = 1 if result.saved is None else math.sqrt(2)
    moved = np.logical_or.reduce([error != 0 for error in errors])
    least = max(result.eps, _LEAST_BIAS) * size
    errors = [apart * error for error in errors]
    allowed = finite_part(apart * allowed)
    scale = "{:+.2%} off in scale, where rounding explains {:.2%}"
    offset = "{:+.3g} off on average, where rounding explains {:.3g}"
    trends = [
        _Trend.of(scale, np.where(moved, finite_part(centre), 0), allowed, errors, least),
        _Trend.of(offset, np.where(moved, 1.0, 0), allowed, errors, least),
    ]
    counted = in_statistics(centre, allowed)
    shares = [(x / allowed)[counted] for x in (last_place(size, dtype) / 2, *errors)]
    limits = _Limits(allowed, max(_rms(shares[0]), _rms_limit(shares[1:])), trends)

    # Where a step overflows in some runs only, each of their answers is right.
    target = centre if result.saved is None else result.saved.astype(np.float64)
    runs = [centre, *samples]
    overflows = np.logical_or.reduce([_kinds(x) != _kinds(centre) for x in samples])
    is_seen = _is_among(_kinds(result.got), map(_kinds, runs))
    is_seen &= _is_among(_kinds(target), map(_kinds, runs))
    unknown = overflows & is_seen & np.isfinite(result.got) & np.isfinite(target)
    unknown &= ~np.logical_or.reduce([np.isfinite(x) for x in samples]) | ~np.isfinite(centre)
    unknown &= ~(np.abs(result.got.astype(np.float64) - target) <= allowed)
    excused = unknown | (overflows & is_seen & ~(np.isfinite(result.got) & np.isfinite(target)))
    skipped = excused if result.undefined is None else excused | result.undefined
    comparison = _within(result, target, limits, skipped, bool(size.any()))
    if comparison.ok and (unknown.any() or (excused.any() and not size[~skipped].any())):
        doubt = f"a step overflows on the way to {result.name}, so it has no one right value"
        return replace(comparison, doubt=doubt)
    return comparison


def _kinds(x: Array) -> Array:
    """0 for a finite number, 1 for NaN, and 2 or 3 for an infinity."""
    return np.asarray(np.isnan(x) + np.isinf(x) * (2 + (x < 0)).astype(np.int8))


def _is_among(x: Array, others: Iterable[Array]) -> Array:
    return np.asarray(np.logical_or.reduce([x == other for other in others]))


def _rms(x: Array) -> float:
    return math.sqrt(np.mean(np.square(x))) if x.size else 0.0


def _rms_limit(runs: Sequence[Array]) -> float:
    """Where a few roundings decide all the errors, the runs differ, and the limit is wider."""
    seen = np.array([_rms(shares) for shares in runs])
    usual = _RMS_SLACK * seen.mean() + DEVIATIONS * seen.std()
    return float(max(usual, _RMS_SLACK * seen.max()))


def _within(
    result: Result, target: Array, limits: _Limits, skipped: Array | None, is_nonzero: bool
) -> Comparison:
    got, expected, name = result.got, result.expected, result.name
    if skipped is not None:
        got, expected, target = (
            np.where(skipped, np.zeros((), x.dtype), x) for x in (got, expected, target)
        )
    bound = Bound(limits.allowed, target, limits.rms)

    def verdict(x: Array) -> Comparison:
        comparison = compare([x], [expected], bounds=[bound], names=[name])
        for trend in () if comparison.failed else limits.trends:
            if problem := trend.problem(finite_part(x.astype(np.float64) - target)):
                return replace(comparison, problem=f"{name} as a whole is {problem}", doubt=None)
        return replace(comparison, doubt=None)

    comparison = verdict(got)
    is_sharp = is_surely_sharp(limits.allowed, finite_part(target)).any()
    if comparison.failed or is_sharp or not is_nonzero:
        return comparison
    # Multiples of what was given: the saved side, or this one, may itself be the wrong one.
    for what, factor in TWO_SIDED_DECOYS.items():
        if not verdict(decoy_of(got, factor)).failed:
            return replace(comparison, doubt=f"rounding moves {name} so far that {what} would pass")
    return comparison


def _integers(result: Result, probed: Probed) -> Comparison:
    """One that a close call decides has several right values, but never just any."""
    runs = [result.right, probed.centre, *probed.probes]

    def admits(x: Array) -> Array:
        if probed.ranking:
            return probed.ranking.admits(x, any_tie=result.saved is not None)
        if probed.has_order and x.dtype.kind in "iu":
            return np.asarray((x >= np.minimum.reduce(runs)) & (x <= np.maximum.reduce(runs)))
        return _is_among(x, runs)

    def accepted(x: Array) -> Array:
        return np.asarray(admits(x) & admits(result.expected))

    comparison = result.exactly(accepted(result.got))
    if comparison.failed and not (probed.ranking or probed.has_order):
        # The probes cannot try every outcome of a close call among indices.
        unsteady = np.logical_or.reduce([run != result.right for run in runs])
        if not result.exactly(unsteady).failed:
            return Comparison(doubt=f"{result.name} depends on close calls, which rounding can tip")
    if comparison.failed:
        return comparison
    wrong = {"zeros": np.zeros_like(result.right)}
    if probed.has_order and result.got.dtype.kind in "iu":
        wrong["values 10% too small"] = np.rint(0.9 * result.right).astype(result.got.dtype)
    for what, x in wrong.items():
        if (x != result.right).any() and not replace(result, got=x).exactly(accepted(x)).failed:
            return Comparison(doubt=f"close calls move {result.name} so far that {what} would pass")
    return comparison
