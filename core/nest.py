"""Loop nests: what an `indexed` or a `scan` op computes.

A nest is a series of stores, and each runs over all of its indices before the next begins. Integers
are int64, and wrap. Reals have the compute dtype, which is float32, float64 or int64. `select`,
`and` and `or` read only the operands that they need.

Besides a formula's functions there are `int` (a real truncated to int64, saturating, with NaN as
0), `to_bits_DTYPE` (a real rounded to that float, as the unsigned integer of its bits) and
`from_bits_DTYPE` (the reverse, from an integer's low bits)."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from .expr import (
    TESTS,
    Apply,
    Binding,
    Clause,
    Element,
    Expr,
    Flag,
    Index,
    Number,
    Range,
    Reduce,
    Uniform,
    children_of,
    expressions_of,
    parts_of,
)

TO_BITS, FROM_BITS = "to_bits_", "from_bits_"
ZERO, ONE = Number(0, True), Number(1, True)
# What a check reports, with the subscript's value and the dim's size.
OUTSIDE = "in %s is %i, but %s has size %i"


@dataclass(frozen=True)
class Array:
    """A tensor from the rules or, with no `tensor`, a temporary of int64 or of the compute dtype.

    A tensor is converted as it is read and written. A temporary is stored before it is read."""

    name: str
    shape: tuple[Number | Uniform, ...]
    is_integer: bool = False
    tensor: Binding = None
    root: str = ""  # the argument or result that it looks into
    dtypes: tuple[str, ...] = ()  # that a tensor of integers may have, or a float's only one
    is_optional: bool = False  # if it is absent, its sizes are 0 and it is never read
    # The array that a temporary is copied to (and perhaps from), only so that it is rounded once.
    # Where the two have one dtype, a backend may let them share memory and skip the copies.
    home: str | None = None


@dataclass(frozen=True)
class Store:
    """`target = value` under `clauses`, outermost first. Where two writes meet, the later wins, or
    `combine` (add, mul, max or min) joins each to what is there.

    Only the element that is being written is ever read from the target's array, and only when no
    two writes can meet."""

    target: Element
    value: Expr
    clauses: tuple[Clause, ...] = ()
    combine: str | None = None

    @property
    def ranges(self) -> list[Range]:
        return [clause for clause in self.clauses if isinstance(clause, Range)]

    @cached_property
    def distinct(self) -> dict[str, int]:
        """The indices whose values all write to different elements, each with the dim that makes
        it so. Their loops may run in any order, or at once."""
        own = {each.index for each in self.ranges}
        found = {}
        for dim, subscript in enumerate(self.target.subscripts):
            moving = free_indices(subscript) & own
            if len(moving) == 1 and step_of(subscript, min(moving)) in (ONE, Number(-1, True)):
                found[min(moving)] = dim
        return found

    @property
    def collides(self) -> bool:
        return len(self.distinct) < len(self.ranges)


@dataclass(frozen=True)
class Check:
    """Refuses the call at the first point of `clauses` where `subscript` is not below `size`, or is
    negative. Once all checks have passed, no store or read is outside its array."""

    subscript: Expr
    size: Number | Uniform
    clauses: tuple[Clause, ...]
    place: str  # "x[i + 1, j], i + 1"
    dim: str  # "dim 0 of x"
    # Bounds on the subscript, which mostly spare the loops. See `estimates.py`.
    estimate: Expr = ZERO


@dataclass(frozen=True)
class Sweep:
    """Runs its statements for one value of the index after another."""

    over: Range
    backwards: Expr
    statements: tuple[Store | Check, ...]


Statement = Store | Check | Sweep


@dataclass(frozen=True)
class Nest:
    arrays: tuple[Array, ...]
    uniforms: tuple[tuple[str, Binding], ...]
    flags: tuple[tuple[str, Binding], ...]
    # The checks, with the stores that they need. These write only temporaries.
    validation: tuple[Statement, ...]
    # No checks. They may read the temporaries that `validation` has filled.
    statements: tuple[Statement, ...]

    @cached_property
    def by_name(self) -> dict[str, Array]:
        return {array.name: array for array in self.arrays}

    @cached_property
    def checks(self) -> list[Check]:
        return [each for each in leaves_of(self.validation) if isinstance(each, Check)]

    @property
    def checks_data(self) -> bool:
        return any(arrays_read(check) for check in self.checks)


def leaves_of(statements: Iterable[Statement]) -> Iterator[Store | Check]:
    for statement in statements:
        yield from statement.statements if isinstance(statement, Sweep) else (statement,)


def stores_of(statements: Iterable[Statement]) -> list[Store]:
    return [each for each in leaves_of(statements) if isinstance(each, Store)]


def evaluated_by(statement: Statement) -> list[Expr]:
    """Its expressions. A store's target is among them only if it is also read."""
    if isinstance(statement, Sweep):
        inner = (node for each in statement.statements for node in evaluated_by(each))
        return [statement.over.start, statement.over.stop, statement.backwards, *inner]
    if isinstance(statement, Check):
        return [*expressions_of(statement.clauses), statement.subscript, statement.size]
    target = [statement.target] if statement.combine else statement.target.subscripts
    return [*expressions_of(statement.clauses), *target, statement.value]


