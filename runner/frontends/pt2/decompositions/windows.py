"""Pooling and sampling at positions that data gives."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

from opforge.core.errors import OpError
from opforge.core.tensor import Tensor

from .table import Call, Steps, decomposes, widened

_NEAREST = 1
_ZEROS, _REFLECTION = 0, 2


@decomposes("fractional_max_pool2d", "fractional_max_pool3d")
def _fractional_max_pool(
    call: Call, self: Tensor, kernel_size: list[int], output_size: list[int], random_samples: Tensor
) -> list[Any]:
    """Pools every window, and picks those that start where the samples say."""
    t = Steps(call)
    axes = len(kernel_size)
    pooled = call(f"max_pool{axes}d_with_indices", self, kernel_size, [1])
    planes, room = math.prod(self.shape[:-axes]), pooled[0].shape[-axes:]
    # PyTorch takes the first of a plane's two samples for the width, but of three for the depth.
    samples = call("unbind_copy.int", t.view_copy(random_samples, [planes, axes]), 1)
    places = 0
    for axis, sample in enumerate(samples[:: -1 if axes == 2 else 1]):
        shape = [planes, *(n if each == axis else 1 for each, n in enumerate(output_size))]
        starts = t.view_copy(_starts(call, sample, room[axis], output_size[axis]), shape)
        places = t.add(starts, places, alpha=room[axis])
    picks = t.view_copy(places, [planes, math.prod(output_size)])
    rows = (t.view_copy(each, [planes, math.prod(room)]) for each in pooled)
    shape = [*self.shape[:-axes], *output_size]
    return [t.view_copy(t.gather(each, 1, picks), shape) for each in rows]


def _starts(call: Call, sample: Tensor, room: int, count: int) -> Any:
    """Of `count` windows among `room`, for each plane. The last is the last that there is."""
    t = Steps(call)
    u = t.unsqueeze_copy(sample, 1)
    if count > room:
        raise OpError(f"{count} windows do not fit where there are {room} places for one")
    step = t.full([1], (room - 1) / max(count - 1, 1), dtype=u.dtype)
    turns = t.add(t.arange(count - 1, dtype=u.dtype), u)
    ends = (t.trunc(t.mul(each, step)) for each in (turns, u))
    starts = t.clamp(t.sub(*ends), 0, room - 1)
    return t.constant_pad_nd(call("_to_copy", starts, dtype="int64"), [0, 1], room - 1)


@decomposes("grid_sampler_3d")
def _grid_sample(
    call: Call,
    input: Tensor,
    grid: Tensor,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Any:
    t = Steps(call)
    if interpolation_mode > _NEAREST:
        raise OpError("volumes are sampled only trilinearly, or at the nearest voxel")
    (batch, channels, *size), count = input.shape, math.prod(grid.shape[1:4])
    voxels = t.view_copy(widened(call, input), [batch, channels, math.prod(size)])
    points = t.view_copy(widened(call, grid), [batch, 1, count, 3])
    axes = []
    for dim, length in enumerate(size):
        x = t.select_copy(points, 3, 2 - dim)
        x = _coordinate(call, x, length, padding_mode, align_corners)
        axes.append(_taps(call, x, length, math.prod(size[dim + 1 :]), interpolation_mode))
    terms = []
    for corner in itertools.product(*axes):
        offset, weight, is_inside = (
            functools.reduce(functools.partial(call, op), parts)
            for op, parts in zip(
                ("add.Tensor", "mul.Tensor", "logical_and"), zip(*corner, strict=True), strict=True
            )
        )
        values = t.gather(voxels, 2, t.expand_copy(offset, [batch, channels, count]))
        terms.append(t.where(is_inside, t.mul(values, weight), 0))
    total = functools.reduce(functools.partial(call, "add.Tensor"), terms)
    return t.view_copy(total, [batch, channels, *grid.shape[1:4]])


def _coordinate(call: Call, x: Tensor, length: int, padding_mode: int, align_corners: bool) -> Any:
    """In voxels, from one that is -1 and 1 at the edges."""
    t = Steps(call)
    low, span = (0.0, length - 1) if align_corners else (-0.5, length)
    x = t.mul(t.add(x, 1), span / 2)
    if padding_mode == _REFLECTION and span:
        x = call("fmod.Scalar", t.abs(x), 2 * span)
        x = t.minimum(x, call("rsub.Scalar", x, 2 * span))
    x = t.add(x, low)
    return x if padding_mode == _ZEROS else t.clamp(x, 0, length - 1)


def _taps(call: Call, x: Tensor, length: int, stride: int, mode: int) -> list[tuple[Any, Any, Any]]:
    """The offset and the weight of each voxel along one dim, and whether it is inside."""
    t = Steps(call)
    if mode == _NEAREST:
        taps = [(t.round(x), t.ones([], dtype=x.dtype))]
    else:
        below = t.floor(x)
        above = t.add(below, 1)
        taps = [(below, t.sub(above, x)), (above, t.sub(x, below))]
    found = []
    for place, weight in taps:
        nearest = t.clamp(place, 0, length - 1)
        is_inside = t.eq(nearest, place)
        whole = call(
            "_to_copy", t.clamp(t.where(is_inside, place, 0), 0, length - 1), dtype="int64"
        )
        found.append((t.mul(whole, stride), weight, is_inside))
    return found
