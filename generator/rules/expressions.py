"""Lowers the expressions of the rule language."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Protocol

from opforge.core.errors import Mistake
from opforge.core.expr import FUNCTIONS
from opforge.core.schema import Kind

from ..registry import advice
from . import ir, lists, operators, values
from .builder import Builder
from .functions import BUILTINS, call_builtin
from .lists import Computed, Data, Indexed, Joined, Literal, Seq, Stream, Value
from .primitives import apply, both, either, negate
from .scope import Scope

_ATTRIBUTES = ("shape", "rank", "numel", "dtype", "data")


class Defs(Protocol):
    def names(self) -> list[str]: ...

    def call(
        self, builder: Builder, name: str, args: list[Value], labels: list[str]
    ) -> ir.Expr: ...


@contextmanager
def located(scope: Scope, node: ast.AST) -> Iterator[None]:
    try:
        yield
    except Mistake as mistake:
        raise scope.snippet.error(node, str(mistake)) from None


class Expressions:
    def __init__(self, builder: Builder, defs: Defs) -> None:
        self.builder = builder
        self.defs = defs

    def lower(self, node: ast.expr, scope: Scope, hint: str | None = None) -> Value:
        """`hint` names the variable, should the value need one."""
        with located(scope, node):
            return self._lower(node, scope, hint)

    def typed(self, node: ast.expr, scope: Scope, kind: Kind) -> ir.Expr:
        with located(scope, node):
            return values.convert(self.builder, self.lower(node, scope), kind)

    def listed(self, node: ast.expr, scope: Scope) -> Seq:
        with located(scope, node):
            return values.as_list(self.lower(node, scope))

    def _lower(self, node: ast.expr, scope: Scope, hint: str | None) -> Value:
        builder = self.builder
        builder.budget.spend()
        match node:
            case ast.Constant(None):
                return None
            case ast.Constant(bool(value)):
                return ir.Const(value, Kind.BOOL)
            case ast.Constant(int(value)):
                return operators.whole_number(value)
            case ast.Constant(float(value)):
                return ir.Const(value, Kind.FLOAT)
            case ast.Constant(str(value)) if value.isprintable():
                return ir.text(value)
            case ast.Name(name):
                return scope.lookup(name)
            case ast.Attribute(owner, attribute):
                return self._attribute(self.typed(owner, scope, Kind.TENSOR), attribute)
            case ast.UnaryOp(ast.Not(), inner):
                return negate(self.typed(inner, scope, Kind.BOOL))
            case ast.UnaryOp(ast.USub(), inner):
                return operators.minus_sign(builder, self.lower(inner, scope))
            case ast.BinOp(left, sign, right):
                sides = self.lower(left, scope), self.lower(right, scope)
                return operators.arithmetic(builder, sign, *sides)
            case ast.BoolOp(sign, parts):
                return self._logic(isinstance(sign, ast.And), parts, scope)
            case ast.Compare():
                return self._comparison(node, scope)
            case ast.IfExp(test, then, otherwise):
                return values.choose(
                    builder,
                    self.typed(test, scope, Kind.BOOL),
                    lambda: self.lower(then, scope.knowing(test, True)),
                    lambda: self.lower(otherwise, scope.knowing(test, False)),
                    hint or "chosen",
                )
            case ast.List(items) | ast.Tuple(items):
                return self._list(items, scope)
            case ast.ListComp(element, clauses) | ast.GeneratorExp(element, clauses):
                return self._comprehension(element, clauses, scope)
            case ast.Subscript(owner, ast.Slice() as part):
                return self._slice(self.listed(owner, scope), part, scope)
            case ast.Subscript(owner, index):
                seq = lists.indexed(builder, self.listed(owner, scope))
                return seq.get(builder, self.typed(index, scope, Kind.INT))
            case ast.Call(ast.Name(name), args, []):
                return self._call(name, args, scope, hint)
            case ast.Call(ast.Attribute() as method):
                self.lower(method, scope)
                raise Mistake(f"write {ast.unparse(method)} with no ()")
            case ast.Call(keywords=[_, *_]):
                raise Mistake("arguments are given by position; leave out their names")
        raise Mistake(f"'{ast.unparse(node)[:80]}' is not part of the rule language")

    def _attribute(self, tensor: ir.Expr, name: str) -> Value:
        if name not in _ATTRIBUTES:
            raise Mistake(f"a tensor has no '{name}'{advice.for_attribute(name, _ATTRIBUTES)}")
        if name == "data":
            return Data(tensor, ir.integer(0), apply("numel", tensor))
        return values.wrap(apply(name, tensor))

    def _logic(self, is_and: bool, parts: list[ast.expr], scope: Scope) -> ir.Expr:
        builder = self.builder
        result = self.typed(parts[0], scope, Kind.BOOL)
        for before, part in pairwise(parts):
            scope = scope.knowing(before, is_and)
            name = builder.reserve("holds", Kind.BOOL)
            with builder.block() as block:
                right = self.typed(part, scope, Kind.BOOL)
            if not block:
                builder.release(name)
                result = (both if is_and else either)(result, right)
                continue
            flag = builder.claim(name, Kind.BOOL)
            undecided = flag if is_and else negate(flag)
            builder.emit(ir.Let(flag, result), ir.If(undecided, (*block, ir.Assign(flag, right))))
            result = flag
        return result

    def _comparison(self, node: ast.Compare, scope: Scope) -> ir.Expr:
        result: ir.Expr = ir.TRUE
        left = self.lower(node.left, scope)
        for test, other in zip(node.ops, node.comparators, strict=True):
            right = self.lower(other, scope)
            result = both(result, operators.compare(self.builder, test, left, right))
            left = right
        return result

    def _list(self, items: list[ast.expr], scope: Scope) -> Seq:
        if not any(isinstance(item, ast.Starred) for item in items):
            return Literal(tuple(self.lower(item, scope) for item in items))
        return Joined(
            tuple(
                self.listed(item.value, scope)
                if isinstance(item, ast.Starred)
                else Literal((self.lower(item, scope),))
                for item in items
            )
        )

    def _slice(self, seq: Seq, part: ast.Slice, scope: Scope) -> Seq:
        if part.step is not None:
            raise Mistake(
                "a slice takes no step; use a comprehension, or slice(t, dim, start, count, step)"
            )
        builder = self.builder
        whole = lists.indexed(builder, seq)
        length = whole.length(builder)

        def bound(node: ast.expr) -> ir.Expr:
            return apply("bound", self.typed(node, scope, Kind.INT), length)

        start = builder.let("low", bound(part.lower)) if part.lower else ir.integer(0)
        stop = bound(part.upper) if part.upper else length
        if part.lower and part.upper:
            stop = apply("max", stop, start)
        return whole.between(builder, start, builder.let("high", stop) if part.upper else stop)

    def _comprehension(
        self, element: ast.expr, clauses: list[ast.comprehension], scope: Scope
    ) -> Seq:
        builder, first = self.builder, clauses[0]
        source = self.listed(first.iter, scope)
        if len(clauses) == 1 and not first.ifs and isinstance(source, Indexed):

            def at(index: ir.Expr, trusted: bool) -> Value:
                item = source.at(builder, index, trusted)
                return self.lower(element, self.unpack(first.target, item, scope))

            return Computed(source.length(builder), at, source.per_dim)

        def walk(visit: lists.Visit) -> None:
            self.loops(clauses, scope, lambda inner: visit(self.lower(element, inner)), source)

        return Stream(walk, source.per_dim and len(clauses) == 1)

    def loops(
        self,
        clauses: list[ast.comprehension],
        scope: Scope,
        body: Callable[[Scope], None],
        source: Seq | None = None,
    ) -> None:
        """Emits a comprehension's loops and filters around `body`."""
        if not clauses:
            body(scope)
            return
        clause = clauses[0]

        def filtered(tests: list[ast.expr], inner: Scope) -> None:
            if not tests:
                self.loops(clauses[1:], inner, body)
                return
            with self.builder.when(self.typed(tests[0], inner, Kind.BOOL)):
                filtered(tests[1:], inner.knowing(tests[0], True))

        (source or self.listed(clause.iter, scope)).each(
            self.builder, lambda item: filtered(clause.ifs, self.unpack(clause.target, item, scope))
        )

    def unpack(self, target: ast.expr, value: Value, scope: Scope) -> Scope:
        if isinstance(target, ast.Name):
            if target.id == "_":
                return scope
            return scope.bind(target.id, values.named(self.builder, target.id, value))
        if not isinstance(target, ast.Tuple):
            raise scope.snippet.error(target, "only names can be assigned")
        items = value.items if isinstance(value, Literal) else value
        if not isinstance(items, tuple) or len(items) != len(target.elts):
            cause = f"cannot unpack {values.noun(value)} into {len(target.elts)} names"
            raise scope.snippet.error(target, cause)
        for inner, item in zip(target.elts, items, strict=True):
            scope = self.unpack(inner, item, scope)
        return scope

    def _call(self, name: str, args: list[ast.expr], scope: Scope, hint: str | None) -> Value:
        if name == "new":
            raise Mistake("write 'name = new(...)', or 'name = [new(...) for ...]', as a rule")
        if name not in BUILTINS and name not in self.defs.names():
            if name in FUNCTIONS:
                raise Mistake(f"rules have no {name}(); work this out in the formula")
            known = [*BUILTINS, *self.defs.names(), "new"]
            raise Mistake(f"unknown function '{name}'{advice.for_rule_function(name, known)}")
        if name == "promote":
            return call_builtin(name, self.builder, [self._list(args, scope)], [], hint)
        lowered = [self.lower(arg, scope) for arg in args]
        labels = [scope.label(arg) for arg in args]
        if name in BUILTINS:
            return call_builtin(name, self.builder, lowered, labels, hint)
        result = self.defs.call(self.builder, name, lowered, labels)
        return values.wrap(self.builder.declare(hint or name, result))
