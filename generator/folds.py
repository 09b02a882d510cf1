"""Reads an entry's folds: guarded replacements of a call by something simpler.

- {to: self, when: out.shape == self.shape}
- {after: "self = full(_, value)", to: "full(out.shape, value, dtype=out.dtype)"}
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping, Sequence

from opforge.core.errors import Mistake, SourceError, did_you_mean
from opforge.core.schema import REQUIRED, Kind, Param

from .model import Fold, Maker
from .registry.load import Entry
from .registry.signature import read_signature
from .registry.source import Snippet, op_name
from .rules import ir, values
from .rules.expressions import located
from .rules.op_rules import OpRules
from .rules.scope import Scope


class Signatures:
    """The ops that a fold may name."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = {entry.name: entry for entry in entries}
        self.namespaces = {name.partition("::")[0] for name in self.entries}

    def params(self, name: str) -> list[Param]:
        return list(read_signature(self.entries[name].fields["args"]))


def read_folds(entry: Entry, rules: OpRules, signatures: Signatures) -> tuple[Fold, ...]:
    if entry.folds and [result.value.kind for result in rules.results] != [Kind.TENSOR]:
        raise SourceError(entry.folds[0]["to"].locate(), "only an op with one new result can fold")
    return tuple(_read_fold(fold, entry, rules, signatures) for fold in entry.folds)


def _read_fold(
    fold: Mapping[str, Snippet], entry: Entry, rules: OpRules, signatures: Signatures
) -> Fold:
    scope, maker = rules.scope, None
    namespace = entry.name.partition("::")[0]

    def matched(snippet: Snippet, call: ast.Call) -> tuple[str, dict[Param, ast.expr]]:
        name = op_name(call.func, signatures.namespaces) or ""
        for known in (name, f"{namespace}::{name}", f"aten::{name}"):
            if known in signatures.entries:
                return known, _match(snippet, call, signatures.params(known))
        hint = did_you_mean(name, (known.partition("::")[2] for known in signatures.entries))
        raise snippet.error(call, f"there is no op '{name}'{hint}")

    with rules.builder.block() as tests:
        if "after" in fold:
            snippet = fold["after"]
            match snippet.parse().body:
                case [ast.Assign([ast.Name() as target], ast.Call() as call)]:
                    tensor = rules.typed(target, scope.within(snippet), Kind.TENSOR)
                    name, given = matched(snippet, call)
                    scope, captures = _capture(snippet, given, rules, scope)
                    maker = Maker(tensor, name, captures)
                case _:
                    raise SourceError(snippet.locate(), "'after' is written 'self = op(x, y)'")
        condition: ir.Expr = ir.TRUE
        if "when" in fold:
            test = fold["when"].expression()
            condition = rules.typed(test, scope.within(fold["when"]), Kind.BOOL)
            scope = scope.knowing(test, True)
        snippet = fold["to"]
        node, scope = snippet.expression(), scope.within(snippet)
        with rules.builder.block() as preparation:
            op, arguments = None, {"": node}
            kinds = {"": Kind.TENSOR}
            if isinstance(node, ast.Call):
                op, given = matched(snippet, node)
                for param in signatures.params(op):
                    if param.default is REQUIRED and param not in given:
                        raise snippet.error(node, f"the argument '{param}' is missing")
                arguments = {param.name: value for param, value in given.items()}
                kinds = {param.name: param.kind for param in given}
            lowered = {key: rules.typed(arg, scope, kinds[key]) for key, arg in arguments.items()}
    line = min(part.start.line for part in fold.values()) - entry.location.line
    return Fold(
        line, maker, tuple(tests), condition, tuple(preparation), op, tuple(lowered.items())
    )


def _match(snippet: Snippet, call: ast.Call, params: Sequence[Param]) -> dict[Param, ast.expr]:
    positional = [param for param in params if not param.keyword_only]
    if len(call.args) > len(positional):
        raise snippet.error(call, f"it takes at most {len(positional)} arguments by position")
    given = dict(zip(positional, call.args, strict=False))
    for keyword in call.keywords:
        param = next((param for param in params if param.name == keyword.arg), None)
        if param is None or param in given:
            raise snippet.error(keyword.value, f"'{keyword.arg}' is unknown, or given twice")
        given[param] = keyword.value
    return given


def _capture(
    snippet: Snippet, given: dict[Param, ast.expr], rules: OpRules, scope: Scope
) -> tuple[Scope, tuple[tuple[ir.Var, str], ...]]:
    captures = []
    for param, node in given.items():
        with located(scope.within(snippet), node):
            if not isinstance(node, ast.Name):
                raise Mistake("each argument of 'after' is a new name, or _")
            if node.id == "_":
                continue
            if node.id in scope.values:
                raise Mistake(f"'{node.id}' is taken; choose a new name")
            if param.optional:
                raise Mistake(f"'{param.name}' may be None, so it cannot be named")
        variable = rules.builder.variable(node.id, param.kind)
        scope = scope.bind(node.id, values.wrap(variable, param.per_dim))
        captures.append((variable, param.name))
    return scope, tuple(captures)
