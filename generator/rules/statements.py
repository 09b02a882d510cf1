"""Lowers the statements of the rule language."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable

from opforge.core.errors import Mistake, SourceError
from opforge.core.schema import Kind

from ..registry.source import Snippet, moved_to, names_in
from . import ir, lists, values
from .expressions import Expressions, located
from .lists import Data, Taken, Value
from .primitives import apply, minus, negate, plus
from .scope import Scope

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


class Statements(Expressions):
    """Subclasses say what `return` means."""

    def returned(self, node: ast.Return, scope: Scope) -> None:
        raise NotImplementedError

    def run(self, body: list[ast.stmt], scope: Scope) -> Scope:
        for node in body:
            with located(scope, node):
                scope = self.statement(node, scope)
        return scope

    def statement(self, node: ast.stmt, scope: Scope) -> Scope:
        match node:
            case ast.Assign([target], value):
                hint = target.id if isinstance(target, ast.Name) else None
                lowered = self.lower(value, scope, hint)
                if isinstance(lowered, lists.Seq):
                    # A list that is never used must still be correct.
                    lowered.example(self.builder)
                return self.unpack(target, lowered, scope)
            case ast.Assert(ast.Tuple()):
                raise Mistake('assert takes no brackets: assert condition, "message"')
            case ast.Assert(test, message):
                self.require(test, scope, lambda inner: self.refuse(node, message, inner))
                return scope.knowing(test, True)
            case ast.If(test, then, otherwise):
                return self.branch(test, then, otherwise, scope)
            case ast.Return():
                self.returned(node, scope)
                return scope
            case ast.Expr(ast.Call(ast.Name(name)) as call) if name in self.defs.names():
                self.lower(call, scope)  # for its asserts
                return scope
            case ast.For() | ast.While():
                raise Mistake("rules have no loops; use a comprehension, or all(...)")
            case ast.AugAssign(ast.Name(name)):
                raise Mistake(f"write '{name} = {name} + ...'")
            case ast.Expr(ast.Call(ast.Name("new"))):
                raise Mistake("give the result a name: 'out = new(...)'")
            case ast.Expr(ast.Compare()) | ast.Raise():
                raise Mistake('a check is written: assert condition, "message"')
        raise Mistake("a rule is an assignment, an assert, a call to a def, an if or a return")

    def branch(
        self, test: ast.expr, then: list[ast.stmt], otherwise: list[ast.stmt], scope: Scope
    ) -> Scope:
        condition = self.typed(test, scope, Kind.BOOL)
        blocks = []
        for body, holds in ((then, True), (otherwise, False)):
            for node in body:
                for target in node.targets if isinstance(node, ast.Assign) else []:
                    if names_in(target) & scope.values.keys():
                        cause = "an if cannot change a name from outside it; use 'a if c else b'"
                        raise scope.snippet.error(target, cause)
            with self.builder.block() as block:
                self.run(body, scope.knowing(test, holds))
            blocks.append(tuple(block))
        self.builder.emit(ir.If(condition, *blocks))
        return scope.knowing(test, False) if always_returns(then) else scope

    def require(self, test: ast.expr, scope: Scope, refuse: Callable[[Scope], None]) -> None:
        """Refuses inside the loops of `all(...)`, so that the message can name the culprit."""
        match test:
            case ast.Call(ast.Name("all"), [ast.GeneratorExp(each, clauses)], []):
                *outer, last = clauses
                self.loops(
                    outer, scope, lambda inner: self._require_each(each, last, inner, refuse)
                )
            case ast.BoolOp(ast.Or(), [*excuses, ast.Call(ast.Name("all")) as last]):
                excuse = excuses[0] if len(excuses) == 1 else ast.BoolOp(ast.Or(), excuses)
                with self.builder.when(negate(self.typed(excuse, scope, Kind.BOOL))):
                    self.require(last, scope.knowing(excuse, False), refuse)
            case _:
                with self.builder.when(negate(self.typed(test, scope, Kind.BOOL))):
                    refuse(scope.knowing(test, False))

    def _require_each(
        self,
        test: ast.expr,
        clause: ast.comprehension,
        scope: Scope,
        refuse: Callable[[Scope], None],
    ) -> None:
        source = self.listed(clause.iter, scope)
        bounds = self._bounds(test, clause, scope) if isinstance(source, Data | Taken) else None
        if bounds is None or not isinstance(source, Data | Taken):
            self.loops([clause], scope, lambda inner: self.require(test, inner, refuse), source)
            return
        culprit = self.builder.declare("culprit", source.first_outside(*bounds))
        with self.builder.when(apply(">=", culprit, ir.integer(0))):
            refuse(self.unpack(clause.target, source.at(self.builder, culprit, True), scope))

    def _bounds(
        self, test: ast.expr, clause: ast.comprehension, scope: Scope
    ) -> tuple[ir.Expr, ir.Expr] | None:
        """The lowest and highest value that `low <= v < high` allows: one scan checks those."""
        match test, clause:
            case (
                ast.Compare(low, [ast.Lt() | ast.LtE(), ast.Lt() | ast.LtE()] as signs, [v, high]),
                ast.comprehension(ast.Name(name), _, []),
            ) if ast.unparse(v) == name and name not in names_in(low) | names_in(high):
                first, last = self.typed(low, scope, Kind.INT), self.typed(high, scope, Kind.INT)
                above, below = (ir.integer(int(isinstance(sign, ast.Lt))) for sign in signs)
                return plus(first, above), minus(last, below)
        return None

    def refuse(self, rule: ast.Assert, message: ast.expr | None, scope: Scope) -> None:
        if message is None:
            self.builder.emit(ir.Refuse((f"the rule '{ast.unparse(rule.test)}' does not hold",)))
            return
        template, done = _message_text(message), 0
        if template is None:
            raise scope.snippet.error(message, 'a message is a plain string: "n is {n}"')
        if not template.replace("\n", "").replace("\t", "").isprintable():
            raise scope.snippet.error(message, "a message cannot hold control characters")
        parts: list[str | ir.Expr] = []
        for field in _FIELD.finditer(template):
            parts.append(template[done : field.start()])
            done = field.end()
            if field[1] is None:
                parts.append(field[0][0])
                continue
            column = message.col_offset + 1 + field.start(1)
            place = scope.snippet.locate(message.lineno, column)
            try:
                node = Snippet(field[1].removesuffix("=").strip(), "", place).expression()
            except SourceError as error:
                has_format = re.search(r"(:[^\]]*|![rsa])$", field[1][-20:])
                cause = "a value takes no format; leave it out" if has_format else error.cause
                raise SourceError(place, f"in {field[0]}: {cause}") from None
            moved_to(node, message.lineno, column)
            if field[1].endswith("="):
                parts.append(f"{scope.label(node)} ")
            with located(scope, node):
                parts.append(self._shown(self.lower(node, scope)))
        self.builder.emit(ir.Refuse((*parts, template[done:])))

    def _shown(self, value: Value) -> ir.Expr:
        shown = values.as_expr(self.builder, value)
        if shown.kind in (Kind.TENSORS, Kind.FLOATS):
            raise Mistake(f"a message cannot show {values.noun(shown)}")
        return shown


def _message_text(message: ast.expr) -> str | None:
    """An f-string means the same as the string without its f."""
    match message:
        case ast.Constant(str(text)):
            return text
        case ast.FormattedValue(value, format_spec=None):
            return f"{{{ast.unparse(value)}}}"
        case ast.JoinedStr(parts):
            texts = []
            for part in parts:
                if (piece := _message_text(part)) is None:
                    return None
                is_plain = isinstance(part, ast.Constant)
                texts.append(piece.replace("{", "{{").replace("}", "}}") if is_plain else piece)
            return "".join(texts)
    return None


def always_returns(body: list[ast.stmt]) -> bool:
    match body:
        case [*_, ast.Return()]:
            return True
        case [*_, ast.If(_, then, otherwise)]:
            return always_returns(then) and always_returns(otherwise)
    return False
