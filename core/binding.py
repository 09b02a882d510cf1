"""Matches Python arguments to a schema, and makes each one plain."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from . import dtypes
from .arrays import DTYPE_NAMES, NUMPY_DTYPES, Array, describe, dtype_named
from .errors import OpError, did_you_mean
from .refusals import FLOAT8_IS_STORED
from .schema import MAX_RANK, MAX_TENSORS, REQUIRED, Kind, Param, Schema
from .sizes import is_symbolic
from .tensor import Tensor
from .torch_tensors import is_torch_tensor, memory_of, values_of, why_unwritable

# Every parameter, in order: an ndarray (or a Python number that stands for a tensor), a list of
# those, a list of ints, floats or bools, a bool, int, float or str, a NumPy dtype, or None.
Arguments = dict[str, Any]
Place = tuple[str, int | None]  # a parameter, and a position if it is a list

_EXPECTED = {
    Kind.BOOL: "True or False",
    Kind.INT: "an integer",
    Kind.FLOAT: "a number",
    Kind.SCALAR: "a number",
    Kind.STR: "a string",
    Kind.DTYPE: f"one of {', '.join(dtypes.ALL)}",
    Kind.INTS: "a list of integers",
    Kind.TENSOR: "a tensor: a NumPy array, or a CPU object with DLPack",
    Kind.TENSORS: "a list of tensors",
    Kind.FLOATS: "a list of numbers",
}


class _Wrong(Exception):
    """What follows the argument's name in the message."""


