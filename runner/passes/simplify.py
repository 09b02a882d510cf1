"""Shortens the float32 formulas that round to levels or to 16 bits, from what is known of their
values. No bit of a result changes, except as `Sums` says. Only the CPU's code has the functions
that it uses."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opforge.core import expr as f
from opforge.core.arrays import Array, number_as
from opforge.core.expr import Apply, Expr, Formula
from opforge.core.layout import Buffer, Layout

from .formulas import LEVELS, NARROW, Builder

_AT_LEAST, _AT_MOST = "at_least", "at_most"  # max and min with a number that is not NaN
_BFLOAT16 = f.ROUND_TO + "bfloat16"
_BLIND = ("add", "sub", "mul", "max", "min", "round")  # to the sign of a zero, but for their own
_SMALL = 1 << 20  # whole numbers up to this add exactly
_LARGE = 2.0**100
_MOST_VALUES = 1024  # that are listed
_EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "round": np.rint,
    _AT_LEAST: np.maximum,
    _AT_MOST: np.minimum,
    f.ROUND_TO + "float32": lambda x: x,
}


@dataclass(frozen=True)
class _Known:
    low: float = -math.inf
    high: float = math.inf
    is_whole: bool = False
    may_be_nan: bool = True
    # If it depends only on a value that has few, its own for each of those, in ascending order.
    root: Expr | None = None
    values: Array | None = None
    cost: int = 0  # in steps since the root

    @property
    def size(self) -> float:
        return max(-self.low, self.high)


@dataclass(frozen=True)
class Sums:
    """An epilogue's first operand. Sums are made in an order of our own, so the roundings that
    directly follow them may change too."""

    buffer: Buffer
    are_levels: bool  # so they are finite, and a factor may be taken into their scale and bias
    is_bfloat16: bool  # so are the product and the result; arithmetic then takes it unrounded
    picked_from: str | None = None  # the dtype of the levels, if each is one of those and no sum


def simplified(
    formula: Formula, moved: Callable[[Layout], Layout], sums: Sums | None = None
) -> Formula:
    """`moved` says where a tensor really lies: levels may be stored with the other sign. The first
    operand stays first."""
    builder = _Simplifier(sums, _hides_signs_of_zeros(formula), not formula.reduces)

    def shift(layout: Layout) -> Expr | None:
        if moved(layout) == layout:
            return None
        return builder.uniform(128 if layout.dtype == "int8" else -128)

    def read(layout: Layout) -> Expr:
        value, by = builder.load(moved(layout)), shift(layout)
        return builder.apply("sub", value, by) if by else value

    results = {}
    values = builder.inline_bound(formula, read, formula.outputs)
    for output, value in zip(formula.outputs, values, strict=True):
        by = shift(output.tensor)
        results[moved(output.tensor)] = builder.apply("add", value, by) if by else value
    return builder.finish(results, moved(formula.operands[0].tensor) if formula.operands else None)


def _hides_signs_of_zeros(formula: Formula) -> bool:
    names = {part.name for part in f.parts_in(formula.steps) if isinstance(part, Apply)}
    is_blind = all(x in _BLIND or x.startswith(f.ROUND_TO) for x in names)
    return is_blind and all(output.tensor.dtype in LEVELS for output in formula.outputs)


def is_narrow(formula: Formula) -> bool:
    """Whether it reads, writes or rounds to a dtype that `simplified` knows something of."""
    tensors = [x.tensor for x in formula.operands] + [x.tensor for x in formula.outputs]
    names = {part.name for part in f.parts_in(formula.steps) if isinstance(part, Apply)}
    is_rounded = any(f.ROUND_TO + dtype in names for dtype in NARROW)
    return is_rounded or any(x.dtype in (*NARROW, "int32") for x in tensors)


def value_at(formula: Formula, number: float) -> float | None:
    """Of a formula with one operand and one result, if it takes only exact steps."""
    builder = _Simplifier(None)
    (value,) = builder.inline_bound(formula, lambda _: builder.uniform(number), formula.outputs)
    return builder.number(value)


class _Simplifier(Builder):
    rounds_levels = False  # the formula has

    def __init__(
        self, sums: Sums | None, hides_signs: bool = False, stores_round: bool = True
    ) -> None:
        super().__init__("float32")
        self._sums, self._hides_signs, self._stores_round = sums, hides_signs, stores_round
        self._known: dict[Expr, _Known] = {}

    def load(self, layout: Layout) -> Expr:
        known = None
        if layout.is_constant and layout.is_broadcast and layout.dtype != "bool":
            values = layout.distinct.array().astype(np.float32, copy=False)
            if layout.dtype != "float32":  # once, rather than for each row
                layout = Layout.of(values).expanded(layout.shape)
            if np.isfinite(values).all():
                known = _Known(float(values.min()), float(values.max()), may_be_nan=False)
        elif layout.dtype in LEVELS:
            known = _of_levels(layout.dtype)
        elif (sums := self._sums) and layout.buffer is sums.buffer:
            if sums.picked_from:
                known = _of_levels(sums.picked_from)
            elif sums.are_levels:
                known = _Known(-(2.0**31), 2.0**31, may_be_nan=False)
        value = super().load(layout)
        return self._noted(value, known) if known else value

    def apply(self, name: str, *args: Expr) -> Expr:
        number = self.number(args[-1])
        if name.removeprefix(f.ROUND_TO) in LEVELS:
            return self._level(name, args[0])
        if name in ("max", "min") and number is not None and not math.isnan(number):
            return self._bounded(_AT_LEAST if name == "max" else _AT_MOST, args[0], number)
        if self._sums and self._sums.is_bfloat16 and name in ("add", "sub", "mul"):
            args = tuple(map(self._unrounded, args))
        may_rescale = self._sums and self._sums.are_levels and 0 < (number or 0) < _SMALL
        if name == "mul" and may_rescale and (scaled := self._rescaled(*args)):
            return scaled
        if name in ("add", "sub") and number is not None and _is_small_whole(number):
            match self._definition(args[0]):
                case Apply("add", (inner, other)) if self._is_shift(inner, other):
                    if self._of(inner).size <= _SMALL:
                        total = self._of(other).low + (number if name == "add" else -number)
                        return self._made_of("add", inner, self.uniform(total))
        if name == f.ROUND_TO + "float32" and not self._may_contract(args[0]):
            return args[0]
        if name in f.CASTS and self._is_rounded(args[0], name.removeprefix(f.ROUND_TO)):
            return args[0]
        return self._made_of(name, *args)

    def _store(self, name: str, layout: Layout, value: Expr) -> f.Step:
        """A store rounds by itself, but a reduction's truncates levels."""
        if layout.dtype in LEVELS and self._stores_round:
            return super()._store(name, layout, self._before_rounding(value) or value)
        unrounded = self._applied(value, f.ROUND_TO + layout.dtype)
        return super()._store(name, layout, unrounded or value)

    def _before_rounding(self, value: Expr) -> Expr | None:
        match self._definition(value):
            case Apply("round", (inner,)):
                return inner
            case Apply("at_least" | "at_most" as name, (inner, bound)) if self._of(bound).is_whole:
                unrounded = self._before_rounding(inner)
                return unrounded and super().apply(name, unrounded, bound)
        return None

    def _is_rounded(self, value: Expr, dtype: str) -> bool:
        match self._definition(value):
            case Apply("at_least" | "at_most", (inner, bound)):
                return _holds(dtype, self._of(bound).low) and self._is_rounded(inner, dtype)
        return self._applied(value, f.ROUND_TO + dtype) is not None

    def _unrounded(self, value: Expr) -> Expr:
        inner = self._applied(value, _BFLOAT16)
        return inner if inner and self._is_sum(inner) else value

    def _is_sum(self, value: Expr) -> bool:
        """Whether it is the sums, perhaps with a constant added or subtracted."""
        match self._definition(value):
            case Apply("add" | "sub", (inner, term)) if self._is_constant(term):
                value = inner
        layout = self._layouts.get(value)
        return bool(layout and self._sums and layout.buffer is self._sums.buffer)

    def _is_constant(self, value: Expr) -> bool:
        layout = self._layouts.get(value)
        return (
            layout.is_constant and layout.is_broadcast if layout else self.number(value) is not None
        )

    def _is_moderate(self, value: Expr) -> bool:
        """Whether it is a constant that a small factor cannot make infinite."""
        return self._is_constant(value) and self._of(value).size < _LARGE

    def _rescaled(self, value: Expr, factor: Expr) -> Expr | None:
        """`value * factor` at no cost, if it is `sums * scale + bias` or its positive part."""
        match self._definition(value):
            case Apply("mul", (sums, scale)) if self._is_sum(sums) and self._is_moderate(scale):
                return self._made_of("mul", sums, self._made_of("mul", scale, factor))
            case Apply("add", (inner, bias)) if self._is_moderate(bias):
                if scaled := self._rescaled(inner, factor):
                    return self._made_of("add", scaled, self._made_of("mul", bias, factor))
            case Apply("at_least", (inner, bound)) if self.number(bound) == 0:
                if scaled := self._rescaled(inner, factor):
                    return self._made_of(_AT_LEAST, scaled, bound)
            case Apply("round_to_float32", (inner,)):
                return self._rescaled(inner, factor)
        return None

    def _level(self, rounding: str, value: Expr) -> Expr:
        known, dtype = self._of(value), _of_levels(rounding.removeprefix(f.ROUND_TO))
        if not (known.is_whole and dtype.low <= known.low and known.high <= dtype.high):
            return self._noted(super().apply(rounding, value), dtype)
        if not known.may_be_nan:
            return self._without_minus_zero(self._refitted(value))
        level = self._without_minus_zero(value)
        chosen = super().apply("select", super().apply("isnan", level), f.Number(0), level)
        return self._noted(chosen, _Known(min(known.low, 0), max(known.high, 0), True, False))

    def _without_minus_zero(self, value: Expr) -> Expr:
        """Which no level is."""
        match self._definition(value):
            case Apply("add", (_, shift)) if repr(self.number(shift)) not in ("None", "-0.0"):
                return value
        layout = self._layouts.get(value)
        if self._hides_signs or (layout and layout.dtype in LEVELS):
            return value
        return self._made_of("add", value, self.uniform(0))

    def _bounded(self, name: str, value: Expr, bound: float) -> Expr:
        """Bounds move towards each other, so that only the tighter of two remains."""
        known = self._of(value)
        if known.low >= bound if name == _AT_LEAST else known.high <= bound:
            return value
        match self._definition(value):
            case Apply("add", (inner, shift)) if self._is_shift(inner, shift):
                if _is_small_whole(bound):
                    moved = self._bounded(name, inner, bound - self._of(shift).low)
                    return self._made_of("add", moved, shift)
            case Apply(same, (inner, _)) if same == name:
                return self._bounded(name, inner, bound)
            case Apply(other, (inner, top)) if other == _AT_MOST and bound <= self._of(top).low:
                return self._made_of(other, self._bounded(name, inner, bound), top)
            case Apply(other, (inner,)) if other == _BFLOAT16:
                if _holds("bfloat16", bound):
                    return self._made_of(other, self._bounded(name, inner, bound))
        return self._made_of(name, value, self.uniform(bound))

    def _refitted(self, value: Expr) -> Expr:
        """A chain from levels to levels, such as a clamp and a change of scale, is often one line
        through all of its values."""
        known = self._of(value)
        if known.root is None or known.values is None or known.cost <= 4:
            return value
        changes = np.flatnonzero(np.diff(known.values))
        if len(changes) < 2:
            return value
        ys = known.values[changes[0] : changes[-1] + 2].astype(np.float64)
        xs = self._of(known.root).low + changes[0] + np.arange(len(ys))
        within = self._clamped(known.root, xs[0], xs[-1])
        if (np.diff(ys) == 1).all():
            return self._made_of("add", within, self.uniform(float(ys[0] - xs[0])))
        if (line := _line(xs, ys, False) or _line(xs, ys, True)) is None:
            return value
        slope, offset = map(self.uniform, line)
        scaled = self._made_of("add", self._made_of("mul", within, slope), offset)
        return self._clamped(self._made_of("round", scaled), ys.min(), ys.max())

    def _clamped(self, value: Expr, low: float, high: float) -> Expr:
        return self._bounded(_AT_MOST, self._bounded(_AT_LEAST, value, float(low)), float(high))

    def _made_of(self, name: str, *args: Expr) -> Expr:
        given = [self._of(arg) for arg in args]
        numbers = [self.number(arg) for arg in args]
        is_nothing = name in ("add", "sub") and numbers[1] == 0 and not self._may_contract(args[0])
        if is_nothing and (self._hides_signs or (name, repr(numbers[1])) == ("sub", "0.0")):
            return args[0]
        if name in _EXACT and None not in numbers:
            return self.uniform(_evaluated(name, numbers).item())
        value = super().apply(name, *args)
        if name not in _EXACT or value in self._known:
            return value
        roots = {each.root for each, n in zip(given, numbers, strict=True) if n is None}
        is_sure = name not in ("add", "sub") or not any(map(self._may_contract, args))
        if len(roots) == 1 and (root := roots.pop()) and is_sure:
            listed = [
                n if each.root is None else each.values
                for each, n in zip(given, numbers, strict=True)
            ]
            if np.isfinite(values := _evaluated(name, listed)).all():
                low, high, cost = (
                    float(values.min()),
                    float(values.max()),
                    sum(x.cost for x in given),
                )
                is_whole = bool((values == np.rint(values)).all())
                return self._noted(
                    value, _Known(low, high, is_whole, False, root, values, cost + 1)
                )
        return self._noted(value, _interval(name, given))

    def _noted(self, value: Expr, known: _Known) -> Expr:
        has_few = known.is_whole and not known.may_be_nan and known.size < _MOST_VALUES
        if has_few and known.root is None:
            values = np.arange(known.low, known.high + 1, dtype=np.float32)
            known = replace(known, root=value, values=values)
        self._known.setdefault(value, known)
        return value

    def _of(self, value: Expr) -> _Known:
        if (number := self.number(value)) is None:
            return self._known.get(value, _Known())
        if math.isnan(number):
            return _Known()
        return _Known(number, number, _is_small_whole(number), may_be_nan=False)

    def _is_shift(self, value: Expr, by: Expr) -> bool:
        return self._of(value).is_whole and self.number(by) is not None and self._of(by).is_whole

    def _may_contract(self, value: Expr) -> bool:
        """Whether the compiler might take it for a product, and fuse that with a sum."""
        made = self._definition(value)
        is_plain = isinstance(made, Apply) and (
            made.name in ("add", "sub", "round", _AT_LEAST, _AT_MOST) or made.name in f.CASTS
        )
        return isinstance(made, Apply) and not is_plain and self._of(value).root != value


