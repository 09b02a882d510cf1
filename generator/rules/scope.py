"""What names mean at one point of the rules."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from opforge.core import dtypes
from opforge.core.errors import Mistake
from opforge.core.schema import Kind

from ..registry.advice import for_name
from ..registry.source import Snippet
from . import ir
from .lists import Maybe, Value

CONSTANTS: dict[str, Value] = {
    "pi": ir.Const(math.pi, Kind.FLOAT),
    "inf": ir.Const(math.inf, Kind.FLOAT),
    **{short: ir.Const(name, Kind.DTYPE) for short, name in dtypes.NAMES_IN_RULES.items()},
}


@dataclass(frozen=True)
class Scope:
    snippet: Snippet
    values: Mapping[str, Value] = field(default_factory=dict)
    # In a def, how the caller spelled each argument: what `{a=}` prints in a message.
    labels: Mapping[str, str] = field(default_factory=dict)

    def lookup(self, name: str) -> Value:
        if name in self.values:
            return self.values[name]
        if name in CONSTANTS:
            return CONSTANTS[name]
        raise Mistake(f"unknown name '{name}'{for_name(name, self.values, CONSTANTS)}")

    def bind(self, name: str, value: Value) -> Scope:
        return replace(self, values={**self.values, name: value})

    def within(self, snippet: Snippet) -> Scope:
        return replace(self, snippet=snippet)

    def label(self, node: ast.expr) -> str:
        written = ast.unparse(node)
        return self.labels.get(written, written)

    def knowing(self, condition: ast.expr, holds: bool) -> Scope:
        """This scope where the condition came out as `holds`: some names cannot be None there."""
        scope = self
        match condition:
            case ast.UnaryOp(ast.Not(), inner):
                return self.knowing(inner, not holds)
            case ast.BoolOp(operator, parts) if isinstance(operator, ast.And) == holds:
                for part in parts:
                    scope = scope.knowing(part, holds)
            case ast.Compare(
                ast.Name(name), [ast.Is() | ast.IsNot() as test], [ast.Constant(None)]
            ):
                value = self.values.get(name)
                if isinstance(value, Maybe) and isinstance(test, ast.IsNot) == holds:
                    return self.bind(name, value.value)
        return scope
