"""Reads `torch_returns`, which matches an exported op to a schema that PyTorch code expects."""

from __future__ import annotations

import ast

from opforge.core.schema import Kind

from .registry.source import Snippet
from .rules.op_rules import OpRules


def torch_returns(snippet: Snippet | None, rules: OpRules) -> tuple[tuple[str, str | None], ...]:
    if snippet is None:
        return ()
    tensors = [p for p in rules.params.values() if p.kind in (Kind.TENSOR, Kind.TENSORS)]
    names = [*(r.name for r in rules.results), *(p.name for p in tensors if not p.optional)]
    single = [result.name for result in rules.results if result.value.kind is Kind.TENSOR]
    optional = [param.name for param in rules.params.values() if param.optional]

    def item(node: ast.expr) -> tuple[str, str | None]:
        match node:
            case ast.Name(name) if name in names:
                return name, None
            case ast.IfExp(
                ast.Compare(ast.Name(needed), [ast.Is()], [ast.Constant(None)]),
                ast.Constant(None),
                ast.Name(name),
            ) if needed in optional and name in single:
                return name, needed
        cause = f"each item must be one of {', '.join(names)}"
        raise snippet.error(node, f"{cause}, or 'None if ARGUMENT is None else RESULT'")

    listed = snippet.expression()
    return tuple(map(item, listed.elts if isinstance(listed, ast.Tuple) else [listed]))
