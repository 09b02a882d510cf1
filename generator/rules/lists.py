"""Lists while rules are lowered.

C has no heap here. A list with an entry per dim is stored in a small struct, and an argument is
borrowed. Any other list is never built: its elements are computed inside the loop that uses them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeGuard, Union

from opforge.core.errors import Mistake
from opforge.core.schema import Kind

from . import ir
from .builder import Builder
from .primitives import apply, minus, plus


@dataclass(frozen=True)
class Maybe:
    """A value that may be None. When it is, `value` is empty, and harmless to read."""

    present: ir.Expr
    value: Value


# None is the literal None, and a tuple is an element of zip or enumerate.
Value = Union[ir.Expr, Maybe, "Seq", tuple["Value", ...], None]
Visit = Callable[[Value], None]


def kind_of(value: Value) -> Kind | None:
    return value.kind if isinstance(value, ir.Expr) else None


def is_a(value: Value, kind: Kind) -> TypeGuard[ir.Expr]:
    return kind_of(value) is kind


def unwrapped(value: Value) -> Value:
    return value.value if isinstance(value, Maybe) else value


class Seq:
    """A list that can be walked."""

    per_dim = False  # short enough to be stored when it is given a name

    def each(self, builder: Builder, visit: Visit) -> None:
        raise NotImplementedError

    def length(self, builder: Builder) -> ir.Expr:
        count = builder.declare("count", ir.integer(0))
        self.each(builder, lambda _: builder.emit(ir.Assign(count, plus(count, ir.integer(1)))))
        return count

    def example(self, builder: Builder) -> Value:
        """An element, for its type alone."""
        seen: list[Value] = []
        with builder.block():
            self.each(builder, seen.append)
        return seen[0] if seen else ir.integer(0)


class Indexed(Seq):
    """A list whose elements can be had in any order."""

    def at(self, builder: Builder, index: ir.Expr, trusted: bool) -> Value:
        """`trusted` means that the index is known to be in range."""
        raise NotImplementedError

    def get(self, builder: Builder, index: ir.Expr) -> Value:
        checked = builder.declare("at", apply("position", index, self.length(builder)))
        # After a refusal C carries on with 0, which an empty list does not have.
        return self.at(builder, checked, trusted=False)

    def between(self, builder: Builder, start: ir.Expr, stop: ir.Expr) -> Indexed:
        return Computed(
            minus(stop, start),
            lambda index, trusted: self.at(builder, plus(start, index), trusted),
            self.per_dim,
        )

    def each(self, builder: Builder, visit: Visit) -> None:
        with builder.loop(self.length(builder)) as index:
            visit(self.at(builder, index, trusted=True))


@dataclass
class Stored(Indexed):
    expr: ir.Expr
    per_dim: bool = True

    def length(self, builder: Builder) -> ir.Expr:
        match self.expr:
            case ir.Apply("shape", (tensor,)):
                return apply("rank", tensor)
        return apply("length", self.expr)

    def at(self, builder: Builder, index: ir.Expr, trusted: bool) -> Value:
        element = {Kind.INTS: "int", Kind.FLOATS: "float", Kind.TENSORS: "tensor"}[self.expr.kind]
        return apply(f"known_{element}" if trusted else f"{element}_at", self.expr, index)

    def get(self, builder: Builder, index: ir.Expr) -> Value:
        return self.at(builder, index, trusted=False)

    def between(self, builder: Builder, start: ir.Expr, stop: ir.Expr) -> Indexed:
        if self.expr.kind is not Kind.INTS:
            return super().between(builder, start, stop)
        return Stored(apply("sublist", self.expr, start, stop), self.per_dim)


@dataclass
class Computed(Indexed):
    count: ir.Expr
    element: Callable[[ir.Expr, bool], Value]
    per_dim: bool = False

    def length(self, builder: Builder) -> ir.Expr:
        return self.count

    def at(self, builder: Builder, index: ir.Expr, trusted: bool) -> Value:
        return self.element(index, trusted)


@dataclass
class Data(Indexed):
    """Elements `start` to `stop` of an integer tensor, in row-major order."""

    tensor: ir.Expr
    start: ir.Expr
    stop: ir.Expr

    @property
    def is_whole(self) -> bool:
        return self.start == ir.integer(0) and self.stop == apply("numel", self.tensor)

    def length(self, builder: Builder) -> ir.Expr:
        return minus(self.stop, self.start)

    def at(self, builder: Builder, index: ir.Expr, trusted: bool) -> ir.Expr:
        return apply("item", self.tensor, plus(self.start, index))

    def get(self, builder: Builder, index: ir.Expr) -> Value:
        if self.is_whole:
            return apply("item", self.tensor, index)
        return super().get(builder, index)

    def between(self, builder: Builder, start: ir.Expr, stop: ir.Expr) -> Indexed:
        return Data(self.tensor, plus(self.start, start), plus(self.start, stop))

    def first_outside(self, low: ir.Expr, high: ir.Expr) -> ir.Expr:
        return apply("first_outside", self.tensor, self.start, self.stop, low, high)


@dataclass
class Taken(Indexed):
    """The elements of `table` at `indices`."""

    table: Data
    indices: Data

    def length(self, builder: Builder) -> ir.Expr:
        return self.indices.length(builder)

    def at(self, builder: Builder, index: ir.Expr, trusted: bool) -> Value:
        return self.table.get(builder, self.indices.at(builder, index, trusted))

    def first_outside(self, low: ir.Expr, high: ir.Expr) -> ir.Expr:
        spans = [part for d in (self.table, self.indices) for part in (d.tensor, d.start, d.stop)]
        return apply("first_taken_outside", *spans, low, high)


@dataclass
class Literal(Seq):
    items: tuple[Value, ...]
    per_dim: bool = True

    def length(self, builder: Builder) -> ir.Expr:
        return ir.integer(len(self.items))

    def each(self, builder: Builder, visit: Visit) -> None:
        builder.budget.spend(len(self.items))
        for item in self.items:
            visit(item)


@dataclass
class Joined(Seq):
    parts: tuple[Seq, ...]
    per_dim: bool = True

    def each(self, builder: Builder, visit: Visit) -> None:
        builder.budget.spend()
        for part in self.parts:
            part.each(builder, visit)


@dataclass
class Stream(Seq):
    """A list that can only be walked in order, such as a filtered one."""

    walk: Callable[[Visit], None]
    per_dim: bool = False
    as_long_as: Seq | None = None

    def length(self, builder: Builder) -> ir.Expr:
        return self.as_long_as.length(builder) if self.as_long_as else super().length(builder)

    def each(self, builder: Builder, visit: Visit) -> None:
        self.walk(visit)


def zipped(builder: Builder, lists: list[Seq]) -> Seq:
    """Tuples, as many as the shortest list has. One list at most may be a stream."""
    lists = [_choice_among(seq) or seq for seq in lists]
    streams = [seq for seq in lists if not isinstance(seq, Indexed)]
    leader = next((seq for seq in streams if not holds_ints(builder, seq)), None)
    leader = leader or next((seq for seq in streams if not seq.per_dim), None)
    followers = {i: indexed(builder, seq) for i, seq in enumerate(lists) if seq is not leader}
    per_dim = any(seq.per_dim for seq in lists)
    counts = [seq.length(builder) for seq in followers.values()]
    if not counts:
        return Stream(lambda visit: lists[0].each(builder, lambda item: visit((item,))), per_dim)
    count = counts[0]
    for other in counts[1:]:
        count = apply("min", count, other)

    def row(index: ir.Expr, trusted: bool, led: Value = None) -> Value:
        return tuple(
            followers[i].at(builder, index, trusted) if i in followers else led
            for i in range(len(lists))
        )

    if leader is None:
        return Computed(count, row, per_dim)

    def walk(visit: Visit) -> None:
        def step(index: ir.Expr, item: Value) -> None:
            with builder.when(apply("<", index, count)):
                visit(row(index, True, item))

        each_numbered(builder, leader, step)

    return Stream(walk, per_dim)


def each_numbered(builder: Builder, seq: Seq, visit: Callable[[ir.Expr, Value], None]) -> None:
    number = builder.declare("number", ir.integer(0))

    def step(item: Value) -> None:
        visit(number, item)
        builder.emit(ir.Assign(number, plus(number, ir.integer(1))))

    seq.each(builder, step)


def holds_ints(builder: Builder, seq: Seq) -> bool:
    return is_a(seq.example(builder), Kind.INT)


def indexed(builder: Builder, seq: Seq) -> Indexed:
    return seq if isinstance(seq, Indexed) else _choice_among(seq) or Stored(stored(builder, seq))


def _choice_among(seq: Seq) -> Indexed | None:
    """A list of tensors, or of anything else that cannot be stored, that was written out."""
    if not isinstance(seq, Literal) or borrowed(seq) is not None:
        return None
    items = [item for item in seq.items if isinstance(item, ir.Expr)]
    if len(items) < len(seq.items) or len({item.kind for item in items}) > 1:
        return None

    def at(index: ir.Expr, trusted: bool) -> Value:
        chosen = items[-1]
        for number, item in reversed(list(enumerate(items[:-1]))):
            chosen = apply("choose", apply("==", index, ir.integer(number)), item, chosen)
        return chosen

    return Computed(ir.integer(len(items)), at, per_dim=True)


def append_all(builder: Builder, target: ir.Var, seq: Seq) -> None:
    def push(item: Value) -> None:
        if not is_a(item, Kind.INT):
            is_float = is_a(item, Kind.FLOAT)
            advice = "divide with //" if is_float else "spread a list inside another with *"
            raise Mistake(f"expected a list of integers; {advice}")
        builder.emit(ir.Do(apply("push", target, item)))

    if isinstance(seq, Stored) and seq.expr.kind is Kind.INTS:
        builder.emit(ir.Do(apply("extend", target, seq.expr)))
    elif isinstance(seq, Joined):
        builder.budget.spend()
        for part in seq.parts:
            append_all(builder, target, part)
    else:
        seq.each(builder, push)


def borrowed(seq: Seq) -> ir.Expr | None:
    """The list as one expression, when that takes no statements."""
    if isinstance(seq, Stored):
        return seq.expr
    if isinstance(seq, Literal):
        ints = [item for item in seq.items if is_a(item, Kind.INT)]
        if len(ints) == len(seq.items):
            return apply("list", *ints) if ints else ir.Const(None, Kind.INTS)
    return None


def stored(builder: Builder, seq: Seq, hint: str = "dims") -> ir.Expr:
    if (expr := borrowed(seq)) is not None:
        return expr
    target = builder.declare(hint, ir.Const(None, Kind.INTS), owned=True)
    append_all(builder, target, seq)
    return target