def bind(schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    op = schema.short_name
    positional = [param.name for param in schema.params if not param.keyword_only]
    if len(args) > len(positional):
        takes = f"at most {len(positional)} arguments by position ({', '.join(positional)})"
        raise OpError(f"{op}: takes {takes}, but got {len(args)}")
    given = dict(zip(positional, args, strict=False))
    for name, value in kwargs.items():
        if name in given:
            raise OpError(f"{op}: {name} was given twice, by position and by name")
        if schema.param(name) is None:
            known = [param.name for param in schema.params]
            hint = did_you_mean(name, known) or f"; it takes {', '.join(known)}"
            raise OpError(f"{op}: there is no argument '{name}'{hint}")
        given[name] = value
    arguments = {}
    for param in schema.params:
        if param.is_seed:
            given["seed"] = _seed(given.get("seed"))
        if param.name not in given and param.default is REQUIRED:
            raise OpError(f"{op}: the argument '{param}' is missing")
        try:
            arguments[param.name] = _plain(param, given.get(param.name, param.default))
        except _Wrong as wrong:
            raise OpError(f"{op}: {param.name}{wrong}") from None
    return arguments


def _seed(given: Any) -> Any:
    """A fresh one for None. Seeds up to 2**64 wrap to the int64 with the same bits."""
    if given is None:
        return int.from_bytes(os.urandom(8)) >> 1
    is_high = isinstance(given, int | np.integer) and 2**63 <= int(given) < 2**64
    return int(given) - 2**64 if is_high else given


def plain_default(param: Param) -> Any:
    return NotImplemented if param.default is REQUIRED else _plain(param, param.default)


def tensors_of(schema: Schema, arguments: Arguments) -> Iterator[tuple[Param, str, Any]]:
    """Each tensor argument and each element of a list of them, with its name for messages."""
    for param in schema.params:
        value = arguments[param.name]
        if param.kind is Kind.TENSOR and value is not None:
            yield param, param.name, value
        elif param.kind is Kind.TENSORS and value is not None:
            given = ((i, item) for i, item in enumerate(value) if item is not None)
            yield from ((param, f"{param.name}[{i}]", item) for i, item in given)


def with_tensors(
    schema: Schema, arguments: Arguments, change: Callable[[Param, Place, Any], Any]
) -> Arguments:
    """A copy in which `change` has replaced each tensor, and each entry of a list of them."""
    changed = dict(arguments)
    for param in schema.params:
        name, value = param.name, arguments[param.name]
        if param.kind is Kind.TENSOR and value is not None:
            changed[name] = change(param, (name, None), value)
        elif param.kind is Kind.TENSORS and value is not None:
            changed[name] = [change(param, (name, at), item) for at, item in enumerate(value)]
    return changed


def as_array(owner: str, name: str, value: Any, mutable: bool) -> Array:
    """A tensor that is no argument of an op, so that no number may stand for it."""
    try:
        array = _tensor(value, mutable, takes_complex=True)
        if not isinstance(array, np.ndarray):
            raise _mismatch(value, Kind.TENSOR)
    except _Wrong as wrong:
        raise OpError(f"{owner}: {name}{wrong}") from None
    return array


def memory_behind(value: Any) -> Array:
    """The caller's own memory, for a value that `as_array` accepts and may have copied."""
    if isinstance(value, np.ndarray):
        return value
    return memory_of(value) if is_torch_tensor(value) else np.from_dlpack(value)


def written_values(schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """What a call that binds gave for its `Mut` parameters, as it gave them."""
    positional = (param.name for param in schema.params if not param.keyword_only)
    given = {**dict(zip(positional, args, strict=False)), **kwargs}
    return [given.get(param.name) for param in schema.params if param.mutable]


def _plain(param: Param, value: Any) -> Any:
    if value is None and param.optional:
        return None

    def tensor(item: Any) -> Any:
        if item is None and param.holes:
            return None
        plain = _tensor(item, param.mutable, dtypes.COMPLEX[0] in param.dtypes)
        if isinstance(plain, Tensor | np.ndarray):
            _refuse_float8(param, plain.dtype)
        return plain

    match param.kind:
        case Kind.TENSOR:
            return tensor(value)
        case Kind.TENSORS if isinstance(value, list | tuple):
            if len(value) > MAX_TENSORS:
                raise _Wrong(f" has {len(value)} tensors, but the limit is {MAX_TENSORS}")
            return _each(value, tensor)
        case Kind.INTS | Kind.FLOATS:
            each = (
                Kind.BOOL if param.truths else Kind.INT if param.kind is Kind.INTS else Kind.FLOAT
            )
            if isinstance(value, np.ndarray) and value.ndim == 1:
                _refuse_masked(value)
                value = value.tolist()
            if isinstance(value, list | tuple | range):
                return _each(value, lambda item: _number(item, each))
            if param.takes_one_number and isinstance(value, int | np.integer):
                return [_number(value, Kind.INT)]
        case Kind.DTYPE:
            if (dtype := plain_dtype(value)) is not None and dtype.kind != "c":
                _refuse_float8(param, dtype)
                return dtype
        case Kind.STR:
            text = _torch_name(value) or value
            if isinstance(text, str) and text.isprintable():
                return str(text)
        case Kind.BOOL | Kind.INT | Kind.FLOAT | Kind.SCALAR:
            return _number(value, param.kind)
    raise _mismatch(value, param.kind)


def _refuse_float8(param: Param, dtype: str | np.dtype[Any]) -> None:
    name = dtype if isinstance(dtype, str) else dtype.type.__name__
    if name in dtypes.FLOAT8 and not param.takes_float8:
        raise _Wrong(f" is {name}, {FLOAT8_IS_STORED}")


def _each(items: Sequence[Any], convert: Any) -> list[Any]:
    converted: list[Any] = []
    try:
        converted.extend(map(convert, items))
    except _Wrong as wrong:
        raise _Wrong(f"[{len(converted)}]{wrong}") from None
    return converted


def _mismatch(value: Any, kind: Kind) -> _Wrong:
    import reprlib

    shown = describe(value) if isinstance(value, np.ndarray) else reprlib.repr(value)
    shown = str(value) if isinstance(value, Tensor | np.dtype) else shown
    hint = did_you_mean(value, dtypes.ALL) if kind is Kind.DTYPE and isinstance(value, str) else ""
    return _Wrong(f" is {shown}, but must be {_EXPECTED[kind]}{hint}")


def _number(value: Any, kind: Kind) -> bool | int | float:
    number = value.item() if isinstance(value, np.generic) else value
    if isinstance(number, bool):
        if kind in (Kind.BOOL, Kind.SCALAR, Kind.TENSOR):
            return number
    elif isinstance(number, int) and kind is not Kind.BOOL:
        if not -(2**63) <= number < 2**63:
            shown = number if number.bit_length() < 200 else f"a {number.bit_length()}-bit integer"
            raise _Wrong(f" is {shown}, but the limit is what fits int64")
        if kind is Kind.FLOAT:
            return float(number)
        return number if is_symbolic(number) else int(number)
    elif isinstance(number, float) and kind not in (Kind.BOOL, Kind.INT):
        return float(number)
    raise _mismatch(value, kind)


def _torch_name(value: Any) -> str | None:
    """Such as "float32" or "channels_last", for PyTorch's dtypes, layouts, devices and formats."""
    is_torch = type(value).__module__ == "torch" and not hasattr(value, "shape")
    return str(value).removeprefix("torch.") if is_torch else None


def plain_dtype(value: Any) -> np.dtype[Any] | None:
    if isinstance(word := _torch_name(value) or (value if isinstance(value, str) else None), str):
        return dtype_named(word)
    if isinstance(value, np.dtype | type):
        return NUMPY_DTYPES.get(np.dtype(value).name)
    return None


def _tensor(value: Any, mutable: bool, takes_complex: bool) -> Any:
    if isinstance(value, Tensor):  # a value of a program
        if value.dtype in dtypes.COMPLEX and not takes_complex:
            raise _Wrong(f" is {value}, but its dtype must be {_EXPECTED[Kind.DTYPE]}")
        return value
    if not isinstance(value, np.ndarray):
        if not hasattr(value, "__dlpack__"):
            if mutable:
                raise _mismatch(value, Kind.TENSOR)
            return _number(value, Kind.TENSOR)
        value = _from_dlpack(value, mutable)
    _refuse_masked(value)
    array = np.asarray(value)
    is_known = array.dtype in DTYPE_NAMES or array.dtype.name in NUMPY_DTYPES
    if not is_known or (array.dtype.kind == "c" and not takes_complex):
        raise _Wrong(f" is {describe(array)}, but its dtype must be {_EXPECTED[Kind.DTYPE]}")
    if array.ndim > MAX_RANK:
        raise _Wrong(f" has {array.ndim} dims, but the limit is rank {MAX_RANK}")
    if mutable and not array.flags.writeable:
        raise _Wrong(" is read-only, but must be written in place")
    return (
        array if mutable or array.dtype.isnative else array.astype(NUMPY_DTYPES[array.dtype.name])
    )


def _refuse_masked(array: Array) -> None:
    masked = sys.modules.get("numpy.ma")  # which NumPy imports only on demand
    if masked and isinstance(array, masked.MaskedArray):
        raise _Wrong(" is a masked array, but no op obeys a mask; pass its filled(value) or data")


def _from_dlpack(value: Any, mutable: bool) -> Array:
    try:
        if not is_torch_tensor(value):
            return np.from_dlpack(value)
        if mutable and (cause := why_unwritable(value)):
            raise _Wrong(f" {cause}")
        return values_of(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise _Wrong(f" cannot be read as a CPU tensor: {error}") from None
