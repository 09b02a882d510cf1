"""The k best of each row, by passes that each merge several sorted runs into one."""

from __future__ import annotations

from ..call import Call
from ..indexing import ceil_div
from ..items import Walked, counter, for_each_item
from ..tensors import DeviceTensor

_FAN = 8


def launch(call: Call) -> None:
    *tensors, dim, largest = call.arguments()
    if tensors[0].numel == 0:
        return
    dtype = tensors[0].dtype  # which a source that is a number takes
    values, indices, source = (call.tensor(tensor, dtype).moved_last(dim) for tensor in tensors)
    kernels = call.kernels
    # An invocation may reach all of a row, so one that is spread too far is made dense.
    if not 0 <= _row(source).beyond <= kernels.reach(source) // 2:
        source = kernels.dense(source)
    if _row(indices).beyond <= kernels.reach(indices) // 2:
        _select(call, values, indices, source, largest)
        return
    staged = [kernels.empty(result.shape, result.dtype) for result in (values, indices)]
    _select(call, staged[0], staged[1], source, largest)
    kernels.copy(staged[0], values)
    kernels.copy(staged[1], indices)


def _row(tensor: DeviceTensor) -> Walked:
    """Every run and every place within one starts at the row's first element."""
    starts = tensor.seen_as([*tensor.shape[:-1], 1, 1], [*tensor.strides[:-1], 0, 0])
    return Walked(starts, (tensor.shape[-1] - 1) * tensor.strides[-1])


def _select(
    call: Call, values: DeviceTensor, indices: DeviceTensor, source: DeviceTensor, largest: bool
) -> None:
    (*lead, length), k = source.shape, values.shape[-1]
    steps = [tensor.strides_in(len(lead) + 1)[-1] for tensor in (source, values)]
    entries, span = source, 1
    while True:
        runs, kept = ceil_div(length, span), min(span, k)
        merged = indices
        if runs > _FAN:
            whole, rest = divmod(length, span * _FAN)
            count = whole * min(span * _FAN, k) + min(rest, k)
            merged = call.kernels.empty([*lead, count], "int32")
        tensors = [*map(_row, (merged, values, source, entries)), counter(runs, 1), counter(kept)]
        rows = [(length, k, span, runs), (_FAN, largest, *steps)]
        for_each_item(call.kernels, call.shader(), [*lead, runs, kept], tensors, rows)
        if runs <= _FAN:
            return
        entries, span = merged, span * _FAN
