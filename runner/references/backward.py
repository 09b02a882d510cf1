"""The gradients of normalisations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .error_scales import finite, of_sum, size_of, underflow_in, unless_overflowing
from .numbers import Array, rounded, widen
from .sums import summed
from .table import reference


class Norm(NamedTuple):
    """Laid out as [batch, group, channel, position]. The last two dims are normalised together,
    and the middle two have a weight and a bias."""

    grad: Array
    normal: Array
    rstd: Array
    weight: Array
    of_normal: Array  # its error scale, as a kernel may scale the input and the mean apart
    shapes: list[Sequence[int] | None]  # of the results; None for one that is not wanted
    dtypes: list[np.dtype[Any]]


def _norm(
    tensors: Sequence[Any], shape: list[int], parameter: Sequence[int], output_mask: list[bool]
) -> Norm:
    grad, input, mean, rstd, weight = tensors
    centre, scale = (widen(each).reshape(*shape[:2], 1, 1) for each in (mean, rstd))
    gain = np.ones(()) if weight is None else widen(weight).reshape(*shape[1:3], 1)
    pairs = zip((input.shape, parameter, parameter), output_mask, strict=True)
    shapes = [each if is_wanted else None for each, is_wanted in pairs]
    normal = (widen(input).reshape(shape) - centre) * scale
    of_normal = (size_of(input).reshape(shape) + size_of(centre)) * size_of(scale)
    dtypes = [input.dtype, mean.dtype, mean.dtype]
    return Norm(widen(grad).reshape(shape), normal, scale, gain, of_normal, shapes, dtypes)


def _layer_norm(
    grad: Array, input: Array, shape: list[int], mean: Array, rstd: Array, weight: Any, *rest: Any
) -> Norm:
    layout = [mean.size, 1, math.prod(shape), 1]
    return _norm((grad, input, mean, rstd, weight), layout, shape, rest[-1])


def _group_norm(*arguments: Any) -> Norm:
    *tensors, batch, channels, area, groups, output_mask = arguments
    layout = [batch, groups, channels // groups, area if batch * channels else 0]
    return _norm(tensors, layout, [channels], output_mask)


def _gradients(norm: Norm) -> list[Array]:
    grad, normal, rstd, weight = norm[:4]
    g, count = grad * weight, math.prod(grad.shape[2:])
    level, slope = (summed(x, [2, 3], keepdims=True) / count for x in (g, g * normal))
    return [
        (g - level - normal * slope) * rstd,
        summed(grad * normal, [0, 3]),
        summed(grad, [0, 3]),
    ]


def _error_scales(norm: Norm) -> list[Array]:
    grad, normal, rstd, weight = map(finite, norm[:4])
    lost = underflow_in(dtype := norm.dtypes[0])

    def of_total(terms: Array, of_terms: Array, axes: tuple[int, int]) -> Array:
        count = math.prod(terms.shape[d] for d in axes)
        total, sizes = (x.sum(axes, keepdims=True) for x in (terms, of_terms + lost))
        return unless_overflowing(of_sum(total, sizes, count), dtype)

    g, count = grad * weight, max(math.prod(grad.shape[2:]), 1)
    of_normal = unless_overflowing(norm.of_normal, dtype) + lost
    of_g = (np.abs(grad) + lost) * np.abs(weight) + lost
    level, slope = of_total(g, of_g, (2, 3)), of_total(g * normal, of_g * of_normal, (2, 3))
    inside = unless_overflowing(of_g + (level + of_normal * slope) / count, dtype)
    of_weight = of_total(grad * normal, np.abs(grad) * of_normal, (0, 3))
    return [inside * np.abs(rstd), of_weight, of_total(grad, np.abs(grad), (0, 3))]


def _add(name: str, laid_out: Callable[..., Norm]) -> None:
    def error_scale(*arguments: Any) -> list[Array | None]:
        norm = laid_out(*arguments)
        pairs = zip(_error_scales(norm), norm.shapes, strict=True)
        return [None if shape is None else scale.reshape(shape) for scale, shape in pairs]

    @reference(name, error_scale=error_scale)
    def backward(*arguments: Any) -> tuple[Array, ...]:
        norm = laid_out(*arguments)
        return tuple(
            rounded(np.zeros(0) if shape is None else x.reshape(shape), dtype)
            for x, shape, dtype in zip(_gradients(norm), norm.shapes, norm.dtypes, strict=True)
        )


_add("native_layer_norm_backward", _layer_norm)
_add("native_group_norm_backward", _group_norm)
