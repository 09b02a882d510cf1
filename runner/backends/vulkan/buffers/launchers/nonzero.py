"""The coordinates of the elements that are not zero."""

from __future__ import annotations

from opforge.core.tensor import dense_strides

from ..call import Call
from ..picks import set_positions, write_digit


def launch(call: Call) -> None:
    out, source = call.arguments()
    if out.numel == 0:
        return
    kernels, (count, rank), result = call.kernels, out.shape, call.tensor(out)
    positions = set_positions(kernels, call.tensor(source), count)
    for dim, divisor in enumerate(dense_strides(source.shape)):
        column = result.seen_as([count], [rank], dim)
        write_digit(kernels, column, positions, source.shape[dim], divisor)
