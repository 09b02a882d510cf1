"""Collects statements into nested blocks, and names their variables."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from opforge.core.errors import Mistake
from opforge.core.schema import Kind

from ..names import safe_name
from . import ir
from .budget import MAX_BLOCKS, MAX_LOOPS, Budget
from .primitives import builds


class Builder:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._blocks = self._loops = 0  # that are open
        self.statements: list[ir.Statement] = []
        self._live: set[str] = set()
        # Python has one scope per function, so a name keeps its type when it is used again.
        self._kinds: dict[str, Kind] = {}

    def emit(self, *statements: ir.Statement) -> None:
        for statement in statements:
            self.budget.spend(ir.size_of(statement))
        self.statements += statements

    def reserve(self, hint: str, kind: Kind | None = None) -> str:
        """A free name. With no kind, one that was never used."""
        base = name = safe_name(hint)
        suffix = 1
        while name in self._live or self._kinds.get(name, kind) != kind:
            self.budget.spend(suffix % 16 == 0)
            suffix += 1
            name = f"{base}_{suffix}"
        self._live.add(name)
        return name

    def release(self, name: str) -> None:
        self._live.discard(name)

    def claim(self, name: str, kind: Kind, owned: bool = False) -> ir.Var:
        self._kinds[name] = kind
        return ir.Var(name, kind, owned)

    def variable(self, hint: str, kind: Kind, owned: bool = False) -> ir.Var:
        return self.claim(self.reserve(hint, kind), kind, owned)

    def declare(self, hint: str, value: ir.Expr, owned: bool = False) -> ir.Var:
        target = self.variable(hint, value.kind, owned or builds(value))
        self.emit(ir.Let(target, value))
        return target

    def let(self, hint: str, value: ir.Expr) -> ir.Expr:
        """`value` in a form that is cheap to use twice."""
        return value if isinstance(value, ir.Var | ir.Const) else self.declare(hint, value)

    @contextmanager
    def block(self, resume: list[ir.Statement] | None = None) -> Iterator[list[ir.Statement]]:
        """Diverts statements into a list, for the caller to place."""
        if self._blocks == MAX_BLOCKS:
            raise Mistake(f"choices may be nested at most {MAX_BLOCKS} deep (a limit)")
        self._blocks += 1
        outer, live = self.statements, set(self._live)
        self.statements = [] if resume is None else resume
        self._live |= {s.target.name for s in self.statements if isinstance(s, ir.Let)}
        try:
            yield self.statements
        finally:
            self.statements, self._live = outer, live
            self._blocks -= 1

    @contextmanager
    def when(self, condition: ir.Expr) -> Iterator[None]:
        with self.block() as body:
            yield
        self.emit(ir.If(condition, tuple(body)))

    def refuse_if(self, condition: ir.Expr, *message: str | ir.Expr) -> None:
        with self.when(condition):
            self.emit(ir.Refuse(message))

    @contextmanager
    def loop(self, count: ir.Expr) -> Iterator[ir.Var]:
        if any(
            isinstance(part, ir.Apply) and part.name not in _CHEAP for part in ir.parts_of(count)
        ):
            count = self.declare("length", count)
        if self._loops == MAX_LOOPS:
            raise Mistake(f"walks over lists may be nested at most {MAX_LOOPS} deep (a limit)")
        self._loops += 1
        with self.block() as body:
            index = self.variable(next((n for n in "ijk" if n not in self._live), "i"), Kind.INT)
            yield index
        self._loops -= 1
        self.emit(ir.For(index, count, tuple(body)))


_CHEAP = ("length", "shape", "rank", "min")
