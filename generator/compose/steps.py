"""Lowers the statements of `compose`: the rule language, in which ops can be called too."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Mapping

from opforge.core import dtypes
from opforge.core.errors import Mistake
from opforge.core.schema import MAX_LISTED, NO_BODY, Kind, Param

from ..model import AnalysedOp
from ..registry.source import op_name
from ..rules import ir, values
from ..rules.expressions import located
from ..rules.functions import BUILTINS, call_builtin
from ..rules.lists import Literal, Maybe, Seq, Stored, Stream, Value, is_a, unwrapped
from ..rules.op_rules import OpRules
from ..rules.primitives import apply
from ..rules.scope import Scope
from ..rules.statements import Statements
from . import arguments
from .arguments import Misfit, holds_tensors, tensor_list
from .callees import Callees, is_whole_name

_NOTHING = ir.Const(None, Kind.TENSORS)
_AS_IN_PROGRAMS: dict[str, Value] = {
    "nan": ir.Const(math.nan, Kind.FLOAT),
    **{name: ir.Const(name, Kind.DTYPE) for name in dtypes.CONVERTIBLE},
}
_NAMES_FLOAT8 = re.compile("|".join(f"{n}|{dtypes.SHORT_NAME_OF[n]}" for n in dtypes.FLOAT8))


class StepReader(Statements):
    def __init__(self, rules: OpRules, callees: Callees) -> None:
        super().__init__(rules.builder, rules.defs)
        self._callees = callees
        lets = (each for each in rules.builder.statements if isinstance(each, ir.Let))
        self.arguments = {s.value.name: s.target for s in lets if isinstance(s.value, ir.Argument)}
        # The variables that hold whole tensors. Names are used again, so they go by identity.
        self._whole = {id(variable): variable for variable in self.arguments.values()}
        self._read_only = {id(v) for n, v in self.arguments.items() if not rules.params[n].mutable}
        self.called: list[AnalysedOp] = []  # in order, with repeats
        self.operands: list[tuple[ast.expr, ir.Expr]] = []  # each with its step
        self.first_writes: dict[str, int] = {}  # for a Mut argument, a position in `called`
        # The results that a call may write straight into, if it is not before this position.
        self.destinations: Mapping[ast.expr, Value] = {}
        self.safe_from = 0
        self._meets_float8 = rules.names_any(dtypes.FLOAT8)

    def copy_of(self, value: Value, hint: str = "copy") -> Value:
        """Of a tensor or a list of them, in memory that a step may write."""
        if isinstance(value, Maybe):
            return Maybe(value.present, self.copy_of(value.value, hint))
        if isinstance(value, Seq):
            return self._each_of(value, "step_copy")
        if not is_a(value, Kind.TENSOR):
            return value
        copy = self.builder.declare(hint, apply("step_copy", value))
        self._whole[id(copy)] = copy
        return copy

    def _each_of(self, items: Seq, primitive: str) -> Stored:
        def changed(item: Value) -> Value:
            if not is_a(tensor := unwrapped(item), Kind.TENSOR):
                return item
            return self.builder.declare("item", apply(primitive, tensor))

        stream = Stream(lambda visit: items.each(self.builder, lambda item: visit(changed(item))))
        return Stored(tensor_list(self.builder, stream, has_holes=True), per_dim=False)

    def statement(self, node: ast.stmt, scope: Scope) -> Scope:
        match node:
            case ast.Expr(ast.Call() | ast.IfExp() as call):
                before = len(self.called)
                self.lower(call, scope)
                params = (param for op in self.called[before:] for param in op.schema.params)
                if not any(param.mutable for param in params):
                    raise Mistake("this step's result is not used; write 'name = op(...)'")
                return scope
            case ast.Assign([_]) | ast.If():
                return super().statement(node, scope)
            case ast.Assert():
                raise Mistake("an assert belongs under 'rules'")
            case ast.Return():
                raise Mistake("there is no return; assign each result, as in 'out = op(...)'")
        raise Mistake("a step is 'name = op(...)' or a call; for a list, use a comprehension")

    def unpack(self, target: ast.expr, value: Value, scope: Scope) -> Scope:
        if isinstance(target, ast.Tuple) and isinstance(value, Stored):
            count, listed = len(target.elts), value
            label = ir.text(ast.unparse(target))
            self.expect(label, ir.integer(count), listed.length(self.builder))
            value = Literal(tuple(listed.get(self.builder, ir.integer(i)) for i in range(count)))
        return super().unpack(target, value, scope)

    def expect(self, label: ir.Expr, wanted: ir.Expr, count: ir.Expr) -> None:
        self.builder.emit(ir.Do(apply("step_expect", label, wanted, count)))

    def _lower(self, node: ast.expr, scope: Scope, hint: str | None) -> Value:
        match node:
            case ast.Name(name) | ast.Attribute(ast.Name("torch"), name) if (
                name in _AS_IN_PROGRAMS and name not in scope.values
            ):
                return _AS_IN_PROGRAMS[name]
            case ast.Call():
                return self._any_call(node, scope, hint)
            case ast.IfExp():
                return self._choice(node, scope, hint or "chosen")
            case ast.Subscript(ast.Call() as call, ast.Constant(int(at))):
                made = self.listed(call, scope)
                if isinstance(made, Literal) and at >= len(made.items):
                    raise Mistake(f"it has only {len(made.items)} results")
                if isinstance(made, Literal):
                    return made.items[at]
                named = ast.Subscript(ast.Name("_"), node.slice)
                return super()._lower(named, scope.bind("_", made), hint)
            case ast.ListComp() | ast.GeneratorExp():
                # Other lists are computed wherever they are used, but a step must run once.
                items = values.as_list(super()._lower(node, scope, hint))
                if not holds_tensors(self.builder, items):
                    return items
                return Stored(tensor_list(self.builder, items, has_holes=True), per_dim=False)
        try:
            return super()._lower(node, scope, hint)
        except Mistake as mistake:
            is_operator = isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare)
            if is_operator and "a tensor" in str(mistake) and "None" not in str(mistake):
                raise Mistake(
                    "tensors have no operators here; call an op, such as add(a, b)"
                ) from None
            raise

    def _choice(self, node: ast.IfExp, scope: Scope, hint: str) -> Value:
        builder = self.builder
        with located(scope, node.test):
            test = self.lower(node.test, scope)
            if is_a(test, Kind.TENSOR):
                raise Mistake(
                    "a condition holds for a whole call; for elements, call where(c, a, b)"
                )
            condition = values.convert(builder, test, Kind.BOOL)
        # A list of tensors that an arm makes would not outlive its block in C, so it is copied.
        grown = builder.declare("tensors", apply("step_list"))
        lengths: list[int | None] = []

        def arm(value: ast.expr, holds: bool) -> Value:
            made = self.lower(value, scope.knowing(node.test, holds), hint)
            if not (isinstance(made, Seq) and holds_tensors(builder, made)):
                return made
            if isinstance(made, Stored) and id(made.expr) in self._whole:
                return made
            lengths.append(len(made.items) if isinstance(made, Literal) else None)
            arguments.append_all(builder, grown, made, has_holes=True)
            return Stored(grown, per_dim=False)

        chosen = values.choose(
            builder, condition, lambda: arm(node.body, True), lambda: arm(node.orelse, False), hint
        )
        match lengths, chosen:
            case [int(count), other], Stored() as listed if count == other:
                return Literal(tuple(listed.get(builder, ir.integer(i)) for i in range(count)))
        return chosen

    def _any_call(self, node: ast.Call, scope: Scope, hint: str | None) -> Value:
        name = op_name(node.func, self._callees.signatures.namespaces)
        functions = [*BUILTINS, *self.defs.names()]
        is_method = isinstance(node.func, ast.Attribute) and not self._callees.has(name or "")
        if name is None or (is_method and name.partition(".")[0] in scope.values):
            raise Mistake("a call is an op's name and its arguments, as in relu(x)")
        if not self._callees.has(name):
            if name not in functions and name != "new":
                raise self._callees.unknown(name, functions)
            return super()._lower(node, scope, hint)
        if None in (names := [each.arg for each in node.keywords]) or len({*names}) < len(names):
            raise Mistake("each argument is given once, and there is no **")
        args = [self.lower(arg, scope) for arg in node.args]
        kwargs = {str(each.arg): self.lower(each.value, scope) for each in node.keywords}
        if name in functions and args and not kwargs and not holds_tensors(self.builder, args[0]):
            labels = [scope.label(arg) for arg in node.args]  # as in max(N, 1)
            if name in BUILTINS:
                return call_builtin(name, self.builder, args, labels, hint)
            result = self.defs.call(self.builder, name, args, labels)
            return values.wrap(self.builder.declare(hint or name, result))
        known, given = self._fitting(name, node, args, kwargs, scope)
        callee = self._callees.analysed(known)
        if callee.schema.trimmed:
            raise Mistake(f"{name} decides its result's length as it runs, so it cannot be a step")
        return self._step(node, callee, given, hint)

    def _fitting(
        self, name: str, node: ast.Call, args: list[Value], kwargs: dict[str, Value], scope: Scope
    ) -> tuple[str, dict[Param, Value]]:
        """The overload that the arguments fit. A plain number prefers a Scalar to a tensor."""
        fitting: dict[int, list[tuple[str, dict[Param, Value]]]] = {}
        misfits: dict[str, Misfit] = {}
        for known in self._callees.overloads(name):
            try:
                given = arguments.matched(self._callees.signatures.params(known), args, kwargs)
                with self.builder.block():
                    for param, value in given.items():
                        arguments.passed(self.builder, param, value)
            except Misfit as misfit:
                misfits[known] = misfit
                continue
            if is_whole_name(name, known):
                return known, given
            numbers = sum(arguments.is_number_for_tensor(*pair) for pair in given.items())
            fitting.setdefault(numbers, []).append((known, given))
        if len(misfits) == 1 and not fitting:
            ((known, only),) = misfits.items()
            names = (param.name for param in self._callees.signatures.params(known))
            places = dict(zip(names, node.args, strict=False))
            places |= {str(each.arg): each.value for each in node.keywords}
            raise scope.snippet.error(places.get(only.param, node), f"{name}: {only}")
        if not fitting:
            reasons = "".join(f"\n  {k.partition('::')[2]}: {why}" for k, why in misfits.items())
            raise Mistake(f"{name}: the arguments fit none of its overloads:{reasons}")
        best, *others = fitting[min(fitting)]
        if others:
            choices = " or ".join(known.partition("::")[2] for known, _ in (best, *others))
            raise Mistake(f"'{name}' could mean {choices}; name one of them")
        return best

    def _step(
        self, node: ast.Call, op: AnalysedOp, given: dict[Param, Value], hint: str | None
    ) -> Value:
        builder, schema = self.builder, op.schema
        if schema.family == NO_BODY:
            raise Mistake(f"{schema.short_name} has no body, so it cannot be a step")
        written = self._written(op, given)
        passed = []
        self._meets_float8 |= bool(_NAMES_FLOAT8.search(ast.unparse(node)))
        for param, value in given.items():
            if self._meets_float8:
                arguments.refuse_float8(builder, schema.short_name, param, value)
            if param.kind in (Kind.TENSOR, Kind.TENSORS) and not param.mutable:
                value = self._readable(value, written)
            passed.append(arguments.passed(builder, param, value))
        self.operands += [(node, each) for each in passed]
        names = [*dict.fromkeys(each.schema.name for each in (*self.called, op))]
        count = MAX_LISTED if schema.returns_list else len(schema.results)
        into = self.destinations.get(node) if len(self.called) >= self.safe_from else None
        step = apply(
            "step",
            ir.text(schema.name),
            ir.integer(names.index(schema.name)),
            apply("step_arguments", *passed or [apply("pass_none")]),
            ir.integer(count),
            tensor_list(builder, into, has_holes=True) if isinstance(into, Seq) else _NOTHING,
        )
        self.called.append(op)
        self._meets_float8 |= bool(_NAMES_FLOAT8.search(schema.entry))
        if returned := schema.returned_argument:
            builder.emit(ir.Do(step))
            return next(value for param, value in given.items() if param.name == returned)
        if schema.returns_list:
            return Stored(builder.declare(hint or "results", step), per_dim=False)
        made = step if count == 1 else builder.declare("results", step)
        hints = schema.results if count > 1 else [hint or schema.short_name.partition(".")[0]]
        results = [
            builder.declare(name.strip("_") or "value", apply("tensor_at", made, ir.integer(i)))
            for i, name in enumerate(hints)
        ]
        self._whole |= {id(result): result for result in results}
        return results[0] if count == 1 else Literal(tuple(results))

    def _written(self, op: AnalysedOp, given: dict[Param, Value]) -> list[Value]:
        written: list[Value] = []
        for param, value in given.items():
            whole = unwrapped(value) if param.mutable else None
            for item in whole.items if isinstance(whole, Literal) else filter(None, [whole]):
                variable = item.expr if isinstance(item, Stored) else item
                if id(variable) not in self._whole or id(variable) in self._read_only:
                    raise Mistake(
                        f"{op.schema.short_name} writes its '{param.name}', which must be a whole "
                        "Mut argument, or the result of an earlier step"
                    )
                if variable in written:
                    raise Mistake(f"{op.schema.short_name}: one tensor is written twice")
                written.append(variable)
                for name in (name for name, each in self.arguments.items() if each is variable):
                    self.first_writes.setdefault(name, len(self.called))
        return written

    def _readable(self, value: Value, written: list[Value]) -> Value:
        """An op takes only tensors that have memory, and none that overlaps what it writes."""
        if isinstance(value, Maybe):
            return Maybe(value.present, self._readable(value.value, written))
        if isinstance(value, Literal):
            return Literal(tuple(self._readable(item, written) for item in value.items))
        variable = value.expr if isinstance(value, Stored) else value
        if id(variable) in self._whole and variable not in written:
            return value
        if written:
            return self.copy_of(value)
        if isinstance(value, Seq):
            return self._each_of(value, "step_stored")
        if is_a(value, Kind.TENSOR):
            return self.builder.declare("operand", apply("step_stored", value))
        return value
