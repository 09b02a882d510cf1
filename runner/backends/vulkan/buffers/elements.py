"""Launches shaders that include elements.glsl, four elements to an invocation where that pays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from .indexing import GROUP_SIZE, Dim, Nest, Row, ceil_div, dims_of, in_memory_order
from .kernels import Access, Bound, Kernels, Shader
from .tensors import DeviceTensor

# Smaller calls cannot fill a GPU anyway, so they share one pipeline whatever their strides.
WIDE_FROM = 1 << 13
_WIDTH = 4


def nest_over(tensors: Sequence[DeviceTensor]) -> Nest:
    """Over the first tensor in the order of its memory, with the others broadcast to it."""
    shape = tensors[0].shape
    dims = dims_of(shape, [tensor.strides_in(len(shape)) for tensor in tensors])
    return Nest.of(in_memory_order(dims, 0), [tensor.offset for tensor in tensors])


def without_ragged_end(nest: Nest, multiple: int = _WIDTH) -> Iterator[Nest]:
    """A long run, cut so that all but a few elements can take wide accesses."""
    spare = nest.count % multiple
    is_ragged = len(nest.dims) == 1 and nest.count >= WIDE_FROM and spare
    yield from nest.cut(0, nest.count - spare) if is_ragged else [nest]


def is_aligned(nest: Nest, operand: int, width: int) -> bool:
    """Whether each `width` steps along the innermost dim are one aligned access."""
    outer = (dim.strides[operand] for dim in nest.dims[1:])
    return nest.dims[0].strides[operand] == 1 and not any(
        n % width for n in (nest.dims[0].extent, nest.starts[operand], *outer)
    )


def for_each_element(
    kernels: Kernels,
    shader: Shader,
    tensors: Sequence[Bound],
    nest: Nest,
    outputs: int = 1,
    rows: Sequence[Row] = (),
    leap: Dim | None = None,
    may_widen: bool = True,
) -> None:
    """The first `outputs` tensors are written, and `rows` come before the nest's. `leap` is a dim
    that the shader steps along by itself."""
    if nest.count == 0:
        return
    shader = kernels.suited(shader, is_short=nest.count < WIDE_FROM)
    leap = leap or Dim(1, (0,) * len(tensors))
    beyond = [(leap.extent - 1) * step for step in leap.strides]
    reaches = [kernels.reach(each.tensor) - far for each, far in zip(tensors, beyond, strict=True)]
    for piece in (p for large in nest.pieces(reaches) for p in without_ragged_end(large)):
        is_wide = may_widen and piece.count >= WIDE_FROM
        is_wide = is_wide and all(is_aligned(piece, k, _WIDTH) for k in range(outputs))
        bound, starts = kernels.bound_along(piece, tensors, beyond)
        if is_wide:
            bound = [
                replace(b, access=_access(b.tensor, piece, k, leap)) for k, b in enumerate(bound)
            ]
        walked = _in_fours(piece) if is_wide else piece
        kernels.dispatch(
            shader,
            bound,
            [*rows, *walked.rows(starts)],
            ceil_div(walked.count, GROUP_SIZE),
            options=[_WIDTH if is_wide else 1],
            index_bits=kernels.index_bits(walked.highest_coordinate),
        )


def _access(tensor: DeviceTensor, nest: Nest, operand: int, leap: Dim) -> Access:
    if nest.dims[0].strides[operand] == 0:
        return Access.SINGLE
    is_whole = is_aligned(nest, operand, _WIDTH) and leap.strides[operand] % _WIDTH == 0
    return Access.WIDE if is_whole and tensor.buffer is not None else Access.STRIDED


def _in_fours(nest: Nest) -> Nest:
    inner, *outer = nest.dims
    fours = Dim(inner.extent // _WIDTH, tuple(step * _WIDTH for step in inner.strides))
    return Nest((fours, *outer), nest.starts)
