"""What PyTorch's and ExecuTorch's attention ops need of a call, and where they answer otherwise.
docs/attention-ops.md lists the same differences."""

from __future__ import annotations

import numpy as np

from opforge.core.arrays import Array
from opforge.core.binding import Arguments
from opforge.core.errors import Unsupported

from ..implementation import Departure, Dispute
from ..tensors import floats_in
from .call import Call


def require_executorch_takes(call: Call) -> None:
    """Its wrappers for PyTorch abort on other calls, or misread them."""
    tensors = [x for x in call.args if isinstance(x, np.ndarray)]
    if not all(x.size for x in tensors):
        raise Unsupported("ExecuTorch's cache ops take no empty tensors")
    if call.name != "llama::update_cache" and any(x.dtype != np.float32 for x in tensors):
        raise Unsupported("ExecuTorch's attention always gives PyTorch float32")


def _is_not_finite(arguments: Arguments, result: Dispute) -> Array | bool:
    operands = floats_in([value for name, value in arguments.items() if name != "attn_mask"])
    if all(np.isfinite(x).all() for x in operands):
        return False
    return np.asarray(~np.isfinite(result.got) | ~np.isfinite(result.expected))


def _is_wholly_masked(arguments: Arguments, result: Dispute) -> Array | bool:
    if (mask := arguments["attn_mask"]) is None:
        return False
    return np.asarray(np.isnan(result.got) & (mask == -np.inf).all(-1)[:, None, None])


def _scales_its_mask(arguments: Arguments, result: Dispute) -> Array | bool:
    scale = arguments["scale"]
    return arguments["is_causal"] and scale is not None and scale <= 0 and np.isnan(result.got)


ATTENTION_DEPARTURES = (
    Departure(
        "the fused kernels scale the causal mask too, so a scale of 0 or less gives NaN",
        "scaled_dot_product_attention custom_sdpa sdpa_with_kv_cache",
        _scales_its_mask,
    ),
    Departure(
        "how far an infinity or a NaN in a masked position spreads depends on the kernel's blocks",
        "scaled_dot_product_attention custom_sdpa sdpa_with_kv_cache",
        _is_not_finite,
    ),
    Departure(
        "ExecuTorch gives NaN for a wholly masked row",
        "custom_sdpa sdpa_with_kv_cache",
        _is_wholly_masked,
    ),
)
