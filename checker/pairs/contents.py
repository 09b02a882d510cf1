"""Values for an example's tensors at other sizes, within what the example shows of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import numpy as np

from opforge.core.arrays import Array, finfo

from ..cases import contents, lines
from ..cases.contents import Style
from ..cases.rng import Rng
from ..tensors import is_float
from .calls import Call

Shapes = Mapping[str, tuple[int, ...]]
ORDINARY, LIKE_EXAMPLE = "ordinary", "like the example"


def _scaled(factor: float) -> Style:
    return functools.partial(contents.scaled, factor=factor)


def _shifted(by: float) -> Style:
    """As far as a spread of 1 keeps a few digits."""

    def style(rng: Rng, array: Array) -> Array:
        most = 1 / (4 * float(finfo(array.dtype).eps))
        return array.astype(np.float64) + math.copysign(min(abs(by), most), by)

    return style


def _sprinkled(*values: float) -> Style:
    return lambda rng, array: contents.sprinkle(rng, array, np.array(values).astype(array.dtype))


def _far_below(rng: Rng, array: Array) -> Array:
    """Below what is often taken for minus infinity."""
    return np.asarray(-np.abs(contents.scaled(rng, np.abs(array) + 1, 1e12)))


def _runs(*names: str) -> Style:
    return lambda rng, array: lines.with_runs(rng, array, names, 1e30)


def _masked(mask: str) -> Style:
    return lambda rng, array: lines.masked(rng, array, mask, -math.inf)


def _patchwork(rng: Rng, array: Array) -> Array:
    """Rows of unlike sizes show a statistic that was taken over the wrong ones."""
    styles = [
        _scaled(1e-3),
        _scaled(30),
        _shifted(-200),
        _shifted(200),
        contents.STYLES["everyday"],
    ]
    return lines.patchwork(rng, array, styles)


def _alike(rng: Rng, array: Array) -> Array:
    """Terms that a sum of too few digits rounds all one way."""
    return np.asarray(0.7 + array.astype(np.float64) / 5)


def _fading(rng: Rng, array: Array) -> Array:
    """A few large terms, and then many that come to a dozen ulps of those. A sum in this dtype
    loses them all. In every other line, it is their squares that do."""
    ratio = 12 * float(finfo(array.dtype).eps) / 63

    def style(ratio: float) -> Style:
        def faded(rng: Rng, rows: Array) -> Array:
            values = _alike(rng, rows)
            values[:, rows.shape[1] // 64 :] *= ratio
            return values

        return faded

    return lines.patchwork(rng, array, [style(ratio), style(math.sqrt(ratio))])


_SHARED = ("negative", "positive", "spread", "ties", "halves", "mostly zero")
FINITE_STYLES: dict[str, Style] = {
    "large": _scaled(100),
    "far above": _shifted(1000),
    "small": _scaled(1e-3),
    **{name: contents.STYLES[name] for name in _SHARED},
    "alike": _alike,
    "far below": _shifted(-1000),
    "tens": _scaled(10),
    "tiny": _scaled(1e-7),
    "zeros": lambda rng, array: np.zeros_like(array),
    "runs of 0": _runs("0"),
    "constant": contents.constant,
    "ramp": contents.ramp,
    "patchwork": _patchwork,
    "thousands": _scaled(3000),
    "very far above": _shifted(3e4),
    "very far below": _far_below,
    "huge": _scaled(1e25),
}
OTHER_STYLES: dict[str, Style] = {
    "runs of -inf": _runs("-inf"),
    "nan": _sprinkled(math.nan),
    "infinities": _sprinkled(-math.inf, math.inf),
    "causal mask": _masked("causal"),
}
STYLES = FINITE_STYLES | OTHER_STYLES
FADING = "fading"
EMPTY_SEGMENT = "an empty segment"  # of offsets
# Of one tensor at a time, since the order of a product would decide whether it overflows.
LONE_STYLES = ("very far below", "huge", *OTHER_STYLES)
# At a kink or a tie, any of several gradients is right.
SMOOTH_STYLES = (ORDINARY, "negative", "positive", "alike", "large", "tens", "small")


class Contents:
    """`distinct`: an index that the example gives only once is never given twice."""

    def __init__(self, example: Call, constant: set[str], distinct: bool) -> None:
        self._examples = {name: held.values for name, held in example.tensors.items()}
        self._constant, self._distinct = constant, distinct
        self._samples = {name: _sample(values) for name, values in self._examples.items()}
        self._masks = {name for name, sample in self._samples.items() if _is_mask(sample)}
        self._sorted = {name for name, x in self._examples.items() if self._is_sorted(x)}
        self._ranges = {
            name: (int(x.min()), int(x.max()))
            for name, x in self._examples.items()
            if x.dtype.kind in "iu" and x.size
        }
        self.free = [  # the floats that may hold anything
            name
            for name, x in self._examples.items()
            if x.dtype.kind not in "biu" and name not in self._masks | constant
        ]
        self.offsets = [
            name
            for name, (low, _) in self._ranges.items()
            if name in self._sorted - constant and low == 0 and not distinct
        ]
        self.narrow: set[str] = set()  # ordinary values of these are outside the reference's domain

    def _is_sorted(self, x: Array) -> bool:
        """As offsets and boundaries are. A range is more likely an idle choice of indices."""
        if x.ndim != 1 or x.size < 3 or x.dtype.kind in "bc" or len(self._examples) < 2:
            return False
        rises = np.diff(x.astype(np.float64))
        if is_float(x):
            return x.size > 4 and bool((rises > 0).all())
        return bool((rises >= 0).all() and rises.any() and not (rises == 1).all())

    def drawn(self, rng: Rng, name: str, shapes: Shapes, style: str) -> Array | None:
        """None if there are no such values."""
        example, shape = self._examples[name], shapes[name]
        if name in self._constant:
            return example
        if example.dtype.kind == "b" or name in self._masks:
            return self._mask(rng, name, shape)
        if example.dtype.kind in "iu":
            integers = self._integers(rng, name, shapes)
            if style == EMPTY_SEGMENT and integers is not None and integers.size > 2:
                at = rng.numpy.integers(1, integers.size - 1)
                integers[at] = integers[at - 1]
            return integers
        is_ordinary = style == ORDINARY
        if example.size and (style == LIKE_EXAMPLE or (is_ordinary and name in self.narrow)):
            values = np.asarray(rng.numpy.choice(self._samples[name], shape))
        else:
            dtype = np.float64 if is_float(example) else np.complex128
            values = contents.random_array(rng.numpy, shape, np.dtype(dtype)).astype(example.dtype)
            if chosen := _fading if style == FADING else STYLES.get(style):
                values = contents.restyled(chosen, rng, values)
        if name in self._sorted:
            values = np.sort(np.nan_to_num(values.astype(np.float64))).astype(example.dtype)
        return values

    def allows(self, name: str, integers: Array, shapes: Shapes) -> bool:
        """Whether a part of values that were drawn could have been drawn for these shapes."""
        if name not in self._ranges or not integers.size:
            return True
        return name not in self._sorted and int(integers.max()) <= self._highest(name, shapes)

    def _mask(self, rng: Rng, name: str, shape: tuple[int, ...]) -> Array:
        kept = np.asarray(rng.numpy.random(shape) < rng.pick(0.5, 0.5, 0.9, 0.1))
        if rng.happens(0.5):
            kept = lines.masked(rng, kept, rng.pick(*lines.MASKS), False)
        sample = self._samples[name]
        if sample.dtype.kind == "b":
            return kept
        return np.asarray(np.where(kept, sample.max(), sample.min()), sample.dtype)

    def _integers(self, rng: Rng, name: str, shapes: Shapes) -> Array | None:
        example, shape = self._examples[name], shapes[name]
        if name not in self._ranges:
            return np.zeros(shape, example.dtype)
        low, high = self._ranges[name]
        if (high := self._highest(name, shapes)) < min(low, 0):
            return None
        low, count = min(low, high), math.prod(shape)
        if name in self._sorted:
            return self._offsets(rng, name, shapes, low, high)
        sample = self._samples[name]
        if len(np.unique(sample)) == sample.size > 1 and (self._distinct or rng.happens(0.3)):
            if count <= high - low + 1 < 2**62:
                chosen = rng.numpy.choice(high - low + 1, shape, replace=False)
                return np.asarray(chosen + low).astype(example.dtype)
            if self._distinct:
                return None
        values = np.asarray(rng.numpy.integers(low, high, shape, example.dtype, endpoint=True))
        if low < -1 and (sample[sample < 0] == low).all() and sample.max() >= 0:
            values[values < 0] = low  # a marker, such as -100 for a label to ignore
            others = rng.numpy.integers(0, max(high, 0), shape, example.dtype, endpoint=True)
            values = np.where(rng.numpy.random(shape) < 0.7, others, values)
        if count >= 4:
            values.flat[rng.numpy.choice(count, 2, replace=False)] = low, high
        return values

    def _bounds(self, name: str, shapes: Shapes) -> list[tuple[int, int]]:
        """The sizes, then and now, that the tensor may index or count: the nearest that would
        hold its values. One that it has itself is more likely a batch."""
        example, high = self._examples[name], self._ranges[name][1]
        if example.itemsize < 4:
            return []
        pairs = [
            (was, now)
            for other, shape in shapes.items()
            for was, now in zip(self._examples[other].shape, shape, strict=False)
            if was >= high and was > 1 and len(shape) == self._examples[other].ndim
        ]
        pairs = [
            pair for pair in pairs if pair[0] not in example.shape or pair[0] <= high + 1
        ] or pairs
        if any(was not in example.shape for was, _ in pairs):
            pairs = [(was, now) for was, now in pairs if was not in example.shape]
        nearest = min((was for was, _ in pairs), default=0)
        return [pair for pair in pairs if pair[0] <= 2 * nearest]

    def _highest(self, name: str, shapes: Shapes) -> int:
        high = self._ranges[name][1]
        return min([high, *(now - (was > high) for was, now in self._bounds(name, shapes))])

    def _offsets(self, rng: Rng, name: str, shapes: Shapes, low: int, high: int) -> Array | None:
        example, (count,) = self._examples[name], shapes[name]
        last = self._ranges[name][1]
        if any(
            was == last != high != now or was == last < now
            for was, now in self._bounds(name, shapes)
        ):
            return None  # they would no longer end where their data does
        is_strict = bool(np.diff(example).all())
        if count < 2 or (is_strict and count > high - low + 1):
            return None
        if is_strict:
            inner = low + 1 + rng.numpy.choice(high - low - 1, count - 2, replace=False)
        else:
            inner = rng.numpy.integers(low, high + 1, count - 2)
        return np.array([low, *np.sort(inner), high], example.dtype)


def _sample(values: Array) -> Array:
    flat = values.reshape(-1)
    return flat if flat.size <= 1 << 16 else np.random.default_rng(0).choice(flat, 1 << 16)


def _is_mask(sample: Array) -> bool:
    """Floats that are 0 and 1, or 0 and a number that stands for minus infinity."""
    if not is_float(sample) or sample.size < 4:
        return False
    values = np.unique(sample.astype(np.float64)).tolist()
    return len(values) == 2 and (values == [0, 1] or (values[1] == 0 and values[0] <= -9984))
