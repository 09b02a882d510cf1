"""Lowers the statements of the rule language, and the defs that they call."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from dataclasses import replace

from ..errors import Mistake, SourceError
from ..schema import Kind
from ..source import Snippet, moved_to, names_in
from . import ir, lists, values
from .budget import MAX_CALLS, Budget
from .builder import Builder
from .expressions import Expressions, located
from .functions import BUILTINS
from .lists import Data, Maybe, Stored, Taken, Value
from .primitives import apply, minus, negate, plus
from .scope import Scope
from .tidy import without_unused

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


def _called_by(block: ir.Block) -> set[str]:
    return {expr.name for expr in ir.read_by(block) if isinstance(expr, ir.CallDef)}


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
            raise Mistake(f"wrong number of arguments for {name}({', '.join(names)})")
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
        called = _called_by(block)
        for function in reversed(self.functions):
            if function.name in called:
                used.insert(0, function)
                called |= _called_by(function.body)
        return tuple(used)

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
