"""`out=`: results delivered into the caller's arrays."""

from __future__ import annotations

from typing import Any

from ..generator.errors import OpError
from .arrays import Array, Result, describe, flatten
from .binding import Arguments, as_array
from .op import Op
from .overlap import require_distinct


def require_buffers(op: Op, arguments: Arguments, out: Any) -> list[Array]:
    name = op.schema.short_name
    planned = op.plan(arguments, has_data=False).outputs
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


def fill(buffers: list[Array], result: Result) -> Result:
    """The result is whole before any buffer is written, so a buffer may be an input too."""
    for buffer, array in zip(buffers, flatten(result), strict=True):
        buffer[...] = array
    if isinstance(result, list):
        return buffers
    return tuple(buffers) if isinstance(result, tuple) else buffers[0]
