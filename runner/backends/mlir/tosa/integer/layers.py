"""Convolutions, products and sums of levels, which are exact in int32."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opforge.core.arrays import Array
from opforge.core.checks import Window
from opforge.runner.backends.taps import Taps

from ...ir.builder import aligned
from ...ir.geometry import Geometry, Sliding
from ...ir.value import Shape, Value, replaced
from ..convolution import native_convolution
from ..pooling import native_pool
from .forms import Arranged, Form, Grid, Sum, Term, Weights
from .ops import combined, rescaled, tosa_of

Levels = tuple[Value, Grid]
_INT32 = 2**31


def convolution(image: Levels, weights: Weights, bias: Array, geometry: Geometry) -> Form | None:
    """`bias` has a number for each output channel."""
    (levels, grid), groups = image, geometry.groups
    if not geometry.transposed:
        levels, geometry = _without_padding(levels, grid, geometry)
    if term := _convolved(levels, grid, weights, geometry):
        return Sum(geometry.shape, (term,), bias.reshape(term.scale.shape))
    if groups == 1 or geometry.transposed:
        return None
    # TOSA has no groups. Each is quantized by itself, so that what is joined is int8.
    tosa, read, made = levels.builder, levels.shape[1] // groups, geometry.shape[1] // groups
    single = replace(geometry, shape=replaced(geometry.shape, 1, made), groups=1)
    parts = []
    for group in range(groups):
        own = slice(group * made, (group + 1) * made)
        kernels = Weights(weights.levels[own], weights.zero[own], weights.scale[own])
        part = tosa.slice(levels, 1, group * read, read)
        if not (form := convolution((part, grid), kernels, bias[own], single)):
            return None
        parts.append(form)
    return Arranged(parts, lambda values: tosa.concat(values, 1))


def _without_padding(image: Value, grid: Grid, geometry: Geometry) -> tuple[Value, Geometry]:
    """A border of zero points becomes the convolution's own. Its far end follows from the shape."""
    if not image.padded_from:
        return image, geometry
    source, fill, ends = image.padded_from
    if not fill.is_all(grid.zero) or any(map(any, ends[:2])):
        return image, geometry
    padding = [own + low for own, (low, _) in zip(geometry.padding, ends[2:], strict=True)]
    return source, replace(geometry, padding=padding)


def _convolved(image: Value, grid: Grid, weights: Weights, geometry: Geometry) -> Term | None:
    tosa, axis, zero = tosa_of(image), int(geometry.transposed), int(weights.zero.flat[0])
    others = tuple(d for d in range(image.rank) if d != axis)
    scale = weights.scale.max(others).astype(np.float64)
    if (weights.zero != zero).any() or (weights.scale.min(others) != scale).any():
        return None
    largest = np.abs(weights.levels.astype(np.int16) - zero).sum(others, np.int64) * grid.farthest
    kernels = tosa.known(weights.levels, weights.levels.shape, "weight")

    def convolved(bias: Array) -> Value | None:
        added = tosa.known(bias, bias.shape, "bias")
        return native_convolution(tosa, image, kernels, added, geometry, (grid.zero, zero))

    def biased(bias: Array) -> Value:
        result = convolved(bias)
        assert result is not None
        return result

    if largest.max() >= _INT32 or not (sums := convolved(np.zeros(len(scale), np.int32))):
        return None
    channels = (-1, *[1] * (image.rank - 2))
    return Term(sums, grid.scale * scale.reshape(channels), largest.reshape(channels), 0, biased)


def linear(left: Levels, right: Weights) -> Sum | None:
    """Rows times a matrix of weights. A 1x1 convolution has a bias, which a matmul has not."""
    (rows, grid), tosa = left, left[0].builder
    (depth, columns), count = right.levels.shape, math.prod(rows.shape[:-1])
    arrays = (array.T[:, :, None, None] for array in (right.levels, right.zero, right.scale))
    image = tosa.transpose(tosa.reshape(rows, (1, count, 1, depth)), (0, 3, 1, 2))
    geometry = Geometry((1, columns, count, 1), [1, 1], [0, 0], [1, 1], False, 1)
    if not (term := _convolved(image, grid, Weights(*arrays), geometry)):
        return None
    term = replace(term, scale=term.scale.ravel(), largest=term.largest.ravel())
    shape = (*rows.shape[:-1], columns)
    return Sum.of(term.moved(lambda sums: tosa.reshape(tosa.transpose(sums, (0, 2, 3, 1)), shape)))


