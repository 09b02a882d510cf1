"""Softmax and the normalisations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .error_scales import finite, of_scaled, of_sum, size_of, underflow_in, unless_lost
from .numbers import Array, convert, rounded, widen, working_dtype
from .reductions import axes_of, of_variance_and_mean, variance_and_mean
from .sums import summed
from .table import reference

Three = tuple[Array, Array, Array]


def _or(parameter: Array | None, default: float) -> Array:
    return np.array(default) if parameter is None else widen(parameter)


def _log_softmax(self: Array, dim: int) -> Array:
    x, axes = widen(self), axes_of(self, [dim])
    shifted = x - x.max(axes, keepdims=True, initial=-np.inf)
    return np.asarray(shifted - np.log(summed(np.exp(shifted), axes, keepdims=True)))


def _of_softmax(self: Array, dim: int, half_to_float: bool) -> list[Array]:
    """An exponent's absolute error becomes the result's relative one, as does the sum's."""
    logarithm = _log_softmax(self, dim)
    relative = 1 + size_of(logarithm) / 2 + of_sum(1, 1, self.shape[dim] if self.ndim else 1)
    return [finite(np.exp(logarithm)) * relative]


@reference("_softmax", error_scale=_of_softmax)
def softmax(self: Array, dim: int, half_to_float: bool) -> Array:
    return rounded(np.exp(_log_softmax(self, dim)), self.dtype)


def _of_log_softmax(self: Array, dim: int, half_to_float: bool) -> list[Array]:
    """The sum's relative error becomes its logarithm's absolute one."""
    count = self.shape[dim] if self.ndim else 1
    return [size_of(_log_softmax(self, dim)) + of_sum(1, 1, count)]


@reference("_log_softmax", error_scale=_of_log_softmax)
def log_softmax(self: Array, dim: int, half_to_float: bool) -> Array:
    return rounded(_log_softmax(self, dim), self.dtype)


def _moments(x: Array, shape: list[int], eps: float) -> tuple[Array, Array]:
    """The mean and the reciprocal deviation over the trailing dims. The mean of nothing is 0."""
    axes, count = tuple(range(-len(shape), 0)), math.prod(shape)
    mean = summed(x, axes, keepdims=True) / max(count, 1)
    variance = summed(np.square(x - mean), axes, keepdims=True) / count
    return mean, 1 / np.sqrt(variance + eps)


def _of_layer_norm(
    input: Array, shape: list[int], weight: Array | None, bias: Array | None, eps: float
) -> list[Array]:
    """The mean's error counts in deviations, so a narrow row far from zero loses digits."""
    x, count = finite(input), math.prod(shape)
    mean, rstd = map(finite, _moments(x, shape, eps))
    of_mean = of_sum(mean, _moments(np.abs(x), shape, eps)[0], count)
    cancelled = 1 + size_of(min(eps, 0) * rstd * rstd)  # by a negative eps
    relative = (1 + of_sum(1, 1, count) / 2 + np.abs(mean) * rstd) * cancelled
    of_normalized = (of_mean + np.abs(x - mean) * relative) * rstd
    of_out = of_scaled((x - mean) * rstd, of_normalized, _or(weight, 1)) + size_of(_or(bias, 0))
    # A kernel may first multiply the weight by `rstd`, and round that to a denormal.
    of_gain = np.finfo(working_dtype(input.dtype)).tiny
    return [of_out + np.abs(x - mean) * of_gain, of_mean, rstd * relative]


@reference("native_layer_norm", error_scale=_of_layer_norm)
def layer_norm(
    input: Array, normalized_shape: list[int], weight: Array | None, bias: Array | None, eps: float
) -> Three:
    x = widen(input)
    mean, rstd = _moments(x, normalized_shape, eps)
    out = (x - mean) * rstd * _or(weight, 1) + _or(bias, 0)
    saved = next(tensor.dtype for tensor in (weight, bias, input) if tensor is not None)
    return rounded(out, input.dtype), rounded(mean, saved), rounded(rstd, saved)


def _of_batch_norm(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    momentum: float,
    eps: float,
) -> list[Array | None]:
    spread = widen(variance) + eps
    folded = _or(weight, 1) / np.sqrt(spread)
    gain = size_of(folded) + underflow_in(input.dtype)
    relative = 1 + size_of((size_of(variance) + abs(eps)) / spread)
    terms = (size_of(input).swapaxes(1, -1) + size_of(mean)) * gain * relative
    terms = unless_lost(terms, widen(input).swapaxes(1, -1) - widen(mean), folded, input.dtype)
    return [(terms + size_of(_or(bias, 0))).swapaxes(1, -1), None, None]


