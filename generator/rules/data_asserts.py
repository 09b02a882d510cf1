"""Moves the asserts on data behind the results, unless a shape depends on data. The op's plan then
needs no data, so it can be part of a program wherever its author put them."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from ..registry.source import names_in


def with_data_asserts_last(body: Sequence[ast.stmt]) -> list[ast.stmt]:
    end = max((at + 1 for at, node in enumerate(body) if _calls(node, "new")), default=0)
    early: list[ast.stmt] = []
    moved: list[ast.stmt] = []
    for at, node in enumerate(body[:end]):
        if not _reads_data(node):
            early.append(node)
        elif isinstance(node, ast.Assert) and _can_pass(node, body[at + 1 : end]):
            early += _part_without_data(node)
            moved.append(node)
        else:
            return list(body)
    return [*early, *moved, *body[end:]]


def _calls(node: ast.AST, function: str) -> bool:
    calls = (part.func for part in ast.walk(node) if isinstance(part, ast.Call))
    return any(isinstance(each, ast.Name) and each.id == function for each in calls)


def _reads_data(node: ast.AST) -> bool:
    attributes = (part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute))
    return "data" in attributes or _calls(node, "count_nonzero") or _calls(node, "count_within")


def _bound_in(node: ast.AST) -> set[str]:
    names = (part for part in ast.walk(node) if isinstance(part, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _fields_of(node: ast.Assert) -> set[str]:
    """Every word between braces in its message."""
    fields = re.findall(r"\{([^}]*)\}", ast.unparse(node.msg) if node.msg else "")
    return set(re.findall(r"\w+", " ".join(fields)))


def _can_pass(node: ast.Assert, others: Sequence[ast.stmt]) -> bool:
    """Whether it means the same after them, and its message can do without its own loops."""
    own, fields = _bound_in(node), _fields_of(node)
    assignments = [
        part for each in others for part in ast.walk(each) if isinstance(part, ast.Assign)
    ]
    changed = {name for each in assignments for target in each.targets for name in names_in(target)}
    if changed & (names_in(node) | fields) - own:
        return False
    return not (_part_without_data(node) and fields & (own | {"data"}))


def _part_without_data(node: ast.Assert) -> list[ast.stmt]:
    """Of `a and b`, the conditions that the rules after it may count on."""
    match node.test:
        case ast.BoolOp(ast.And(), parts):
            plain = [part for part in parts if not _reads_data(part)]
            return [ast.copy_location(ast.Assert(part, node.msg), node) for part in plain]
    return []
