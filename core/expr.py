"""Typed formulas: what a map, reduce or matmul op computes, and what fusion makes of several.

A value is a truth, a real (in the compute dtype, which need not be a float) or an integer (in
`Formula.integers`). Every change from one to another, and every rounding, is an `Apply`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, cast

# What a formula's name stands for: an expression of the rules while the op is generated, a key of
# `Plan.operands` in an `OpDef`, and a `Layout` or a number in a `Schedule`.
Binding = Any


@dataclass(frozen=True)
class Number:
    value: int | float
    is_integer: bool = False


@dataclass(frozen=True)
class Load:
    """An operand's element."""

    name: str


@dataclass(frozen=True)
class Uniform:
    """A number that is the same for the whole call."""

    name: str
    is_integer: bool = False


@dataclass(frozen=True)
class Flag:
    """A condition that is the same for the whole call."""

    name: str


@dataclass(frozen=True)
class Local:
    name: str


@dataclass(frozen=True)
class _Compound:
    # As printed. Children may be shared, so a walk could take far longer than making it did.
    size: int = field(init=False, compare=False)
    depth: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        children = children_of(cast("Expr", self))
        object.__setattr__(self, "size", 1 + sum(getattr(each, "size", 1) for each in children))
        depths = (getattr(each, "depth", 0) for each in children)
        object.__setattr__(self, "depth", 1 + max(depths, default=0))


@dataclass(frozen=True)
class Apply(_Compound):
    """A function from FUNCTIONS or OPERATORS, or one of `select`, `nonzero`, `number` (a truth as
    a real), `real` (an integer as a real) and `round_to_DTYPE` (a real as if stored)."""

    name: str
    args: tuple[Expr, ...]
    is_integer: bool = False  # the numbers that it takes and gives are integers


# The next four appear only in the loop nests of nest.py.


@dataclass(frozen=True)
class Index:
    """The variable of a loop."""

    name: str
    is_integer: ClassVar[bool] = True


@dataclass(frozen=True)
class Element(_Compound):
    """Of the array with that name."""

    name: str
    subscripts: tuple[Expr, ...]
    is_integer: bool = False
    spelling: tuple[str, ...] = field(default=(), compare=False)  # the name, then each subscript


@dataclass(frozen=True)
class Range:
    """A loop from `start` up to `stop`, which it does not reach."""

    index: str
    start: Expr
    stop: Expr


@dataclass(frozen=True)
class Reduce(_Compound):
    """The sum, prod, max or min of a value under some clauses, where NaN wins. An argmax or argmin
    has one range, which comes first. It gives the index at the first extreme, or else the start."""

    name: str
    clauses: tuple[Clause, ...]
    value: Expr
    is_integer: bool = False  # of the result


Expr = Number | Load | Uniform | Flag | Local | Apply | Index | Element | Reduce
Clause = Range | Expr  # a loop, or a truth that guards what follows

