"""`out=`: results delivered into the caller's arrays."""

from __future__ import annotations

from typing import Any

from opforge.core.arrays import Array, Result, describe, flatten
from opforge.core.binding import Arguments, as_array, tensors_of
from opforge.core.errors import OpError
from opforge.core.op import OpDef
from opforge.core.overlap import require_distinct

from .backends import Backend


def require_buffers(op: OpDef, arguments: Arguments, out: Any) -> list[Array]:
    name = op.schema.short_name
    planned = op.plan(arguments, has_data=op.schema.shapes_read_data).outputs
    several = isinstance(out, list | tuple)
    given = {f"out[{i}]": item for i, item in enumerate(out)} if several else {"out": out}
    written = [(p.name, label, t) for p, label, t in tensors_of(op.schema, arguments) if p.mutable]
    if returned := op.schema.returned_argument:
        own = [array for param, _, array in written if param == returned]
        named = [as_array(name, label, value, True) for label, value in given.items()]
        if list(map(_place, named)) != list(map(_place, own)):
            raise OpError(f"{name}: out can only be {returned}, which is written in place")
        return own
    if len(given) != len(planned):
        raise OpError(f"{name}: out has {len(given)} arrays, but there are {len(planned)} results")
    buffers = [(label, as_array(name, label, value, True)) for label, value in given.items()]
    for (label, buffer), result in zip(buffers, planned, strict=True):
        if describe(buffer) != str(result):
            raise OpError(f"{name}: {label} is {describe(buffer)}, but the result is {result}")
    require_distinct(name, [*buffers, *((label, array) for _, label, array in written)])
    return [buffer for _, buffer in buffers]


def _place(array: Array) -> tuple[object, ...]:
    return array.ctypes.data, array.dtype, array.shape, array.strides


def run_into(buffers: list[Array], backend: Backend, op: OpDef, arguments: Arguments) -> Result:
    """A shortcut writes straight into the buffers where it can. Otherwise the result is whole
    before any buffer is written, so a buffer may be an input too."""
    if op.schema.returned_argument:
        return backend.run(op, arguments)
    if shortcut := backend.shortcut(op):
        delivered: Result = shortcut((), {**arguments, "out": buffers})
        if delivered is not NotImplemented:
            return delivered
    result = backend.run(op, arguments)
    if op.schema.trimmed:
        named = zip(op.schema.results, buffers, flatten(result), strict=True)
        buffers = [b[: len(x)] if name in op.schema.trimmed else b for name, b, x in named]
    for buffer, array in zip(buffers, flatten(result), strict=True):
        buffer[...] = array
    if isinstance(result, list):
        return buffers
    return tuple(buffers) if isinstance(result, tuple) else buffers[0]
