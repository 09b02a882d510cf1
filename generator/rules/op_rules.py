"""Lowers an op's argument types and `rules`, and finds its results."""

from __future__ import annotations

import ast
from collections.abc import Collection
from dataclasses import dataclass, replace

from opforge.core.errors import Mistake, SourceError
from opforge.core.schema import Kind, Param

from ..registry.signature import read_type
from ..registry.source import Snippet, moved_to
from . import ir, values
from .builder import Builder
from .data_asserts import with_data_asserts_last
from .defs import DefCalls
from .expressions import located
from .late_rules import LateRule, needed_for_planning
from .lists import Maybe, Stored, Value, unwrapped
from .primitives import PRIMITIVES, apply
from .scope import Scope
from .statements import Statements
from .type_checks import rules_for


@dataclass(frozen=True)
class Result:
    name: str
    value: ir.Expr
    always_empty: bool = False
    is_row_major: bool = True


class OpRules(Statements):
    """After `lower_all`, the builder holds the rules that planning needs, and `scope` what
    they define. The rest are in `data_rules`, to run just before the kernel."""

    defs: DefCalls

    def __init__(self, defs: DefCalls, args: Snippet, params: dict[Param, ast.arg]) -> None:
        super().__init__(Builder(defs.budget), defs)
        self.params = {param.name: param for param in params}
        self.results: list[Result] = []
        self.returned_argument: str | None = None
        self.data_rules: ir.Block = ()
        self._dims: dict[str, str] = {}
        self._nested = False
        self.scope = Scope(args, {p.name: self._argument(i, p) for i, p in enumerate(params)})
        # Tensors come first: the other types may speak of their dims.
        for param in sorted(params, key=lambda p: p.kind not in (Kind.TENSOR, Kind.TENSORS)):
            node = params[param]
            self.scope = self._check_type(param, node.annotation or node, self.scope)
            if param.length is not None or param.axis_of is not None:
                plain = values.as_expr(self.builder, unwrapped(self.scope.values[param.name]))
                self.builder.emit(ir.Do(apply("normalised", ir.text(param.name), plain)))
        named = {name: self.scope.values[name] for name in self._dims}
        named = {name: v.expr if isinstance(v, Stored) else v for name, v in named.items()}
        # The sizes that the types name, whatever the rules do with those names.
        self.dim_values = {name: size for name, size in named.items() if isinstance(size, ir.Var)}

    def lower_all(self, rules: Snippet, wanted: Collection[str] = ()) -> None:
        """`wanted` has the names that the body may use."""
        self.scope = scope = self.scope.within(rules)
        late: list[LateRule] = []  # from the first rule that reads data, unless a result follows
        body = with_data_asserts_last(rules.parse().body)
        for node in body:
            start, results = len(self.builder.statements), len(self.results)
            if isinstance(node, ast.Return) and node is not body[-1]:
                raise rules.error(node, "the rules after this return would never run")
            before, scope = scope, self.run([node], scope)
            block = tuple(self.builder.statements[start:])
            if len(self.results) > results or not (late or self.reads_data(block)):
                late, self.scope = [], scope  # a shape may depend on data
            else:
                late.append(LateRule.of(node, block, self.reads_data(block), before, scope))
        waiting = sum(len(rule.block) for rule in late)
        del self.builder.statements[len(self.builder.statements) - waiting :]
        planned = needed_for_planning(late, wanted)
        for rule in late:
            if rule in planned:
                self.builder.statements += rule.block
                self.scope = replace(self.scope, values={**self.scope.values, **rule.defined})
            else:
                self.data_rules += rule.block
        if bool(self.results) == bool(self.returned_argument):
            cause = "the rules must make results, as in 'out = new(x.shape, x.dtype)', or return a "
            cause += "Mut argument"
            raise SourceError(rules.locate(), cause + (", not both" if self.results else ""))

    def named(self, node: ast.expr, scope: Scope, hint: str) -> Value:
        """A value that the body's family adds to the rules."""
        return values.named(self.builder, hint, self.lower(node, scope, hint))

    def names_any(self, dtypes: Collection[str]) -> bool:
        """Whether a parameter's type or a rule so far has one of these dtypes."""
        read = ir.read_by(tuple(self.builder.statements))
        named = {expr.value for expr in read if isinstance(expr, ir.Const)}
        named |= {dtype for param in self.params.values() for dtype in param.allowed_dtypes}
        return not named.isdisjoint(dtypes)

    def result_seen_through(self, value: Value) -> Result | None:
        """The result that the value is, or that it views whole and in order."""
        made = {s.target: s.value for s in self.builder.statements if isinstance(s, ir.Let)}
        results = {result.value: result for result in self.results}
        while isinstance(value, ir.Var) and value not in results:
            view = made.get(value)
            is_whole = isinstance(view, ir.Apply) and view.name in ("reshape", "parts")
            value = view.args[0] if isinstance(view, ir.Apply) and is_whole else None
        return results[value] if isinstance(value, ir.Var) else None

    def _argument(self, position: int, param: Param) -> Value:
        variable = self.builder.declare(
            param.name, ir.Argument(position, param.name, param.kind, param.optional)
        )
        value = values.wrap(variable, param.per_dim)
        if not param.optional:
            return value
        given = self.builder.declare(f"{param.name}_given", ir.Given(position, param.name))
        return Maybe(given, value)

    def _check_type(self, param: Param, place: ast.expr | ast.arg, scope: Scope) -> Scope:
        with located(scope, place):
            for name in param.pattern or ():
                if str(name).lstrip("*") in self.params:
                    raise Mistake(f"the dim '{name}' has the name of an argument; rename one")
            module = ast.parse("\n".join(rules_for(param, self._dims)))
        moved_to(module, place.lineno, place.col_offset)
        return self.run(module.body, scope)

    def reads_data(self, block: ir.Block) -> bool:
        return any(PRIMITIVES[name].reads_data for name in self.defs.primitives_in(block))

    def statement(self, node: ast.stmt, scope: Scope) -> Scope:
        match node:
            case ast.AnnAssign(ast.Name(name), annotation, None):
                scope.lookup(name)
                return self._check_type(
                    read_type(scope.snippet, name, annotation), annotation, scope
                )
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("new"), args, [])):
                tensor = self.builder.declare(name, self._new(args, scope))
                self._add_result(
                    Result(name, tensor, ast.unparse(args[0]) == "[0]", len(args) == 2)
                )
                return scope.bind(name, tensor)
            case ast.Assign([ast.Name(name)], ast.ListComp(ast.Call(ast.Name("new"), args), loops)):
                first = self.builder.declare("first", apply("output_count"))
                self.loops(loops, scope, lambda at: self.builder.emit(ir.Do(self._new(args, at))))
                tensors = self.builder.declare(name, apply("outputs_from", first))
                self._add_result(Result(name, tensors))
                return scope.bind(name, Stored(tensors, per_dim=False))
            case ast.Assign([ast.Name(name)]) if any(name == r.name for r in self.results):
                raise Mistake(f"'{name}' is a result; its values come from the family, such as map")
            case ast.If():
                nested, self._nested = self._nested, True
                scope = super().statement(node, scope)
                self._nested = nested
                return scope
        return super().statement(node, scope)

    def _new(self, args: list[ast.expr], scope: Scope) -> ir.Expr:
        if len(args) not in (2, 3):
            raise Mistake("new takes a shape and a dtype, as in new(x.shape, x.dtype)")
        kinds = (Kind.INTS, Kind.DTYPE, Kind.INTS)
        lowered = [self.typed(arg, scope, kind) for arg, kind in zip(args, kinds, strict=False)]
        return apply("new", *(*lowered, ir.Const(None, Kind.INTS))[:3])

    def _add_result(self, result: Result) -> None:
        if self._nested:
            raise Mistake("new() cannot stand inside an if; use new(a if c else b, ...)")
        if result.name in self.params:
            raise Mistake(f"the result '{result.name}' has the name of an argument; rename one")
        if any(known.name == result.name for known in self.results):
            raise Mistake(f"there are two results named '{result.name}'; rename one")
        self.results.append(result)
        if len(self.results) > 1 and any(r.value.kind is Kind.TENSORS for r in self.results):
            raise Mistake("a list of results must be the op's only result")

    def returned(self, node: ast.Return, scope: Scope) -> None:
        name = node.value.id if isinstance(node.value, ast.Name) else ""
        if name not in self.params or not self.params[name].mutable:
            raise Mistake("only a Mut argument is returned; each new() is a result already")
        if self.returned_argument not in (None, name):
            raise Mistake(f"another rule returns '{self.returned_argument}'")
        self.returned_argument = name
        if self._nested:
            self.builder.emit(ir.Return())