def elements_in(*nodes: Expr) -> list[Element]:
    return [part for node in nodes for part in parts_of(node) if isinstance(part, Element)]


def arrays_read(statement: Statement) -> set[str]:
    return {element.name for element in elements_in(*evaluated_by(statement))}


def is_truth(node: Expr) -> bool:
    return isinstance(node, Flag) or (isinstance(node, Apply) and node.name in TESTS)


def is_integer(node: Expr) -> bool:
    return getattr(node, "is_integer", False) and not is_truth(node)


def is_fixed(clause: Clause) -> bool:
    """Whether it is a range that is the same for the whole call."""
    ends = (clause.start, clause.stop) if isinstance(clause, Range) else (None,)
    return all(isinstance(end, Number | Uniform) for end in ends)


def free_indices(node: Expr) -> frozenset[str]:
    if isinstance(node, Index):
        return frozenset([node.name])
    if not isinstance(node, Apply | Element | Reduce):
        return frozenset()
    known: dict[str, frozenset[str]] = vars(node)  # it is asked again for each node above this one
    if "_free" not in known:
        known["_free"] = (
            free_under(node.clauses, node.value)
            if isinstance(node, Reduce)
            else frozenset[str]().union(*map(free_indices, children_of(node)))
        )
    return known["_free"]


def free_under(clauses: Sequence[Clause], *nodes: Expr) -> frozenset[str]:
    """The indices that the clauses and the nodes under them take from outside."""
    free = frozenset[str]().union(*map(free_indices, nodes))
    for clause in reversed(clauses):
        free -= {clause.index} if isinstance(clause, Range) else set()
        free = free.union(*map(free_indices, expressions_of([clause])))
    return free


def integer(name: str, *args: Expr) -> Expr:
    """An operation on integers, or a comparison of them, without trivial terms."""
    match name, args:
        case ("add" | "sub", (node, Number(0))) | ("add", (Number(0), node)):
            return node
        case ("mul", (node, Number(1)) | (Number(1), node)):
            return node
        case "neg", (Number(value),) if abs(value) < 2**63:
            return Number(-value, True)
        case "sub", (Number(0), node):
            return integer("neg", node)
    return Apply(name, args, True)


def step_of(node: Expr, index: str) -> Expr | None:
    """How much an integer grows when the index does by 1, if that is always the same."""
    if index not in free_indices(node):
        return ZERO
    if isinstance(node, Index):
        return ONE
    if not (isinstance(node, Apply) and node.name in ("add", "sub", "neg", "mul")):
        return None
    found = [step_of(arg, index) for arg in node.args]
    steps = [step for step in found if step is not None]
    if len(steps) < len(found):
        return None
    if node.name != "mul":
        return integer(node.name, *steps)
    for step, factor in zip(steps, node.args[::-1], strict=True):
        if index not in free_indices(factor):
            return integer("mul", step, factor)
    return None


def in_range(subscript: Expr, size: Expr) -> Expr:
    return Apply("and", (integer("ge", subscript, ZERO), integer("lt", subscript, size)))


