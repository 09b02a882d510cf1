"""The op that is differentiated: its rules as a gradient's entry repeats them, and its values."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence

from opforge.core.schema import Kind, Param

from ..registry.load import Entry
from ..registry.signature import read_signature
from ..registry.source import names_in
from ..rules.defs import DefCalls
from ..rules.lists import Maybe, Value
from ..rules.op_rules import OpRules
from ..rules.possible_dtypes import FLOATS, PossibleDtypes
from ..rules.scope import CONSTANTS, Scope
from .drafts import (
    Draft,
    Names,
    NoFloats,
    NoGradient,
    needed_lines,
    parsed,
    part_of,
    renamed,
    words_in,
)

MADE_UP = ("positions", "constant", "noise", "at_most")  # tensors that no gradient reaches


class RecordingRules(OpRules):
    """Notes the text behind each value that a body takes from the rules."""

    def __init__(self, defs: DefCalls, entry: Entry) -> None:
        self.lowered: list[tuple[Value, ast.expr, Scope]] = []
        self.implied: list[tuple[Value, ast.expr, Scope, str]] = []
        super().__init__(defs, entry.fields["args"], read_signature(entry.fields["args"]))
        self.lower_all(entry.fields["rules"], entry.body_words)
        self.lowered.clear()

    def lower(self, node: ast.expr, scope: Scope, hint: str | None = None) -> Value:
        value = super().lower(node, scope, hint)
        self.lowered.append((value, node, scope))
        return value

    def named(self, node: ast.expr, scope: Scope, hint: str) -> Value:
        value = super().named(node, scope, hint)
        self.implied.append((value, node, scope, hint))
        return value


class Forward:
    def __init__(self, entry: Entry, defs: DefCalls) -> None:
        self.entry, self.rules = entry, RecordingRules(defs, entry)
        params, possible = self.rules.params.values(), PossibleDtypes(self.rules)
        if any(param.mutable for param in params):
            raise NoGradient("it writes an argument in place")
        if self.rules.results[0].value.kind is Kind.TENSORS:
            raise NoGradient("it returns a list of tensors")
        if any(param.kind is Kind.TENSORS and takes_floats(param) for param in params):
            raise NoGradient("it takes a list of tensors")
        floats = [param for param in params if param.kind is Kind.TENSOR and takes_floats(param)]
        results = [each.name for each in self.rules.results if possible(each.value) & FLOATS]
        if not (floats and results):
            raise NoFloats(f"it {'gives' if floats else 'takes'} no tensor of floats")
        self._may_be_whole = {
            each.name for each in self.rules.results if possible(each.value) - FLOATS
        }
        body = entry.fields["rules"].parse().body
        assigned = (names_in(node.targets[0]) for node in body if isinstance(node, ast.Assign))
        self.names = Names({*self.rules.scope.values, *CONSTANTS, "COUNT"}.union(*assigned))
        # The name of each result's gradient, and of each parameter's.
        self.incoming = {name: self.names.new(f"grad_{name}") for name in results}
        self.outgoing = {param.name: self.names.new(f"grad_{param.name}") for param in floats}
        # Where a rule gives a name a new value, the old one is kept under another name.
        self.arguments = {param.name: param.name for param in params}
        self.definitions: dict[str, ast.expr] = {}
        self.optional = {n for n, v in self.rules.scope.values.items() if isinstance(v, Maybe)}
        self._shapes: dict[str, ast.expr] = {}  # of the results
        self._alike: list[set[str]] = []  # tensors that a rule asserts to have one shape
        self._lines: list[tuple[Sequence[str], str]] = []
        # The checks after the last result. They may read data, so they follow the new results too.
        self._late: list[tuple[Sequence[str], str]] = []
        self._bound = {*self.arguments, *self.rules.dim_values}
        for node in body:
            self._repeat(node)

    def _repeat(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("new"), [shape, dtype, *_])):
                self._shapes[name] = shape
                self._stand_in(name, ast.unparse(shape), ast.unparse(dtype))
                return
            case ast.Assign([target], value):
                kept = {name: self._keep(name) for name in sorted(names_in(target) & self._bound)}
                self._bound |= names_in(target)
                for at, each in enumerate(
                    target.elts if isinstance(target, ast.Tuple) else [target]
                ):
                    own = value if each is target else part_of(value, at)
                    self.definitions |= dict.fromkeys(sorted(names_in(each)), renamed(own, kept))
            case ast.Assert(
                ast.Compare(
                    ast.Attribute(ast.Name(a), "shape"),
                    [ast.Eq()],
                    [ast.Attribute(ast.Name(b), "shape")],
                )
            ):
                self._alike.append({a, b})
        is_late = len(self._shapes) == len(self.rules.results) and not isinstance(node, ast.Assign)
        (self._late if is_late else self._lines).append(((), ast.unparse(node)))

    def _keep(self, name: str) -> ast.expr:
        old = self.names.new(f"{name}_before")
        self._lines += [*self._late, ([old], f"{old} = {name}")]
        self._late.clear()
        change = {name: ast.Name(old)}
        pairs = self.definitions.items()
        self.definitions = {old if n == name else n: renamed(v, change) for n, v in pairs}
        self._shapes = {n: renamed(v, change) for n, v in self._shapes.items()}
        self._alike = [pair for pair in self._alike if name not in pair]
        if self.arguments.get(name) == name:
            self.arguments[name] = old
            self.optional |= {old} if self.rules.params[name].optional else set()
        return change[name]

    def _stand_in(self, result: str, shape: str, dtype: str) -> None:
        """The gradient takes the result's place, so the views of the one become the other's."""
        if (gradient := self.incoming.get(result)) is None:
            self._lines.append(([result], f"{result} = positions({shape})"))
            return
        shape = f"({shape})" if " if " in shape else shape
        checks = {
            f"{gradient}.shape == {shape}": f"{{{gradient}=}} must have the shape of {result}"
        }
        if result in self._may_be_whole:
            checks[f"is_float({dtype})"] = f"{result} is not a float, so it has no gradient"
        self._lines += [((), f'assert {test}, "{message}"') for test, message in checks.items()]
        self._lines.append(([result], f"{result} = {gradient}"))

    def define(self, hint: str, value: ast.expr | str, is_optional: bool = False) -> str:
        """Adds a rule, which the entries have only if they use it."""
        name = self.names.new(hint)
        self.definitions[name] = node = parsed(value) if isinstance(value, str) else value
        self._lines.append(([name], f"{name} = {ast.unparse(node)}"))
        self.optional |= {name} if is_optional else set()
        return name

    def gradient_of(self, result: str) -> str:
        """The tensor that stands for a result or for a view of one."""
        return self.incoming.get(result, result)

    def active(self) -> set[str]:
        """The names that may be views of an argument of floats."""
        found = {self.arguments[param] for param in self.outgoing}
        for name, value in self.definitions.items():
            found |= {name} if whole_tensors(value) & found else set()
        return found

    def param_behind(self, name: str) -> str | None:
        """The parameter that has the same elements in the same order."""
        node: ast.expr = ast.Name(name)
        while True:
            match node:
                case ast.Name(name) if name in self.definitions:
                    node = self.definitions[name]
                case ast.Name(name):
                    return next((p for p in self.outgoing if self.arguments[p] == name), None)
                case ast.Call(ast.Name("reshape" | "flat"), [node, *_]):
                    pass
                case _:
                    return None

    def have_one_shape(self, a: str, b: str) -> bool:
        """Whether the entry shows that they have."""
        return not self._spellings(a).isdisjoint(self._spellings(b))

    def has_shape(self, name: str, shape: str) -> bool:
        return shape in self._spellings(name)

    def _spellings(self, name: str) -> set[str]:
        names = {name}.union(*(pair for pair in self._alike if name in pair))
        found = set(names)
        for each in names:
            param = self.rules.params.get(each) if self.arguments.get(each) == each else None
            if param and param.pattern is not None and not {"_", "*_"} & {*param.pattern}:
                is_plain = self.definitions.keys().isdisjoint(words_in(param.annotation))
                found |= {f"[{', '.join(map(str, param.pattern))}]"} if is_plain else set()
            match self._shapes.get(each), self.definitions.get(each):
                case (ast.Attribute(ast.Name(other), "shape"), _) | (None, ast.Name(other)):
                    found |= self._spellings(other) if other not in names else set()
                case (ast.expr() as shape, _) | (_, ast.Call(ast.Name("reshape"), [_, shape])):
                    found.add(ast.unparse(shape))
        return found

    def shape_of(self, name: str, absent: str = "[0]") -> str:
        if name in self.optional:
            return f"({name}.shape if {name} is not None else {absent})"
        return f"{name}.shape"

    def dtype_of(self, name: str) -> str:
        """Of its gradient."""
        param = self.rules.params.get(name) if self.arguments.get(name) == name else None
        dtype = f"{name}.dtype"
        dtype = dtype if param and FLOATS.issuperset(param.dtypes) else f"as_float({dtype})"
        some = next(iter(self.incoming.values()))
        return (
            f"({dtype} if {name} is not None else {some}.dtype)" if name in self.optional else dtype
        )

    def new_gradient(self, param: str, name: str | None = None, shape: str | None = None) -> str:
        own = self.arguments[param]
        made = f"new({shape or self.shape_of(own)}, {self.dtype_of(own)})"
        return ast.unparse(ast.parse(f"{name or self.outgoing[param]} = {made}"))

    def passed(self, extra: Sequence[str] = (), gradients: bool = True) -> str:
        """The arguments of a call to one of the drafts."""
        own = (
            f"{name}={self.arguments[name]}" if param.keyword_only else self.arguments[name]
            for name, param in self.rules.params.items()
        )
        return ", ".join([*extra, *(self.incoming.values() if gradients else ()), *own])

    def draft(
        self,
        name: str,
        doc: str,
        results: Sequence[str],
        family: str,
        body: Mapping[str, str],
        extra: Sequence[str] = (),
    ) -> Draft:
        """`results` are its last rules, and `extra` its first parameters."""
        (function,) = self.entry.fields["args"].parse("def op(", "\n): ...").body
        assert isinstance(function, ast.FunctionDef)
        gradients = (f"{gradient}: Float" for gradient in self.incoming.values())
        args = ", ".join([*extra, *gradients, ast.unparse(function.args)])
        given = self.entry.fields.get("compute") if family != "compose" else None
        compute = ast.unparse(given.expression()) if given else None
        rules = needed_lines(
            [*self._lines, *(((), r) for r in results), *self._late], *body.values(), compute or ""
        )
        for result, gradient in self.incoming.items():
            # A result may have its dims merged, as it is dense. Its gradient has any strides.
            line, others = f"{result} = {gradient}", (r for r in rules if " = " in r)
            if line in rules and any(_may_merge(each, result) for each in others if each != line):
                rules[rules.index(line)] = f"{result} = reshape(flat({gradient}), {gradient}.shape)"
        return Draft(name, doc, args, rules, family, body, compute)


def takes_floats(param: Param) -> bool:
    return not FLOATS.isdisjoint(param.dtypes)


def _may_merge(line: str, name: str) -> bool:
    (node,) = ast.parse(line).body
    is_view = isinstance(node, ast.Assign) and "new" not in names_in(node)
    return is_view and name in whole_tensors(getattr(node, "value", node))


def whole_tensors(node: ast.AST) -> set[str]:
    """The names whose elements a tensor made by this expression may have."""
    match node:
        case ast.Name(name):
            return {name}
        case ast.Attribute() | ast.Compare():
            return set()
        case ast.Call(ast.Name(name)) if name in MADE_UP:
            return set()
        case ast.Call(_, args, keywords):
            return set[str]().union(*map(whole_tensors, [*args, *keywords]))
    return set[str]().union(*map(whole_tensors, ast.iter_child_nodes(node)))
