"""Float32 formulas as graphs that can be joined, traced from the ops' generated Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opforge.core.expr import FLOAT_FUNCTIONS, TESTS
from opforge.core.graph import Step
from opforge.core.layout import Layout, followed
from opforge.core.tensor import Tensor

# These give the same in float32 as in bool, when every operand is a bool.
_LOGIC = {*TESTS, "read", "number", "select", "max", "min"}
# NumPy rounds these as the kernels do.
_EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: np.float32(1) / np.sqrt(x),
}


@dataclass(frozen=True, eq=False)
class Term:
    """A function of generator.formula, a reducer, or one of these:

    `read`, an element of `layout`; `literal`, a `value` in the kernel's source; `uniform`, one
    that the kernel is given; `rounded`, its argument, kept from fusing with what follows."""

    name: str
    args: tuple[Term, ...] = ()
    layout: Layout | None = None
    value: float = 0
    reduces: bool = False

    def __add__(self, other: Term) -> Term:
        return applied("add", self, other)

    def __sub__(self, other: Term) -> Term:
        return applied("sub", self, other)

    def __mul__(self, other: Term) -> Term:
        return applied("mul", self, other)

    def __truediv__(self, other: Term) -> Term:
        return applied("div", self, other)

    @property
    def is_truth(self) -> bool:
        return self.name in TESTS

    def is_literal(self, value: float) -> bool:
        return self.name == "literal" and self.value == value


def literal(value: float) -> Term:
    return Term("literal", value=value)


def uniform(value: float) -> Term:
    """Kernels that differ only in their uniforms are compiled once."""
    with np.errstate(over="ignore"):
        single = float(np.array(value).astype(np.float32))
    return Term("literal" if repr(single) in ("0.0", "1.0") else "uniform", value=single)


def read(layout: Layout) -> Term:
    """As a number."""
    if layout.is_constant and not any(layout.strides):
        return uniform(float(layout.array().flat[0]))
    term = Term("read", layout=layout)
    return applied("number", applied("nonzero", term)) if layout.dtype == "bool" else term


def applied(name: str, *args: Term) -> Term:
    if name == "ne" and args[1].is_literal(0):
        name, args = "nonzero", args[:1]
    if name == "nonzero" and args[0].name == "number":
        return args[0].args[0]
    if name == "rounded" and (not args[0].args or args[0].name in ("number", "rounded")):
        return args[0]
    if name == "mul" and (args[0].is_literal(1) or args[1].is_literal(1)):
        return args[args[0].is_literal(1)]
    return (_hoisted(name, args) if name in _EXACT else None) or Term(name, args)


def _hoisted(name: str, args: tuple[Term, ...]) -> Term | None:
    """What follows from broadcast constants alone, such as a batch norm's scale, is a constant."""
    layouts = [arg.layout for arg in args if arg.layout]
    if not layouts or any(arg.args for arg in args) or not all(a.is_constant for a in layouts):
        return None
    shape = layouts[0].shape
    distinct = tuple(
        slice(None if any(each.strides[d] for each in layouts) else 1) for d in range(len(shape))
    )
    if slice(1) not in distinct:
        return None
    values = (a.layout.array()[distinct] if a.layout else np.float32(a.value) for a in args)
    with np.errstate(all="ignore"):
        return read(Layout.of(_EXACT[name](*values)).expanded(shape))