def matmul(left: Levels, right: Levels) -> Sum | None:
    (a, first), (b, second), tosa = left, right, tosa_of(left[0])
    if (largest := a.shape[-1] * first.farthest * second.farthest) >= _INT32:
        return None
    shape = (*a.shape[:-1], b.shape[-1])
    operands = [tosa.reshape(factor, aligned(factor.shape, 3)) for factor in (a, b)]
    operands += [tosa.constant(grid.zero, "int8", (1,)) for grid in (first, second)]
    sums = tosa.reshape(tosa.tosa("matmul", operands, aligned(shape, 3), "int32"), shape)
    return Sum.of(Term(sums, np.array(first.scale * second.scale), np.array(largest)))


def product(left: Levels, right: Levels) -> Sum:
    """Element by element."""
    (a, first), (b, second) = left, right
    products = combined("mul", _centred(a, first), _centred(b, second))
    largest = first.farthest * second.farthest
    return Sum.of(Term(products, np.array(first.scale * second.scale), np.array(largest)))


def _centred(levels: Value, grid: Grid) -> Value:
    return rescaled(levels, grid.zero, 1.0, "int32")


def reduced(source: Levels, over: Sequence[int]) -> Sum | None:
    """The sums over those dims, which stay with size 1."""
    (levels, grid), tosa = source, tosa_of(source[0])
    count = math.prod(levels.shape[dim] for dim in over)
    if count * grid.farthest >= _INT32:
        return None
    sums = _centred(levels, grid)
    sums, dims = sums.transposed_from or (sums, tuple(range(sums.rank)))
    for dim in over:
        sums = tosa.reduction("sum", sums, dims[dim]) if levels.shape[dim] > 1 else sums
    term = Term(tosa.transpose(sums, dims), np.array(grid.scale), np.array(count * grid.farthest))
    if levels.rank > 2 and sorted(over) == list(range(2, levels.rank)):
        slides = [Sliding(size, 1, 1, 0, 0) for size in levels.shape[2:]]
        average = functools.partial(_averaged, source, slides, term.integers.shape)
        term = replace(term, averaged=(count, average))
    return Sum.of(term)


def window_sums(source: Levels, windows: Sequence[Sequence[Window]]) -> Sum | None:
    """Over the last one or two dims, each divided by its divisor. A convolution with ones sums."""
    (levels, grid), tosa = source, tosa_of(source[0])
    lead, lengths = levels.shape[: -len(windows)], levels.shape[-len(windows) :]
    slides = list(filter(None, map(Sliding.of, windows, lengths)))
    axes = [Taps.of(each, length, False) for each, length in zip(windows, lengths, strict=True)]
    divisors = functools.reduce(np.multiply.outer, [axis.numbers[:, 0] for axis in axes])
    counts = functools.reduce(np.multiply.outer, [axis.counts for axis in axes])
    if not len(windows) == len(slides) <= 2 or (divisors % 1).any() or divisors.min() < 1:
        return None
    common = math.lcm(*map(int, np.unique(divisors)))
    if (largest := float((counts * (common / divisors)).max()) * grid.farthest) >= _INT32:
        return None
    planes, shape = (math.prod(lead[:-1]), math.prod(lead[-1:])), (*lead, *divisors.shape)
    stride, padding, dilation = zip(*((s.stride, s.low, s.dilation) for s in slides), strict=True)
    geometry = Geometry((*planes, *divisors.shape), stride, padding, dilation, False, planes[1])
    ones = np.ones((planes[1], 1, *(slide.size for slide in slides)), np.int8)
    kernels = Weights(ones, np.zeros_like(ones), ones)
    if not (term := _convolved(tosa.reshape(levels, planes + lengths), grid, kernels, geometry)):
        return None
    sums = tosa.reshape(term.integers, shape)
    if (divisors != common).any():
        sums = combined("mul", sums, tosa.known((common / divisors).astype(np.int32), counts.shape))
    term = Term(sums, np.array(grid.scale / common), np.array(largest))
    if np.array_equal(divisors, counts):
        term = replace(term, averaged=(common, functools.partial(_averaged, source, slides, shape)))
    return Sum.of(term)


def _averaged(source: Levels, slides: list[Sliding], shape: Shape, zero: int) -> Value | None:
    (levels, grid), tosa = source, tosa_of(source[0])
    for dim, slide in enumerate(slides, levels.rank - len(slides)):
        levels = tosa.slice(levels, dim, 0, levels.shape[dim] + min(slide.high, 0))
    slides = [replace(slide, high=max(slide.high, 0)) for slide in slides]
    return native_pool(tosa, "mean", levels, slides, shape, (grid.zero, zero))
