"""Flattens a body into its assignments, each with the `for` and `if` blocks that it stands in."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..registry.source import Snippet

_ADVICE: dict[type[ast.AST], str] = {
    **dict.fromkeys((ast.Expr, ast.Return), "; write 'out[i, j] = ' before it"),
    ast.While: "; a loop that carries a state is written under 'scan'",
    ast.Assert: "; checks belong in the rules",
    ast.Break: "; guard the lines with an 'if'",
    ast.Continue: "; guard the lines with an 'if'",
}
_COMBINES: dict[type[ast.AST], str] = {ast.Add: "add", ast.Sub: "add", ast.Mult: "mul"}


@dataclass(eq=False)
class Block:
    """`for index in value`, or with no index, `if value`."""

    value: ast.expr
    index: str | None = None
    opposite: Block | None = None  # the `if` that this is the `else` of


@dataclass(frozen=True, eq=False)
class Line:
    snippet: Snippet
    target: ast.Name | ast.Subscript
    name: str
    value: ast.expr
    combine: str | None  # how the value joins what the target holds
    blocks: tuple[Block, ...]

    @property
    def subscripts(self) -> list[ast.expr] | None:
        return subscripts_of(self.target) if isinstance(self.target, ast.Subscript) else None

    def nodes(self) -> Iterator[ast.AST]:
        for root in (self.target, *(block.value for block in self.blocks), self.value):
            yield from ast.walk(root)


def subscripts_of(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def lines_of(snippet: Snippet) -> list[Line]:
    return list(_lines(snippet, snippet.parse().body, ()))


def _lines(snippet: Snippet, body: Sequence[ast.stmt], blocks: tuple[Block, ...]) -> Iterator[Line]:
    for node in body:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                # Every value is worked out before any name changes.
                kept = [_at(node, ast.Name(f"new_{node.lineno}_{k}")) for k in range(len(values))]
                for target, value in zip([*kept, *targets], [*values, *kept], strict=True):
                    yield _line(snippet, target, value, None, blocks)
            case ast.Assign([target], value):
                yield _line(snippet, target, *_as_update(target, value), blocks)
            case ast.AugAssign(ast.Subscript() as target, sign, value) if type(sign) in _COMBINES:
                term = ast.UnaryOp(ast.USub(), value) if isinstance(sign, ast.Sub) else value
                yield _line(snippet, target, _at(value, term), _COMBINES[type(sign)], blocks)
            case ast.AugAssign(target, sign, value):
                yield _line(
                    snippet, target, _at(node, ast.BinOp(target, sign, value)), None, blocks
                )
            case ast.For(ast.Name(index), values, inner, []):
                yield from _lines(snippet, inner, (*blocks, Block(values, index)))
            case ast.If(test, then, otherwise):
                yield from _lines(snippet, then, (*blocks, taken := Block(test)))
                opposite = Block(_at(test, ast.UnaryOp(ast.Not(), test)), opposite=taken)
                yield from _lines(snippet, otherwise, (*blocks, opposite))
            case _:
                cause = "a line is 'name[i, j] = expression', or a 'for i in range(n)' or an 'if'"
                raise snippet.error(node, f"{cause} round such lines{_ADVICE.get(type(node), '')}")


def _at(place: ast.AST, node: ast.expr) -> ast.expr:
    return ast.copy_location(node, place)


def _as_update(target: ast.expr, value: ast.expr) -> tuple[ast.expr, str | None]:
    """`x[i] = max(x[i], y)` joins y to x[i], as `x[i] += y` does."""
    combine: str
    match value:
        case ast.Call(ast.Name(combine), [a, b], []) if combine in ("max", "min"):
            pass
        case ast.BinOp(a, ast.Add() | ast.Mult() as sign, b):
            combine = _COMBINES[type(sign)]
        case _:
            return value, None
    for same, other in ((a, b), (b, a)):
        if isinstance(target, ast.Subscript) and ast.unparse(same) == ast.unparse(target):
            return other, combine
    return value, None


def _line(
    snippet: Snippet,
    target: ast.expr,
    value: ast.expr,
    combine: str | None,
    blocks: tuple[Block, ...],
) -> Line:
    match target:
        case ast.Name(name) | ast.Subscript(ast.Name(name)):
            return Line(snippet, target, name, value, combine, blocks)
        case ast.Subscript(ast.Subscript()):
            raise snippet.error(target, "write the subscripts together, as in x[i, j]")
    raise snippet.error(target, "write one name, or one element such as out[i, j], before each =")
