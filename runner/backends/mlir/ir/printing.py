"""A graph of values as the text of a module."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from .builder import Builder
from .value import Body, Loop, Made, Value

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_]|^(?=[0-9])")
_NOT_IN_A_COMMENT = re.compile(r"[^ -~]")


def suggest_name(value: Value, name: str) -> None:
    while value.made is Made.ALIAS:
        value = value.operands[0]
    value.name = value.name or name


def needed(values: Sequence[Value], results: Sequence[Value]) -> list[Value]:
    """Those that the results are made from, in order."""
    wanted, found = set(results), []
    for value in reversed(values):
        if value in wanted:
            wanted.update(value.operands)
            found.append(value)
    return found[::-1]


class _Names:
    def __init__(self) -> None:
        self._of: dict[Value, str] = {}
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}

    def __getitem__(self, value: Value) -> str:
        if value.made is Made.ALIAS:
            return self[value.operands[0]]
        if value.made is Made.PART:
            return self[value.operands[0]] + value.text
        return self._of[value] + "#1" * value.is_second_result

    def assign(self, value: Value) -> str:
        stem = _NOT_IN_A_NAME.sub("_", value.name or ("cst" if value.made is Made.CONSTANT else ""))
        while True:
            count = self._counts[stem] = self._counts.get(stem, -1) + 1
            name = f"%{count}" if not stem else f"%{stem}_{count}" if count else f"%{stem}"
            if name not in self._taken:
                self._taken.add(name)
                self._of[value] = name
                return name


def parameter_names(parameters: Sequence[Value]) -> list[str]:
    """As `module_text` spells them, less the %."""
    return [name[1:] for name in map(_Names().assign, parameters)]


def _lines(values: Sequence[Value], names: _Names, indent: str) -> Iterator[str]:
    for value in values:
        if value.made is Made.CONSTANT:
            yield f"{indent}{names.assign(value)} = {value.builder.constant_text(value)}"
        elif value.made is Made.OP:
            text = value.text % tuple(names[operand] for operand in value.operands)
            yield f"{indent}{names.assign(value)}{':2' * value.is_second_result} = {text}"
        elif value.loop:
            yield from _loop_lines(value, value.loop, names, indent)
        elif value.branches:
            yield from _branch_lines(value, names, indent)


def _loop_lines(value: Value, loop: Loop, names: _Names, indent: str) -> Iterator[str]:
    pairs = zip(loop.arguments, value.operands, strict=False)
    states = ", ".join(f"{names.assign(argument)} = {names[start]}" for argument, start in pairs)
    types = _types(loop.arguments)
    name = f"{names.assign(value)}:{len(loop.arguments)}"
    yield f"{indent}{name} = stablehlo.while({states}) : {types}"
    yield f"{indent}cond {{"
    yield from _body_lines(loop.test, names, indent + "  ")
    yield f"{indent}}} do {{"
    yield from _body_lines(loop.body, names, indent + "  ")
    yield f"{indent}}}"


def _branch_lines(value: Value, names: _Names, indent: str) -> Iterator[str]:
    then, otherwise = value.branches
    name = f"{names.assign(value)}:{len(then.results)}"
    yield f'{indent}{name} = "stablehlo.if"({names[value.operands[0]]}) ({{'
    yield from _body_lines(then, names, indent + "  ")
    yield f"{indent}}}, {{"
    yield from _body_lines(otherwise, names, indent + "  ")
    yield f"{indent}}}) : (tensor<i1>) -> ({_types(then.results)})"


def _body_lines(body: Body, names: _Names, indent: str) -> Iterator[str]:
    yield from _lines(body.values, names, indent)
    returned = ", ".join(names[each] for each in body.results)
    yield f"{indent}stablehlo.return {returned} : {_types(body.results)}"


def _types(values: Sequence[Value]) -> str:
    return ", ".join(value.builder.type_of(value) for value in values)


def module_text(
    builder: Builder,
    comments: Sequence[str],
    parameters: Sequence[Value],
    values: Sequence[Value],
    results: Sequence[Value],
) -> str:
    names = _Names()
    declared = ", ".join(f"{names.assign(p)}: {builder.type_of(p)}" for p in parameters)
    types = _types(results)
    returns = "" if not results else f" -> {types}" if len(results) == 1 else f" -> ({types})"
    lines = [f"// {_NOT_IN_A_COMMENT.sub('?', comment)}" for comment in comments]
    lines += ["module {", f"  func.func @main({declared}){returns} {{"]
    given = set(parameters)
    lines += _lines([value for value in values if value not in given], names, "    ")
    returned = ", ".join(names[result] for result in results)
    lines += [f"    func.return {returned} : {types}" if results else "    func.return", "  }"]
    return "\n".join([*lines, "}\n"])
