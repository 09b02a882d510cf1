"""What the functions in _shapes/ call: the twin of _rules/checks.py for sizes that may be symbols.

The call is known to be valid, so nothing here checks, and a view is only a shape and a dtype.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ._rules import checks, dtypes
from ._rules.checks import ABSENT, Tensor

_LARGEST = 2**63 - 1


def __getattr__(name: str) -> Any:
    """The functions on dtypes, dims and lists need no change."""
    return getattr(checks, name)


def _symbols() -> Any:
    """Not imported before it is needed, as it takes a second."""
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes


@dataclass(eq=False)
class Result(Tensor):
    dim_order: list[int] = field(default_factory=list)


@dataclass
class Plan:
    outputs: list[Result] = field(default_factory=list)


def new(shape: list[Any], dtype: str, dim_order: list[int]) -> Result:
    return Result(list(shape), dtype, [], dim_order=dim_order or [*range(len(shape))])


# Numbers


def is_symbolic(number: object) -> bool:
    return isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)


def _either(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *numbers: (symbolic if any(map(is_symbolic, numbers)) else plain)(*numbers)


def _is_never_more(a: Any, b: Any) -> bool:
    is_extreme = (isinstance(a, int) and a < -_LARGEST) or (isinstance(b, int) and b == _LARGEST)
    return is_extreme or bool(_symbols().statically_known_true(a <= b))


def _least(a: Any, b: Any) -> Any:
    return a if _is_never_more(a, b) else b if _is_never_more(b, a) else torch.sym_min(a, b)


def _greatest(a: Any, b: Any) -> Any:
    return b if _is_never_more(a, b) else a if _is_never_more(b, a) else torch.sym_max(a, b)


def _sample(number: Any) -> Any:
    """A plain number of the same type."""
    return number.node.pytype()


checked = _either(checks.checked, lambda number: number)
floor_divide = _either(checks.floor_divide, operator.floordiv)
modulo = _either(checks.modulo, operator.mod)
divide = _either(checks.divide, operator.truediv)
truncate = _either(checks.truncate, torch.sym_int)
ceil = _either(checks.ceil, math.ceil)
floor = _either(checks.floor, math.floor)
negate_scalar = _either(checks.negate_scalar, operator.neg)
real = _either(float, torch.sym_float)
least = _either(min, _least)
greatest = _either(max, _greatest)
scalar_vote = _either(checks.scalar_vote, lambda number: checks.scalar_vote(_sample(number)))
constant = _either(checks.constant, lambda number: checks.constant(_sample(number)))
# As in PyTorch's own ops, a size that depends on data is taken to differ from any other.
equal = _either(operator.eq, lambda a, b: _symbols().guard_or_false(a == b))


def same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def contains(items: Sequence[Any], number: Any) -> bool:
    return any(equal(item, number) for item in items)


def axis(name: str, dim: Any, rank: int) -> int:
    return checks.axis(name, operator.index(dim), rank)


def axes(name: str, dims: Sequence[Any], rank: int) -> list[int]:
    return checks.axes(name, [*map(operator.index, dims)], rank)


# Views


def reshape(tensor: Tensor, shape: Sequence[Any], *_: object) -> Tensor:
    return tensor if tensor is ABSENT else replace(tensor, shape=list(shape))


expand = strided = reshape


def permute(tensor: Tensor, dims: list[int]) -> Tensor:
    return tensor if tensor is ABSENT else reshape(tensor, [tensor.shape[dim] for dim in dims])


def slice(tensor: Tensor, dim: int, start: Any, count: Any, step: Any) -> Tensor:
    return reshape(tensor, [count if d == dim else n for d, n in enumerate(tensor.shape)])


def box(tensor: Tensor, starts: list[Any], counts: list[Any]) -> Tensor:
    return reshape(tensor, counts)


def flip(tensor: Tensor, dims: list[int]) -> Tensor:
    return tensor


def flat(tensor: Tensor) -> Tensor:
    return reshape(tensor, [tensor.numel])


def parts(tensor: Tensor) -> Tensor:
    if tensor.dtype in dtypes.PART_OF:
        return Tensor([*tensor.shape, 2], dtypes.PART_OF[tensor.dtype], [])
    return reshape(tensor, [*tensor.shape, 1])


def positions(shape: list[Any]) -> Tensor:
    return Tensor(list(shape), "int64", [])


def at_most(shape: list[Any], weights: list[Any], limit: Any) -> Tensor:
    return Tensor(list(shape), "bool", [])


def noise(shape: list[Any], seed: Any, word: int) -> Tensor:
    return Tensor(list(shape), "float32", [])


# Data. What is read from it is a symbol that PyTorch is never shown.


def _unknown_size(limit: int | None = None) -> Any:
    context = torch.library.get_ctx()
    symbols = context._shape_env
    with symbols.ignore_fresh_unbacked_symbols() if symbols else contextlib.nullcontext():
        return context.new_dynamic_size(max=limit)


def _limit(size: Any) -> int | None:
    if not is_symbolic(size):
        return int(size)
    upper = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(upper) if upper < _LARGEST else None


def count_nonzero(tensor: Tensor) -> Any:
    limit = _limit(tensor.numel)
    return 0 if limit == 0 else _unknown_size(limit)


def item(*_: object) -> Any:
    return _unknown_size() - _unknown_size()


data_total = highest = taken_total = first_outside = first_taken_outside = first_shared = item


def all_distinct(tensor: Tensor) -> bool:
    return True


def trim(results: Sequence[Result]) -> None:
    """They share the length that the kernel decides."""
    limit = _limit(results[0].shape[0])
    length = 0 if limit == 0 else torch.library.get_ctx().new_dynamic_size(max=limit)
    for result in results:
        result.shape[0] = length


def rename_unknown_sizes(results: Sequence[Result], values: Sequence[Any]) -> None:
    """PyTorch reads each new symbol off a result, so it must be the whole of one size."""
    unknowns_in = _symbols().free_unbacked_symbols
    given = [v for v in tree_leaves(values) if is_symbolic(v) or isinstance(v, torch.Tensor)]
    known, renamed = set(unknowns_in(given)), dict[object, Any]()
    for result in results:
        for dim, size in enumerate(result.shape):
            if not set(unknowns_in(size)) <= known:
                if size.node.expr not in renamed:
                    fresh = torch.library.get_ctx().new_dynamic_size(max=_limit(size))
                    renamed[size.node.expr] = fresh
                result.shape[dim] = renamed[size.node.expr]
