"""ExecuTorch's cache ops, at a position that the model reads from a tensor."""

from __future__ import annotations

from typing import Any

from opforge.core.errors import OpError
from opforge.core.tensor import Tensor

from .table import AT_ITEM, Call, decomposes


@decomposes("llama::update_cache", into=AT_ITEM)
def _update_cache(call: Call, **arguments: Any) -> Any:
    return call("llama::update_cache.tensor", **arguments)


@decomposes("llama::custom_sdpa", into=AT_ITEM)
def _custom_sdpa(call: Call, **arguments: Any) -> Any:
    return call("llama::custom_sdpa.tensor", **arguments)


@decomposes("llama::sdpa_with_kv_cache", into=AT_ITEM)
def _sdpa_with_kv_cache(
    call: Call,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    start_pos: Tensor,
    seq_len: int,
    **rest: Any,
) -> Any:
    if seq_len != key.shape[1]:
        raise OpError(f"seq_len is {seq_len}, but key is {key}")
    _update_cache(call, value=key, cache=key_cache, start_pos=start_pos)
    _update_cache(call, value=value, cache=value_cache, start_pos=start_pos)
    return _custom_sdpa(call, key=key_cache, value=value_cache, start_pos=start_pos, **rest)
