"""The gradient of a `compose` body: its steps again, and then each one's gradient in reverse."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence

from opforge.core import dtypes
from opforge.core.schema import Kind, Param, Schema

from ..compose.callees import Callees
from ..compose.steps import StepReader
from ..model import AnalysedOp
from ..rules.lists import Maybe, Value
from ..rules.op_rules import OpRules
from ..rules.scope import Scope
from .drafts import Gradient, NoFloats, NoGradient, part_of, renamed
from .forward import takes_floats, whole_tensors
from .steps import Guards, Steps

_SPLITS = ("aten::split_copy.Tensor", "aten::split_with_sizes_copy")
_WHOLE_DTYPES = {"bool", *(dtypes.SHORT_NAME_OF[name] for name in dtypes.INTEGERS)}


class _Resolver(StepReader):
    """Notes which op each call means, and which values may be None."""

    def __init__(self, rules: OpRules, callees: Callees) -> None:
        super().__init__(rules, callees)
        self.ops: dict[ast.AST, Schema] = {}
        self.optional: set[ast.AST] = set()

    def lower(self, node: ast.expr, scope: Scope, hint: str | None = None) -> Value:
        value = super().lower(node, scope, hint)
        self.optional |= {node} if isinstance(value, Maybe) else set()
        return value

    def _step(
        self, node: ast.Call, op: AnalysedOp, given: dict[Param, Value], hint: str | None
    ) -> Value:
        self.ops[node] = op.schema
        return super()._step(node, op, given, hint)


class ComposedGradient:
    def __init__(
        self, steps: Steps, callees: Callees, gradient_of: Callable[[str], Gradient]
    ) -> None:
        self._steps, self._forward, self._gradient_of = steps, steps.forward, gradient_of
        self._resolver = _Resolver(self._forward.rules, callees)
        self._values: dict[str, ast.expr] = {}  # what the body's names stand for by now
        self._way_back: list[Callable[[], None]] = []

    def add_steps(self) -> None:
        forward, snippet = self._forward, self._forward.entry.fields["compose"]
        body = snippet.parse().body
        self._resolver.run(body, forward.rules.scope.within(snippet))
        for schema in self._resolver.ops.values():
            if any(param.mutable for param in schema.params):
                raise NoGradient(f"its step {schema.short_name} writes in place")
        for node in body:
            if isinstance(node, ast.Assign):
                target = node.targets[0]
                self._bind(target, self._flat(node.value, (), target), node.value)
        for result, gradient in forward.incoming.items():
            self._steps.pull(self._values[result], gradient)
        for go_back in reversed(self._way_back):
            go_back()

    def _bind(self, target: ast.expr, value: ast.expr, source: ast.expr) -> None:
        if isinstance(target, ast.Tuple):
            parts = [
                self._kept("part", part_of(value, at), source) for at in range(len(target.elts))
            ]
            for each, part in zip(target.elts, parts, strict=True):
                self._bind(each, part, source)
        else:
            self._values[ast.unparse(target)] = self._kept(ast.unparse(target), value, source)

    def _kept(self, hint: str, value: ast.expr, source: ast.expr) -> ast.expr:
        """A name for the value, unless it is a list whose items have theirs."""
        steps = self._steps
        if isinstance(value, ast.Name | ast.Tuple | ast.List):
            return value
        steps.assign([name := self._forward.names.new(hint)], ast.unparse(value))
        self._forward.optional |= {name} if source in self._resolver.optional else set()
        steps.active |= {name} if whole_tensors(value) & steps.active else set()

        def go_back() -> None:
            if gradient := steps.gradient(name):
                steps.pull(value, gradient)

        self._way_back.append(go_back)
        return ast.Name(name)

    def _flat(self, node: ast.expr, guards: Guards, target: ast.expr | None = None) -> ast.expr:
        """With a step of its own for each call of an op."""
        match node:
            case ast.Call(_, args, keywords) if node in self._resolver.ops:
                schema = self._resolver.ops[node]
                given = {
                    p.name: self._flat(a, guards) for p, a in zip(schema.params, args, strict=False)
                }
                named = {str(each.arg): self._flat(each.value, guards) for each in keywords}
                return self._step(schema, given, named, guards, target)
            case ast.IfExp(test, then, otherwise):
                test = self._flat(test, guards)
                arms = (then, True), (otherwise, False)
                return ast.IfExp(
                    test, *(self._flat(a, (*guards, (ast.unparse(test), h))) for a, h in arms)
                )
            case ast.Subscript(owner, ast.Constant(int(at))):
                return part_of(self._flat(owner, guards), at)
            case ast.Call(function, args, []):
                return ast.Call(function, [self._flat(arg, guards) for arg in args], [])
            case ast.List(items) | ast.Tuple(items):
                return type(node)([self._flat(item, guards) for item in items])
        return renamed(node, self._values)

    def _step(
        self,
        schema: Schema,
        given: dict[str, ast.expr],
        named: dict[str, ast.expr],
        guards: Guards,
        target: ast.expr | None,
    ) -> ast.expr:
        steps = self._steps
        hints: Sequence[str] = (
            schema.results if len(schema.results) > 1 else [schema.short_name.partition(".")[0]]
        )
        if isinstance(target, ast.Tuple):
            hints = [ast.unparse(each) for each in target.elts]
        elif target and len(hints) == 1:
            hints = [ast.unparse(target)]
        names = [self._forward.names.new(hint) for hint in hints]
        words = [
            *map(ast.unparse, given.values()),
            *(f"{k}={ast.unparse(v)}" for k, v in named.items()),
        ]
        steps.assign(names, steps.call(schema.name, *words), guards)
        arguments = given | named
        tensors = (p.name for p in schema.params if p.kind in (Kind.TENSOR, Kind.TENSORS))
        active = {
            name: arguments[name]
            for name in tensors
            if name in arguments and whole_tensors(arguments[name]) & steps.active
        }
        if active and getattr(arguments.get("dtype"), "id", "") not in _WHOLE_DTYPES:
            steps.active.update(names)
            step = schema, names, words, guards
            self._way_back.append(functools.partial(self._go_back, *step, arguments, active))
        return ast.Name(names[0]) if len(names) == 1 else ast.Tuple([ast.Name(n) for n in names])

    def _go_back(
        self,
        schema: Schema,
        names: list[str],
        words: list[str],
        guards: Guards,
        arguments: dict[str, ast.expr],
        active: dict[str, ast.expr],
    ) -> None:
        steps = self._steps
        gained = [steps.gradient(name, guards) for name in names]
        if not any(gained):
            return
        gradients = [each or steps.zeros(name) for each, name in zip(gained, names, strict=True)]
        dim = ast.unparse(arguments.get("dim", ast.Constant(0)))
        if schema.name in _SPLITS and len(names) > 1:
            steps.pull(active["self"], steps.call("cat", f"[{', '.join(gradients)}]", dim), guards)
            return
        if schema.name == "aten::cat" and isinstance(
            listed := active["tensors"], ast.List | ast.Tuple
        ):
            ends = ["0"]
            for each in listed.elts:
                ends.append(f"{ends[-1]} + ({ast.unparse(each)}).shape[{dim}]".removeprefix("0 + "))
                steps.pull(
                    each, steps.call("slice_copy.Tensor", gradients[0], dim, *ends[-2:]), guards
                )
            return
        try:
            callee = self._gradient_of(schema.name)
        except NoFloats:
            return
        except NoGradient as cause:
            raise NoGradient(f"its step {schema.short_name} has none: {cause}") from None
        for param in (p for p in schema.params if p.name in active.keys() - callee.params):
            if takes_floats(param):
                raise NoGradient(f"its step {schema.short_name} has none for {param.name}")
        passed = [
            each
            for each, name in zip(gradients, schema.results, strict=True)
            if name in callee.results
        ]
        hints = (getattr(arguments.get(param), "id", param) for param in callee.params)
        made = [self._forward.names.new(f"grad_{hint}") for hint in hints]
        steps.assign(made, steps.call(callee.name, *passed, *words), guards)
        for name, gradient in zip(callee.params, made, strict=True):
            if name in active:
                steps.pull(active[name], gradient, guards)
