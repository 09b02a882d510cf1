"""Convolution over one to three spatial dims: picks a shader, and packs the weight for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from opforge.core.checks import ABSENT, Plan
from opforge.core.op import OpDef
from opforge.core.tensor import Tensor, View

from ..buffers.call import shader_file
from ..buffers.indexing import Row, ceil_div
from ..buffers.interface import interface_of
from ..buffers.kernels import Shader
from ..host.errors import past_limit
from .dispatch import Access, Bound
from .layout import LANES

if TYPE_CHECKING:
    from .execution import TextureExecution

_TILE_WIDTH, _TILE_HEIGHT = 4, 2
_WIDEST_TILED_KERNEL, _LONGEST_TILED_STRIDE = 7, 2  # beyond these a row outgrows the registers
_SHORT_SUM = 64  # terms; a longer one is made in blocks, which takes twice the registers


class Window(NamedTuple):
    """Each is (width, height, depth), in the order of `of_geometry`."""

    source: list[int]
    result: list[int]
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]


class Form(NamedTuple):
    name: str  # of its shader
    weight_size: tuple[int, int]  # the rows and columns of each output channel's weights
    iterations: int  # of one invocation's loops
    tile: tuple[int, int] = (1, 1)
    options: Sequence[int] = ()  # the specialisation constants from 4 on


def launch(execution: TextureExecution, op: OpDef, plan: Plan) -> None:
    arguments = [plan.operands[name] for name in interface_of(op).arguments]
    out, input, weight, bias, stride, padding, dilation, transposed, groups = arguments
    if out.numel == 0:
        return
    sizes = input.shape[2:], out.shape[2:], weight.shape[2:], stride, padding, dilation
    window = _window(sizes, transposed)
    group_sources, group_results = input.shape[1] // groups, out.shape[1] // groups
    if not transposed and groups == 1 and max(window.kernel) == 1:
        form = _pointwise(window, group_sources)
    elif not transposed and group_sources == 1:
        form = _depthwise(window, group_results)
    else:
        form = _general(window, groups, group_sources, group_results, transposed)
    dispatcher = execution.dispatcher
    dispatcher.require_loops(form.iterations, op.schema.short_name)

    if transposed:
        weight = _results_first(weight, groups)
    inputs = [
        Bound(execution.packed_as(input, input.shape), input.dtype),
        Bound(execution.packed_as(weight, [1, out.shape[1], *form.weight_size]), weight.dtype),
        Bound(None, out.dtype, access=Access.CONSTANT)
        if bias is ABSENT
        else Bound(execution.packed_as(bias, bias.shape), bias.dtype, access=Access.TEXEL),
    ]
    result = dispatcher.empty(out.shape, out.dtype)
    columns, lines, layers = result.layout.unfolded
    tiles = ceil_div(columns, form.tile[0]), ceil_div(lines, form.tile[1]), layers
    rows: list[Row] = [
        (*tiles, math.prod(tiles)),
        (*window.source, group_results),
        (*window.result, group_sources),
        (*window.kernel, 1 << form.iterations.bit_length() // 2),  # a block: about the root
        *window[3:],
    ]
    source = shader_file(op, f"texture_{form.name}")
    assert source is not None
    dispatcher.dispatch(
        Shader(source, plan.compute),
        [result],
        inputs,
        rows,
        math.prod(tiles),
        max(tiles) - 1,
        options=[*form.tile, math.prod(form.weight_size) > _SHORT_SUM, *form.options],
        folds=True,
    )
    execution.define(out, result)


def _window(outermost_first: Sequence[Sequence[int]], transposed: bool) -> Window:
    window = Window(
        *(
            [*reversed(sizes), *[absent] * (3 - len(sizes))]
            for sizes, absent in zip(outermost_first, (1, 1, 1, 1, 0, 1), strict=True)
        )
    )
    slid_over, steps = window[1::-1] if transposed else window[:2]
    for d in range(3):
        if (padded := slid_over[d] + 2 * window.padding[d]) >= 2**31:
            need = f"a convolution's padded dim has {padded} elements"
            raise past_limit(need, "limit for 32-bit indices", 2**31 - 1)
        # A step that is never taken may be any size.
        window.stride[d] = window.stride[d] if steps[d] > 1 else 1
        window.dilation[d] = window.dilation[d] if window.kernel[d] > 1 else 1
    return window


def _results_first(weight: Tensor, groups: int) -> Tensor:
    """A transposed convolution's weight, in the order of an ordinary one's."""
    sources, results, taps = weight.shape[0] // groups, weight.shape[1], math.prod(weight.shape[2:])
    cut = Tensor.dense([groups, sources, results, taps], weight.dtype)
    swapped = Tensor.dense([groups, results, sources, taps], weight.dtype)
    cut.view, swapped.view = View("reshape", weight), View("permute", cut, (0, 2, 1, 3))
    return swapped


def _pointwise(window: Window, channels: int) -> Form:
    tile = _TILE_WIDTH if window.result[0] > 1 else 1, 1
    return Form("pointwise", (1, channels), ceil_div(channels, LANES), tile)


def _depthwise(window: Window, multiplier: int) -> Form:
    width, height, depth = window.kernel
    is_flat = depth == window.source[2] == window.result[2] == 1 and not window.padding[2]
    if (
        is_flat
        and max(window.dilation) == 1
        and 1 < width <= _WIDEST_TILED_KERNEL
        and width * height <= _SHORT_SUM
        and max(window.stride) <= _LONGEST_TILED_STRIDE
        and window.result[0] >= _TILE_WIDTH
    ):
        tile = _TILE_WIDTH, min(_TILE_HEIGHT, window.result[1])
        options = multiplier > 1, width, window.stride[0]
        return Form("depthwise_tiled", (height, width), height, tile, options)
    iterations = depth * (height * (width + 2) + 2)
    return Form("depthwise", (depth * height, width), iterations, options=[multiplier > 1])


def _general(window: Window, groups: int, sources: int, results: int, transposed: bool) -> Form:
    whole_texels = groups == 1 or sources % LANES == results % LANES == 0
    taps = math.prod(window.kernel)
    iterations = taps * (ceil_div(sources, LANES if whole_texels else 1) + 2)
    return Form("general", (sources, taps), iterations, options=(False, transposed, whole_texels))
