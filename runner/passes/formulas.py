"""Builds the formulas of a schedule, from those of ops and from each other."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opforge.core import dtypes
from opforge.core import expr as f
from opforge.core.arrays import number_as
from opforge.core.expr import Apply, Expr, Formula, Number
from opforge.core.graph import Step
from opforge.core.layout import Layout, followed
from opforge.core.sizes import is_symbolic
from opforge.core.tensor import Tensor

from .constants import MOST_MADE_UP

FLOATS = ("float32", "bfloat16", "float16")  # that compute in float32
LEVELS = ("int8", "uint8")
NARROW = ("bfloat16", "float16", *LEVELS)  # a CPU kernel of float32 can load and store these too
# These give the same in every dtype, when every operand is a bool.
_ON_BOOLS = {"bit_and": "min", "bit_or": "max"}
_LOGIC = {*f.TESTS, "number", "select", "max", "min", *_ON_BOOLS}
# NumPy rounds these as the kernels do.
_EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
# For each compute dtype, the dtypes that a kernel of it reads and writes as they are.
_NATIVE = {
    compute: {"bool", *(name for name in dtypes.ALL if dtypes.compute_dtype(name) == compute)}
    for compute in (None, *dtypes.ALL)
}


class Unfit(Exception):
    """No formula of a schedule gives what the step's own kernel does."""


