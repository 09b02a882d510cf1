"""Collects statements into nested blocks, and names their variables."""

from __future__ import annotations

import keyword
from collections.abc import Iterator
from contextlib import contextmanager

from ..schema import Kind
from . import ir
from .primitives import builds

# Names that the printed Python or C needs for itself.
_RESERVED = frozenset(
    """
    auto bool break case char const continue default do double else enum extern false float for
    goto if inline int long register restrict return short signed sizeof static struct switch true
    typedef typeof union unsigned void volatile while asm linux unix errno strcmp memcpy size_t
    int64_t uint8_t INFINITY NAN NULL I args call rt len min max range list str math
    kernel uniforms made_ made_by list_windows math_errhandling reduce_along reduce_across
    """.split()  # noqa: SIM905
)
_RESERVED_PREFIXES = ("of_", "the_", "OF_", "v_", "rule_", "M_", "FP_", "INT", "UINT", "HUGE", "_")


def safe_name(name: str) -> str:
    """`name`, or something close to it when Python or C has other uses for it."""
    if name.startswith(_RESERVED_PREFIXES):
        return f"my_{name}"
    looks_like_a_macro = name.isupper() and "_" in name
    return (
        f"{name}_" if looks_like_a_macro or name in _RESERVED or keyword.iskeyword(name) else name
    )


class Builder:
    def __init__(self) -> None:
        self.statements: list[ir.Statement] = []
        self._live: set[str] = set()
        # Python has one scope per function, so a name keeps its type when it is used again.
        self._kinds: dict[str, Kind] = {}

    def emit(self, *statements: ir.Statement) -> None:
        self.statements += statements

    def reserve(self, hint: str, kind: Kind | None = None) -> str:
        """A free name. With no kind, one that was never used."""
        base = name = safe_name(hint)
        suffix = 1
        while name in self._live or self._kinds.get(name, kind) != kind:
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
        outer, live = self.statements, set(self._live)
        self.statements = [] if resume is None else resume
        self._live |= {s.target.name for s in self.statements if isinstance(s, ir.Let)}
        try:
            yield self.statements
        finally:
            self.statements, self._live = outer, live

    @contextmanager
    def when(self, condition: ir.Expr) -> Iterator[None]:
        with self.block() as body:
            yield
        self.emit(ir.If(condition, tuple(body)))

    @contextmanager
    def loop(self, count: ir.Expr) -> Iterator[ir.Var]:
        if any(
            isinstance(part, ir.Apply) and part.name not in _CHEAP for part in ir.parts_of(count)
        ):
            count = self.declare("length", count)
        with self.block() as body:
            index = self.variable(next((n for n in "ijk" if n not in self._live), "i"), Kind.INT)
            yield index
        self.emit(ir.For(index, count, tuple(body)))


_CHEAP = ("length", "shape", "rank", "min")
