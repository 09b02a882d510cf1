"""Defs within formulas: a call on elements is replaced by the def's own lines."""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Callable, Mapping

from opforge.core.errors import Location, Mistake

from ..registry.source import Snippet, moved_to
from ..rules.defs import Definitions, read_defs
from ..rules.scope import CONSTANTS
from ..rules.site import wrong_count
from .special import SPECIAL_FUNCTIONS

# A registry's own def of the same name comes first.
_SHORTHANDS = """\
def sigmoid(x): return 1 / (1 + exp(-x))
def silu(x): return x / (1 + exp(-x))
def relu(x): return max(x, 0)
def gelu(x): return 0.5 * x * (1 + erf(x * sqrt(0.5)))
def softplus(x): return max(x, 0) + log1p(exp(-abs(x)))
def clamp(x, low, high): return min(max(x, low), high)
def where(condition, a, b): return a if condition else b
def cast(x, T):
    return (round_to_float32(x) if T == f32 else round_to_bfloat16(x) if T == bf16
            else round_to_float16(x) if T == f16 else round_to_float64(x) if T == f64 else x)
def MEAN(x): return SUM(x) / COUNT
"""

# Computes a value once, under a name like the given one, and gives what stands for it from then on.
Keep = Callable[[str, ast.expr], ast.expr]


@functools.cache
def shorthands() -> Definitions:
    text = _SHORTHANDS + SPECIAL_FUNCTIONS
    return read_defs(Snippet(text, text, Location(__name__, 1, 1)), {})


def parameters_of(function: ast.FunctionDef, call: ast.Call) -> list[str]:
    names = [arg.arg for arg in function.args.args]
    if len(call.args) != len(names):
        raise wrong_count(function.name, names)
    return names


def inlined(
    function: ast.FunctionDef, call: ast.Call, arguments: Mapping[str, ast.expr], keep: Keep
) -> ast.expr:
    """What the def returns, in the caller's names. Its mistakes will point at the call."""
    names = dict(arguments)

    def rewritten(value: ast.expr) -> ast.expr:
        value = copy.deepcopy(value)
        moved_to(value, call.lineno, call.col_offset)
        result: ast.expr = _Substitution(function.name, names).visit(value)
        return result

    for statement in function.body:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                names[name] = keep(f"{function.name}_{name}", rewritten(value))
            case ast.Return(ast.expr() as value):
                return rewritten(value)
            case _:
                break
    raise Mistake(f"to work on elements, '{function.name}' must be assignments and a return")


class _Substitution(ast.NodeTransformer):
    def __init__(self, function: str, names: Mapping[str, ast.expr]) -> None:
        self.function = function
        self.names = names

    def visit_Call(self, node: ast.Call) -> ast.Call:
        node.args = [self.visit(arg) for arg in node.args]
        return node

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        """Its own names must not hide the caller's, which may come in as arguments."""
        outer = self.names
        for clause in node.generators:
            clause.iter = self.visit(clause.iter)
            if isinstance(target := clause.target, ast.Name):
                clause.target = ast.copy_location(ast.Name(f"{self.function}_{target.id}"), target)
                self.names = {**self.names, target.id: clause.target}
            clause.ifs = [self.visit(test) for test in clause.ifs]
        node.elt = self.visit(node.elt)
        self.names = outer
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in self.names and node.id not in (*CONSTANTS, "COUNT"):
            raise Mistake(f"in {self.function}(): unknown name '{node.id}'; pass it as an argument")
        return self.names.get(node.id, node)