# Name: how many arguments it takes.
ANY_DTYPE_FUNCTIONS = {
    **dict.fromkeys(("abs", "floor", "ceil", "trunc", "round", "sign", "isnan", "isinf"), 1),
    **dict.fromkeys(("min", "max", "pow", "fmod", "divide"), 2),
}
FLOAT_FUNCTIONS = {
    **dict.fromkeys(("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "log2", "log10"), 1),
    **dict.fromkeys(
        ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "erf"), 1
    ),
    **dict.fromkeys(("asinh", "acosh", "atanh"), 1),
    "atan2": 2,
}
FUNCTIONS = ANY_DTYPE_FUNCTIONS | FLOAT_FUNCTIONS
TESTS = frozenset(
    ("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "nonzero", "isnan", "isinf")
)
BIT_OPERATORS = ("bit_and", "bit_or", "bit_xor", "bit_not", "shift_left", "shift_right")
OPERATORS = ("add", "sub", "mul", "div", "floor_div", "mod", "neg", *BIT_OPERATORS)
ROUND_TO = "round_to_"
CASTS = {f"{ROUND_TO}{dtype}": 1 for dtype in ("float16", "bfloat16", "float32", "float64")}
_SENSITIVE = ("mod", "fmod", "pow", "atan2")


@dataclass(frozen=True)
class Step:
    """`name = value`. With a reducer (sum, prod, max, min, first, argmax or argmin), `value` is
    reduced. The last two give a position, which is an output and which no other step reads."""

    name: str
    value: Expr
    is_truth: bool = False
    reducer: str | None = None
    per_row: bool = False  # one value for each reduced row, not for each element
    stage: int = 0  # how many passes over the row must come before it is known
    is_integer: bool = False

    @property
    def is_position(self) -> bool:
        return self.reducer in ("argmax", "argmin")


@dataclass(frozen=True)
class Operand:
    name: str
    tensor: Binding
    is_truth: bool = False  # only ever tested, so it is read as bytes
    is_integer: bool = False
    narrow: str | None = None  # its dtype, if the kernel itself is to convert it


@dataclass(frozen=True)
class Output:
    step: Step
    tensor: Binding
    narrow: str | None = None


@dataclass(frozen=True)
class Formula:
    operands: tuple[Operand, ...]
    uniforms: tuple[tuple[str, Binding], ...]
    flags: tuple[tuple[str, Binding], ...]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    integers: str | None = None  # int64, or int32 where that provably holds them all
    unrounded: tuple[str, ...] = ()  # operands and uniforms that never pass through 16 bits

    @property
    def numeric_outputs(self) -> list[Output]:
        return [each for each in self.outputs if not (each.step.is_truth or each.step.is_position)]

    @property
    def integer_uniforms(self) -> set[str]:
        nodes = parts_in(self.steps)
        return {node.name for node in nodes if isinstance(node, Uniform) and node.is_integer}

    @cached_property
    def rounds_numbers(self) -> bool:
        """Whether numbers and 0-d tensors are rounded to a 16-bit float like any other operand.
        PyTorch spares them that only in plain arithmetic."""
        return all(output.step.is_truth for output in self.outputs) or self._applies_to_reals(
            _SENSITIVE
        )

    @cached_property
    def has_casts(self) -> bool:
        return self._applies_to_reals(tuple(CASTS))

    def is_rounded(self, name: str, rank: int) -> bool:
        """Whether an operand of that rank, or a uniform, passes through the dtype that the operands
        promote to. The C templates decide the same at run time, in `of_arithmetic_operand`."""
        is_array = name in self._operand_names and (rank > 0 or self.reduces)
        return (is_array or self.rounds_numbers) and name not in self.unrounded

    @cached_property
    def _operand_names(self) -> set[str]:
        return {operand.name for operand in self.operands}

    @cached_property
    def reduces(self) -> bool:
        return any(step.reducer for step in self.steps)

    def _applies_to_reals(self, names: Collection[str]) -> bool:
        nodes = parts_in(self.steps)
        return any(isinstance(n, Apply) and n.name in names and not n.is_integer for n in nodes)

    @property
    def has_real_bit_operators(self) -> bool:
        return self._applies_to_reals(BIT_OPERATORS)


def expressions_of(clauses: Iterable[Clause]) -> list[Expr]:
    return [end for c in clauses for end in ((c.start, c.stop) if isinstance(c, Range) else (c,))]


def children_of(node: Expr) -> Sequence[Expr]:
    if isinstance(node, Apply):
        return node.args
    if isinstance(node, Reduce):
        return *expressions_of(node.clauses), node.value
    return node.subscripts if isinstance(node, Element) else ()


def parts_of(node: Expr) -> Iterator[Expr]:
    yield node
    for child in children_of(node):
        yield from parts_of(child)


def parts_in(steps: Iterable[Step]) -> list[Expr]:
    return [part for step in steps for part in parts_of(step.value)]


def needed_by(names: Iterable[str], steps: Sequence[Step]) -> tuple[Step, ...]:
    needed = set(names)
    for step in reversed(steps):
        if step.name in needed:
            needed |= names_read(step.value)
    return tuple(step for step in steps if step.name in needed)


def names_read(node: Expr) -> set[str]:
    return {part.name for part in parts_of(node) if isinstance(part, Load | Local)}
