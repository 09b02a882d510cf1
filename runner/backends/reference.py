"""The `reference` backend: the generated Python checks, then a NumPy function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import NUMPY_DTYPES, Array, Result, empty_array, flatten, total_bytes
from opforge.core.binding import Arguments
from opforge.core.errors import OpError, Unsupported, did_you_mean
from opforge.core.op import OpDef
from opforge.core.overlap import separated
from opforge.core.schema import Kind
from opforge.core.system.memory import check_fits
from opforge.core.system.user_code import describe_error, run_file
from opforge.core.tensor import Tensor

from .. import references
from ..references.numbers import keeping_digits
from .base import Backend, as_result

_users_functions: WeakKeyDictionary[OpDef, Callable[..., Any]] = WeakKeyDictionary()
_least_float: ContextVar[type] = ContextVar("least_float", default=np.float64)


class ReferenceBackend(Backend):
    def lacks(self, op: OpDef) -> str | None:
        return None if has_reference(op) else "its entry names no reference"

    def run(self, op: OpDef, arguments: Arguments) -> Result:
        schema = op.schema
        apart = separated(schema, arguments)
        plan = op.plan(apart, has_data=False)
        planned = plan.outputs
        size = total_bytes(planned)
        check_fits(size, f"{schema.short_name}: the call")
        if plan.left_out_rules:  # they read data, so as in C they come after the memory check
            plan = op.plan(apart)
        if schema.reference:  # built-in references do this for themselves, as a second opinion
            apart = plan.normalise(apart)
        try:
            answer = _evaluate(op, _function(op), apart)
        except MemoryError:  # its working arrays may be far larger than the results
            if size or schema.returned_argument:
                cause = "the reference needs more than the available memory (a limit)"
                raise OpError(f"{schema.short_name}: {cause}") from None
            empties = [empty_array(tensor) for tensor in planned]
            answer = empties if schema.returns_list or len(empties) > 1 else empties[0]
        if schema.returned_argument:
            return as_result(op, arguments, [])
        answers = _listed(op, answer)
        if len(answers) != len(planned):
            cause = f"the reference gave {len(answers)} results, but the rules make {len(planned)}"
            raise op.mistake("reference", cause)
        for number, name in enumerate(schema.results):
            if name in schema.trimmed:
                planned[number] = _trimmed(planned[number], answers[number])
        results = [_result(op, *pair) for pair in zip(answers, planned, strict=True)]
        return as_result(op, arguments, results)


@contextlib.contextmanager
def in_float32() -> Iterator[None]:
    """Meanwhile, a user's function gets floats in the precision that kernels compute in."""
    token = _least_float.set(np.float32)
    try:
        yield
    finally:
        _least_float.reset(token)


def has_reference(op: OpDef) -> bool:
    return op.schema.reference is not None or references.find(op.schema.name) is not None


def unrounded(
    op: OpDef, arguments: Arguments, change: Callable[[Array], Array] | None = None
) -> list[Array]:
    """The results and then the written arguments of a valid call, as float64 that was never
    rounded to 16 bits. A user's function gets each float tensor through `change`."""
    schema = op.schema
    own = op.plan(arguments).normalise(arguments) if schema.reference else dict(arguments)
    written = [param.name for param in schema.params if param.mutable]
    for name in own if change else written:
        own[name] = _copied(own[name], change)
    with keeping_digits():
        answer = _evaluate(op, _function(op), own)
    if returned := schema.returned_argument:
        answers, written = [], sorted(written, key=lambda name: name != returned)
    else:
        answers = _listed(op, answer)
    answers += [x for name in written if own[name] is not None for x in flatten(own[name])]
    return [np.asarray(np.real(x)).astype(np.float64, copy=False) for x in answers]


