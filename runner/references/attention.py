"""Attention, and ExecuTorch's forms of it over a cache."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .error_scales import finite, of_sum, size_of, underflow_in, unless_lost, unless_overflowing
from .numbers import FLOAT32, FLOAT64, Array, DType, rounded, widen
from .sums import matrix_product, summed
from .table import reference


class _Problem(NamedTuple):
    """In float64, with positions after heads, and a key and a value for each head."""

    queries: Array
    keys: Array
    values: Array
    bias: Array
    allowed: Array
    scale: float
    dtype: DType

    def scores(self) -> Array:
        dots = matrix_product(self.queries, self.keys.mT)
        return np.where(self.allowed, dots * self.scale + self.bias, -np.inf)

    def result(self) -> Array:
        return rounded(matrix_product(_weights(self.scores()), self.values), self.dtype)

    def error_scale(self) -> Array:
        """A score's absolute error is its weight's relative one, at whatever weight it may get."""
        q, k, scores = finite(self.queries), finite(self.keys).mT, self.scores()
        sizes = np.abs(q) @ np.abs(k)
        of_scores = of_sum(q @ k, sizes, q.shape[-1]) * abs(self.scale) + size_of(scores)
        is_huge = np.isinf(unless_overflowing(of_scores + sizes, self.dtype)) & self.allowed
        is_live = np.isfinite(scores)
        of_scores, scores = (
            np.where(is_live, finite(of_scores), 0),
            np.where(is_live, scores, -np.inf),
        )
        slack = 16 * np.finfo(FLOAT64 if self.dtype == FLOAT64 else FLOAT32).eps * of_scores
        least_top = (scores - slack).max(-1, keepdims=True, initial=-np.inf)
        weights, count = _weights(scores), scores.shape[-1]
        most = np.where(is_live, np.exp(np.minimum(scores + slack - least_top, 0)), 0)
        most = np.where(slack.max(-1, keepdims=True, initial=0) < 0.1, weights, most)
        own = most * (1 + of_scores + size_of(scores - least_top) / 2)
        of_weights = own + most * (own.sum(-1, keepdims=True) + of_sum(1, 1, count))
        values, tiny = size_of(self.values), underflow_in(self.dtype)
        scale = of_sum(weights @ finite(self.values), weights @ values, count)
        scale = scale + (of_weights + tiny * is_live) @ values
        may_vanish = np.isinf(
            unless_lost(weights, np.array(np.inf), weights / max(count, 1), self.dtype)
        )
        is_lost = may_vanish.astype(FLOAT64) @ np.isinf(self.values) > 0
        return np.where(is_lost | is_huge.any(-1, keepdims=True), np.inf, scale)


def _weights(scores: Array) -> Array:
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    powers = np.exp(scores - top)
    return np.where(top == -np.inf, 0, powers / summed(powers, [powers.ndim - 1], keepdims=True))


def _problem(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
    first: int = 0,
) -> _Problem:
    """`first` is the position of the first query."""
    if enable_gqa:
        key, value = (np.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    count = query.shape[-2], key.shape[-2]
    allowed, bias = np.tri(*count, first, bool) if is_causal else np.ones(count, bool), np.zeros(())
    if attn_mask is not None and attn_mask.dtype == bool:
        allowed = allowed & attn_mask
    elif attn_mask is not None:
        bias = widen(attn_mask)
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    return _Problem(widen(query), widen(key), widen(value), bias, allowed, scale, query.dtype)


def _scale_of_attention(*args: Any, **kwargs: Any) -> list[Array]:
    return [_problem(*args, **kwargs).error_scale()]


@reference("scaled_dot_product_attention", error_scale=_scale_of_attention)
def attention(*args: Any, **kwargs: Any) -> Array:
    return _problem(*args, **kwargs).result()


@reference("llama::update_cache", "llama::update_cache.tensor", exact=True)
def update_cache(value: Array, cache: Array, start_pos: int | Array) -> Array:
    cache[:, int(start_pos) : int(start_pos) + value.shape[1]] = value
    return np.zeros(1, value.dtype)


def _over_cache(
    query: Array,
    key: Array,
    value: Array,
    start_pos: int | Array,
    attn_mask: Array | None,
    drpout_p: float,
    is_causal: bool,
    scale: float | None,
) -> _Problem:
    first = int(start_pos)
    end = first + query.shape[1] if attn_mask is None else None
    q, k, v = (x.swapaxes(1, 2) for x in (query, key[:, :end], value[:, :end]))
    return _problem(q, k, v, attn_mask, 0, is_causal, scale=scale, enable_gqa=True, first=first)


def _unmasked(
    query: Array, key: Array, value: Array, start_pos: int | Array, *options: Any
) -> _Problem:
    return _over_cache(query, key, value, start_pos, None, 0, *options)


def _add(problem: Callable[..., _Problem], *names: str) -> None:
    def error_scale(*args: Any) -> list[Array]:
        return [problem(*args).error_scale().swapaxes(1, 2)]

    reference(*names, error_scale=error_scale)(lambda *args: problem(*args).result().swapaxes(1, 2))


_add(_over_cache, "llama::custom_sdpa", "llama::custom_sdpa.tensor")
_add(_unmasked, "llama::_attend_in_place", "llama::_attend_in_place.tensor")


def _after_updates(query: Array, key: Array, value: Array, *rest: Any) -> _Problem:
    key_cache, value_cache, start_pos, _, *options = rest
    update_cache(key, key_cache, start_pos)
    update_cache(value, value_cache, start_pos)
    return _over_cache(query, key_cache, value_cache, start_pos, *options)


def _scale_after_updates(*args: Any) -> list[Array]:
    problem = _after_updates(*args[:3], args[3].copy(), args[4].copy(), *args[5:])
    return [problem.error_scale().swapaxes(1, 2)]


@reference("llama::sdpa_with_kv_cache", error_scale=_scale_after_updates)
def sdpa_with_kv_cache(*args: Any) -> Array:
    return _after_updates(*args).result().swapaxes(1, 2)
