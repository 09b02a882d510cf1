"""The gather family."""

from __future__ import annotations

from opforge.runner.backends.vulkan.host.errors import past_limit

from ..call import Call
from ..copies import as_bits
from ..elements import for_each_element
from ..indexing import Dim, Nest, dims_of, in_memory_order
from ..kernels import Bound


def launch(call: Call) -> None:
    operands, kernels = call.plan.operands, call.kernels
    if operands["to"].numel == 0:
        return
    target, source = as_bits(call.tensor("to"), call.tensor("from", operands["to"].dtype))
    tensors = [target, source, call.tensor("index")]
    rank, dim = len(target.shape), operands["dim"]
    strides = [tensor.strides_in(rank) for tensor in tensors]
    strides[1][dim + rank - len(source.shape)] = 0
    dims = in_memory_order(dims_of(target.shape, strides), 0)

    # A source that no binding can hold takes a dispatch for each window of the gathered dim.
    length, step, reach = source.shape[dim], source.strides[dim], kernels.reach(source)
    if length > 2**32:
        raise past_limit(f"a dim of {length} elements is indexed", "32-bit index limit", 2**32)
    window = max(length, 1) if source.span <= reach else kernels.window_length(source, step)
    for first in range(0, length, window):
        nest = Nest.of(dims, [target.offset, source.offset + first * step, tensors[2].offset])
        count = min(window, length - first)
        leap = Dim(count, (0, step if count > 1 else 0, 0))
        for_each_element(
            kernels,
            call.shader(),
            [Bound(tensor) for tensor in tensors],
            nest,
            rows=[(first, count, leap.strides[1])],
            leap=leap,
            may_widen=nest.dims[0].strides[2] == 0,  # the four lanes share one index
        )
