"""An analysed op: all that templates may know."""

from __future__ import annotations

from dataclasses import dataclass

from .errors import Location
from .formula import Formula
from .rules import ir
from .schema import Schema


@dataclass(frozen=True)
class Kernel:
    """What the op's family is given."""

    # Values from the rules, by the family's name for them: "dtype", "over", "from" and so on.
    values: tuple[tuple[str, ir.Expr], ...] = ()
    formula: Formula | None = None
    copies: ir.Block = ()  # copy: the statements that move the data
    routine: str | None = None  # own: its name; `values` are then its arguments, in order

    def value(self, name: str) -> ir.Expr:
        return dict(self.values)[name]

    @property
    def operands(self) -> tuple[tuple[str, ir.Expr], ...]:
        """Everything that it reads from the rules, under distinct names."""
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


@dataclass(frozen=True)
class Op:
    schema: Schema
    location: Location
    functions: tuple[ir.Function, ...]  # the defs that it uses, each before its callers
    rules: ir.Block  # need shapes and dtypes only
    data_rules: ir.Block  # read tensor data; run just before the kernel
    kernel: Kernel

    @property
    def identifier(self) -> str:
        return identifier_of(self.schema.name)


def identifier_of(name: str) -> str:
    """The op's name in file names and in C."""
    return name.replace("::", "_").replace(".", "_")
