"""Launches shaders in which an invocation starts at one element of each tensor, and walks on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..host.errors import past_limit
from .elements import for_each_element
from .indexing import Dim, Nest, Row, dims_of
from .kernels import Bound, Kernels, Shader
from .tensors import DeviceTensor, as_words, bits_of


@dataclass(frozen=True)
class Walked:
    starts: DeviceTensor  # where each invocation starts; it broadcasts to the shape of the work
    beyond: int = 0  # how many elements further one may go
    through: str | None = None


def for_each_item(
    kernels: Kernels,
    shader: Shader,
    shape: Sequence[int],
    tensors: Sequence[Walked],
    rows: Sequence[Row] = (),
) -> None:
    """An invocation for each element of `shape`. `rows` come before the nest's."""
    if 0 in shape:
        return
    for each in tensors:
        if each.beyond > (reach := kernels.reach(each.starts)):
            need = f"one result needs elements that lie {each.beyond} apart"
            raise past_limit(
                need, "binding size limit (maxStorageBufferRange), in elements,", reach
            )
    dims = dims_of(shape, [each.starts.strides_in(len(shape)) for each in tensors])
    for_each_element(
        kernels,
        shader,
        [Bound(each.starts, each.through) for each in tensors],
        Nest.of(dims[::-1], [each.starts.offset for each in tensors]),
        rows=rows,
        leap=Dim(2, tuple(each.beyond for each in tensors)),
        may_widen=False,
    )


def counter(*shape: int) -> Walked:
    """No data: an invocation's offset in it is its index along the first of these dims."""
    return Walked(DeviceTensor(None, "uint8", shape, [1, *[0] * (len(shape) - 1)]))


def number_row(number: float, dtype: str) -> Row:
    """For `of_real_of(of_parameter(row).xy)`."""
    return as_words(bits_of(float(number), dtype))
