"""The verdict on a kernel's values, by bounds that are measured on the reference.

Bounds are tried from the tightest to the widest, and each is measured only when it is needed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import NUMPY_DTYPES, Array, finfo

from ..adapters.steps import Steps
from ..adapters.traced_arrays import is_inexact
from ..verdict.bounds import (
    STEP_ULPS,
    ULPS,
    Bound,
    distinct_values,
    is_half,
    rounded_at_each_step,
    rounded_once,
    working_limits,
)
from ..verdict.compare import Comparison, compare, distance, same_bits, wrong_elements
from ..verdict.sensitivity import NUDGE_ULPS, SLACK
from .calls import Call
from .oracle import Expected, Oracle, Results
from .outcomes import Traits
from .special_values import open_elements

_FEW_PROBES, _PROBES = 3, 20
_OWN_ERRORS = 4  # another implementation may be so many times as far off as the reference is


def as_real(x: Array) -> Array:
    return np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x


class Judge:
    """Of one call."""

    def __init__(self, oracle: Oracle, call: Call, expected: Expected, traits: Traits) -> None:
        self._oracle, self._call, self._expected, self._traits = oracle, call, expected, traits
        arrays = [*(held.values for held in call.tensors.values()), *expected.results.values()]
        self._inputs = [as_real(held.values) for held in call.tensors.values()]
        floats = [as_real(x).dtype for x in arrays if is_inexact(x)]
        floats += [NUMPY_DTYPES[name] for name in traits.dtypes if name in dtypes.FLOATS]
        self._narrowest = max(floats, key=lambda each: finfo(each).eps, default=np.dtype(float))
        self._working = np.dtype(working_limits(self._narrowest).dtype)
        self._watched = Steps()
        self._probes: dict[bool, list[Results | None]] = {False: [], True: []}

    @functools.cached_property
    def _wide(self) -> Results:
        wide = self._traits.is_wide
        found = self._oracle.stepped(self._call, self._expected, self._watched, wide)
        return found if found and wide else self._expected.results

    def verdict(self, name: str, got: Array) -> Comparison:
        """`got` has the shape and the dtype of the reference's result."""
        got, native = as_real(got), as_real(self._expected.results[name])
        if same_bits(got, native):
            return compare([got], [native], names=[name])
        with np.errstate(all="ignore"):
            if not is_inexact(got):
                return self._of_integers(name, got, native)
            # What depends on the dtype, such as a default epsilon, is right in the reference's own.
            wide = as_real(self._wide[name]).astype(np.float64)
            is_wide = distance(got, wide) <= distance(got, native)
            centre = np.asarray(np.where(is_wide, wide, native.astype(np.float64)))
            return self._of_floats(name, got, centre, distance(native, wide))

    def _of_integers(self, name: str, got: Array, native: Array) -> Comparison:
        expected = np.where(got == self._wide[name], got, native)
        comparison = compare([got], [expected], names=[name])
        if not comparison.failed or not any(map(is_inexact, self._inputs)):
            return comparison
        is_open = self._open(name, got)
        for probe in self._probed(is_half(self._narrowest), _PROBES):
            is_open = is_open | (probe[name] != self._wide[name])
        return self._excusing(name, got, expected, None, is_open, "a tie or a rounding decides")

    def _of_floats(self, name: str, got: Array, centre: Array, own: Array) -> Comparison:
        expected = centre.astype(got.dtype)
        is_open = None
        for bound in self._bounds(name, got, expected, centre, own):
            comparison = compare([got], [expected], bounds=[bound], names=[name])
            if not comparison.failed:
                return comparison
            if is_open is None:
                is_open = self._open(name, got)
            if is_open.any():
                comparison = self._excusing(
                    name, got, expected, bound, is_open, "NaN or an infinity arises"
                )
                if not comparison.failed:
                    return comparison
        return comparison

    def _excusing(
        self, name: str, got: Array, expected: Array, bound: Bound | None, mask: Array, why: str
    ) -> Comparison:
        count = np.count_nonzero(mask & wrong_elements(got, expected, bound, exact=False))
        rest = compare(
            [got],
            [np.where(mask, got, expected)],
            bounds=[bound and bound.accepting(mask, got)],
            names=[name],
        )
        doubt = f"{count} of {got.size} elements of {name} have no one right value, as {why}"
        return rest if rest.failed or not count else replace(rest, doubt=doubt)

    def _open(self, name: str, got: Array) -> Array:
        def rerun(call: Call) -> Array | None:
            found = self._oracle.stepped(call, self._expected, Steps(), self._traits.is_wide)
            return None if found is None else as_real(found[name])

        answers = [as_real(results[name]) for results in (self._expected.results, self._wide)]
        is_open = open_elements(self._call, got, answers, rerun)
        if self._watched.multiplies_infinity:
            is_open = is_open | np.isnan(got)
        if self._watched.has_attention:
            is_open = is_open | (np.isnan(got) & (answers[0] == 0))
        floats = filter(is_inexact, self._inputs)
        if is_inexact(got) and any(map(Steps(working=self._narrowest).may_overflow, floats)):
            # Where the reference overflows on the way, another formula may end in NaN.
            native, wide = answers
            is_lost = distance(native, wide) > np.abs(wide) / 2 + float(finfo(got.dtype).tiny)
            is_open = is_open | (is_lost & ~np.isfinite(got))
        return np.asarray(is_open)

    def _bounds(
        self, name: str, got: Array, expected: Array, centre: Array, own: Array
    ) -> Iterator[Bound]:
        eps, half = float(finfo(self._working).eps), is_half(self._narrowest)
        # A result may be wider than what it was computed in.
        coarser = np.abs(centre) * eps / float(working_limits(expected.dtype).eps)
        tightest = rounded_once(
            expected, coarser if expected.itemsize > self._working.itemsize else None, centre
        )
        yield tightest
        if self._traits.is_random:
            return

        def once(allowed: Array, basis: str) -> Bound:
            unit = ULPS * float(working_limits(expected.dtype).eps)
            bound = rounded_once(expected, allowed / unit, centre)
            return replace(bound, overflows=False, basis=basis)

        typical = _typical(centre)
        highest = float(np.max(np.abs(centre), where=np.isfinite(centre), initial=0))
        slack = SLACK + self._of_long_sums()
        basis = f"{slack:.0f} times what an ulp in each step of the reference does"
        # A kernel that rounds its steps to 16 bits misses too often to meet a bound for float32.
        misses = wrong_elements(got, expected, tightest, exact=False).mean() if half else 0
        if not half or (self._traits.is_wide and misses < 0.1):
            spread, _ = self._spread(name, False, _FEW_PROBES)
            if np.isfinite(spread).all():
                yield once(np.maximum(slack / 4 * spread, ULPS * eps * typical), basis)
        if not half:
            spread, largest = self._spread(name, False, _PROBES)
            allowed = np.maximum(np.maximum(slack * spread, 2 * largest), SLACK * eps * typical)
            yield once(allowed, basis)
            yield once(np.maximum(allowed, ULPS * eps * highest) + _OWN_ERRORS * own, basis)
            return
        eps = float(finfo(self._narrowest).eps)
        deviations = 3 + 0.2 * math.log(max(centre.size, 1))
        for count, share in ((_FEW_PROBES, 0.3), (_PROBES, 0.4), (_PROBES, 1)):
            spread, largest = self._spread(name, True, count)
            if share < 1 and not np.isfinite(spread).all():
                continue
            allowed = np.maximum(share * deviations * spread * eps, share * 2 * largest)
            allowed = np.maximum(allowed, share * eps * typical)
            if share == 1:
                allowed = np.maximum(np.maximum(allowed, eps / 2 * highest), _OWN_ERRORS / 2 * own)
                if self._traits.is_wide:
                    allowed = allowed + self._of_float32(name, slack)
            if not is_half(expected.dtype):
                yield once(allowed, "a rounding to 16 bits at each step")
                continue
            groups = centre.size // max(centre.shape, default=1)
            plain = rounded_once(expected, None, centre)
            bound = rounded_at_each_step(plain, expected, allowed / (STEP_ULPS * eps), groups)
            yield replace(bound, overflows=False)

    def _of_float32(self, name: str, slack: float) -> Array:
        return np.asarray(slack * self._spread(name, False, _FEW_PROBES)[0])

    def _of_long_sums(self) -> float:
        """How many more ulps a plain loop may lose. Equal or sorted terms all round one way."""
        floats = [x for x in self._inputs if is_inexact(x)]
        fewest = max(min(x.size for x in self._expected.results.values()), 1)
        terms = max((max([*x.shape, x.size // fewest]) for x in floats), default=1)
        return terms / 4 if any(map(_leans, floats)) else 2 * math.sqrt(terms)

    def _spread(self, name: str, half: bool, count: int) -> tuple[Array, Array]:
        """How far the probes lie from the answer: their RMS, and the farthest. The first is for
        errors of one ulp, or of 1 if `half`."""
        centre = as_real(self._wide[name])
        squares, largest = np.zeros(centre.shape), np.zeros(centre.shape)
        if 2 * len(probes := self._probed(half, count)) < count:  # so nothing is known
            return squares + np.inf, largest
        for probe in probes:
            gap = distance(as_real(probe[name]), centre)
            squares += gap * gap
            np.maximum(largest, gap, out=largest)
        unit = float(finfo(self._narrowest).eps) if half else NUDGE_ULPS
        return np.sqrt(squares / max(len(probes), 1)) / unit, largest

    def _probed(self, half: bool, count: int) -> list[Results]:
        self._wide  # noqa: B018  (which finds out whether the steps can be followed)
        limits: Any = finfo(self._narrowest if half else self._working)
        error = float(limits.eps) * (1 if half else NUDGE_ULPS)
        probes = self._probes[half]
        for seed in range(len(probes), count):
            steps = Steps(
                error, float(limits.smallest_subnormal), self._working, seed, seed % 5 == 4
            )
            steps.is_opaque = self._watched.is_opaque
            found = self._oracle.stepped(self._call, self._expected, steps, self._traits.is_wide)
            probes.append(found)
        return list(filter(None, probes[:count]))


def _typical(centre: Array) -> float:
    """Another algorithm may spread its errors over all the elements, as an FFT does."""
    sizes = np.abs(centre.reshape(-1)[:: 1 + centre.size // 4096])
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0.0


def _leans(x: Array) -> bool:
    if x.size < 16:
        return False
    rises = np.diff(x.reshape(-1).astype(np.float64))
    is_sorted = (rises >= 0).all() or (rises <= 0).all()
    return bool(is_sorted or distinct_values(x) <= min(x.size // 2, 40))
