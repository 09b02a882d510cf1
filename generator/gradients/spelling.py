"""Analysed values and expressions, as a registry's text again."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable

from opforge.core import dtypes
from opforge.core.expr import ROUND_TO, Apply, Clause, Expr, Number, Range, Reduce
from opforge.core.nest import FROM_BITS, TO_BITS, ZERO
from opforge.core.schema import Kind

from ..formulas.reader import SIGNS
from ..registry.source import names_in
from ..rules import ir
from ..rules.lists import Maybe, Value, unwrapped
from ..rules.scope import Scope
from .drafts import NoGradient, parsed, renamed
from .forward import Forward

_SIGNS = {name: sign for sign, name in SIGNS.items()}
_UNARY: dict[str, Callable[[], ast.unaryop]] = {"neg": ast.USub, "bit_not": ast.Invert}
_ON_SIZES = {"add": "({} + {})", "subtract": "({} - {})", "multiply": "({} * {})"}
_ON_SIZES |= {"max": "max({}, {})", "int_at": "{}[{}]", "shape": "{}.shape"}


class Values:
    """Of the rules. Make it once the body has been analysed."""

    def __init__(self, forward: Forward) -> None:
        self._forward, rules = forward, forward.rules
        self._made: dict[ir.Expr, ir.Expr] = {
            s.target: s.value for s in rules.builder.statements if isinstance(s, ir.Let)
        }
        values = reversed([*rules.scope.values.items()])
        self._named = {e: name for name, v in values if isinstance(e := unwrapped(v), ir.Expr)}
        self._lowered = {v: (node, at) for v, node, at in rules.lowered if isinstance(v, ir.Expr)}
        self._implied: dict[int, str] = {}

    def name_of(self, value: ir.Expr) -> str | None:
        """The entry's own name for it."""
        match value:
            case ir.Apply(name, (inner,)) if name.endswith("_to_scalar"):
                return self.name_of(inner)
        return self._named.get(value)

    def tensor(self, value: ir.Expr, hint: str = "view") -> str:
        """A name for it, which a new rule gives it if need be."""
        if value not in self._named:
            implied = (each for each, *_ in reversed(self._forward.rules.implied))
            found = next((each for each in implied if unwrapped(each) == value), None)
            name = self._implied_name(found) if found else None
            self._named[value] = name or self._forward.define(hint, self.number(value))
        return self._named[value]

    def operand(self, value: ir.Expr) -> tuple[str, ast.expr]:
        """The tensor that a formula reads, and how it does. One that is None is a constant."""
        match None if value in self._named else self._made.get(value):
            case ir.Apply("choose", (_, tensor, ir.Apply(_, (ir.Const(otherwise),)))):
                return (name := self.tensor(tensor)), parsed(f"default({name}, {otherwise})")
        return (name := self.tensor(value)), ast.Name(name)

    def number(self, value: ir.Expr) -> ast.expr:
        if (name := self._named.get(value)) is not None:
            # A gradient may read it outside the test that it is given.
            is_optional = name in self._forward.optional and value.kind is not Kind.TENSOR
            return parsed(f"default({name}, 0)") if is_optional else ast.Name(name)
        match value:
            case ir.Const(bool() | int() | float() as constant):
                return number(constant)
            case _ if value in self._lowered:
                return self._in_our_names(*self._lowered[value])
            case ir.Var() if value in self._made:
                return self.number(self._made[value])
            case ir.Apply(name, (inner,)) if name.endswith("_to_scalar"):
                return self.number(inner)
            case ir.Apply(name, args) if name in _ON_SIZES:
                return parsed(_ON_SIZES[name].format(*(ast.unparse(self.number(a)) for a in args)))
        raise NoGradient("its body has a value that needs a name in the rules")

    def _implied_name(self, value: Value) -> str | None:
        """Of a value that the body's family added to the rules."""
        if id(value) not in self._implied:
            for each, node, scope, hint in self._forward.rules.implied:
                if each is value:
                    text, is_optional = self._in_our_names(node, scope), isinstance(value, Maybe)
                    self._implied[id(value)] = self._forward.define(hint, text, is_optional)
                    break
        return self._implied.get(id(value))

    def _in_our_names(self, node: ast.expr, scope: Scope) -> ast.expr:
        own = self._forward.rules.scope.values
        others = (name for name in sorted(names_in(node)) if name in scope.values.keys() - own)
        found = {name: self._implied_name(scope.values[name]) for name in others}
        return renamed(node, {name: ast.Name(new) for name, new in found.items() if new})


def number(value: float) -> ast.expr:
    return parsed("inf - inf" if math.isnan(value) else repr(value))


class Printer:
    def __init__(self, leaf: Callable[[Expr], ast.expr], index: Callable[[str], str] = str) -> None:
        self._leaf, self._index = leaf, index

    def text(self, node: Expr) -> str:
        return ast.unparse(self.tree(node))

    def tree(self, node: Expr) -> ast.expr:
        match node:
            case Number(value):
                return number(value)
            case Reduce(name, clauses, value):
                loops = " ".join(map(self.clause, clauses))
                return parsed(f"{name.upper()}(({self.text(value)}) {loops})")
            case Apply(name, args):
                return self._applied(name, args)
        return self._leaf(node)

    def clause(self, clause: Clause) -> str:
        """As a comprehension or a statement has it."""
        if not isinstance(clause, Range):
            test = self._test(clause)
            return (
                f"if ({ast.unparse(test)})"
                if isinstance(test, ast.IfExp)
                else f"if {ast.unparse(test)}"
            )
        ends = [clause.stop] if clause.start == ZERO else [clause.start, clause.stop]
        return f"for {self._index(clause.index)} in range({', '.join(map(self.text, ends))})"

    def _test(self, node: Expr) -> ast.expr:
        match node:
            case Apply("nonzero", (Apply("select", (flag, Number(1), Number(0))),)):
                return self.tree(flag)
        return self.tree(node)

    def _applied(self, name: str, args: tuple[Expr, ...]) -> ast.expr:
        match name:
            case "select":
                return ast.IfExp(self._test(args[0]), *map(self.tree, args[1:]))
            case "number":
                return ast.IfExp(self._test(args[0]), number(1), number(0))
            case "not":
                return ast.UnaryOp(ast.Not(), self._test(args[0]))
            case "nonzero":
                return ast.Compare(self.tree(args[0]), [ast.NotEq()], [number(0)])
        trees = [self.tree(arg) for arg in args]
        if name in _UNARY:
            return ast.UnaryOp(_UNARY[name](), trees[0])
        if name in _SIGNS:
            sign = _SIGNS[name]()
            if isinstance(sign, ast.boolop):
                return ast.BoolOp(sign, [self._test(arg) for arg in args])
            if isinstance(sign, ast.cmpop):
                return ast.Compare(trees[0], [sign], trees[1:])
            assert isinstance(sign, ast.operator)
            return ast.BinOp(trees[0], sign, trees[1])
        for prefix, function in (ROUND_TO, "cast"), (TO_BITS, "to_bits"), (FROM_BITS, "from_bits"):
            if name.startswith(prefix):
                trees.append(ast.Name(dtypes.SHORT_NAME_OF[name.removeprefix(prefix)]))
                name = function
        return ast.Call(ast.Name("float" if name == "real" else name), trees, [])
