"""Works out how far an index runs, where no `for` says."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence

from opforge.core.expr import Apply, Clause, Element, Expr, Index, Number, Range, Uniform
from opforge.core.nest import Array, clauses_with_elements, with_elements

from .lines import Block, Line, subscripts_of
from .reader import NestReader, starred_name
from .tensors import Size


def from_reads(
    index: str,
    clauses: Sequence[Clause],
    nodes: Sequence[Expr],
    arrays: Mapping[str, Array],
    shortened: Callable[[Size, int], Size],
) -> Size | None:
    """As far as the first array that it subscripts allows: `offsets[b + 1]` stops b one short."""
    uses: list[tuple[bool, str, int, int]] = []

    def note(element: Element, under: tuple[Clause, ...]) -> Expr:
        is_hidden = any(isinstance(c, Range) and c.index == index for c in under[len(clauses) :])
        is_guarded = any(not isinstance(clause, Range) for clause in under)
        for dim, subscript in enumerate(element.subscripts):
            offset = _offset(subscript, index)
            if offset is not None and not (is_hidden or arrays[element.name].is_optional):
                uses.append((is_guarded, element.name, dim, 0 if is_guarded else offset))
        return element

    clauses_with_elements(clauses, (), note)
    for node in nodes:
        with_elements(node, tuple(clauses), note)
    if not uses:
        return None
    first = min(uses, key=lambda use: use[0])
    offset = max(use[3] for use in uses if use[:3] == first[:3])
    return shortened(arrays[first[1]].shape[first[2]], offset)


def capacity(
    index: str,
    clauses: Sequence[Clause],
    value: Expr,
    arrays: Mapping[str, Array],
    times: Callable[[Size, Size], Size],
) -> Size | None:
    """A size that the index cannot reach without a subscript of the value going out of range."""
    sizes: list[Size] = []

    def note(element: Element, under: tuple[Clause, ...]) -> Expr:
        inner = under[len(clauses) :]
        if all(isinstance(clause, Range) and clause.index != index for clause in inner):
            for subscript, size in zip(element.subscripts, arrays[element.name].shape, strict=True):
                match subscript:
                    case Index(name) if name == index:
                        sizes.append(size)
                    case Apply("floor_div", (Index(name), Uniform() | Number() as by)):
                        sizes.extend([times(size, by)] if name == index else [])
        return element

    with_elements(value, tuple(clauses), note)
    return sizes[0] if sizes else None


def _offset(subscript: Expr, index: str) -> int | None:
    match subscript:
        case Index(name) if name == index:
            return 0
        case Apply("add", (Index(name), Number(by)) | (Number(by), Index(name))) if name == index:
            return int(by) if by >= 0 else None
    return None


def from_namesakes(
    index: str,
    lines: Sequence[Line],
    reader: NestReader,
    array_of: Callable[[str, Sequence[ast.expr], ast.expr], Array],
) -> Size | None:
    """As far as an index of the same name runs on another line."""
    targets = [line.target for line in lines]
    for node in [*targets, *_loops(index, lines), *(n for line in lines for n in line.nodes())]:
        match node:
            case ast.Subscript(ast.Name(name)) if reader.is_tensor(name):
                subscripts = subscripts_of(node)
                names = [starred_name(each) or getattr(each, "id", "") for each in subscripts]
                if index in names and not (array := array_of(name, subscripts, node)).is_optional:
                    return array.shape[names.index(index)]
            case Block(values) if reader.is_fixed_length(values):
                outer = reader.bound
                stop, reader.bound = reader.open_loop(index, values).stop, outer
                if isinstance(stop, Number | Uniform):
                    return stop
    return None


def _loops(index: str, lines: Sequence[Line]) -> Iterator[Block]:
    for line in lines:
        yield from (block for block in line.blocks if block.index == index)
        for node in line.nodes():
            if isinstance(node, ast.comprehension) and getattr(node.target, "id", "") == index:
                yield Block(node.iter, index)
