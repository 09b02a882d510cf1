"""Running extremes, by passes that each widen the stretch that every element covers."""

from __future__ import annotations

from ..call import Call
from ..items import Walked, counter, for_each_item
from ..tensors import DeviceTensor

_FAN = 16


def launch(call: Call) -> None:
    *tensors, dim, largest = call.arguments()
    if tensors[0].numel == 0:
        return
    kernels, dtype = call.kernels, tensors[0].dtype  # which a source that is a number takes
    values, indices, source = (call.tensor(tensor, dtype).moved_last(dim) for tensor in tensors)
    earlier = source = kernels.dense(source)
    last, span = source.shape[-1] - 1, 1

    def row(tensor: DeviceTensor) -> Walked:
        return Walked(tensor.sliced(len(tensor.shape) - 1, 0, 1), last)

    while True:
        finishes = span * _FAN > last
        places = indices if finishes else kernels.empty(source.shape, "int32")
        operands = [Walked(places), Walked(values), row(source), row(earlier), counter(last + 1)]
        rows = [(span, _FAN, largest, finishes)]
        for_each_item(kernels, call.shader(), source.shape, operands, rows)
        if finishes:
            return
        earlier, span = places, span * _FAN
