"""`out=`: results delivered into the caller's arrays."""

from __future__ import annotations

from typing import Any

from ..generator.errors import OpError
from .arrays import Array, Result, describe, flatten
from .backends import Backend
from .binding import Arguments, as_array
from .op import Op
from .overlap import require_distinct


def require_buffers(op: Op, arguments: Arguments, out: Any) -> list[Array]:
    name = op.schema.short_name
    planned = op.plan(arguments, has_data=op.schema.shapes_read_data).outputs
    if op.schema.returned_argument:
        raise OpError(f"{name}: takes no out, because it writes {op.schema.results[0]} in place")
    several = isinstance(out, list | tuple)
    given = {f"out[{i}]": item for i, item in enumerate(out)} if several else {"out": out}
    if len(given) != len(planned):
        raise OpError(f"{name}: out has {len(given)} arrays, but there are {len(planned)} results")
    buffers = [(label, as_array(name, label, value, True)) for label, value in given.items()]
    for (label, buffer), result in zip(buffers, planned, strict=True):
        if describe(buffer) != str(result):
            raise OpError(f"{name}: {label} is {describe(buffer)}, but the result is {result}")
    require_distinct(name, buffers)
    return [buffer for _, buffer in buffers]


def run_into(buffers: list[Array], backend: Backend, op: Op, arguments: Arguments) -> Result:
    """A shortcut writes straight into the buffers where it can. Otherwise the result is whole
    before any buffer is written, so a buffer may be an input too."""
    if shortcut := backend.shortcut(op):
        delivered: Result = shortcut((), {**arguments, "out": buffers})
        if delivered is not NotImplemented:
            return delivered
    result = backend.run(op, arguments)
    for buffer, array in zip(buffers, flatten(result), strict=True):
        buffer[...] = array
    if isinstance(result, list):
        return buffers
    return tuple(buffers) if isinstance(result, tuple) else buffers[0]