def ordered(roots: Iterable[Term]) -> list[Term]:
    """Every term that the roots need, each after its arguments."""
    found: dict[Term, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        term, is_ready = pending.pop()
        if is_ready:
            found[term] = None
        elif term not in found:
            pending += [(term, True), *((arg, False) for arg in reversed(term.args))]
    return list(found)


def layouts_read(roots: Iterable[Term]) -> list[Layout]:
    return list(dict.fromkeys(term.layout for term in ordered(roots) if term.layout))


def substituted(roots: list[Term], reads: Mapping[Layout, Term | Layout]) -> list[Term]:
    """With each read of one of these layouts replaced by a term, or moved to another layout."""
    new: dict[Term, Term] = {}
    for term in ordered(roots):
        args = tuple(new[arg] for arg in term.args)
        if term.layout and term.layout in reads:
            other = reads[term.layout]
            new[term] = other if isinstance(other, Term) else Term("read", layout=other)
        elif args == term.args:
            new[term] = term
        else:
            new[term] = replace(term, args=args) if term.reduces else applied(term.name, *args)
    return [new[root] for root in roots]


def per_row(roots: Iterable[Term]) -> set[Term]:
    """The terms that have one value for each reduced row."""
    found: set[Term] = set()
    for term in ordered(roots):
        if term.reduces or (term.layout is None and found.issuperset(term.args)):
            found.add(term)
    return found


def is_costly(roots: Iterable[Term]) -> bool:
    return any(term.name in FLOAT_FUNCTIONS or term.name == "pow" for term in ordered(roots))


class _Untraceable(Exception):
    pass


class _Tracer:
    """What a generated `trace` function drives."""

    def __init__(
        self, step: Step, layouts: Mapping[Tensor, Layout], shape: list[int], sums: Layout | None
    ) -> None:
        self._operands, self._layouts = step.plan.operands, layouts
        self._shape, self._sums = shape, sums
        self.stored: list[tuple[Tensor, Term, bool]] = []
        self.number = literal

    def keep_integers(self, dtype: str) -> None:
        raise _Untraceable

    def load(self, name: str, *, spared: bool = False) -> Term:
        tensor = self._operands[name]
        if tensor.root.number is not None:
            return self._given(tensor.root.number)
        layout = followed(tensor, self._layouts)
        if layout is None or layout.dtype not in ("float32", "bool"):
            raise _Untraceable
        return read(layout.expanded(self._shape))

    def load_truth(self, name: str) -> Term:
        if self._operands[name].root.number is not None:  # a tiny one is zero as a float32
            raise _Untraceable
        return applied("nonzero", self.load(name))

    def product(self) -> Term:
        assert self._sums is not None
        return read(self._sums)

    def product_truth(self) -> Term:
        return applied("nonzero", self.product())

    def uniform(self, name: str, *, spared: bool = False) -> Term:
        return self._given(self._operands[name])

    def _given(self, number: float) -> Term:
        if self._operands[":dtype"] != "float32":
            raise _Untraceable
        return uniform(number)

    def flag(self, name: str) -> bool:
        return bool(self._operands[name])

    def as_number(self, truth: Term) -> Term:
        return applied("number", truth)

    def apply(self, name: str, *args: Term | int) -> Term:
        return applied(name, *(a if isinstance(a, Term) else literal(a) for a in args))

    def reduce(self, reducer: str, value: Term) -> Term:
        if reducer.startswith("arg"):
            raise _Untraceable
        return Term(reducer, (value,), reduces=True)

    def store(self, name: str, value: Term, is_per_row: bool = False) -> None:
        tensor = self._operands[name]
        if tensor.dtype not in ("float32", "bool"):
            raise _Untraceable
        if value.is_truth or tensor.dtype == "bool":
            value = applied("number", value if value.is_truth else applied("nonzero", value))
        self.stored.append((tensor, value, is_per_row))

    def store_rows(self, name: str, value: Term) -> None:
        self.store(name, value, is_per_row=True)


def traced(
    step: Step, layouts: Mapping[Tensor, Layout], shape: list[int], sums: Layout | None = None
) -> list[tuple[Tensor, Term, bool]] | None:
    """Each of the step's results, as a number, and whether it has one for each row. None unless
    float32 arithmetic gives what the step's own kernel does. `sums` holds the step's DOT."""
    dtype = step.plan.operands[":dtype"]
    if dtype not in ("float32", "bool") or step.plan.compute != dtype:
        return None
    tracer = _Tracer(step, layouts, shape, sums)
    try:
        step.op.module("python").trace(tracer)
    except _Untraceable:
        return None
    if dtype == "bool":
        for term in ordered(term for _, term, _ in tracer.stored):
            is_logic = term.name in _LOGIC or term.is_literal(0) or term.is_literal(1)
            if not is_logic or (term.layout and term.layout.dtype != "bool"):
                return None
    return tracer.stored
