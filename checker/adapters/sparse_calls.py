"""What FBGEMM's ops and PyTorch's embedding bag need of a call, and where they answer otherwise.
docs/sparse.md lists the same differences."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from opforge.core.arrays import Array
from opforge.core.binding import Arguments
from opforge.core.errors import Unsupported

from ..implementation import Departure, Dispute
from .call import Call


def is_given_row_major(call: Call) -> bool:
    """Some of FBGEMM's kernels ignore strides, and they decide the size of `offset2bag`."""
    return call.name.startswith(("fbgemm::", "aten::_embedding_bag"))


def in_fbgemms_dtypes(call: Call) -> Call:
    """Ours take more dtypes. FBGEMM would read a 16-bit float's bytes as those of a float32."""
    if call.name == "fbgemm::jagged_to_padded_dense" and call.args[0].ndim > 2:
        raise Unsupported("FBGEMM takes values of only 1 or 2 dims")
    for prefix, dtype in (("fbgemm::FloatTo", np.float32), ("fbgemm::permute_", np.int32)):
        if call.name.startswith(prefix):
            return replace(call, args=(call.args[0].astype(dtype), *call.args[1:]))
    return call


def _before_first_segment(arguments: Arguments, result: Dispute) -> Array:
    first = min([*arguments["offsets"][:1], result.got.size])
    return np.asarray(np.arange(result.got.size) < first)


def _rows_without_codes(arguments: Arguments, result: Dispute) -> Array:
    """Those whose scale or minimum is not finite in the float that holds it."""
    size = 2 if "bit_rate" in arguments else 4
    footer = result.expected[..., -2 * size :].copy().view(f"<f{size}")
    return np.asarray(~np.isfinite(footer).all(-1, keepdims=True))


def _sign_of_zero(arguments: Arguments, result: Dispute) -> Array:
    size = 2 if "bit_rate" in arguments else 4
    got, expected = (x[..., -2 * size :].copy().view(f"<f{size}") for x in result[:2])
    explained = np.zeros(result.got.shape, bool)
    explained[..., -2 * size :] = np.repeat((got == 0) & (expected == 0), size, -1)
    return explained


def _has_trailing_indices(arguments: Arguments) -> bool:
    ends = arguments["offsets"][-1:] if arguments["include_last_offset"] else []
    return any(end < arguments["indices"].size for end in ends)


def _has_nan_in_column(arguments: Arguments, result: Dispute) -> Any:
    is_max = arguments["mode"] == 2 and result.got.ndim == 2
    return is_max and np.isnan(arguments["weight"][arguments["indices"]]).any(0)


SPARSE_DEPARTURES = (
    Departure("FBGEMM leaves these unwritten", "offsets_range", _before_first_segment),
    Departure(
        "FBGEMM leaves these unwritten",
        "invert_permute",
        lambda a, result: ~np.isin(np.arange(result.got.size), a["permute"]),
    ),
    Departure("FBGEMM does not define such a row's bytes", "FloatToFused*", _rows_without_codes),
    Departure("opforge stores a zero without its sign", "FloatToFused*", _sign_of_zero),
    Departure(
        "PyTorch's slower paths add the indices past the last offset to the last bag",
        "_embedding_bag*",
        lambda a, _: _has_trailing_indices(a),
    ),
    Departure("PyTorch's maximum keeps only a leading NaN", "_embedding_bag*", _has_nan_in_column),
)
