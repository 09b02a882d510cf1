"""One call on a backend, judged by the reference and by what every call promises."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import references
from ..arrays import Array, Result, flatten
from ..backends import get_backend
from ..backends.reference import has_reference, magnitudes
from .compare import Comparison, compare, same_bits

if TYPE_CHECKING:
    from ..backends import Backend
    from ..binding import Arguments
    from ..op import Op

MOVING_FAMILIES = ("copy", "gather")


@dataclass(frozen=True)
class Verdict:
    result: Result
    arguments: Arguments  # as the backend left them
    comparison: Comparison | None  # None: there is no reference, and no promise was broken


def verify(op: Op, arguments: Arguments, backend: Backend) -> Verdict:
    """Leaves the arguments that the op writes as they were. Refusals propagate."""
    used = fresh_arguments(op, arguments)
    spare = {name: _map_tensors(np.copy, value) for name, value in arguments.items()}
    result = backend.run(op, used)
    if problem := next(_broken_promises(op, result, used, spare), None):
        return Verdict(result, used, Comparison(problem, np.inf))
    if not has_reference(op):
        return Verdict(result, used, None)
    return Verdict(result, used, _judge(op, _effects(op, result, used), spare))


def fresh_arguments(op: Op, arguments: Arguments) -> Arguments:
    """The same call, with its own copy of each argument that is written in place."""
    written = {param.name for param in op.schema.params if param.mutable}
    return {
        name: _map_tensors(_copy_with_layout, value) if name in written else value
        for name, value in arguments.items()
    }


def is_exact(op: Op) -> bool:
    """Whether float results have one right value."""
    built_in = None if op.schema.reference else references.find(op.schema.name)
    return op.schema.family in MOVING_FAMILIES or (built_in is not None and built_in.exact)


def _judge(op: Op, got: dict[str, Array], arguments: Arguments) -> Comparison:
    def evaluate(arguments: Arguments) -> list[Array]:
        own = fresh_arguments(op, arguments)
        return list(_effects(op, get_backend("reference").run(op, own), own).values())

    def against(scales: list[Array | None]) -> Comparison:
        return compare(
            list(got.values()),
            expected,
            magnitudes=scales + [None] * (len(got) - len(scales)),
            exact=is_exact(op),
            values=op.schema.writes_values,
            names=list(got),
        )

    expected = evaluate(arguments)
    # Magnitudes only widen what is allowed, and can cost more than the reference itself.
    comparison = against([])
    if comparison.ok or is_exact(op) or _forms(list(got.values())) != _forms(expected):
        return comparison
    if op.schema.reference is None:
        return against(magnitudes(op, arguments) or [])
    from .sensitivity import measured_magnitudes

    return against(measured_magnitudes(evaluate, arguments, expected))


def _forms(arrays: list[Array]) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
    return [(array.shape, array.dtype) for array in arrays]


def _effects(op: Op, result: Result, arguments: Arguments) -> dict[str, Array]:
    """What a call produced, by name: its results, then the arguments that it wrote."""
    effects = dict(_named_results(op, result))
    for param in op.schema.params:
        if param.mutable:
            for name, tensor in _named(param.name, arguments[param.name]):
                effects.setdefault(name, tensor)
    return effects


def _broken_promises(op: Op, result: Any, used: Arguments, before: Arguments) -> Iterator[str]:
    schema = op.schema
    container = list if schema.returns_list else np.ndarray if len(schema.results) == 1 else tuple
    if not isinstance(result, container):
        yield f"the result is of type {type(result).__name__}, expected {container.__name__}"
        return
    if isinstance(result, tuple) and len(result) != len(schema.results):
        yield f"{len(result)} results, expected {len(schema.results)}"
        return
    for item in flatten(result):
        if not isinstance(item, np.ndarray):
            yield f"the result holds a {type(item).__name__}, expected only ndarrays"
            return

    for param in schema.params:
        if not param.mutable:
            after = _named(param.name, used[param.name])
            for (name, now), (_, then) in zip(after, _named("", before[param.name]), strict=True):
                if not same_bits(now, then):
                    yield f"the input {name} was changed"

    inputs = [pair for name, value in used.items() for pair in _named(name, value)]
    written = {param.name for param in schema.params if param.mutable}
    by_name = dict(inputs)
    for name, array in _named_results(op, result):
        if name.partition("[")[0] in written:
            if name not in by_name or not _same_memory(array, by_name[name]):
                yield f"the result {name} is not the argument of that name"
        else:
            for source, tensor in inputs:
                if np.may_share_memory(array, tensor):
                    yield f"the result {name} shares memory with the input {source}"


def _same_memory(a: Array, b: Array) -> bool:
    return a is b or (a.shape == b.shape and same_bits(a, b) and np.may_share_memory(a, b))


def _named_results(op: Op, result: Result) -> list[tuple[str, Array]]:
    if op.schema.returns_list:
        return _named(op.schema.results[0], result)
    return list(zip(op.schema.results, flatten(result), strict=True))


def _named(name: str, value: Any) -> list[tuple[str, Array]]:
    """The tensors in an argument."""
    if isinstance(value, list):
        return [pair for i, item in enumerate(value) for pair in _named(f"{name}[{i}]", item)]
    return [(name, value)] if isinstance(value, np.ndarray) else []


def _map_tensors(function: Callable[[Array], Array], value: Any) -> Any:
    if isinstance(value, list):
        return [_map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, np.ndarray) else value


def _copy_with_layout(array: Array) -> Array:
    """Keeps strides, misalignment and the read-only flag: each may decide a kernel's path."""
    if array.size == 0:
        copy = array.copy()
    else:
        low, high = np.lib.array_utils.byte_bounds(array)
        misalignment = low % array.itemsize
        memory = np.zeros(misalignment + high - low, np.uint8)
        offset = misalignment + array.ctypes.data - low
        copy = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
        copy[...] = array
    copy.flags.writeable = array.flags.writeable
    return copy
