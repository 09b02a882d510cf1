"""Launches shaders in which an invocation makes one texel from broadcast views."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opforge.core.strided import Strided
from opforge.core.tensor import dense_strides, is_row_major

from ..buffers.elements import WIDE_FROM
from ..buffers.indexing import Nest, ceil_div, dims_of
from ..buffers.kernels import Shader
from ..host import GLSL
from .dispatch import Access, Bound, Dispatcher, Texture
from .layout import LANES, Layout, packed_dim

_REPACK = Shader(GLSL / "texture" / "repack.comp")


@dataclass(frozen=True)
class View(Strided):
    """Strides and the offset count the elements of the source in row-major order."""

    source: Bound
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int = 0

    @staticmethod
    def of(texture: Texture, shape: Sequence[int]) -> View:
        return View(Bound(texture, texture.dtype), shape, dense_strides(shape))

    def seen_as(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> View:
        return View(self.source, shape, strides, self.offset + skip)


def for_each_texel(
    dispatcher: Dispatcher,
    shader: Shader,
    shape: list[int],
    outputs: Sequence[Texture],
    operands: Sequence[View],
) -> None:
    shape = shape or [1]
    dim = packed_dim(len(shape))
    texels = [ceil_div(n, LANES) if d == dim else n for d, n in enumerate(shape)]
    reads = [_read(view, shape, outputs[0].layout) for view in operands]
    strides = [[0] * len(shape)] * len(outputs) + [steps for _, steps in reads]
    starts = [0] * len(outputs) + [view.offset for view in operands]
    nest = Nest.of(dims_of(texels, strides)[::-1], starts)
    bound = [each for each, _ in reads]
    rows = nest.rows(starts)
    shader = dispatcher.kernels.suited(shader, is_short=nest.count * LANES < WIDE_FROM)
    dispatcher.dispatch(shader, outputs, bound, rows, nest.count, nest.highest_coordinate)


def repacked(dispatcher: Dispatcher, view: View) -> Texture:
    texture = dispatcher.empty(view.shape, view.source.dtype)
    for_each_texel(dispatcher, _REPACK, list(view.shape), [texture], [view])
    return texture


def _read(view: View, shape: list[int], result: Layout) -> tuple[Bound, list[int]]:
    """The cheapest access to the view, and its strides from one texel of the result to the next."""
    source, dim = view.source, packed_dim(len(shape))
    strides, access = view.strides_in(len(shape)), source.access
    if source.texture is not None:
        layout = source.texture.layout
        if not view.offset and _is_aligned(layout, strides, shape, result):
            return replace(source, access=Access.ALIGNED), [0] * len(shape)
        if not view.offset and (steps := _texel_strides(layout, strides, shape)):
            return replace(source, access=Access.TEXEL), steps
        access = Access.GATHERED if strides[dim] else Access.SPLAT
    steps = [step * LANES if d == dim else step for d, step in enumerate(strides)]
    return replace(source, access=access, lane_stride=strides[dim]), steps


def _is_aligned(layout: Layout, strides: list[int], shape: list[int], result: Layout) -> bool:
    packing = [(each.channels, each.inner, each.extents) for each in (layout, result)]
    return packing[0] == packing[1] and is_row_major(shape, strides)


def _texel_strides(layout: Layout, strides: list[int], shape: list[int]) -> list[int] | None:
    """If the result's channels are the source's, and no other dim moves along those."""
    dim, inner = packed_dim(len(shape)), layout.inner
    if strides[dim] != inner or shape[dim] > layout.channels:
        return None
    steps, reach = [], 0
    for d, (n, step) in enumerate(zip(shape, strides, strict=True)):
        images, rest = divmod(step, layout.channels * inner)
        reach += (n - 1) * rest * (d != dim)
        steps.append(images * ceil_div(layout.channels, LANES) * inner + rest)
    return steps if reach < inner else None
