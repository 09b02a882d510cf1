"""Batch normalisation. The variance is summed in a pass of its own, from the mean."""

from __future__ import annotations

import math

from opforge.core.checks import ABSENT

from ..call import Call
from ..chains import Chains
from ..items import Walked, for_each_item, number_row
from ..tensors import DeviceTensor

_QUOTIENT, _INVSTD, _BLEND, _SAFE_INVSTD, _IF_FINITE = range(5)


def launch(call: Call) -> None:
    *tensors, training, momentum, eps = call.arguments()
    out, save_mean, save_invstd, source, weight, bias, running_mean, running_var = (
        None if tensor is ABSENT else call.tensor(tensor) for tensor in tensors
    )
    kernels, compute = call.kernels, call.plan.compute
    assert out and save_mean and save_invstd and source and running_mean and running_var and compute
    if out.numel == 0 and not save_mean.numel:
        return
    images, channels, *space = out.shape
    count = images * math.prod(space)

    def update(step: int, result: DeviceTensor, given: DeviceTensor, *numbers: float) -> None:
        rows = [(step,), *(number_row(number, compute) for number in (*numbers, 0, 0)[:3])]
        both = [Walked(result), Walked(given)]
        for_each_item(kernels, call.shader("channels"), [channels], both, rows)

    mean, invstd = running_mean, kernels.empty([channels], compute)
    if training:
        chains, mean = Chains(kernels, call.shader("sums")), kernels.empty([channels], compute)
        update(_QUOTIENT, mean, chains.channel_totals(source), count)
        if count:
            # What rounding took is put back, so that a flat channel has no spread. Where the sum
            # overflows, the first element stands in for it.
            centre = kernels.empty([channels], compute)
            kernels.copy(source.seen_as([channels], [source.strides[1]]), centre)
            update(_IF_FINITE, centre, mean, 1)
            update(
                _BLEND, centre, chains.channel_totals(source, centre, squared=False), count, 1, 1
            )
            update(_IF_FINITE, mean, centre, 1)
        squares = chains.channel_totals(source, mean)
        update(_SAFE_INVSTD, invstd, squares, count, eps)
        update(_BLEND, running_mean, mean, 1, momentum, 1 - momentum)
        update(_BLEND, running_var, squares, count - 1, momentum, 1 - momentum)
        kernels.copy(mean, save_mean)
        kernels.copy(invstd, save_invstd)
    else:
        update(_INVSTD, invstd, running_var, 1, eps)

    def by_channel(line: DeviceTensor) -> DeviceTensor:
        ones = [1] * len(space)
        return line.seen_as([*line.shape, *ones], [*line.strides, *ones])

    weight = weight or kernels.number(1, compute)
    bias = bias or kernels.number(0, compute)
    operands = [out, source, *map(by_channel, (mean, invstd, weight, bias))]
    for_each_item(kernels, call.shader(), out.shape, [Walked(tensor) for tensor in operands])