class Builder:
    """Each of its steps applies one function to names and literals, and none is made twice."""

    rounds_levels = True  # before it stores them

    def __init__(self, compute: str | None) -> None:
        self.asked_compute = compute  # None for logic on bools
        self.compute = compute or "float32"
        self._loads: dict[Layout, f.Load] = {}
        self._layouts: dict[Expr, Layout] = {}
        self._uniforms: dict[str, f.Uniform] = {}  # by their text, as -0.0 equals 0
        self._numbers: dict[Expr, float] = {}
        self._made: dict[str, f.Local] = {}  # likewise
        self._steps: dict[Expr, f.Step] = {}

    @property
    def layouts(self) -> list[Layout]:
        return list(self._loads)

    def load(self, layout: Layout) -> Expr:
        """As a real."""
        if layout.is_number:
            return self.uniform(layout.distinct.array().flat[0].item())
        load = self._loads.setdefault(layout, f.Load(f"x{len(self._loads)}"))
        self._layouts[load] = layout
        return self.apply("number", self.apply("nonzero", load)) if layout.dtype == "bool" else load

    def uniform(self, number: float, *through: str) -> Expr:
        """Kernels that differ only in their uniforms are compiled once."""
        if is_symbolic(number):
            raise Unfit
        value = number_as(number, *through, self.compute).item()
        uniform = self._uniforms.setdefault(repr(value), f.Uniform(f"u{len(self._uniforms)}"))
        self._numbers[uniform] = value
        return uniform

    def number(self, value: Expr) -> float | None:
        """Of a literal or a uniform."""
        return value.value if isinstance(value, Number) else self._numbers.get(value)

    def apply(self, name: str, *args: Expr) -> Expr:
        if self.asked_compute is None:
            name = _ON_BOOLS.get(name, name)
        if name == "ne" and self.number(args[1]) == 0:
            name, args = "nonzero", args[:1]
        if name == "nonzero" and (truth := self._applied(args[0], "number")):
            return truth
        if name == "mul" and 1 in map(self.number, args):
            return args[self.number(args[0]) == 1]
        if name in ("max", "min") and repr(self.number(args[1])) == "0.0":
            args = args[0], Number(0)  # which needs no test for NaN
        return self._hoisted(name, args) or self._step(Apply(name, args), None, args)

    def stored(self, value: Expr, dtype: str) -> Expr:
        """What storing it in that dtype and loading it again would give. Even in the compute dtype
        that keeps a product from being contracted with a sum."""
        value = self._opaque(value)
        if self._steps.get(value, _NO_STEP).is_truth:
            return self.apply("number", value)
        if dtype == "bool":
            return self.apply("number", self.apply("nonzero", value))
        if dtype in LEVELS and self.compute == "float32":
            rounding = f.ROUND_TO + dtype
            return value if self._applied(value, rounding) else self.apply(rounding, value)
        is_kept = dtype == self.compute and not isinstance(value, f.Local)
        if is_kept or not dtypes.is_float(dtype) or self._applied(value, "number"):
            return value
        rounding = f.ROUND_TO + dtype
        return value if self._applied(value, rounding) else self.apply(rounding, value)

    def inline(
        self, formula: Formula, given: Callable[[str], Any], wanted: Sequence[f.Output]
    ) -> list[Expr]:
        """`given` has the value of each operand and uniform, as a real, and of each flag."""
        values: dict[str, Expr] = {}

        def built(node: Expr) -> Expr:
            match node:
                case Number():
                    return node
                case Apply("select", (f.Flag(name), chosen, other)):
                    return self._opaque(built(chosen if given(name) else other))
                case Apply(name, args):
                    return self.apply(name, *map(built, args))
            if node.name not in values:
                values[node.name] = given(node.name)
            return values[node.name]

        for step in f.needed_by((output.step.name for output in wanted), formula.steps):
            value = built(step.value)
            values[step.name] = self._step(value, step.reducer, [value]) if step.reducer else value
        return [values[output.step.name] for output in wanted]

    def inline_bound(
        self, formula: Formula, read: Callable[[Layout], Expr], wanted: Sequence[f.Output]
    ) -> list[Expr]:
        """Of a formula that `finish` made. `read` gives the value of each of its operands."""
        layouts = {operand.name: operand.tensor for operand in formula.operands}
        numbers = dict(formula.uniforms)
        return self.inline(
            formula,
            lambda n: read(layouts[n]) if n in layouts else self.uniform(numbers[n]),
            wanted,
        )

    def finish(self, results: Mapping[Layout, Expr], first: Layout | None = None) -> Formula:
        """Names follow from the structure alone, so that formulas alike share a kernel."""
        stores = [self._store(f"y{i}", *result) for i, result in enumerate(results.items())]
        steps = f.needed_by((store.name for store in stores), [*self._steps.values(), *stores])
        reduces = any(step.reducer for step in steps)
        used = dict.fromkeys(part for step in steps for part in f.parts_of(step.value))
        # Kernels walk the first operand, and are quickest where the others stand still.
        layouts = [self._layouts[part] for part in used if part in self._layouts]
        layouts.sort(key=lambda layout: (layout != first, layout.is_broadcast))
        uniforms = [part for part in used if isinstance(part, f.Uniform)]
        new: dict[Expr, Expr] = {self._loads[x]: f.Load(f"x{i}") for i, x in enumerate(layouts)}
        new |= {uniform: f.Uniform(f"u{i}") for i, uniform in enumerate(uniforms)}
        renamed = []
        for i, step in enumerate(steps):
            value, name = step.value, step.name if step in stores else f"t{i}"
            if isinstance(value, Apply):
                value = Apply(value.name, tuple(new.get(arg, arg) for arg in value.args))
            else:
                value = new.get(value, value)
            new[f.Local(step.name)] = f.Local(name)
            renamed.append(replace(step, name=name, value=value, per_row=step.per_row and reduces))
        operands = tuple(
            f.Operand(f"x{i}", layout, layout.dtype == "bool" and not reduces)
            for i, layout in enumerate(layouts)
        )
        bound = tuple((f"u{i}", self._numbers[uniform]) for i, uniform in enumerate(uniforms))
        outputs = tuple(map(f.Output, renamed[-len(stores) :], results))
        return Formula(operands, bound, (), tuple(renamed), outputs)

    def _store(self, name: str, layout: Layout, value: Expr) -> f.Step:
        if layout.dtype == "bool" or self._steps.get(value, _NO_STEP).is_truth:
            value = self.stored(value, "bool")
        if is_truth := layout.dtype == "bool":
            value = self.apply("nonzero", value)
        if layout.dtype in LEVELS and self.compute == "float32" and self.rounds_levels:
            value = self.stored(value, layout.dtype)
        return f.Step(name, value, is_truth, None, *self._timing([value]))

    def _step(self, value: Expr, reducer: str | None, args: Sequence[Expr]) -> f.Local:
        local = self._made.setdefault(f"{reducer} {value}", f.Local(f"t{len(self._made)}"))
        per_row, stage = self._timing(args)
        if reducer:
            per_row, stage = True, stage + 1
        is_truth = isinstance(value, Apply) and value.name in f.TESTS
        self._steps[local] = f.Step(local.name, value, is_truth, reducer, per_row, stage)
        return local

    def _timing(self, args: Sequence[Expr]) -> tuple[bool, int]:
        """Whether they have one value for each row, and after how many passes they are known."""
        steps = [self._steps[arg] for arg in args if arg in self._steps]
        per_row = all(step.per_row for step in steps) and self._layouts.keys().isdisjoint(args)
        return per_row, max((step.stage for step in steps), default=0)

    def _opaque(self, value: Expr) -> Expr:
        """A literal as a uniform, where the op's own kernel would not see a literal either. Some
        Vulkan drivers turn `x * 0` into 0 and `x + 0` into x, even for NaN and -0.0."""
        if isinstance(value, Number) and dtypes.is_float(self.compute):
            return self.uniform(value.value)
        return value

    def _applied(self, value: Expr, name: str) -> Expr | None:
        """The argument, if the value is that function's."""
        made = self._definition(value)
        return made.args[0] if isinstance(made, Apply) and made.name == name else None

    def _definition(self, value: Expr) -> Expr | None:
        """None unless a step applies it to each element."""
        step = self._steps.get(value)
        return step.value if step and not step.reducer else None

    def _hoisted(self, name: str, args: Sequence[Expr]) -> Expr | None:
        """What follows from broadcast constants alone, such as a batch norm's scale."""
        layouts = [self._layouts[arg] for arg in args if arg in self._layouts]
        if name not in _EXACT or not layouts or not dtypes.is_float(self.compute):
            return None
        if any(arg in self._steps for arg in args) or not all(x.is_constant for x in layouts):
            return None
        shape = layouts[0].shape
        if any(is_symbolic(x.offset, *x.distinct.shape, *x.strides) for x in layouts):
            return None
        if all(any(x.strides[d] for x in layouts) for d in range(len(shape))):
            return None
        # A row and a column, as in ALiBi's bias, would make a constant as large as the scores.
        shapes = [x.distinct.shape for x in layouts]
        if math.prod(np.broadcast_shapes(*shapes)) > max(MOST_MADE_UP, *map(math.prod, shapes)):
            return None
        with np.errstate(all="ignore"):
            values = (
                np.asarray(
                    self._layouts[a].distinct.array() if a in self._layouts else self.number(a)
                )
                for a in args
            )
            result = _EXACT[name](*(value.astype(self.compute) for value in values))
        return self.load(Layout.of(result).expanded(shape))


