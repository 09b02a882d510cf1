"""Softmax and the normalisations."""

from __future__ import annotations

import math

import numpy as np

from .magnitudes import finite, of_sum, size_of
from .numbers import Array, convert, widen
from .reductions import axes_of
from .table import reference

Three = tuple[Array, Array, Array]


def _or(parameter: Array | None, default: float) -> Array:
    return np.array(default) if parameter is None else widen(parameter)


def _log_softmax(self: Array, dim: int) -> Array:
    x, axes = widen(self), axes_of(self, [dim])
    shifted = x - x.max(axes, keepdims=True, initial=-np.inf)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axes, keepdims=True)))


def _of_softmax(self: Array, dim: int, half_to_float: bool) -> list[Array]:
    """An exponent's absolute error becomes the result's relative one, as does the sum's."""
    logarithm = _log_softmax(self, dim)
    relative = 1 + size_of(logarithm) / 2 + of_sum(1, 1, self.shape[dim] if self.ndim else 1)
    return [finite(np.exp(logarithm)) * relative]


@reference("_softmax", magnitude=_of_softmax)
def softmax(self: Array, dim: int, half_to_float: bool) -> Array:
    return convert(np.exp(_log_softmax(self, dim)), self.dtype)


def _of_log_softmax(self: Array, dim: int, half_to_float: bool) -> list[Array]:
    """The sum's relative error becomes its logarithm's absolute one."""
    count = self.shape[dim] if self.ndim else 1
    return [size_of(_log_softmax(self, dim)) + of_sum(1, 1, count)]


@reference("_log_softmax", magnitude=_of_log_softmax)
def log_softmax(self: Array, dim: int, half_to_float: bool) -> Array:
    return convert(_log_softmax(self, dim), self.dtype)


def _moments(x: Array, shape: list[int], eps: float) -> tuple[Array, Array]:
    """The mean and the reciprocal deviation over the trailing dims. The mean of nothing is 0."""
    axes, count = tuple(range(-len(shape), 0)), math.prod(shape)
    mean = x.sum(axes, keepdims=True) / max(count, 1)
    variance = np.square(x - mean).sum(axes, keepdims=True) / count
    return mean, 1 / np.sqrt(variance + eps)


def _of_layer_norm(
    input: Array, shape: list[int], weight: Array | None, bias: Array | None, eps: float
) -> list[Array]:
    """The mean's error counts in deviations, so a narrow row far from zero loses digits."""
    x, count = finite(input), math.prod(shape)
    mean, rstd = map(finite, _moments(x, shape, eps))
    of_mean = of_sum(mean, _moments(np.abs(x), shape, eps)[0], count)
    relative = 1 + of_sum(1, 1, count) / 2 + np.abs(mean) * rstd
    of_normalized = (of_mean + np.abs(x - mean) * relative) * rstd
    of_out = of_normalized * size_of(_or(weight, 1)) + size_of(_or(bias, 0))
    return [of_out, of_mean, rstd * relative]


@reference("native_layer_norm", magnitude=_of_layer_norm)
def layer_norm(
    input: Array, normalized_shape: list[int], weight: Array | None, bias: Array | None, eps: float
) -> Three:
    x = widen(input)
    mean, rstd = _moments(x, normalized_shape, eps)
    out = (x - mean) * rstd * _or(weight, 1) + _or(bias, 0)
    saved = next(tensor.dtype for tensor in (weight, bias, input) if tensor is not None)
    return convert(out, input.dtype), convert(mean, saved), convert(rstd, saved)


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
    gain = size_of(_or(weight, 1) / np.sqrt(spread))
    relative = 1 + size_of((size_of(variance) + abs(eps)) / spread)
    terms = (size_of(input).swapaxes(1, -1) + size_of(mean)) * gain * relative
    return [(terms + size_of(_or(bias, 0))).swapaxes(1, -1), None, None]


@reference("_native_batch_norm_legit_no_training", magnitude=_of_batch_norm)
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
    return convert(out, input.dtype), nothing_saved, nothing_saved
