"""Sums, products and extremes over ranges."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opforge.core.errors import Unsupported
from opforge.core.expr import Apply, Expr, Range, Reduce
from opforge.core.nest import ONE
from opforge.runner.backends.advanced_indexing import LONG_SUM

from ..ir.constants import identity
from ..ir.value import Value
from ..ops import sums
from ..ops.extremes import position_of
from .contractions import contracted
from .extents import is_passed
from .fields import Axes, Axis, Field, apply, joint_axes, masked
from .frames import Evaluate, Frame
from .loops import Domain

COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_MOST_MASKED = 2**21
_TRUE = Apply("nonzero", (ONE,), True)


@dataclass(frozen=True)
class Reduction:
    reducer: str
    term: Expr
    dtype: str
    of: Evaluate  # for the clauses
    term_of: Evaluate  # which gives that dtype

    def over(self, domain: Domain, kept: Axes) -> Field:
        """`kept` has all of the outer axes that the total may depend on."""
        builder, opened = domain.frame.builder, domain.opened(self.of)
        nothing = Field(builder.constant(identity(self.reducer, self.dtype), self.dtype))
        if opened is None:
            return nothing
        if not opened.rest:
            return self.along(opened.axes, opened.masks, opened.frame, opened.is_ragged)
        runs = opened.runs(self.of)
        may_drift = self.reducer == "sum" and runs.extent.longest > LONG_SUM
        wide = "float64" if may_drift and self.dtype == "float32" else self.dtype

        def turn(inner: Domain, totals: list[Value]) -> list[Value]:
            part = self.over(inner, kept).converted(wide)
            return [apply(COMBINERS[self.reducer], Field(totals[0], kept), part).spread(kept)]

        (total,) = runs.side_by_side([nothing.converted(wide).spread(kept)], turn)
        return Field.of(total, kept).converted(self.dtype)

    def along(
        self, axes: Axes, masks: Sequence[Field], frame: Frame, is_ragged: bool = False
    ) -> Field:
        """Over the points of those axes at which the masks hold."""
        if self.reducer == "sum" and self.dtype != "bool":
            factors = [self.term_of(factor, frame) for factor in _factors(self.term)]
            if product := contracted(factors, masks, axes):
                runs = set(joint_axes(masks)) - set(axes) if is_ragged else set()
                for factor in factors:
                    if not runs.isdisjoint(factor.axes):
                        _require_few(factor)
                return product
        terms = self.term_of(self.term, frame)
        terms = masked(masks, terms, sums.neutral(self.reducer, terms.value))
        if is_ragged:
            _require_few(terms)
        return reduced(self.reducer, terms, axes)


def _require_few(terms: Field) -> None:
    """Of terms that are made for every run, of which each keeps a few."""
    if (count := terms.value.numel) > _MOST_MASKED:
        cause = f"{terms.value.builder.TITLE} has no loops, and masking these ragged ranges takes"
        raise Unsupported(f"{cause} {count} terms (the limit is {_MOST_MASKED})")


def _factors(node: Expr) -> Iterator[Expr]:
    if isinstance(node, Apply) and node.name == "mul":
        for arg in node.args:
            yield from _factors(arg)
    else:
        yield node


def reduced(reducer: str, terms: Field, axes: Sequence[Axis]) -> Field:
    repeated = [axis for axis in axes if axis not in terms.axes and reducer in ("sum", "prod")]
    every = (*terms.axes, *repeated)
    over = [dim for dim, axis in enumerate(every) if axis in axes]
    total = sums.reduce(reducer, terms.spread(every), over)
    return Field.of(total, [axis for axis in every if axis not in axes])


def total_of(node: Reduce, frame: Frame, dtype: str, of: Evaluate, term_of: Evaluate) -> Field:
    domain, kept = Domain(frame, node.clauses, (node.value,)), frame.axes_of(node)
    return Reduction(node.name, node.value, dtype, of, term_of).over(domain, kept)


def extreme_of(node: Reduce, frame: Frame, of: Evaluate, dtype: str) -> Field:
    """Of integers, converted to `dtype`. That of no terms is at the end of int64."""
    builder = frame.builder
    best = total_of(node, frame, "int64", of, of).converted(dtype)
    if builder.has_int64 or _has_terms(node, frame):
        return best
    nothing = Field(builder.constant(identity(node.name, "int64"), "int64")).converted(dtype)
    return apply("select", any_point(node, frame, of), best, nothing)


def _has_terms(node: Reduce, frame: Frame) -> bool:
    return all(is_passed(clause, frame) for clause in node.clauses)


def any_point(node: Reduce, frame: Frame, of: Evaluate, test: Expr = _TRUE) -> Field:
    """Whether the test holds at any point of the reduction."""
    domain = Domain(frame, node.clauses, (node.value,))
    return Reduction("max", test, "bool", of, of).over(domain, frame.axes_of(node))


def position_in(node: Reduce, frame: Frame, dtype: str, of: Evaluate) -> Field:
    """An argmax or an argmin, of terms in that dtype."""
    loop, reducer = node.clauses[0], node.name.removeprefix("arg")
    assert isinstance(loop, Range)
    start, domain = of(loop.start, frame), Domain(frame, node.clauses, (node.value,)).opened(of)
    if domain is None:
        return start
    if not (domain.rest or domain.masks):
        terms = of(node.value, domain.frame)
        over = [dim for dim, axis in enumerate(terms.axes) if axis in domain.axes]
        kept = [axis for axis in terms.axes if axis not in domain.axes]
        return apply("add", Field.of(position_of(reducer, terms.value, over), kept), start)
    best = total_of(replace(node, name=reducer), frame, dtype, of, of)
    stop = of(loop.stop, frame)

    def candidate(term: Expr, at: Frame) -> Field:
        value = of(term, at)
        is_best = apply("or", apply("eq", value, best), apply("isnan", value))
        return apply("select", is_best, at.indices[loop.index].field, stop)

    first = total_of(replace(node, name="min"), frame, "int64", of, candidate)
    return apply("select", apply("lt", first, stop), first, start)
