"""The `reference` backend: the generated Python checks, then a NumPy function."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ...generator import dtypes
from ...generator.errors import BadInput, OpError, Unsupported, did_you_mean
from ...generator.schema import Kind
from ...generator.tensor import Tensor
from .. import references
from ..arrays import NUMPY_DTYPES, Array, Result
from ..binding import Arguments
from ..memory import check_fits
from ..op import Op
from ..overlap import separated
from .base import Backend

_users_functions: WeakKeyDictionary[Op, Callable[..., Any]] = WeakKeyDictionary()


class ReferenceBackend(Backend):
    def lacks(self, op: Op) -> str | None:
        return None if has_reference(op) else "its entry names no reference"

    def run(self, op: Op, arguments: Arguments) -> Result:
        schema = op.schema
        apart = separated(schema, arguments)
        plan = op.plan(apart, has_data=False)
        planned = plan.outputs
        size = sum(tensor.numel * dtypes.ITEM_SIZE[tensor.dtype] for tensor in planned)
        check_fits(size, f"{schema.short_name}: the call")
        if plan.left_out_rules:  # as in C, those that read data come after the results are made
            plan = op.plan(apart)
        if schema.reference:  # built-in references do this for themselves, as a second opinion
            apart = plan.normalise(apart)
        try:
            answer = _evaluate(op, _function(op), apart)
        except MemoryError:  # its working arrays may be far larger than the results
            if size or schema.returned_argument:
                cause = "the reference needs more than the available memory (a limit)"
                raise OpError(f"{schema.short_name}: {cause}") from None
            empties = [np.empty(tensor.shape, NUMPY_DTYPES[tensor.dtype]) for tensor in planned]
            answer = empties if schema.returns_list or len(empties) > 1 else empties[0]
        if schema.returned_argument:
            written: Result = arguments[schema.returned_argument]
            return written
        several = schema.returns_list or len(schema.results) > 1
        answers = list(answer) if several and isinstance(answer, list | tuple) else [answer]
        if len(answers) != len(planned):
            raise BadInput(
                f"{schema.short_name}: the reference gave {len(answers)} results, "
                f"but the rules make {len(planned)}"
            )
        results = [_result(op, *pair) for pair in zip(answers, planned, strict=True)]
        return results if schema.returns_list else tuple(results) if several else results[0]


def has_reference(op: Op) -> bool:
    return op.schema.reference is not None or references.find(op.schema.name) is not None


def magnitudes(op: Op, arguments: Arguments) -> list[Array | None] | None:
    """For each result, the size of what was added up to make it: rounding errors follow that."""
    built_in = None if op.schema.reference else references.find(op.schema.name)
    if built_in is None or built_in.magnitude is None:
        return None
    scales = _evaluate(op, built_in.magnitude, arguments)
    listed = scales if isinstance(scales, list | tuple) else [scales]
    return [None if scale is None else np.asarray(scale) for scale in listed]


def _function(op: Op) -> Callable[..., Any]:
    if op.schema.reference is not None:
        if op not in _users_functions:
            _users_functions[op] = _load_function(op, op.schema.reference)
        return _users_functions[op]
    if built_in := references.find(op.schema.name):
        return built_in.function
    raise Unsupported(
        f"{op.schema.short_name} has no reference; add 'reference: file.py:function' to its entry"
    )


def _load_function(op: Op, reference: str) -> Callable[..., Any]:
    file, _, name = reference.rpartition(":")
    path = op.registry.parent / file
    name_in_python = f"opforge_reference_{len(_users_functions)}_{path.stem}"
    module = sys.modules[name_in_python] = types.ModuleType(name_in_python)
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))  # so that it can import the files beside it
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
        problem = f"cannot load its reference {path}: {cause}"
        raise BadInput(f"{op.schema.short_name}: {problem}") from error
    finally:
        sys.path.remove(str(path.parent))
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        hint = did_you_mean(name, vars(module))
        raise BadInput(f"{op.schema.short_name}: {path} has no function '{name}'{hint}")
    return function


def _evaluate(op: Op, function: Callable[..., Any], arguments: Arguments) -> Any:
    is_users = op.schema.reference is not None
    args, kwargs = [], {}
    for param in op.schema.params:
        value = arguments[param.name]
        if param.kind in (Kind.TENSOR, Kind.TENSORS) and not param.mutable:
            value = _as_arrays(value, widen=is_users)
        if param.keyword_only:
            kwargs[param.name] = value
        else:
            args.append(value)
    try:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)
    except Exception as error:
        if not is_users:
            raise
        cause = f"its reference {op.schema.reference} raised {type(error).__name__}: {error}"
        raise BadInput(f"{op.schema.short_name}: {cause}") from error


def _as_arrays(value: Any, widen: bool) -> Any:
    """A user's function gets floats as float64, so that it can be written with no thought of
    rounding."""
    if value is None or isinstance(value, list):
        return value and [_as_arrays(item, widen) for item in value]
    if not isinstance(value, np.ndarray):
        return np.array(value) if widen else references.number_tensor(value)
    return value.astype(np.float64) if widen and value.dtype.name in dtypes.FLOATS else value


def _result(op: Op, answer: Any, planned: Tensor) -> Array:
    """In fresh memory, laid out as planned. An answer of the wrong shape, or a built-in one of the
    wrong dtype, is passed on as it is, for the comparison to report."""
    array = np.asarray(answer)
    dtype = NUMPY_DTYPES[planned.dtype]
    if list(array.shape) != planned.shape or (array.dtype != dtype and not op.schema.reference):
        return array.copy()
    order = sorted(range(planned.rank), key=lambda dim: -planned.strides[dim])
    result = np.empty([planned.shape[dim] for dim in order], dtype).transpose(np.argsort(order))
    if op.schema.writes_values:
        with np.errstate(all="ignore"):
            result[...] = array
    return result
