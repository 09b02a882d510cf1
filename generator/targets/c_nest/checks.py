"""Prints the loops of a check. Where they can, they pass over many subscripts at once."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from opforge.core.estimates import ARITHMETIC, estimate_of
from opforge.core.expr import Apply, Clause, Element, Expr, Index, Number, Range, Uniform
from opforge.core.nest import (
    OUTSIDE,
    Check,
    elements_in,
    free_indices,
    is_integer,
    step_of,
    substituted,
)

from ...rules.printing import c_string
from .reductions import Reductions
from .scopes import Scope

_FOLLOWED = (*ARITHMETIC, "lt", "le", "gt", "ge")


class Checks(Reductions):
    walks_segments = False  # a check that estimates seldom spare, so that its speed matters

    def check(self, check: Check) -> None:
        self.target, clauses = "", check.clauses
        loops = [k for k, clause in enumerate(clauses) if isinstance(clause, Range)]
        with contextlib.ExitStack() as stack:
            if len(loops) > 2:
                outside = self.scope
                stack.enter_context(self.under(clauses[: loops[1]]))
                clauses = clauses[loops[1] :]
                stack.enter_context(self.when(f"!{self._is_bounded(check, clauses, outside)}"))
            last = clauses[-1] if clauses else None
            if isinstance(last, Range) and (step := step_of(check.subscript, last.index)):
                stack.enter_context(self.under(clauses[:-1], later=[last]))
                self.walks_segments |= len(loops) == 2 and bool(elements_in(check.subscript))
                clauses = clauses[-1:]
                stack.enter_context(self.when(" < ".join(self.ends(last))))
                stack.enter_context(self.when(f"!{self._has_ends_inside(check, last, step)}"))
            stack.enter_context(self.under(clauses))
            self._refuse_if_outside(check)

    def _refuse_if_outside(self, check: Check) -> None:
        value = self.let("subscript", "integer", self.value(check.subscript, "integer"), False)
        size = self.value(check.size, "integer")
        with self.when(f"(uint64_t){value} >= (uint64_t){size}"):
            place, dim, message = map(c_string, (check.place, check.dim, OUTSIDE))
            words = f"{place}, (int64_t){value}, {dim}, (int64_t){size}"
            self.emit(f"of_refuse(call, {message}, {words});", "return false;")

    def _has_ends_inside(self, check: Check, loop: Range, step: Expr) -> str:
        first = substituted(check.subscript, {loop.index: loop.start})
        parts = (self.value(each, "integer") for each in (first, step, check.size))
        return f"of_is_ramp_below({', '.join([*self.ends(loop), *parts])})"

    def _is_bounded(self, check: Check, inner: Sequence[Clause], outside: Scope) -> str:
        """An estimate over the inner loops, from the values that the outermost has settled."""
        moving = {clause.index for clause in inner if isinstance(clause, Range)}

        def settled(node: Expr) -> Expr:
            if isinstance(node, Number):
                return node
            if (
                is_integer(node)
                and moving.isdisjoint(free_indices(node))
                and self.is_harmless(node)
            ):
                text, name = self.value(node, "integer"), self.names.new("settled")
                self.emit(f"OF_MAYBE_UNUSED const int64_t {name} = {text};")
                return Uniform(name)
            if isinstance(node, Element) and self._is_vector_of_integers(node):
                return replace(node, subscripts=tuple(map(settled, node.subscripts)))
            if isinstance(node, Apply) and node.is_integer and node.name in _FOLLOWED:
                return replace(node, args=tuple(map(settled, node.args)))
            return node if isinstance(node, Index) else Apply("unknown", (node,), True)

        clauses = [
            Range(c.index, settled(c.start), settled(c.stop))
            if isinstance(c, Range)
            else settled(c)
            for c in inner
        ]

        def contents(element: Element) -> Expr:
            free = free_indices(element)
            depths = (k + 1 for k, c in enumerate(clauses) if getattr(c, "index", "") in free)
            loops = [c for c in clauses[: max(depths, default=0)] if isinstance(c, Range)]
            return replace(
                element, subscripts=(estimate_of(element.subscripts[0], loops, contents),)
            )

        def printed(node: Expr) -> str:
            if isinstance(node, Element):
                tensor = f"frame->{self.names.of('array', node.name)}"
                with self.at(outside):
                    scanned = self.variable("scanned", "integer", "0", False)
                return f"of_span_of_part({tensor}, {printed(node.subscripts[0])}, &{scanned})"
            if isinstance(node, Apply):
                return f"of_span_{node.name}({', '.join(map(printed, node.args))})"
            text = node.name if isinstance(node, Uniform) else self.value(node, "integer")
            return f"of_exactly({text})"

        estimate = estimate_of(settled(check.subscript), clauses, contents)
        return f"of_is_below({printed(estimate)}, {self.value(check.size, 'integer')})"

    def _is_vector_of_integers(self, element: Element) -> bool:
        array = self.arrays[element.name]
        return array.is_integer and array.tensor is not None and len(array.shape) == 1
