"""Fills the places where a mask is set, from a source in order."""

from __future__ import annotations

from ..call import Call
from ..picks import check_countable, ranks_of_set, take_flat


def launch(call: Call) -> None:
    out, onto, mask, source = call.arguments()
    if out.numel == 0:
        return
    kernels, result = call.kernels, call.tensor(out)
    kernels.copy(call.tensor(onto), result)
    if source.numel:
        check_countable(source.numel)
        take_flat(kernels, result, call.tensor(source), ranks_of_set(kernels, call.tensor(mask)))
