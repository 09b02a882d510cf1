"""Reads a registry's defs, and lowers each for the kinds of arguments that it is called with."""

from __future__ import annotations

import ast
from dataclasses import replace

from opforge.core.errors import Mistake, SourceError
from opforge.core.schema import Kind

from ..registry.source import Snippet
from . import ir, lists, values
from .budget import MAX_CALLS, Budget
from .builder import Builder
from .functions import BUILTINS
from .lists import Maybe, Stored, Value
from .scope import Scope
from .site import wrong_count
from .statements import Statements, always_returns
from .tidy import without_unused

Definitions = dict[str, tuple[ast.FunctionDef, Snippet]]
# Shared by a registry's ops: for each form of call, the def as lowered, after all that it calls,
# and how much of the budget it takes.
Lowered = dict[tuple[object, ...], tuple[tuple[ir.Function, ...], int]]


def read_defs(snippet: Snippet, inherited: Definitions) -> Definitions:
    found = dict(inherited)
    for node in snippet.parse().body:
        if not isinstance(node, ast.FunctionDef):
            raise snippet.error(node, "'defs' holds only def statements, and needs no import")
        if node.name in found or node.name in BUILTINS or node.name == "new":
            where = found.get(node.name)
            place = f"at {where[1].location_of(where[0])}" if where else "in the rule language"
            cause = f"there is already a function named '{node.name}', {place}"
            raise snippet.error(node, f"{cause}; call that, or choose another name")
        names = dict.fromkeys(arg.arg for arg in node.args.args)
        if ast.unparse(node.args) != ", ".join(names) or node.decorator_list:
            raise snippet.error(node, "a def takes distinct plain names, with no types or defaults")
        if not node.name.isascii():
            raise snippet.error(node, f"the name '{node.name}' must be ASCII; spell it out")
        if ast.get_docstring(node) is not None:
            del node.body[0]
        if not always_returns(node.body):
            raise snippet.error(node, f"'{node.name}' must end with a return")
        found[node.name] = node, snippet
    return found


class DefCalls:
    """The defs that one op uses, each lowered for the kinds of its arguments."""

    def __init__(self, definitions: Definitions, lowered: Lowered) -> None:
        self.definitions = definitions
        self.functions: list[ir.Function] = []
        self._active: list[str] = []
        self.budget = Budget()
        self._lowered = lowered

    def names(self) -> list[str]:
        return list(self.definitions)

    def call(self, builder: Builder, name: str, args: list[Value], labels: list[str]) -> ir.Expr:
        node, snippet = self.definitions[name]
        names = [arg.arg for arg in node.args.args]
        if len(args) != len(names):
            raise wrong_count(name, names)
        if name in self._active:
            raise Mistake(f"'{name}' calls itself, and rules have no recursion")
        if len(self._active) == MAX_CALLS:
            raise Mistake(f"calls to defs may be nested at most {MAX_CALLS} deep (a limit)")
        body = _DefBody(Builder(self.budget), self)
        passed: dict[ir.Var, ir.Expr] = {}

        def parameter(hint: str, value: Value) -> Value:
            if isinstance(value, Maybe):
                given = body.builder.variable(f"{hint}_given", Kind.BOOL)
                passed[given] = value.present
                return Maybe(given, parameter(hint, value.value))
            expr = values.as_expr(builder, value)
            variable = body.builder.variable(hint, expr.kind)
            passed[variable] = expr
            return values.wrap(variable, value.per_dim if isinstance(value, Stored) else True)

        bound = {hint: parameter(hint, value) for hint, value in zip(names, args, strict=True)}
        form = (name, *labels, *passed, *(getattr(v, "per_dim", None) for v in bound.values()))
        known, cost = self._lowered.get(form, ((), 0))
        if known and self._adopted(known):
            self.budget.spend(cost)  # a call takes as long, however little code it adds
            return ir.CallDef(known[-1].name, tuple(passed.values()), known[-1].result)
        before = self.budget.spent
        self._active.append(name)
        try:
            body.run(node.body, Scope(snippet, bound, dict(zip(names, labels, strict=True))))
        except SourceError as error:
            is_limit = "(a limit)" in error.cause  # which no one line is to blame for
            raise Mistake(error.cause if is_limit else f"in {name}(), at {error}") from None
        finally:
            self._active.pop()
        assert body.result is not None
        (statements,) = without_unused([tuple(body.builder.statements)])
        function = self._registered(ir.Function(name, tuple(passed), body.result, statements))
        self._lowered[form] = (*self.used_by(function.body), function), self.budget.spent - before
        return ir.CallDef(function.name, tuple(passed.values()), function.result)

    def used_by(self, block: ir.Block) -> tuple[ir.Function, ...]:
        """Each before its callers."""
        used: list[ir.Function] = []
        called = ir.defs_called_in(block)
        for function in reversed(self.functions):
            if function.name in called:
                used.insert(0, function)
                called |= ir.defs_called_in(function.body)
        return tuple(used)

    def primitives_in(self, block: ir.Block) -> set[str]:
        """With those of the defs that it calls."""
        return ir.primitives_in(block, *(function.body for function in self.used_by(block)))

    def _adopted(self, functions: tuple[ir.Function, ...]) -> bool:
        """Takes defs that another op lowered, unless this op has other uses for their names."""
        own = {function.name: function for function in self.functions}
        if any(own.get(function.name, function) != function for function in functions):
            return False
        self.functions += [function for function in functions if function.name not in own]
        return True

    def _registered(self, function: ir.Function) -> ir.Function:
        for known in self.functions:
            if replace(known, name=function.name) == function:
                return known
        name, taken = f"rule_{function.name}", {known.name for known in self.functions}
        while name in taken:
            name += "_"
        self.functions.append(replace(function, name=name))
        return self.functions[-1]


class _DefBody(Statements):
    result: Kind | None = None

    def returned(self, node: ast.Return, scope: Scope) -> None:
        if node.value is None:
            raise Mistake("a def must return a value")
        value = self.lower(node.value, scope, "result")
        is_owned = isinstance(value, Stored) and getattr(value.expr, "owned", False)
        if isinstance(value, lists.Seq) and not is_owned:
            value = Stored(lists.stored(self.builder, lists.Joined((value,)), "result"))
        result = values.as_expr(self.builder, value)
        self.result = self.result or result.kind
        self.builder.emit(ir.Return(values.convert(self.builder, result, self.result)))