def is_inside(array: Array, dim: int, subscript: Expr, clauses: Iterable[Clause]) -> bool:
    """Whether the subscript plainly cannot leave the dim, whatever the guards say."""
    size = array.shape[dim]
    if isinstance(subscript, Index):
        return Range(subscript.name, ZERO, size) in clauses
    is_constant = isinstance(subscript, Number) and isinstance(size, Number)
    return is_constant and 0 <= getattr(subscript, "value", 0) < getattr(size, "value", 0)


# Takes an element and the clauses under which it is read, and gives what replaces it.
Visit = Callable[[Element, tuple[Clause, ...]], Expr]


def with_elements(node: Expr, clauses: tuple[Clause, ...], visit: Visit) -> Expr:
    """Visits each element in the order of evaluation, and so after those in its subscripts."""
    match node:
        case Element():
            subscripts = tuple(with_elements(each, clauses, visit) for each in node.subscripts)
            return visit(replace(node, subscripts=subscripts), clauses)
        case Reduce():
            own = clauses_with_elements(node.clauses, clauses, visit)
            value = with_elements(node.value, clauses + own, visit)
            return replace(node, clauses=own, value=value)
        case Apply("select" | "and" | "or", (test, *arms)):
            test = with_elements(test, clauses, visit)
            guards = [test, Apply("not", (test,))][node.name == "or" :]
            pairs = zip(arms, guards, strict=False)
            arms = [with_elements(arm, (*clauses, guard), visit) for arm, guard in pairs]
            return replace(node, args=(test, *arms))
        case Apply():
            return replace(node, args=tuple(with_elements(a, clauses, visit) for a in node.args))
    return node


def clauses_with_elements(
    own: Sequence[Clause], outer: tuple[Clause, ...], visit: Visit
) -> tuple[Clause, ...]:
    done: tuple[Clause, ...] = ()
    for clause in own:
        parts = [with_elements(each, outer + done, visit) for each in expressions_of([clause])]
        done += (Range(clause.index, *parts) if isinstance(clause, Range) else parts[0],)
    return done


def substituted(node: Expr, values: Mapping[str, Expr], taken: Iterable[str] = ()) -> Expr:
    """With values for some indices. A reduction's own index is renamed if its name is in use."""

    def inside(node: Expr, values: Mapping[str, Expr], used: frozenset[str]) -> Expr:
        match node:
            case Index(name):
                return values.get(name, node)
            case Apply():
                return replace(node, args=tuple(inside(a, values, used) for a in node.args))
            case Element():
                subscripts = tuple(inside(each, values, used) for each in node.subscripts)
                return replace(node, subscripts=subscripts)
            case Reduce():
                clauses: list[Clause] = []
                for clause in node.clauses:
                    parts = [inside(each, values, used) for each in expressions_of([clause])]
                    if not isinstance(clause, Range):
                        clauses.append(parts[0])
                        continue
                    name = unused_name(clause.index, used)
                    values, used = {**values, clause.index: Index(name)}, used | {name}
                    clauses.append(Range(name, *parts))
                return replace(node, clauses=tuple(clauses), value=inside(node.value, values, used))
        return node

    outside = (free_indices(node) - values.keys()).union(*map(free_indices, values.values()))
    return inside(node, values, outside.union(taken))


def unused_name(name: str, used: frozenset[str] | set[str]) -> str:
    return next(n for n in (name, *(f"{name}_{k + 2}" for k in range(len(used)))) if n not in used)


def needed_clauses(clauses: Sequence[Clause], node: Expr) -> tuple[Clause, ...]:
    """Clauses under which the node takes the same values in the same order, with fewer repeats: a
    loop that nothing depends on becomes the test that it is not empty."""
    kept: list[Clause] = []
    for clause in reversed(clauses):
        is_idle = isinstance(clause, Range) and clause.index not in free_under(kept, node)
        kept.insert(0, Apply("lt", tuple(expressions_of([clause])), True) if is_idle else clause)
    return tuple(sorted(kept, key=_varies))


def _varies(clause: Clause) -> bool:
    """A guard that does not is settled for the whole call, and so can come first."""
    return isinstance(clause, Range) or bool(free_indices(clause) or elements_in(clause))