@reference("_native_batch_norm_legit_no_training", error_scale=_of_batch_norm)
def batch_norm(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    momentum: float,
    eps: float,
) -> Three:
    channels_last = widen(input).swapaxes(1, -1)
    normalized = (channels_last - widen(running_mean)) / np.sqrt(widen(running_var) + eps)
    out = (normalized * _or(weight, 1) + _or(bias, 0)).swapaxes(1, -1)
    nothing_saved = np.zeros(0, running_mean.dtype)
    return rounded(out, input.dtype), nothing_saved, nothing_saved


def _grouped(
    input: Array, weight: Array | None, bias: Array | None, n: int, c: int, area: int, groups: int
) -> tuple[Array, list[int], Array | None, Array | None]:
    """The arguments of the layer norm that does the same."""
    if input.size == 0:  # its other sizes may be too large for NumPy
        weight, bias = (x if x is None else x[:0] for x in (weight, bias))
        return input.reshape(n, groups, 0, 0), [0, 0], weight, bias
    weight, bias = (x if x is None else x.reshape(groups, c // groups, 1) for x in (weight, bias))
    return input.reshape(n, groups, c // groups, area), [c // groups, area], weight, bias


def _ungrouped(input: Array, out: Array, mean: Array, rstd: Array) -> Three:
    return out.reshape(input.shape), mean[..., 0, 0], rstd[..., 0, 0]


def _of_group_norm(input: Array, *rest: Any) -> list[Array]:
    return list(_ungrouped(input, *_of_layer_norm(*_grouped(input, *rest[:-1]), rest[-1])))


@reference("native_group_norm", error_scale=_of_group_norm)
def group_norm(input: Array, *rest: Any) -> Three:
    """The rest: weight, bias, N, C, HxW, group and eps."""
    return _ungrouped(input, *layer_norm(*_grouped(input, *rest[:-1]), rest[-1]))


def _channel_rows(input: Array) -> Array:
    channels, count = input.shape[1], len(input) * math.prod(input.shape[2:])
    return np.ascontiguousarray(input.swapaxes(0, 1)).reshape(channels, count)


def _per_channel(
    norm: Callable[..., Any], input: Array, weight: Array | None, bias: Array | None, eps: float
) -> Three:
    """Applies layer norm, or its error scale, to all the elements of each channel."""
    rows = _channel_rows(input)
    weight, bias = (x if x is None else x[:, None] for x in (weight, bias))
    out, mean, rstd = norm(rows, [rows.shape[1]], weight, bias, eps)
    return out.reshape(input.swapaxes(0, 1).shape).swapaxes(0, 1), mean[:, 0], rstd[:, 0]


def _by_batch_statistics(
    input: Array, weight: Array | None, bias: Array | None, eps: float
) -> Three:
    """Not yet rounded. With no eps, a constant channel is scaled by 0 rather than infinity."""
    out, mean, rstd = _per_channel(layer_norm, widen(input), None, None, eps)
    constant = np.isinf(rstd) & (eps == 0)
    out = np.where(constant, 0, out.swapaxes(1, -1)) * _or(weight, 1) + _or(bias, 0)
    return out.swapaxes(1, -1), mean, np.where(constant, 0, rstd)


def _of_batch_statistics(
    input: Array, weight: Array | None, bias: Array | None, *rest: Any
) -> list[Array]:
    return list(_per_channel(_of_layer_norm, input, weight, bias, rest[-1]))


@reference("_native_batch_norm_legit.no_stats", error_scale=_of_batch_statistics)
def batch_norm_by_own_statistics(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Three:
    out, mean, rstd = _by_batch_statistics(input, weight, bias, eps)
    saved = next(tensor.dtype for tensor in (weight, bias, input) if tensor is not None)
    return rounded(out, input.dtype), rounded(mean, saved), rounded(rstd, saved)


def _of_tracking_batch_norm(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    var: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Array | None]:
    """Of the results, then of the two running statistics."""
    if not training:
        return [*_of_batch_norm(input, weight, bias, mean, var, momentum, eps), None, None]
    of_var, of_mean = of_variance_and_mean(_channel_rows(input), [1], correction=1, keepdim=False)
    blended = [
        size_of(old) * (1 + abs(momentum)) + of_new * abs(momentum)
        for old, of_new in ((mean, of_mean), (var, of_var))
    ]
    return [*_of_batch_statistics(input, weight, bias, eps), *blended]


@reference("_native_batch_norm_legit", error_scale=_of_tracking_batch_norm)
def tracking_batch_norm(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> Three:
    """The running variance is unbiased, though the one that normalises is not."""
    if not training:
        return batch_norm(input, weight, bias, running_mean, running_var, momentum, eps)
    out, mean, rstd = _by_batch_statistics(input, weight, bias, eps)
    var, _ = variance_and_mean(widen(_channel_rows(input)), [1], correction=1, keepdim=False)
    for running, new in ((running_mean, mean), (running_var, var)):
        running[...] = convert(momentum * new + (1 - momentum) * widen(running), running.dtype)
    saved = running_mean.dtype
    return rounded(out, input.dtype), rounded(mean, saved), rounded(rstd, saved)
