"""Turns indices, masks and repeats into picks on the device, and moves the picked elements.

A pick is an int32 count of steps into a tensor. No stage depends on the order of invocations.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum

from opforge.core.tensor import dense_strides

from ..host import GLSL
from ..host.errors import past_limit
from .copies import as_bits
from .elements import for_each_element, nest_over
from .indexing import Dim, Nest, Row, ceil_div, dims_of, in_memory_order
from .kernels import Bound, Kernels, Shader
from .tensors import DeviceTensor

_PICKS = Shader(GLSL / "own" / "index_picks.comp")
_TAKE = Shader(GLSL / "gather.comp")
_PLACE = replace(_TAKE, defines={"PLACES": 1})
_BLOCK = 16
_MOST = 2**31 - 1


class _Stage(IntEnum):
    DIGIT = 0
    SUM = 1
    SPREAD = 2
    SEARCH = 3
    RANK = 4
    CLAIM = 5
    YIELD = 6


def check_countable(count: int) -> None:
    if count > _MOST:
        raise past_limit(f"{count} places are told apart", "32-bit index limit", _MOST)


def vector(dense: DeviceTensor, length: int | None = None, step: int = 1) -> DeviceTensor:
    return dense.seen_as([dense.numel if length is None else length], [step])


def write_digit(
    kernels: Kernels,
    target: DeviceTensor,
    source: DeviceTensor,
    size: int,
    divisor: int = 1,
    scale: int = 1,
    adds: bool = False,
) -> None:
    """Writes or adds source / divisor % size * scale. A negative source counts from `size`."""
    _run(kernels, _Stage.DIGIT, target, source, (divisor, size, scale), adds)


def truths(kernels: Kernels, mask: DeviceTensor) -> DeviceTensor:
    """As bool, which takes no work for bytes."""
    return replace(mask, dtype="bool") if mask.item_size == 1 else kernels.dense(mask, "bool")


def running_totals(kernels: Kernels, counts: DeviceTensor) -> DeviceTensor:
    """In row-major order, as a vector."""
    check_countable(counts.numel)
    totals = _in_whole_blocks(kernels, counts.numel)
    kernels.copy(counts, totals.as_row_major(counts.shape))
    _accumulate(kernels, totals)
    return totals


def _in_whole_blocks(kernels: Kernels, length: int) -> DeviceTensor:
    return vector(kernels.zeros([ceil_div(length, _BLOCK) * _BLOCK]), length)


def _accumulate(kernels: Kernels, counts: DeviceTensor) -> None:
    if counts.numel == 1:
        return
    sums = _in_whole_blocks(kernels, ceil_div(counts.numel, _BLOCK))
    blocks = vector(counts, sums.numel, _BLOCK)
    _run(kernels, _Stage.SUM, sums, blocks, leap=Dim(_BLOCK, (0, 1, 0)))
    _accumulate(kernels, sums)
    _run(kernels, _Stage.SPREAD, blocks, sums, leap=Dim(_BLOCK, (1, 0, 0)))


def repeat_positions(kernels: Kernels, target: DeviceTensor, counts: DeviceTensor) -> None:
    """Fills a vector with each row-major position in `counts`, as often as that says."""
    check_countable(target.numel)
    totals = running_totals(kernels, counts)
    for first, length in _windows(kernels, _at(totals, 0), totals.numel, 1):
        part, leap = _at(totals, first), Dim(length, (0, 1, 0))
        _run(kernels, _Stage.SEARCH, target, part, (first, length), first > 0, leap)


def set_positions(kernels: Kernels, mask: DeviceTensor, count: int) -> DeviceTensor:
    """The row-major positions of the `count` elements that are not zero."""
    positions = kernels.empty([count], "int32")
    repeat_positions(kernels, positions, truths(kernels, mask))
    return positions


def ranks_of_set(kernels: Kernels, mask: DeviceTensor) -> DeviceTensor:
    """For each element, how many before it are set; or a pick of nowhere, if it is not set."""
    flags = vector(kernels.dense(truths(kernels, mask)))
    ranks = running_totals(kernels, flags)
    _run(kernels, _Stage.RANK, ranks, flags)
    return ranks


def keep_last(kernels: Kernels, picks: DeviceTensor, places: int) -> None:
    """Of the picks of each place, all but the last become picks of nowhere."""
    picks, lasts = vector(picks), kernels.zeros([places])
    for first, length in _windows(kernels, _at(lasts, 0), places, 1):
        part = _at(lasts, first)
        claims = part.seen_as(picks.shape, [0])
        _run(kernels, _Stage.CLAIM, claims, picks, (first, length), leap=Dim(length, (1, 0, 0)))
        _run(kernels, _Stage.YIELD, picks, part, (first, length), leap=Dim(length, (0, 1, 0)))


def take(
    kernels: Kernels,
    target: DeviceTensor,
    source: DeviceTensor,
    picks: DeviceTensor,
    along: Dim,
    shader: Shader = _TAKE,
) -> None:
    """target[p] = source[p], moved on by picks[p] of the steps of `along`. Both broadcast."""
    _move(kernels, shader, [*as_bits(target, source), picks], along, scattered=1)


def place(
    kernels: Kernels, target: DeviceTensor, source: DeviceTensor, picks: DeviceTensor, along: Dim
) -> None:
    """As `take`, but it is the target that is moved on. No place may be picked twice."""
    _move(kernels, _PLACE, [*as_bits(target, source), picks], along, scattered=0)


def take_flat(
    kernels: Kernels, target: DeviceTensor, source: DeviceTensor, picks: DeviceTensor
) -> None:
    """Into a dense tensor, by row-major positions in `source`."""
    along = Dim(source.numel, (1,))
    take(kernels, vector(target), _at(kernels.dense(source), 0), picks, along)


def _move(
    kernels: Kernels, shader: Shader, tensors: list[DeviceTensor], along: Dim, scattered: int
) -> None:
    shape, (step,) = tensors[0].shape, along.strides
    dims = dims_of(shape, [tensor.strides_in(len(shape)) for tensor in tensors])
    # A listed source may be broadcast, so its strides cannot order the dims.
    dims = in_memory_order(dims, 0) if scattered else dims[::-1]
    for first, length in _windows(kernels, tensors[scattered], along.extent, step):
        leap = Dim(length, tuple(step * (k == scattered) for k in range(len(tensors))))
        starts = [t.offset + first * s for t, s in zip(tensors, leap.strides, strict=True)]
        nest = Nest.of(dims, starts)
        for_each_element(
            kernels,
            shader,
            [Bound(tensor) for tensor in tensors],
            nest,
            rows=[(first, length, step)],
            leap=leap,
            # The four lanes share one pick, and are written in one aligned access.
            may_widen=nest.dims[0].strides[2] == 0 and leap.strides[0] % 4 == 0,
        )


def _windows(
    kernels: Kernels, tensor: DeviceTensor, places: int, step: int
) -> Iterator[tuple[int, int]]:
    """The first place and the count of each stretch that one binding holds."""
    fits = (places - 1) * step + tensor.span <= kernels.reach(tensor)
    most = max(places, 1) if fits else kernels.window_length(tensor, step)
    return ((first, min(most, places - first)) for first in range(0, places, most))


def _at(dense: DeviceTensor, position: int) -> DeviceTensor:
    return dense.seen_as([], [], position)


def _run(
    kernels: Kernels,
    stage: _Stage,
    target: DeviceTensor,
    source: DeviceTensor,
    given: Row = (),
    adds: bool = False,
    leap: Dim | None = None,
) -> None:
    positions = DeviceTensor(None, "int64", target.shape, dense_strides(target.shape))
    tensors = [target, source, positions]
    bound = [Bound(tensor) for tensor in tensors]
    rows = [(stage, adds), given]
    for_each_element(
        kernels, _PICKS, bound, nest_over(tensors), rows=rows, leap=leap, may_widen=False
    )
