"""An analysed op: all that templates may know."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opforge.core.errors import Location
from opforge.core.expr import Formula
from opforge.core.nest import Nest
from opforge.core.schema import Schema

from .rules import ir


@dataclass(frozen=True)
class Kernel:
    """What the op's family is given."""

    # Values from the rules, by the family's name for them: "dtype", "over", "from" and so on.
    values: tuple[tuple[str, ir.Expr], ...] = ()
    formula: Formula | None = None
    copies: ir.Block = ()  # copy: the statements that move the data
    routine: str | None = None  # own: its name; `values` are then its arguments, in order
    reducer: str | None = None  # window: sum, max, min or pick; scatter: set or combine
    tables: ir.Block = ()  # window: the statements that list the windows and their weights
    weighted: bool = False
    nest: Nest | None = None  # indexed and scan
    trimmed: tuple[str, ...] = ()  # the results whose length the routine returns

    def value(self, name: str) -> ir.Expr:
        return dict(self.values)[name]

    @property
    def operands(self) -> tuple[tuple[str, ir.Expr], ...]:
        """Everything that it reads from the rules, under distinct names."""
        if self.nest:
            tensors = ((each.name, each.tensor) for each in self.nest.arrays if each.tensor)
            return *tensors, *self.nest.uniforms, *self.nest.flags
        if self.formula is None:
            return self.values
        formula = self.formula
        return (
            *((f":{name}", value) for name, value in self.values),
            *((operand.name, operand.tensor) for operand in formula.operands),
            *formula.uniforms,
            *formula.flags,
            *((output.step.name, output.tensor) for output in formula.outputs),
        )

    @property
    def reads(self) -> ir.Block:
        """All of the rule language that is evaluated for it."""
        return (*self.copies, *self.tables, *(ir.Do(value) for _, value in self.operands))


@dataclass(frozen=True)
class Maker:
    """The earlier call that a fold looks for: the op that made one of the arguments."""

    tensor: ir.Expr
    op: str
    captures: tuple[tuple[ir.Var, str], ...]  # each with the argument of that call which it names


@dataclass(frozen=True)
class Fold:
    line: int  # counted from the entry's first
    maker: Maker | None
    tests: ir.Block
    condition: ir.Expr
    preparation: ir.Block
    op: str | None  # the call to make instead; None when the one argument is the result
    arguments: tuple[tuple[str, ir.Expr], ...]

    @property
    def reads(self) -> ir.Block:
        used = [self.condition, *(value for _, value in self.arguments)]
        used += [self.maker.tensor] if self.maker else []
        return (*self.tests, *self.preparation, *map(ir.Do, used))


@dataclass(frozen=True)
class Composition:
    """A `compose` body."""

    functions: tuple[ir.Function, ...]
    rules: ir.Block  # the op's, with the values that only its steps need
    steps: ir.Block
    callees: tuple[str, ...]  # the ops that they call
    refuses_data: bool  # one of those has rules that read data
    size: int  # how many steps there are, with those of the callees


@dataclass(frozen=True)
class AnalysedOp:
    schema: Schema
    location: Location
    functions: tuple[ir.Function, ...]  # the defs that it uses, each before its callers
    rules: ir.Block  # need shapes and dtypes only
    data_rules: ir.Block  # read tensor data; run just before the kernel
    kernel: Kernel
    fold_functions: tuple[ir.Function, ...]  # the defs that only its folds use
    fold_rules: ir.Block  # as much of `rules` as the folds need
    folds: tuple[Fold, ...]
    templates: tuple[tuple[str, str], ...] = ()  # the registry's own, by name, with their text
    composition: Composition | None = None

    @property
    def with_steps(self) -> AnalysedOp:
        """With the rules that its steps follow."""
        assert self.composition is not None
        return replace(self, functions=self.composition.functions, rules=self.composition.rules)

    @property
    def identifier(self) -> str:
        return identifier_of(self.schema.name)

    @property
    def kernel_family(self) -> str:
        """Whose templates make its kernels. A scan is a loop nest, or else a running sum."""
        if self.schema.family != "scan":
            return self.schema.family
        return "own" if self.kernel.routine else "indexed"


def identifier_of(name: str) -> str:
    """The op's name in file names and in C."""
    return name.replace("::", "_").replace(".", "_")