_NO_STEP = f.Step("", Number(0))


def results_of(
    step: Step,
    layouts: Mapping[Tensor, Layout],
    shape: Sequence[int],
    sums: Callable[[Builder], Expr] | None = None,
    stores_levels: bool = False,
    narrower: Builder | None = None,
) -> tuple[Builder, list[tuple[Tensor, Expr, bool]]]:
    """Each of the step's results, and whether it has one value for each row. `sums` gives the
    step's DOT. `narrower` builds it in another compute dtype. Raises Unfit."""
    formula, operands, compute = step.op.body.formula, step.plan.operands, _compute_of(step)
    if not formula or formula.integers or any(each.is_position for each in formula.steps):
        raise Unfit
    builder = narrower or Builder(compute)
    native, flags = _NATIVE[compute], dict(formula.flags)
    tensors = {operand.name: operand for operand in formula.operands}

    def given(name: str) -> Any:
        if name in flags:
            return operands[name]
        operand, value = tensors.get(name), operands[name]
        if operand and sums and operand.tensor == formula.outputs[0].tensor:
            return sums(builder)
        is_rounded = formula.is_rounded(name, value.rank if operand else 0)
        through = operands[":dtype"] if is_rounded else compute or "bool"
        if (number := value.root.number if operand else value) is not None:
            return builder.uniform(number, "bool" if operand and operand.is_truth else through)
        layout = followed(value, layouts)
        assert operand is not None
        if layout is None or layout.dtype not in _readable(operand, through, compute, native):
            raise Unfit
        return builder.load(layout.expanded(shape))

    results = [operands[output.tensor] for output in formula.outputs]
    writable = {*native, *(LEVELS if stores_levels and builder.asked_compute == "float32" else ())}
    if not writable.issuperset(tensor.dtype for tensor in results):
        raise Unfit
    values = builder.inline(formula, given, formula.outputs)
    per_row = (output.step.per_row for output in formula.outputs)
    return builder, list(zip(results, values, per_row, strict=True))


def _compute_of(step: Step) -> str | None:
    """None for logic on bools, which joins formulas of any dtype. Raises Unfit for other
    arithmetic on them, where adding is `or`."""
    formula = step.op.body.formula
    if step.plan.compute != "bool" or not formula:
        return step.plan.compute
    for each in formula.steps:
        for part in f.parts_of(each.value):
            is_other = isinstance(part, Apply) and part.name not in _LOGIC
            if is_other or (isinstance(part, Number) and part.value not in (0, 1)):
                raise Unfit
        if each.reducer not in (None, "max", "min"):
            raise Unfit
    return None


def _readable(
    operand: f.Operand, through: str, compute: str | None, native: Collection[str]
) -> Collection[str]:
    """The dtypes for which converting straight to the compute dtype is what the op does."""
    if operand.is_truth:
        return native
    return dtypes.ALL if through == compute else ("bool", through)
