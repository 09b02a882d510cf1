"""Prepares formulas for the C templates, so that those hold little logic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from opforge.core import expr as f
from opforge.core.expr import Formula, Operand, Step, names_read, parts_of

from ..rules.printing import c_number

_COSTLY = {*f.FLOAT_FUNCTIONS, "pow", "fmod", "mod", "floor_div"}
_MOST_SHORTCUTS = 2
_MOST_FLAGS = 8  # that are searched for shortcuts


def prefix(value: f.Number | f.Uniform | f.Apply | Step | Operand) -> str:
    """Of the vector functions for its type."""
    return "v_int_" if value.is_integer else "v_"


def vector_code(node: f.Expr, formula: Formula) -> str:
    match node:
        case f.Number(value):
            return f"{prefix(node)}splat({c_number(value)})"
        case f.Load(name) | f.Local(name):
            return name
        case f.Uniform(name):
            return f"{prefix(node)}splat(u.{name})"
        case f.Flag(name):
            return f"u.{name}"
        case f.Apply("nonzero", (f.Load(name),)):
            if any(operand.name == name and operand.is_truth for operand in formula.operands):
                return name
        case f.Apply("pow", (f.Number(2), power)) if not node.is_integer:
            return f"v_exp2({vector_code(power, formula)})"
        case f.Apply("select", (f.Flag(), _, _) as args):
            return "({} ? {} : {})".format(*(vector_code(arg, formula) for arg in args))
    assert isinstance(node, f.Apply)
    return f"{prefix(node)}{node.name}({', '.join(vector_code(arg, formula) for arg in node.args)})"


def _is_costly_call(node: f.Expr) -> bool:
    return isinstance(node, f.Apply) and node.name in _COSTLY


def is_costly(step: Step) -> bool:
    return any(map(_is_costly_call, parts_of(step.value)))


def cost(formula: Formula) -> int:
    """Roughly the time per element, in additions. It decides when threads pay."""
    return 1 + 4 * sum(map(is_costly, formula.steps))


def is_cheap_along(formula: Formula, moving: Iterable[Operand]) -> bool:
    """Whether no costly function depends on these operands."""
    varying = {operand.name for operand in moving}
    for step in formula.steps:
        for node in parts_of(step.value):
            if _is_costly_call(node) and names_read(node) & varying:
                return False
        if names_read(step.value) & varying:
            varying.add(step.name)
    return True


def _reached(node: f.Expr, steps: dict[str, f.Expr], flags: dict[str, bool]) -> Iterator[f.Expr]:
    """What `node` needs, given some flags. A select on another flag shows only that flag."""
    pending, seen = [node], set[str]()
    while pending:
        match pending.pop():
            case f.Local(name) if name in steps and name not in seen:
                seen.add(name)
                pending.append(steps[name])
            case f.Apply("select", (f.Flag(name) as flag, chosen, other)):
                pending.append(flag if name not in flags else chosen if flags[name] else other)
            case f.Apply(_, args) as applied:
                yield applied
                pending += args
            case f.Flag() as flag:
                yield flag


def shortcuts(steps: Iterable[Step], wanted: Iterable[Step]) -> list[dict[str, bool]]:
    """Settings of flags under which `wanted` needs no costly function, the simplest first.

    Each is worth a loop of its own, in which nothing is tested. Cheap code that has no flags has
    the one empty setting."""
    values = {step.name: step.value for step in steps}
    root = f.Apply("all", tuple(step.value for step in wanted))
    found: list[tuple[int, dict[str, bool]]] = []
    settings: list[dict[str, bool]] = [{}]
    for flags in settings:
        nodes = list(_reached(root, values, flags))
        if any(map(_is_costly_call, nodes)):
            continue
        unknown = [n.name for n in nodes if isinstance(n, f.Flag) and n.name not in flags]
        if not unknown:
            found.append((len(nodes), flags))
        elif len(flags) < _MOST_FLAGS:
            settings += [flags | {unknown[0]: value} for value in (True, False)]
    return [flags for _, flags in sorted(found, key=lambda each: each[0])[:_MOST_SHORTCUTS]]


def is_bare_product(formula: Formula) -> bool:
    return [type(step.value) for step in formula.steps] == [f.Load]
