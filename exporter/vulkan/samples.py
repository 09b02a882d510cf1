"""A call of a realistic size for each op and dtype, for when the user gives none."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

import numpy as np

from opforge.checker.bench.workloads import load_workload
from opforge.checker.cases.valid import accepted_dtypes, fit_indices, generate_valid
from opforge.checker.tensors import map_tensors, tensors_in
from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.binding import Arguments, bind
from opforge.core.errors import OpError
from opforge.core.graph import program_of_call
from opforge.core.op import OpDef
from opforge.core.paths import REGISTRY
from opforge.core.schema import REQUIRED, Kind, Param
from opforge.runner.catalog import load_catalog

from ..selection import Example

_ROWS, _WIDTHS = 128, (768, 384, 64)
_BATCHES = 4
_MOST_GUESSES = 81
_GUESSES: dict[Kind, Any] = {Kind.BOOL: False, Kind.INT: 2, Kind.FLOAT: 0.5, Kind.SCALAR: 2}


def samples(op: OpDef, names: Sequence[str]) -> Iterator[tuple[str, Example]]:
    """For each of those dtypes that the op takes."""
    typical = _typical_call(op)
    typed = _typed(op, typical)
    if typed and not set(names) & set(typed[0].dtypes):  # it takes only indices or complex numbers
        names = typed[0].dtypes
    for dtype in names:
        arguments = _in_dtype(op, typical, dtype)
        if (
            arguments is None
            and typed
            and dtype in typed[0].dtypes
            and dtype in accepted_dtypes(op)
        ):
            arguments = generate_valid(op, np.random.default_rng(0), plain=True, dtype=dtype)
        if arguments is not None:
            yield dtype, Example(*program_of_call(op, arguments))


def _typical_call(op: OpDef) -> Arguments:
    """That of the benchmarks, for a built-in op."""
    if op.registry == REGISTRY:
        for item in load_workload(load_catalog(), "catalogue", ops=[op.schema.name]).items:
            return item.arguments
    rng = np.random.default_rng(0)
    params = op.schema.params
    required = [param for param in params if param.default is REQUIRED]
    ends = {param.pattern[-1]: None for param in required if param.pattern}
    named = [dim for dim in ends if isinstance(dim, str) and dim.isidentifier() and dim != "_"]
    for sizes in islice(product(_WIDTHS, repeat=len(named)), _MOST_GUESSES):
        widths = dict(zip(named, sizes, strict=True))
        with contextlib.suppress(OpError):
            given = {param.name: _guess(param, widths) for param in required}
            arguments = bind(op.schema, (), given | {p.name: 0 for p in params if p.is_seed})
            fit_indices(op, arguments, given, rng)
            op.plan(arguments)
            return arguments
    return generate_valid(op, rng, plain=True)


def _guess(param: Param, widths: Mapping[str, int]) -> object:
    """Rows of a transformer's width, worked on along the last dim."""
    if param.kind is not Kind.TENSOR:
        return -1 if param.axis_of else next(iter(param.choices), _GUESSES.get(param.kind))
    pattern = ("_", "_") if param.pattern is None else param.pattern
    shape: list[int] = []
    for dim in pattern:
        if isinstance(dim, int):
            shape.append(dim)
        elif dim.startswith("*"):
            shape += [_ROWS, _WIDTHS[0]][: max(3 - len(pattern), 0)]
        else:
            is_last = len(shape) >= len(pattern) - 1
            shape.append(
                widths.get(dim, _WIDTHS[0] if is_last else _outer(len(shape), len(pattern)))
            )
    dtype = "float32" if "float32" in param.dtypes else param.dtypes[-1]
    return np.zeros(shape, NUMPY_DTYPES[dtype])


def _outer(dim: int, rank: int) -> int:
    """In four dims or more, those before the rows are batches and heads."""
    return _BATCHES if rank >= 4 and dim < rank - 2 else _ROWS


def _typed(op: OpDef, arguments: Arguments) -> list[Param]:
    """The tensor parameters that have the call's main dtype, as opposed to indices and masks."""
    given = [p for p in op.schema.params if p.dtypes and tensors_in(arguments[p.name])]
    if not given:
        return []
    main = max(given, key=lambda param: len(param.dtypes))
    dtype = tensors_in(arguments[main.name])[0].dtype
    return [main, *(p for p in given if tensors_in(arguments[p.name])[0].dtype == dtype)]


def _in_dtype(op: OpDef, typical: Arguments, dtype: str) -> Arguments | None:
    def converted(array: Array) -> Array:
        """Values matter only as masks, counts and divisors, and every dtype has 0 and 1."""
        return (
            array if array.dtype.name == dtype else array.astype(bool).astype(NUMPY_DTYPES[dtype])
        )

    arguments, typed = dict(typical), _typed(op, typical)
    if typed and dtype not in typed[0].dtypes:
        return None
    for param in typed:
        if dtype in param.dtypes:
            arguments[param.name] = map_tensors(converted, typical[param.name])
    if not typed:  # a factory
        arguments |= {p.name: NUMPY_DTYPES[dtype] for p in op.schema.params if p.kind is Kind.DTYPE}
    try:
        op.plan(arguments)
    except OpError:
        return None
    return arguments
