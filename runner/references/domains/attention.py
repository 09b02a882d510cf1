"""The domains of attention and of its caches."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..numbers import BOOL, FLOAT32, Array
from .terms import common_shape, domain, floats, is_index, need, one_dtype, spreads_over


@domain("scaled_dot_product_attention")
def attention(query: Array, key: Array, value: Array, mask: Array | None, *options: Any) -> None:
    dropout, _, _, is_grouped = options
    floats(query)
    one_dtype(query, key, value)
    need(dropout == 0 and min(query.ndim, key.ndim, value.ndim) >= (3 if is_grouped else 2))
    need(query.shape[-1] == key.shape[-1] and key.shape[-2] == value.shape[-2])
    batches = [x.shape[:-2] for x in (query, key, value)]
    if is_grouped:
        need(all(x.shape[-3] and query.shape[-3] % x.shape[-3] == 0 for x in (key, value)))
        batches = [(*batch[:-1], query.shape[-3]) for batch in batches]
    batch = common_shape(*batches)
    if mask is not None:
        need(mask.dtype in (BOOL, FLOAT32, query.dtype))
        spreads_over(mask.shape, (*batch, query.shape[-2], key.shape[-2]))


def _position(start: int | Array) -> int:
    need(not isinstance(start, np.ndarray) or (is_index(start) and start.ndim == 0))
    return int(start)


@domain("llama::update_cache llama::update_cache.tensor")
def update_cache(value: Array, cache: Array, start: int | Array) -> None:
    one_dtype(value, cache)
    need(value.ndim == cache.ndim == 4)
    need(all(value.shape[dim] == cache.shape[dim] for dim in (0, 2, 3)))
    need(0 <= _position(start) <= cache.shape[1] - value.shape[1])


@domain("llama::custom_sdpa llama::custom_sdpa.tensor")
def custom_sdpa(query: Array, key: Array, value: Array, start: int | Array, *options: Any) -> None:
    mask, dropout, is_causal, _ = options
    floats(query)
    one_dtype(query, key, value)
    need(dropout == 0 and query.ndim == key.ndim == 4 and key.shape == value.shape)
    need(query.shape[::3] == key.shape[::3] and key.shape[2] and query.shape[2] % key.shape[2] == 0)
    first = _position(start)
    if mask is None:
        need(0 <= first <= key.shape[1] - query.shape[1])
    else:
        need(not is_causal and mask.dtype in (FLOAT32, query.dtype))
        need(mask.shape == (query.shape[1], key.shape[1]))


@domain("llama::_attend_in_place llama::_attend_in_place.tensor")
def attend_in_place(query: Array, key: Array, value: Array, start: Any, *options: Any) -> None:
    custom_sdpa(query, key, value, start, None, 0, *options)


@domain("llama::sdpa_with_kv_cache")
def sdpa_with_kv_cache(query: Array, key: Array, value: Array, *rest: Any) -> None:
    key_cache, value_cache, start, count, *options = rest
    update_cache(key, key_cache, start)
    update_cache(value, value_cache, start)
    custom_sdpa(query, key_cache, value_cache, start, *options)
    need(count == query.shape[1] == key.shape[1] == value.shape[1])