def _copied(value: Any, change: Callable[[Array], Array] | None) -> Any:
    if isinstance(value, list):
        return [_copied(item, change) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    if not dtypes.is_float(value.dtype.name):
        return value.copy()
    return change(value.astype(np.float64)) if change else value.astype(np.float64)


def _listed(op: OpDef, answer: Any) -> list[Any]:
    several = op.schema.returns_list or len(op.schema.results) > 1
    return list(answer) if several and isinstance(answer, list | tuple) else [answer]


def stated_error_scales(op: OpDef, arguments: Arguments) -> list[Array | None] | None:
    """For each result, the size of what was added up to make it: rounding errors follow that."""
    built_in = None if op.schema.reference else references.find(op.schema.name)
    if built_in is None or built_in.error_scale is None:
        return None
    scales = _evaluate(op, built_in.error_scale, arguments)
    listed = scales if isinstance(scales, list | tuple) else [scales]
    return [None if scale is None else np.asarray(scale) for scale in listed]


def _function(op: OpDef) -> Callable[..., Any]:
    if op.schema.reference is not None:
        if op not in _users_functions:
            _users_functions[op] = load_function(op, "reference", op.schema.reference)
        return _users_functions[op]
    if built_in := references.find(op.schema.name):
        return built_in.function
    raise Unsupported(
        f"{op.schema.short_name} has no reference; add 'reference: file.py:function' to its entry"
    )


def load_function(op: OpDef, key: str, spelling: str) -> Callable[..., Any]:
    """The function that a key of the op's entry names as "file.py:function"."""
    file, _, name = spelling.rpartition(":")
    path = op.registry.parent / file
    try:
        module = run_file(path)
    except (Exception, SystemExit) as error:
        cause = describe_error(error, path)
        if isinstance(error, OSError) and not path.is_file():
            advice = did_you_mean(file, (each.name for each in op.registry.parent.glob("*.py")))
            cause = f"{error.strerror}{advice or '; its path starts at the registry'}"
        raise op.mistake(key, f"cannot load its {key} {path}: {cause}") from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        hint = did_you_mean(name, vars(module)) or f"; add `def {name}(...)` there"
        raise op.mistake(key, f"{path} has no function '{name}'{hint}", 1, len(file) + 1)
    return function


def _evaluate(op: OpDef, function: Callable[..., Any], arguments: Arguments) -> Any:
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
            answer = function(*args, **kwargs)
    except Exception as error:
        if not is_users:
            raise
        reference = str(op.schema.reference)
        cause = describe_error(error, op.registry.parent / reference.rpartition(":")[0])
        if isinstance(error, TypeError) and error.__traceback__ and not error.__traceback__.tb_next:
            given = [
                *(p.name for p in op.schema.params[: len(args)]),
                *(f"{k}=..." for k in kwargs),
            ]
            cause += f"; it is called with ({', '.join(given)})"
        raise op.mistake("reference", f"its reference {reference} raised {cause}") from error
    if is_users and answer is None and not op.schema.returned_argument:
        raise op.mistake("reference", "its reference returned None; return the result")
    return answer


def _as_arrays(value: Any, widen: bool) -> Any:
    """A user's function gets floats as float64, so that it can be written with no thought of
    rounding."""
    if value is None or isinstance(value, list):
        return value and [_as_arrays(item, widen) for item in value]
    if not isinstance(value, np.ndarray):
        return np.array(value) if widen else references.number_tensor(value)
    if widen and dtypes.is_float(value.dtype.name):
        return value.astype(np.float64 if value.itemsize == 8 else _least_float.get())
    return value


def _trimmed(planned: Tensor, answer: Any) -> Tensor:
    length = min([*np.shape(answer)[:1], planned.shape[0]])
    return Tensor.dense([length, *planned.shape[1:]], planned.dtype)


def _result(op: OpDef, answer: Any, planned: Tensor) -> Array:
    """In fresh memory, laid out as planned. An answer of the wrong shape, or a built-in one of the
    wrong dtype, is passed on as it is, for the comparison to report."""
    array = np.asarray(answer)
    dtype = NUMPY_DTYPES[planned.dtype]
    if list(array.shape) != planned.shape or (array.dtype != dtype and not op.schema.reference):
        return array.copy()
    result = empty_array(planned)
    if op.schema.writes_values:
        with np.errstate(all="ignore"):
            result[...] = array
    return result
