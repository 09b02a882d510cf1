"""What FBGEMM's ops and PyTorch's embedding bag need of a call, and where they answer otherwise.
docs/sparse.md lists the same differences."""

from __future__ import annotations

from collections.abc import Callable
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


def as_fbgemm_takes(call: Call) -> Call:
    """Ours take more dtypes. FBGEMM would read a 16-bit float's bytes as those of a float32."""
    if call.name.startswith("fbgemm::") and _leaves_some_unwritten(call):
        raise Unsupported("FBGEMM leaves part of this result unwritten")
    for prefix, dtype in (("fbgemm::FloatTo", np.float32), ("fbgemm::permute_", np.int32)):
        if call.name.startswith(prefix):
            return replace(call, args=(call.args[0].astype(dtype), *call.args[1:]))
    return call


def with_flat_rows(function: Callable[..., Any], call: Call) -> Callable[..., Any]:
    """The function to give this call to. FBGEMM pads values of only 1 or 2 dims."""
    if call.name != "fbgemm::jagged_to_padded_dense" or call.args[0].ndim <= 2:
        return function

    def padded(values: Any, *rest: Any) -> Any:
        return function(values.flatten(1), *rest).unflatten(-1, values.shape[1:])

    return padded


def _leaves_some_unwritten(call: Call) -> bool:
    first = call.args[0]
    if call.name == "fbgemm::offsets_range":
        return bool(first[0] if first.size else call.args[1])
    return call.name == "fbgemm::invert_permute" and np.unique(first).size < first.size


def _has_no_one_spelling(arguments: Arguments, result: Dispute) -> Array:
    """The bytes of a scale or a bias of zero, and each row in which either is not finite."""
    size = 2 if "bit_rate" in arguments else 4
    got, expected = (x[..., -2 * size :].copy().view(f"<f{size}") for x in result[:2])
    explained = np.zeros(result.got.shape, bool)
    explained[..., -2 * size :] = np.repeat((got == 0) & (expected == 0), size, -1)
    return np.asarray(explained | ~np.isfinite(expected).all(-1, keepdims=True))


def _is_of_an_overrun_bag(arguments: Arguments, result: Dispute) -> Array:
    ends = arguments["offsets"][-1:] if arguments["include_last_offset"] else []
    explained = np.zeros(result.got.shape, bool)
    explained[-1:] = any(end < arguments["indices"].size for end in ends)
    return explained


def _has_nan_in_column(arguments: Arguments, result: Dispute) -> Any:
    is_max = arguments["mode"] == 2 and result.got.ndim == 2
    return is_max and np.isnan(arguments["weight"][arguments["indices"]]).any(0)


SPARSE_DEPARTURES = (
    Departure(
        "opforge stores a zero with no sign, and FBGEMM does not define rows that are not finite",
        "FloatToFused*",
        _has_no_one_spelling,
    ),
    Departure(
        "PyTorch's slower paths add the indices past the last offset to the last bag",
        "_embedding_bag*",
        _is_of_an_overrun_bag,
    ),
    Departure("PyTorch's maximum keeps only a leading NaN", "_embedding_bag*", _has_nan_in_column),
)
