"""Compares an op's gradient with finite differences of its reference."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array, flatten
from opforge.core.binding import Arguments
from opforge.core.dtypes import DTYPES
from opforge.core.errors import OpError, Unsupported
from opforge.core.op import OpDef
from opforge.runner.backends import Backend
from opforge.runner.backends.reference import unrounded
from opforge.runner.catalog import Gradient

from ..findings import Finding, Status
from ..tensors import is_float

MOST_ELEMENTS = (
    20_000  # in a call that is checked: the reference runs some 30 times for each tensor
)
_STEP = 1e-5
_ELEMENTS = 6  # of each tensor that are moved alone; then all of them move at once
# Generated values sit on kinks and at infinities, so plain ones replace them. The later ranges
# are for functions such as log, asin and acosh.
_RANGES = ((-2.0, 2.0), (0.5, 2.0), (0.1, 0.9), (1.2, 3.0))


@dataclass(frozen=True)
class _Probe:
    """The slope of the weighted sum of the results, along one direction."""

    what: str
    slope: float
    doubt: float  # how far off the slope may be
    given: float  # what the gradient makes of it


def with_plain_values(
    op: OpDef, arguments: Arguments, rng: np.random.Generator
) -> Arguments | None:
    """The same shapes, strides, integers and options. None if the results are never finite."""
    for low, high in _RANGES:
        plain = dict(arguments)
        for name, value in arguments.items():
            if isinstance(value, np.ndarray) and is_float(value):
                plain[name] = np.empty_like(value)
                plain[name][...] = rng.uniform(low, high, value.shape)
        try:
            if all(np.isfinite(result).all() for result in unrounded(op, plain)):
                return plain
        except OpError:  # a rule reads the floats
            continue
    return None


def verdict(
    op: OpDef, gradient: Gradient, arguments: Arguments, backend: Backend, rng: np.random.Generator
) -> Finding:
    planned = dict(zip(op.schema.results, op.plan(arguments).outputs, strict=True))
    dtypes = [NUMPY_DTYPES[planned[name].dtype] for name in gradient.results]
    floats = [
        n for n in gradient.params if isinstance(x := arguments[n], np.ndarray) and is_float(x)
    ]
    if not floats or not all(is_float(np.empty(0, dtype)) for dtype in dtypes):
        return Finding(Status.SKIPPED)
    weights = {
        name: np.asarray(rng.uniform(-1, 1, planned[name].shape)).astype(dtype)
        for name, dtype in zip(gradient.results, dtypes, strict=True)
    }
    names = (param.name for param in gradient.op.schema.params)
    try:
        answer = backend.run(
            gradient.op, dict(zip(names, weights.values(), strict=False)) | arguments
        )
    except Unsupported as error:
        return Finding(Status.UNSUPPORTED, str(error))
    except OpError as error:
        return Finding(Status.REFUSED, str(error))
    given = dict(zip(gradient.params, flatten(answer), strict=True))
    for name in floats:
        if given[name].shape != arguments[name].shape:
            return Finding(Status.WRONG, f"the gradient of {name} has shape {given[name].shape}")
    unit = max(
        2.0 ** (1 - DTYPES[x.dtype.name].digits) for x in (*weights.values(), *given.values())
    )
    function = _Function(op, arguments, weights)
    findings = [
        _judged(name, list(function.probes(name, given[name], rng)), unit, function.size)
        for name in floats
        if arguments[name].size
    ]
    order = (Status.WRONG, Status.INCONCLUSIVE, Status.PASSED)
    return min(findings, key=lambda each: order.index(each.status), default=Finding(Status.SKIPPED))


class _Function:
    """The weighted sum of the reference's results, in float64."""

    def __init__(self, op: OpDef, arguments: Arguments, weights: dict[str, Array]) -> None:
        self._op, self._arguments = op, arguments
        self._weights = {name: each.astype(np.float64) for name, each in weights.items()}
        self._centre = self._terms(None, np.zeros(()))
        self.size = float(np.abs(self._centre).max(initial=0))

    def _terms(self, name: str | None, step: Array) -> Array:
        floats = (
            n for n, x in self._arguments.items() if isinstance(x, np.ndarray) and is_float(x)
        )

        def moved(tensor: Array) -> Array:
            return np.asarray(tensor + step) if next(floats) == name else tensor

        results = unrounded(self._op, self._arguments, moved)
        named = dict(zip(self._op.schema.results, results, strict=True))
        return np.concatenate([(named[n] * weight).ravel() for n, weight in self._weights.items()])

    def probes(self, name: str, given: Array, rng: np.random.Generator) -> Iterator[_Probe]:
        given = given.astype(np.float64)
        # The largest element of the gradient is always among them.
        places = [int(np.argmax(np.abs(given))), *rng.permutation(given.size)[: _ELEMENTS - 1]]
        for place in dict.fromkeys(places):
            direction, at = np.zeros(given.shape), np.unravel_index(place, given.shape)
            direction[at] = 1
            what = f"at [{','.join(map(str, at))}] it"
            yield _Probe(what, *self._slope(name, direction), float(given[at]))
        direction = np.asarray(rng.normal(size=given.shape) / np.sqrt(given.size))
        along = float((given * direction).sum())
        yield _Probe("along a random direction it", *self._slope(name, direction), along)

    def _slope(self, name: str, direction: Array) -> tuple[float, float]:
        """The doubt grows with a jump or a kink within the steps, and with rounding."""
        changes = [self._terms(name, k * _STEP * direction) - self._centre for k in (-2, -1, 1, 2)]
        far_left, left, right, far_right = (float(each.sum()) / _STEP for each in changes)
        near, far = (right - left) / 2, (far_right - far_left) / 4
        kink = abs(4 * (right + left) - (far_right + far_left))
        rounding = math.ulp(1.0) * float(np.linalg.norm(self._centre)) / _STEP
        # Many small jumps look like a slope, until the step is shorter than they are apart.
        fine = (
            float((self._terms(name, _STEP / 256 * direction) - self._centre).sum()) * 256 / _STEP
        )
        stairs = max(abs(fine - near) - 256 * 16 * rounding - 1e-4 * abs(near), 0)
        return near, 4 * abs(near - far) + kink + 2 * stairs + 16 * rounding


def _judged(name: str, probes: list[_Probe], unit: float, size: float) -> Finding:
    """Terms that cancel in a gradient are about as large as its largest element, or the results."""
    probes = [probe for probe in probes if np.isfinite(probe.slope + probe.doubt)]
    scale = max((abs(p.slope) for p in probes if p.doubt < abs(p.slope)), default=0.0)
    allowed = min(max(512 * unit, 1e-7), math.sqrt(unit) / 2) * scale + 32 * unit * size
    for probe in probes:
        if not abs(probe.given - probe.slope) <= (bound := allowed + probe.doubt):
            return Finding(
                Status.WRONG,
                f"the gradient of {name} is wrong: {probe.what} is {probe.given:.7g}, but finite "
                f"differences give {probe.slope:.7g}, within {bound:.1g}",
            )
    is_flat = bool(probes) and all(abs(p.slope) <= p.doubt <= 1e-6 * size for p in probes)
    if is_flat or any(allowed + p.doubt < abs(p.slope) / 10 for p in probes):
        return Finding(Status.PASSED)
    return Finding(Status.INCONCLUSIVE, f"finite differences in {name} are too uncertain")
