"""Matrix products and convolution."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .error_scales import finite, of_sum, size_of, unless_overflowing
from .numbers import Array, Scalar, operand, rounded, widen
from .sums import matrix_product, summed
from .table import reference


def _of_product(a: Array, b: Array) -> list[Array]:
    return [of_sum(finite(a) @ finite(b), size_of(a) @ size_of(b), a.shape[-1])]


@reference("mm", "bmm", error_scale=_of_product)
def matmul(self: Array, mat2: Array) -> Array:
    return rounded(matrix_product(widen(self), widen(mat2)), self.dtype)


def _of_addmm(self: Array, mat1: Array, mat2: Array, *, beta: Scalar, alpha: Scalar) -> list[Array]:
    of_product = unless_overflowing(_of_product(mat1, mat2)[0], self.dtype)
    return [size_of(beta) * size_of(self) + (size_of(alpha) * of_product if alpha != 0 else 0)]


@reference("addmm", error_scale=_of_addmm)
def addmm(self: Array, mat1: Array, mat2: Array, *, beta: Scalar, alpha: Scalar) -> Array:
    """As in BLAS, a term with a factor of zero is not read, so its NaNs do not spread."""
    product = matrix_product(widen(mat1), widen(mat2))
    of_self, of_product = operand(beta, self.dtype), operand(alpha, self.dtype)
    out = np.zeros_like(product)
    if of_self != 0:
        out += of_self * widen(self)
    if of_product != 0 and mat1.shape[1] > 0:
        out += of_product * product
    return rounded(out, self.dtype)


def _of_addmv(self: Array, mat: Array, vec: Array, **factors: Scalar) -> list[Array]:
    return [_of_addmm(self.reshape(-1, 1), mat, vec[:, None], **factors)[0][:, 0]]


@reference("addmv", error_scale=_of_addmv)
def addmv(self: Array, mat: Array, vec: Array, **factors: Scalar) -> Array:
    return addmm(self.reshape(-1, 1), mat, vec[:, None], **factors)[:, 0]


def _triple_products(tensors: Sequence[Array], new_dims: Sequence[list[int]]) -> Array:
    a, b, c = (np.expand_dims(x, tuple(dims)) for x, dims in zip(tensors, new_dims, strict=True))
    return np.asarray(a * b * c)


def _of_trilinear(*arguments: Any) -> list[Array]:
    terms = _triple_products([finite(x) for x in arguments[:3]], arguments[3:6])
    over = tuple(arguments[6])
    total, sizes = terms.sum(over), np.abs(terms).sum(over)
    return [of_sum(total, sizes, math.prod(terms.shape[d] for d in over))]


@reference("_trilinear", error_scale=_of_trilinear)
def trilinear(*arguments: Any) -> Array:
    terms = _triple_products([widen(x) for x in arguments[:3]], arguments[3:6])
    return rounded(summed(terms, [dim % terms.ndim for dim in arguments[6]]), arguments[0].dtype)


def _landing(
    counts: Iterable[int], lengths: Iterable[int], starts: Iterable[int], steps: Iterable[int]
) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """On each axis, the i below `count` for which start + i * step lies within `length`, and those
    places. Padding is never built, since it may be far larger than any tensor."""
    taken, places = [slice(None)] * 2, [slice(None)] * 2
    for axis in zip(counts, lengths, starts, steps, strict=True):
        count, length, start, step = map(int, axis)
        first = max(-(start // step), 0)
        stop = max(min((length - 1 - start) // step + 1, count), first)
        taken.append(slice(first, stop))
        places.append(slice(start + first * step, start + stop * step, step))
    return tuple(taken), tuple(places)


def _mix_channels(matrices: Array, image: Array) -> Array:
    """[groups, out, in] applied at each position of [batch, groups * in, *space]."""
    (groups, outputs, inputs), (batch, _, *space) = matrices.shape, image.shape
    columns = image.reshape(batch, groups, inputs, math.prod(space))
    dense = np.ascontiguousarray(matrices)
    mixed = dense * columns if inputs == 1 else matrix_product(dense, columns)
    return np.reshape(mixed, (batch, groups * outputs, *space))


def _of_convolution(input: Array, weight: Array, bias: Array | None, *geometry: Any) -> list[Array]:
    total, sizes = (
        convolution(part(input), part(weight), None if bias is None else part(bias), *geometry)
        for part in (finite, size_of)
    )
    return [of_sum(total, sizes, weight.size // max(total.shape[1], 1))]


@reference("convolution", error_scale=_of_convolution)
def convolution(
    input: Array,
    weight: Array,
    bias: Array | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Array:
    """A sum over the kernel's elements, each a product of channels at shifted positions."""
    x, (batch, _, *space), kernel = widen(input), input.shape, weight.shape[2:]
    step, pad, gap, extra = (
        np.broadcast_to(values or [default], len(kernel))
        for values, default in ((stride, 1), (padding, 0), (dilation, 1), (output_padding, 0))
    )
    reach = gap * np.subtract(kernel, 1) + 1
    taps = widen(weight).reshape(groups, weight.shape[0] // groups, *weight.shape[1:])
    if transposed:
        size = np.subtract(space, 1) * step + reach + extra - 2 * pad
        out = np.zeros((batch, groups * weight.shape[1], *size), x.dtype)
        for tap in np.ndindex(kernel):
            from_input, into_output = _landing(space, size, tap * gap - pad, step)
            out[into_output] += _mix_channels(taps[(..., *tap)].swapaxes(1, 2), x)[from_input]
    else:
        size = (space + 2 * pad - reach) // step + 1
        out = np.zeros((batch, weight.shape[0], *size), x.dtype)
        for tap in np.ndindex(kernel):
            into_window, from_input = _landing(size, space, tap * gap - pad, step)
            window = np.zeros((*x.shape[:2], *size), x.dtype)
            window[into_window] = x[from_input]
            out += _mix_channels(taps[(..., *tap)], window)
    if bias is not None:
        out += widen(bias).reshape(bias.shape + (1,) * len(kernel))
    return rounded(out, input.dtype)


def _gradients(
    grad_output: Array,
    input: Array,
    weight: Array,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    output_mask: list[bool],
) -> list[Array]:
    """Each kernel element pairs all of one image with shifted positions of the other."""
    kernel, grad_input, grad_weight = weight.shape[2:], np.zeros_like(input), np.zeros_like(weight)
    step, pad, gap = (
        np.broadcast_to(values or [default], len(kernel))
        for values, default in ((stride, 1), (padding, 0), (dilation, 1))
    )
    whole, shifted = (input, grad_output) if transposed else (grad_output, input)
    taps = weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])

    def by_group(image: Array) -> Array:
        count = len(image) * math.prod(image.shape[2:])
        return image.swapaxes(0, 1).reshape(groups, image.shape[1] // groups, count)

    rows = by_group(whole)
    for tap in np.ndindex(kernel):
        taken, places = _landing(whole.shape[2:], shifted.shape[2:], tap * gap - pad, step)
        window = np.zeros((*shifted.shape[:2], *whole.shape[2:]), input.dtype)
        window[taken] = shifted[places]
        pairs = matrix_product(rows, by_group(window).swapaxes(1, 2))
        grad_weight[(..., *tap)] = pairs.reshape(weight.shape[:2])
        if transposed:
            grad_input += _mix_channels(taps[(..., *tap)], window)
        else:
            grad_input[places] += _mix_channels(taps[(..., *tap)].swapaxes(1, 2), whole)[taken]
    grad_bias = summed(by_group(grad_output), [-1]).reshape(-1)
    wanted = zip((grad_input, grad_weight, grad_bias), output_mask, strict=True)
    return [gradient if is_wanted else np.zeros(0) for gradient, is_wanted in wanted]


def _of_gradients(grad_output: Array, input: Array, weight: Array, *rest: Any) -> list[Array]:
    totals, sizes = (
        _gradients(part(grad_output), part(input), part(weight), *rest)
        for part in (finite, size_of)
    )
    pixels = [x.size // max(x.shape[1], 1) for x in (grad_output, input)]
    counts = (weight.size // max(input.shape[1], 1), max(pixels), pixels[0])
    return [of_sum(*each) for each in zip(totals, sizes, counts, strict=True)]


@reference("convolution_backward", error_scale=_of_gradients)
def convolution_backward(
    grad_output: Array, input: Array, weight: Array, *rest: Any
) -> tuple[Array, ...]:
    """A gradient that is not wanted has shape [0]."""
    gradients = _gradients(widen(grad_output), widen(input), widen(weight), *rest)
    return tuple(rounded(gradient, input.dtype) for gradient in gradients)
