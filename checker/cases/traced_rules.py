"""Runs an op's generated checks so that a broken rule does not end them, and says by how much each
rule is broken. The solvers steer by that, and so need to know nothing of the rule language."""

from __future__ import annotations

import ast
import math
import operator
import types
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from opforge.core import checks, data_checks
from opforge.core.op import OpDef
from opforge.core.plan import Plan
from opforge.core.tensor import Tensor

Site = tuple[int, int]  # a comparison of the source, and how often it has run before

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "In": lambda item, items: item in items,
    "NotIn": lambda item, items: item not in items,
}
_READERS = [
    name
    for name, value in vars(data_checks).items()
    if getattr(value, "__module__", "") == data_checks.__name__ and hasattr(checks, name)
]
_LONGEST_BLIND_LOOP = 32

_tracers: WeakKeyDictionary[OpDef, _Tracer] = WeakKeyDictionary()


@dataclass
class Trace:
    plan: Plan = field(default_factory=Plan)
    sides: dict[Site, tuple[Any, Any]] = field(default_factory=dict)
    # For each broken rule, the comparison that decided it. None where no comparison did.
    breaches: list[Site | None] = field(default_factory=list)
    divisions: dict[Site, tuple[int, int]] = field(default_factory=dict)  # of a compared remainder
    read: set[str] = field(default_factory=set)  # the arguments whose data the rules read
    is_complete: bool = False

    def gap(self, site: Site) -> int | None:
        """The left side less the right. None unless they are integers, or lists of as many."""
        left, right = self.sides.get(site, (None, None))
        if isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
            left, right = next(((a, b) for a, b in zip(left, right, strict=True) if a != b), (0, 0))
        elif isinstance(left, list) and isinstance(right, list):
            left, right = len(left), len(right)
        elif isinstance(left, int) and isinstance(right, list) and right:
            right = min(right, key=lambda item: abs(item - left))
        return left - right if isinstance(left, int) and isinstance(right, int) else None


def trace_rules(op: OpDef, described: dict[str, Any], *, blind: bool = False) -> Trace:
    """A `blind` run reads no data, and counts no rule that depends on data as broken."""
    if op not in _tracers:
        _tracers[op] = _Tracer(op)
    return _tracers[op].run(described, blind)


class _Tracer:
    def __init__(self, op: OpDef) -> None:
        path = op.sources()["python"]
        functions: list[ast.stmt] = [
            node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.FunctionDef)
        ]
        module = ast.fix_missing_locations(_Instrument().visit(ast.Module(functions, [])))
        changed = {name: self._reader(getattr(checks, name)) for name in _READERS}
        changed |= {"modulo": self._modulo, "checked": self._checked}
        runtime = types.SimpleNamespace(**(vars(checks) | changed))
        names = vars(op.module("python")) | {"rt": runtime, "tracer_": self, "range": self._range}
        exec(compile(module, path, "exec"), names)
        self._plan: Any = names["plan"]
        self._begin(False)

    def _begin(self, blind: bool) -> None:
        self._trace, self._blind = Trace(), blind
        self._runs: Counter[int] = Counter()
        self._last: Site | None = None
        self._division: tuple[int, int] | None = None
        self._saw_data = False

    def run(self, described: dict[str, Any], blind: bool) -> Trace:
        self._begin(blind)
        try:
            self._plan(self._trace.plan, described)
        except Exception:  # past a broken rule or without data, anything may go wrong
            return self._trace
        self._trace.is_complete = True
        return self._trace

    def compare(self, number: int, name: str, left: Any, right: Any) -> Any:
        self._last = site = (number, self._runs[number])
        self._runs[number] += 1
        self._trace.sides[site] = left, right
        if self._division:
            self._trace.divisions[site], self._division = self._division, None
        self._saw_data |= self._blind and (left != left or right != right)
        return _COMPARISONS[name](left, right)

    def rule(self, is_broken: bool) -> None:
        if is_broken and not self._saw_data:
            self._trace.breaches.append(self._last)
        self._last, self._saw_data = None, False

    def _reader(self, function: Callable[..., int]) -> Callable[..., Any]:
        def read(*args: Any) -> Any:
            self._trace.read.update(arg.root.name for arg in args if isinstance(arg, Tensor))
            return math.nan if self._blind else function(*args)

        return read

    def _modulo(self, dividend: int, divisor: int) -> Any:
        if dividend != dividend or divisor != divisor:
            return math.nan
        self._division = dividend, divisor
        return checks.modulo(dividend, divisor)

    def _checked(self, value: Any) -> Any:
        return value if value != value else checks.checked(value)

    def _range(self, count: int) -> range:
        return range(min(count, _LONGEST_BLIND_LOOP) if self._blind else count)


class _Instrument(ast.NodeTransformer):
    def __init__(self) -> None:
        self._count = 0

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        name = type(node.ops[0]).__name__
        if name not in _COMPARISONS:
            return node
        self._count += 1
        sides = node.left, *node.comparators
        return _call("compare", ast.Constant(self._count), ast.Constant(name), *sides)

    def visit_If(self, node: ast.If) -> Any:
        if node.orelse or not isinstance(node.body[-1], ast.Raise):
            return self.generic_visit(node)
        return [ast.Expr(_call("rule", self.visit(part))) for part in _alternatives(node.test)]

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        return ast.Expr(_call("rule", ast.Constant(True)))


def _call(method: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name("tracer_", ast.Load()), method, ast.Load()), [*args], [])


def _alternatives(test: ast.expr) -> Iterator[ast.expr]:
    """Tests of which any one makes this true, so that `a and b` counts as two rules."""
    match test:
        case ast.BoolOp(ast.Or(), parts):
            for part in parts:
                yield from _alternatives(part)
        case ast.UnaryOp(ast.Not(), ast.BoolOp(ast.And(), parts)):
            for part in parts:
                yield from _alternatives(ast.UnaryOp(ast.Not(), part))
        case _:
            yield test
