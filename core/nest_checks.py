"""Runs a nest's checks in NumPy, so that every backend refuses a stray subscript in the same words.

The loops are unrolled into arrays of points, a batch at a time and in the order of the loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import NUMPY_DTYPES
from .estimates import interval
from .expr import Apply, Clause, Element, Expr, Flag, Index, Number, Range, Reduce, Uniform
from .integer_bounds import INT64, Bounds
from .nest import (
    FROM_BITS,
    OUTSIDE,
    TO_BITS,
    Check,
    Nest,
    Statement,
    Store,
    Sweep,
    arrays_read,
    free_indices,
)
from .plan import Plan
from .refusals import NoData, refusal
from .system.memory import check_fits
from .tensor import Noise, Tensor

_SHORT_OF_WRAPPING = 2**31
_BATCH = 1 << 17
_ENDLESS = 1 << 44  # a longer loop never ends, and its length could overflow a sum
_RENAMED = {
    "sub": "subtract",
    "mul": "multiply",
    "neg": "negative",
    "min": "minimum",
    "max": "maximum",
    "div": "true_divide",
    "floor_div": "floor_divide",
    "pow": "power",
    "not": "logical_not",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "bit_and": "bitwise_and",
    "bit_or": "bitwise_or",
    "bit_xor": "bitwise_xor",
    "bit_not": "invert",
    "shift_left": "left_shift",
    "shift_right": "right_shift",
    "sum": "add",
    "prod": "multiply",
}


def check_subscripts(nest: Nest, plan: Plan) -> None:
    """Checks that need data which the plan lacks are left out, as its rules are."""
    values = _Values(nest, plan)
    doubtful = [check for check in nest.checks if not values.proves(check)]
    for check in nest.checks:
        if isinstance(check.subscript, Element) and check.subscript.name in plan.operands:
            allowed = 0, values.number(check.size) - 1
            plan.operands[check.subscript.name].root.bounds.append(allowed)
    has_data = plan.has_data and any(map(arrays_read, doubtful))
    plan.left_out_rules |= not has_data and any(map(arrays_read, doubtful))
    plain = [s for s in nest.validation if s in doubtful and not arrays_read(s)]
    try:
        with np.errstate(all="ignore"):
            values.run(
                nest.validation if has_data else plain, doubtful, _Points({}, np.zeros(1, int))
            )
    except NoData:
        plan.left_out_rules = True


def _moves_one_way(node: Expr, index: str) -> bool:
    match node:
        case Apply("add" | "sub", terms):
            moving = [term for term in terms if index in free_indices(term)]
            return len(moving) == 1 and _moves_one_way(moving[0], index)
        case Apply("mul" | "floor_div", (Index(), Number(by))) | Apply(
            "mul", (Number(by), Index())
        ):
            return 0 < by < _SHORT_OF_WRAPPING
    return node == Index(index)


@dataclass(frozen=True)
class _Points:
    indices: Mapping[str, Any]
    owners: Any  # for each point, the one of the enclosing reduction that it came from

    def __len__(self) -> int:
        return len(self.owners)

    def __getitem__(self, chosen: Any) -> _Points:
        return _Points({k: v[chosen] for k, v in self.indices.items()}, self.owners[chosen])


class _Values:
    def __init__(self, nest: Nest, plan: Plan) -> None:
        self._nest, self._plan = nest, plan
        self._real = NUMPY_DTYPES[plan.compute or "float32"]
        self._temporaries: dict[str, Any] = {}

    def number(self, node: Number | Uniform | Flag) -> Any:
        return node.value if isinstance(node, Number) else self._plan.operands[node.name]

    def proves(self, check: Check) -> bool:
        low, high = interval(check.estimate, self._bounds)
        return low >= 0 and high < self.number(check.size)

    def _bounds(self, leaf: Uniform | Element) -> Bounds:
        if isinstance(leaf, Uniform):
            return self.number(leaf), self.number(leaf)
        data = self._plan.operands[leaf.name].data if self._plan.has_data else None
        if data is None or not data.size or 0 in data.strides:  # a broadcast may be huge
            return INT64
        return int(data.min()), int(data.max())

    def run(self, statements: Sequence[Statement], checks: list[Check], at: _Points) -> None:
        for statement in statements:
            if isinstance(statement, Store):
                self._store(statement, at)
            elif isinstance(statement, Sweep):
                over = statement.over
                steps = range(*(int(self._of(end, at)[0]) for end in (over.start, over.stop)))
                for step in steps[:: -1 if self._of(statement.backwards, at)[0] else 1]:
                    here = _Points({over.index: np.array([step])}, at.owners)
                    self.run(statement.statements, checks, here)
            elif statement in checks:
                self._check(statement, at)

    def _check(self, check: Check, at: _Points) -> None:
        size = self.number(check.size)
        for points in self._suspects(check, at):
            values = self._of(check.subscript, points)
            if len(strays := values[(values < 0) | (values >= size)]):
                raise refusal(OUTSIDE, check.place, int(strays[0]), check.dim, size)

    def _suspects(self, check: Check, at: _Points) -> Iterator[_Points]:
        """Without the runs of the innermost loop that move one way, and have both ends in range."""
        loop = check.clauses[-1] if check.clauses else None
        if not (isinstance(loop, Range) and _moves_one_way(check.subscript, loop.index)):
            yield from self._under(check.clauses, at)
            return
        is_entered = Apply("lt", (loop.start, loop.stop), True)
        for points in self._under((*check.clauses[:-1], is_entered), at):
            start, stop = self._of(loop.start, points), self._of(loop.stop, points)
            is_safe = (start >= 0) & (stop <= _SHORT_OF_WRAPPING)
            for end in (start, stop - 1):
                here = _Points({**points.indices, loop.index: end}, points.owners)
                values = self._of(check.subscript, here)
                is_safe &= (values >= 0) & (values < self.number(check.size))
            yield from self._under([loop], points[~is_safe])

    def _store(self, store: Store, at: _Points) -> None:
        array = self._nest.by_name[store.target.name]
        if array.name not in self._temporaries:
            shape = [self.number(size) for size in array.shape]
            check_fits(8 * math.prod(shape), "checking the subscripts")
            dtype = np.int64 if array.is_integer else self._real
            self._temporaries[array.name] = np.zeros([1, *shape], dtype)
        data = self._temporaries[array.name]
        for points in self._under(store.clauses, at):
            place, values = self._place(store.target, points), self._of(store.value, points)
            if store.combine:
                _function(store.combine).at(data, place, values)
            else:
                data[place] = values

    def _under(self, clauses: Sequence[Clause], at: _Points) -> Iterator[_Points]:
        if not len(at) or not clauses:
            yield from [at] if len(at) else []
            return
        clause = clauses[0]
        if not isinstance(clause, Range):
            yield from self._under(clauses[1:], at[self._of(clause, at)])
            return
        start, stop = self._of(clause.start, at), self._of(clause.stop, at)
        counts = np.minimum((stop - start).view(np.uint64), _ENDLESS).astype(int) * (stop > start)
        ends = np.cumsum(counts)
        for first in range(0, int(ends[-1]), _BATCH):
            flat = np.arange(first, min(first + _BATCH, int(ends[-1])))
            outer = np.searchsorted(ends, flat, "right")
            points, values = at[outer], start[outer] + flat - (ends - counts)[outer]
            inner = _Points({**points.indices, clause.index: values}, points.owners)
            yield from self._under(clauses[1:], inner)

    def _place(self, element: Element, at: _Points) -> tuple[Any, ...]:
        """Arrays are given a leading dim of 1, so that one with no dims is read like the rest."""
        return np.zeros(len(at), int), *(self._of(each, at) for each in element.subscripts)

    def _of(self, node: Expr, at: _Points) -> Any:
        if isinstance(node, Flag):
            return np.full(len(at), self.number(node))
        dtype = np.int64 if getattr(node, "is_integer", False) else self._real
        match node:
            case Number() | Uniform():
                return np.full(len(at), _converted(np.array(self.number(node)), dtype))
            case Index(name):
                return at.indices[name]
            case Element():
                return _converted(self._read(node, at), dtype)
            case Reduce():
                return self._reduced(node, at)
            case Apply("select", (test, *arms)):
                return self._chosen(self._of(test, at), arms, at, dtype)
            case Apply("and" | "or" as name, (test, other)):
                result = self._of(test, at).copy()
                if (open_ := result == (name == "and")).any():
                    result[open_] = self._of(other, at[open_])
                return result
        assert isinstance(node, Apply)
        args = [self._of(arg, at) for arg in node.args]
        if node.name in ("int", "real", "number"):
            return _converted(args[0], dtype)
        if node.name.startswith((TO_BITS, FROM_BITS)):
            stored = NUMPY_DTYPES[node.name.rpartition("_")[2]]
            ends = (stored, np.dtype(f"u{stored.itemsize}"))[:: 1 if node.is_integer else -1]
            return args[0].astype(ends[0]).view(ends[1]).astype(dtype)
        return _function(node.name)(*args)

    def _chosen(self, test: Any, arms: Sequence[Expr], at: _Points, dtype: Any) -> Any:
        result = np.zeros(len(at), dtype)
        for arm, taken in zip(arms, (test, ~test), strict=True):
            if taken.any():
                result[taken] = self._of(arm, at[taken])
        return result

    def _read(self, element: Element, at: _Points) -> Any:
        place = self._place(element, at)
        if element.name in self._temporaries:
            return self._temporaries[element.name][place]
        tensor: Tensor = self._plan.operands[element.name]
        if tensor.number is not None:
            return np.full(len(at), tensor.number)
        if tensor.is_positions and not isinstance(tensor.made_from, Noise):
            offsets = sum(i * step for i, step in zip(place, [0, *tensor.strides], strict=True))
            return offsets <= tensor.made_from.limit if tensor.made_from else offsets
        if tensor.data is None:
            raise NoData
        return tensor.data[None][place]

    def _reduced(self, node: Reduce, at: _Points) -> Any:
        dtype = np.dtype(np.int64 if getattr(node.value, "is_integer", False) else self._real)
        low, high = INT64 if dtype.kind == "i" else (-np.inf, np.inf)
        name = node.name.removeprefix("arg")
        totals = np.full(len(at), {"sum": 0, "prod": 1, "max": low, "min": high}[name], dtype)
        own = _Points(at.indices, np.arange(len(at)))
        for points in self._under(node.clauses, own):
            _function(name).at(totals, points.owners, self._of(node.value, points))
        if name == node.name:
            return totals
        over = node.clauses[0]
        assert isinstance(over, Range)
        first = np.full(len(at), INT64[1])
        for points in self._under(node.clauses, own):
            values = self._of(node.value, points)
            hits = points[(values == totals[points.owners]) | (values != values)]
            np.minimum.at(first, hits.owners, hits.indices[over.index])
        return np.where(first == INT64[1], self._of(over.start, at), first)


def _converted(values: Any, dtype: Any) -> Any:
    if np.dtype(dtype).kind != "i" or values.dtype.kind in "iub":
        return values.astype(dtype)
    wide = np.nan_to_num(values.astype(np.float64))
    return np.where(wide >= 2.0**63, INT64[1], np.maximum(wide, -(2.0**63)).astype(np.int64))


def _divide(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind == "i" else a / b


def _power(a: Any, b: Any) -> Any:
    if a.dtype.kind != "i":
        return a**b
    return np.where(b < 0, (abs(a) == 1) * a ** (b & 1), a ** np.maximum(b, 0))


def _rounding(name: str) -> Callable[[Any], Any]:
    return lambda a: a if a.dtype.kind == "i" else getattr(np, name)(a)


_WRITTEN_OUT: dict[str, Any] = {
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc", "round")},
    "divide": _divide,
    "pow": _power,
    "nonzero": lambda a: a != 0,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "erf": lambda a: np.vectorize(math.erf, [a.dtype])(a),
}


def _function(name: str) -> Any:
    return _WRITTEN_OUT.get(name) or getattr(np, _RENAMED.get(name, name))
