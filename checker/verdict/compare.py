"""Whether results are right, by how much they miss, and whether their bound could have failed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opforge.core.arrays import Array, describe, finfo

from ..guards import poison_for
from ..tensors import as_real, equal
from .bounds import Bound, in_statistics, is_narrow, rounded_once
from .decoys import DECOYS, decoy_of, is_surely_sharp


@dataclass(frozen=True)
class Comparison:
    """FAIL if there is a problem, otherwise inconclusive if there is a doubt, and otherwise ok."""

    problem: str | None = None  # the first one found
    largest_error: float = 0.0  # absolute; infinite where only one side is finite and that is wrong
    reason: str | None = None  # what was allowed for the first wrong element, and why
    allowed: float | None = None  # where the largest error is; None if no values were compared
    doubt: str | None = None  # why passing shows nothing
    method: str | None = None  # how they were compared, where it was not as they stand

    @property
    def failed(self) -> bool:
        return self.problem is not None

    @property
    def ok(self) -> bool:
        return self.problem is None and self.doubt is None


def compare(
    got: Sequence[Array],
    expected: Sequence[Array],
    *,
    bounds: Sequence[Bound | None] | None = None,
    exact: bool = False,
    values: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    names: Sequence[str] | None = None,
) -> Comparison:
    """Compares shapes and dtypes and, unless `values` is false, elements.

    A float with no bound may be off by a few ulp of itself. `rtol` or `atol` replace every other
    allowance, and are never doubted.
    """
    if len(got) != len(expected):
        return Comparison(f"{len(got)} results, expected {len(expected)}", np.inf)
    names = names or default_names(len(got))
    parts = []
    for name, ours, theirs, bound in zip(
        names, got, expected, bounds or [None] * len(got), strict=True
    ):
        if not isinstance(ours, np.ndarray):
            return Comparison(f"{name} is a {type(ours).__name__}, expected an ndarray", np.inf)
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return Comparison(f"{name} is {describe(ours)}, expected {describe(theirs)}", np.inf)
        if values and ours.size:
            with np.errstate(all="ignore"):
                ours, theirs = as_real(ours), as_real(theirs)
                if rtol is None and atol is None:
                    parts.append(_within_bound(name, ours, theirs, bound, exact))
                else:
                    parts.append(_within_tolerances(name, ours, theirs, rtol or 0, atol or 0))
    if not parts:
        return Comparison()
    failed = [part for part in parts if part.failed]
    worst = max(failed or parts, key=lambda part: part.largest_error)
    if failed:
        return replace(worst, problem=failed[0].problem, reason=failed[0].reason)
    return replace(worst, doubt=next((part.doubt for part in parts if part.doubt), None))


def default_names(count: int) -> list[str]:
    return ["out"] if count == 1 else [f"out{i}" for i in range(count)]


def wrong_elements(got: Array, expected: Array, bound: Bound | None, *, exact: bool) -> Array:
    """Those that `compare` would reject by themselves. `got` has the expected shape and dtype."""
    with np.errstate(all="ignore"):
        wrong = _Errors.of(as_real(got), as_real(expected), bound, exact).wrong
    return np.asarray(wrong.any(-1) if got.dtype.kind == "c" else wrong)


def same_bits(a: Array, b: Array) -> bool:
    if a.dtype != b.dtype:
        return False
    a, b = as_real(a), as_real(b)
    return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}"))


def distance(got: Array, expected: Array) -> Array:
    """|got - expected| as float64: 0 for two NaNs, infinite for one."""
    if got.dtype.kind == "b":  # as bytes, since C can leave a mask of 255 where 1 belongs
        got, expected = got.view(np.uint8), expected.view(np.uint8)
    if got.dtype.kind in "iu":  # float64 cannot tell large neighbours apart
        high, low = np.maximum(got, expected), np.minimum(got, expected)
        return np.asarray(high.astype(np.uint64) - low.astype(np.uint64), np.float64)
    a, b = got.astype(np.float64, copy=False), expected.astype(np.float64, copy=False)
    gap = np.asarray(np.abs(a - b))
    if (undefined := np.isnan(gap)).any():
        gap[undefined] = np.where(equal(a, b), 0, np.inf)[undefined]
    return gap


@dataclass(frozen=True)
class _Errors:
    """Of one result."""

    got: Array
    expected: Array
    bound: Bound | None  # None: there is one right value

    @staticmethod
    def of(got: Array, expected: Array, bound: Bound | None, exact: bool) -> _Errors:
        if exact or got.dtype.kind in "biu":
            return _Errors(got, expected, None)
        return _Errors(got, expected, bound or rounded_once(expected))

    @cached_property
    def centre(self) -> Array:
        centre = self.bound.centre if self.bound else None
        return self.expected.astype(np.float64) if centre is None else centre

    @cached_property
    def allowed(self) -> Array:
        return np.broadcast_to(self.bound.allowed if self.bound else 0.0, self.got.shape)

    @cached_property
    def gaps(self) -> Array:
        """Rounding may fall on either side of infinity, which counts as the next float."""
        if self.bound is None:
            return distance(self.got, self.expected)
        limits, got, centre = finfo(self.got.dtype), self.got.astype(np.float64), self.centre
        if not (np.isfinite(got).all() and np.isfinite(self.expected).all()):
            end = 2.0**limits.maxexp if is_narrow(self.got.dtype) else float(limits.max)
            got, centre = np.clip(got, -end, end), np.clip(centre, -end, end)
        return distance(np.asarray(got), np.asarray(centre))

    @cached_property
    def differing(self) -> Array:
        return np.asarray(~equal(self.got, self.expected))

    @cached_property
    def unbounded(self) -> Array:
        """Where an element passes, but only because nothing is known of it."""
        assert self.bound is not None
        overflowed = self.bound.overflows & ~np.isfinite(self.got) & (self.gaps > self.allowed)
        if (unknown := np.isinf(self.allowed) & self.differing).any():
            unknown &= self.gaps > rounded_once(self.expected).allowed
        return np.asarray(self.differing & overflowed | unknown)

    @cached_property
    def wrong(self) -> Array:
        if self.got.dtype.kind in "biu":
            return np.asarray(self.gaps > 0)
        if self.bound is None:
            other_zero = (self.expected == 0) & (np.signbit(self.got) != np.signbit(self.expected))
            return np.asarray((self.gaps > 0) | other_zero)
        return np.asarray((self.gaps > self.allowed) & self.differing & ~self.unbounded)

    def whole_problem(self) -> str | None:
        """What is wrong with the tensor, though each element may pass."""
        bound = self.bound
        if bound is None or (bound.rms is None and bound.bias is None):
            return None
        counted = in_statistics(self.centre, self.allowed) & np.isfinite(self.got)
        if not (counted := counted & np.isfinite(self.expected)).any():
            return None
        centre, allowed = self.centre[counted], self.allowed[counted]
        shares = (self.got[counted].astype(np.float64) - centre) * np.sign(centre) / allowed
        if bound.bias is not None and abs(bias := shares.mean()) > bound.bias:
            per_share = 100 / np.mean(np.abs(centre) / allowed)
            seen = f"{abs(bias) * per_share:.2g}% too {'large' if bias > 0 else 'small'}"
            return f"is {seen} on average, where rounding explains {bound.bias * per_share:.2g}%"
        if bound.rms is not None and (rms := np.sqrt(np.mean(shares * shares))) > bound.rms:
            return f"has {rms / bound.rms:.3g} times the RMS error that rounding explains"
        return None

    def doubt(self, name: str) -> str | None:
        if self.bound is None:
            return None
        if count := np.count_nonzero(self.unbounded):
            return (
                f"{count} of {self.got.size} elements of {name} have no bound, "
                "as a step on the way may overflow or lose all its digits"
            )
        finite = np.isfinite(self.expected)
        if (is_surely_sharp(self.allowed, self.centre) & finite).any():
            return None
        for words, factor in DECOYS.items():
            decoy = _Errors(decoy_of(self.expected, factor), self.expected, self.bound)
            if decoy.differing.any() and not decoy.wrong.any() and not decoy.whole_problem():
                at = np.argmax(np.where(finite, np.abs(self.centre), 0))
                sizes = f"{self.allowed.flat[at]:.3g} of an error beside {self.centre.flat[at]:.3g}"
                return f"{words} would pass for {name} too, as rounding explains {sizes}"
        return None


def _within_bound(
    name: str, got: Array, expected: Array, bound: Bound | None, exact: bool
) -> Comparison:
    if same_bits(got, expected):
        return Comparison(allowed=_allowed_for_largest(expected, exact))
    errors = _Errors.of(got, expected, bound, exact)
    wrong = errors.wrong
    at = np.argmax(np.where(wrong | (np.isfinite(errors.gaps) & ~wrong.any()), errors.gaps, 0))
    is_finite = np.isfinite(got.flat[at]) and np.isfinite(expected.flat[at])
    largest = errors.gaps.flat[at] if is_finite or not wrong.flat[at] else np.inf
    seen = Comparison(largest_error=float(largest), allowed=float(errors.allowed.flat[at]))
    if wrong.any():
        problem = _first_wrong(name, got, expected, wrong)
        return replace(seen, problem=problem, reason=_reason(errors))
    if whole := errors.whole_problem():
        return replace(seen, problem=f"{name} as a whole {whole}")
    return replace(seen, doubt=errors.doubt(name))


def _allowed_for_largest(expected: Array, exact: bool) -> float:
    if exact or expected.dtype.kind in "biu":
        return 0.0
    sizes = np.abs(expected.astype(np.float32) if is_narrow(expected.dtype) else expected)
    largest = np.asarray(np.max(sizes, where=np.isfinite(sizes), initial=0))
    return float(rounded_once(largest.astype(expected.dtype), centre=largest).allowed)


def _within_tolerances(
    name: str, got: Array, expected: Array, rtol: float, atol: float
) -> Comparison:
    gaps, size = distance(got, expected), np.abs(expected.astype(np.float64))
    allowed = np.asarray(atol + rtol * np.where(np.isfinite(size), size, 0))
    wrong = np.asarray(gaps > allowed)
    at = np.argmax(np.where(wrong | ~wrong.any(), gaps, -1))
    problem = _first_wrong(name, got, expected, wrong) if wrong.any() else None
    return Comparison(problem, float(gaps.flat[at]), allowed=float(allowed.flat[at]))


def _first_wrong(name: str, got: Array, expected: Array, wrong: Array) -> str:
    at = np.unravel_index(np.argmax(wrong), wrong.shape)
    place = f"{name}[{','.join(map(str, at))}]" if at else name
    shown = str(got[at])
    if got.dtype.kind == "b" and (byte := got.view(np.uint8)[at]) > 1:
        shown = f"the byte {byte}"
    count = np.count_nonzero(wrong)
    problem = f"{count} of {wrong.size} wrong; {place} is {shown}, expected {expected[at]!s}"
    # One byte of an integer is too likely to be poison by chance.
    is_poison = set(got[(*at, ...)].tobytes()) == {poison_for(got.dtype)}
    if is_poison and (got.itemsize > 1 or got.dtype.kind == "b"):
        problem += " (that is poison: never written, or read from outside a tensor)"
    return problem


def _reason(errors: _Errors) -> str:
    at = np.argmax(errors.wrong)
    if errors.expected.dtype.kind in "biu":
        return "integers and bools must be equal"
    if errors.bound is None:
        return "this op's floats have one right value"
    if not np.isfinite(errors.expected.flat[at]):
        return "NaN and the infinities must match"
    basis = f": {errors.bound.basis}" if errors.bound.basis else ""
    return f"rounding explains at most {errors.allowed.flat[at]:.3g}{basis}"
