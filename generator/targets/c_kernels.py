"""Prepares formulas for the C templates, so that those hold little logic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .. import formula as f
from ..formula import Formula, Operand, Output, Step, names_read, parts_of
from ..rules.printing import c_number

_COSTLY = {*f.FLOAT_FUNCTIONS, "pow", "fmod", "mod", "floor_div"}
_MOST_SHORTCUTS = 2
_MOST_FLAGS = 8  # that are searched for shortcuts
_IDENTITIES = {"sum": "0", "prod": "1", "max": "OF_LOWEST", "min": "OF_HIGHEST"}
_INTEGER_IDENTITIES = _IDENTITIES | {"max": "INT64_MIN", "min": "INT64_MAX"}
_KINDS = {"argmax": "max", "argmin": "min", "first": "max"}
_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def prefix(value: f.Number | f.Uniform | f.Apply | Step | Operand) -> str:
    """Of the vector functions for its type."""
    return "v_int_" if value.is_integer else "v_"


def vector_code(node: f.Node, formula: Formula) -> str:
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
        case f.Apply("select", (f.Flag(), _, _) as args):
            return "({} ? {} : {})".format(*(vector_code(arg, formula) for arg in args))
    assert isinstance(node, f.Apply)
    return f"{prefix(node)}{node.name}({', '.join(vector_code(arg, formula) for arg in node.args)})"


def _is_costly_call(node: f.Node) -> bool:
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


def _reached(node: f.Node, steps: dict[str, f.Node], flags: dict[str, bool]) -> Iterator[f.Node]:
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


@dataclass(frozen=True)
class Reducer:
    step: Step
    kind: str  # sum, prod, max or min
    locates: bool  # the result is where the extreme is
    number: int  # among all of the formula's reducers

    @property
    def identity(self) -> str:
        return (_INTEGER_IDENTITIES if self.step.is_integer else _IDENTITIES)[self.kind]

    @property
    def combine(self) -> str:
        return prefix(self.step) + _COMBINERS[self.kind]

    @property
    def is_carried(self) -> bool:
        """Whether it is made in blocks, so that it rounds less."""
        return self.kind == "sum" and not self.step.is_integer

    @property
    def takes_first(self) -> bool:
        """FIRST is a maximum to which only one element contributes."""
        return self.step.reducer == "first"

    @property
    def seeks_witness(self) -> bool:
        """Whether it is ANY or ALL, which one true element settles."""
        value = self.step.value
        is_of_truths = isinstance(value, f.Apply) and value.name == "number"
        return self.step.reducer == "max" and is_of_truths

    @property
    def operand(self) -> str | None:
        """The operand that is reduced as it is, if any."""
        return self.step.value.name if isinstance(self.step.value, f.Load) else None


@dataclass(frozen=True)
class Pass:
    """One walk along a row."""

    loads: tuple[Operand, ...]
    steps: tuple[Step, ...]  # for each element
    row_inputs: tuple[Step, ...]
    reducers: tuple[Reducer, ...]
    stores: tuple[Output, ...]
    then: tuple[Step, ...]  # for the row, once the walk is over
    keeps: tuple[Step, ...]  # costly values that a later pass wants again
    reuses: tuple[Step, ...]

    @property
    def may_end_early(self) -> bool:
        return len(self.reducers) == 1 and self.reducers[0].seeks_witness and not self.keeps

    @property
    def is_glance(self) -> bool:
        """Whether it needs only the start of a row."""
        return _is_glance(self.reducers)


def _is_glance(reducers: tuple[Reducer, ...]) -> bool:
    return bool(reducers) and all(reducer.takes_first for reducer in reducers)


def _reducers(formula: Formula) -> list[Reducer]:
    found = [(step, step.reducer) for step in formula.steps if step.reducer]
    return [
        Reducer(step, _KINDS.get(name, name), name.startswith("arg"), number)
        for number, (step, name) in enumerate(found)
    ]


def passes(formula: Formula) -> list[Pass]:
    """A pass for each level of reducers, and one more when there are per-element results."""
    levels = max(step.stage for step in formula.steps)
    stores = tuple(output for output in formula.outputs if not output.step.per_row)
    reducers = _reducers(formula)
    reduced = [tuple(r for r in reducers if r.step.stage == level + 1) for level in range(levels)]
    wanted = [set().union(*(names_read(r.step.value) for r in each)) for each in reduced]
    if stores:
        wanted.append({output.step.name for output in stores})
    for names in wanted:
        for step in reversed(formula.steps):
            if step.name in names and not step.per_row:
                names |= names_read(step.value)
    glances = {level for level, each in enumerate(reduced) if _is_glance(each)}
    whole = [set() if level in glances else names for level, names in enumerate(wanted)]
    result = []
    for level, names in enumerate(wanted):
        steps = tuple(s for s in formula.steps if s.name in names and not s.per_row)
        reals = [s for s in steps if not (s.is_truth or s.is_integer)]
        costly = [s for s in reals if s.name in whole[level] and is_costly(s)]
        reuses = tuple(s for s in costly if any(s.name in before for before in whole[:level]))
        again = [s for s in costly if any(s.name in later for later in whole[level + 1 :])]
        result.append(
            Pass(
                loads=tuple(operand for operand in formula.operands if operand.name in names),
                steps=steps,
                row_inputs=tuple(s for s in formula.steps if s.name in names and s.per_row),
                reducers=reduced[level] if level < levels else (),
                stores=stores if level == levels else (),
                then=row_steps(formula, level + 1),
                keeps=tuple(step for step in again if step not in reuses),
                reuses=reuses,
            )
        )
    return result


def row_steps(formula: Formula, stage: int) -> tuple[Step, ...]:
    return tuple(s for s in formula.steps if s.per_row and not s.reducer and s.stage == stage)


def row_inputs(formula: Formula, step: Step) -> list[Step]:
    """The row values that a row step reads, apart from those known before any pass."""
    return [s for s in formula.steps if s.name in names_read(step.value) and s.stage > 0]