def _of_levels(dtype: str) -> _Known:
    limits = np.iinfo(dtype)
    return _Known(limits.min, limits.max, is_whole=True, may_be_nan=False)


def _holds(dtype: str, number: float) -> bool:
    return bool(number_as(number, dtype, "float32") == number)


def _is_small_whole(number: float) -> bool:
    return abs(number) <= _SMALL and number == int(number)


def _evaluated(name: str, args: list[Any]) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(_EXACT[name](*(np.asarray(arg, np.float32) for arg in args)))


def _interval(name: str, given: list[_Known]) -> _Known:
    a, b = given[0], given[-1]
    is_whole = name == "round" or (a.is_whole and b.is_whole and name != "div")
    may_be_nan = a.may_be_nan or b.may_be_nan
    if name not in ("add", "sub", "mul", "div"):
        low, high = (
            float(_evaluated(name, ends[: len(given)]))
            for ends in ([a.low, b.low], [a.high, b.high])
        )
        return _Known(low, high, is_whole, may_be_nan)
    # A finite factor keeps a sign, and a finite term a bound, whatever the other operand is.
    if (
        name == "div"
        or math.isinf(b.size)
        or (name == "mul" and b.low <= 0 <= b.high and math.isinf(a.size))
    ):
        return _Known(is_whole=is_whole)
    ends = [float(_EXACT[name](x, y)) for x in (a.low, a.high) for y in (b.low, b.high)]
    low, high = min(ends), max(ends)
    # Rounding keeps the order of values. Where a product is fused with this sum, it moves a little.
    slack = 0 if name == "mul" or is_whole else 1e-6 * (a.size + b.size)
    if math.isinf(slack):
        return _Known(may_be_nan=may_be_nan)
    with np.errstate(over="ignore"):
        low, high = float(np.float32(low - slack)), float(np.float32(high + slack))
    return _Known(low, high, is_whole, may_be_nan)


def _line(xs: Array, ys: Array, saturates: bool) -> tuple[float, float] | None:
    """The slope and offset of a line that rounds to each of `ys`, with room for float32's errors.
    If it `saturates`, it may pass the highest and the lowest."""
    above = ys > ys.min() if saturates else slice(None)
    below = ys < ys.max() if saturates else slice(None)
    slope = (ys[-1] - ys[0]) / (xs[-1] - xs[0])
    reach = 2 * (abs(slope) + 2) / len(xs)
    for _ in range(4):  # the room is concave in the slope
        slopes = (slope + reach * np.linspace(-1, 1, 33)).astype(np.float32).astype(np.float64)
        rests = ys - slopes[:, None] * xs
        lowest, highest = rests[:, above].max(1) - 0.5, rests[:, below].min(1) + 0.5
        best = np.argmax(highest - lowest)
        slope, reach = slopes[best], reach / 16
    offset, room = (lowest[best] + highest[best]) / 2, (highest[best] - lowest[best]) / 2
    error = 2.0**-22 * (abs(slope) * np.abs(xs).max() + abs(offset))
    return (float(slope), float(offset)) if room > error else None
