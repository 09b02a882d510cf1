"""The scatter family. templates/glsl/scatter.glsl describes lines, lanes and tiles."""

from __future__ import annotations

import itertools

from opforge.core.plan import COMBINES
from opforge.runner.backends.advanced_indexing import LONG_SUM
from opforge.runner.backends.vulkan.host import GLSL
from opforge.runner.backends.vulkan.host.errors import past_limit

from ..boxes import most_terms
from ..call import Call
from ..copies import as_bits
from ..indexing import (
    GROUP_SIZE,
    MAX_COUNT,
    Nest,
    ceil_div,
    dims_of,
    in_memory_order,
    power_of_two_from,
)
from ..kernels import Bound, Kernels, Shader
from ..tensors import DeviceTensor

SOURCE = GLSL / "scatter.comp"
_BUSY_INVOCATIONS = 1 << 15  # enough to fill a GPU
_SOFTWARE_LANES = 8  # each lane looks at all the others, which costs a CPU more than it gains
_MOST_TILES = 1 << 12  # of one dispatch; each waits for memory, and drivers have watchdogs
_INDEXING_STEPS = 128


def launch(call: Call) -> None:
    kernels, operands = call.kernels, call.plan.operands
    if operands["to"].numel == 0:
        return
    result = call.tensor("to")
    kernels.copy(call.tensor("onto", result.dtype), result)
    if operands["index"].numel == 0:
        return
    source, picks = call.tensor("from", result.dtype), Bound(call.tensor("index"))
    if (combine := COMBINES[operands["combine"]]) == "set":
        bits = [Bound(tensor) for tensor in as_bits(result, source)]
        scatter(kernels, Shader(SOURCE), [*bits, picks], operands["dim"], combine)
        return
    is_long = picks.tensor.shape[operands["dim"]] > LONG_SUM
    compute = summing_dtype(call, may_drift=is_long and combine == "add")
    sums = result if compute == result.dtype else kernels.dense(result, compute)  # to round once
    tensors = [Bound(sums), Bound(source, result.dtype), picks]
    scatter(kernels, Shader(SOURCE, compute), tensors, operands["dim"], combine)
    if sums is not result:
        kernels.copy(sums, result)


def summing_dtype(call: Call, may_drift: bool) -> str:
    compute, features = call.plan.compute, call.kernels.device.features
    assert compute is not None
    widens = may_drift and compute == "float32" and features.float64 and features.int64
    return "float64" if widens else compute


def scatter(kernels: Kernels, shader: Shader, tensors: list[Bound], dim: int, combine: str) -> None:
    """`tensors` are the target, the source and the picks. Unless it sets, the shader computes."""
    target, source, picks = (bound.tensor for bound in tensors)
    if (size := target.shape[dim]) >= 2**32:
        raise past_limit(f"a dim of {size} elements is indexed", "32-bit index limit", 2**32)
    dims = dims_of(picks.shape, [t.strides_in(len(picks.shape)) for t in (target, source, picks)])
    along = dims.pop(dim)
    dims = in_memory_order(dims, 2)
    line_count = picks.numel // along.extent
    lanes = min(
        _SOFTWARE_LANES if kernels.device.is_software else GROUP_SIZE,
        power_of_two_from(min(along.extent, _BUSY_INVOCATIONS // line_count)),
    )
    # Lanes leave the two loops of `settle` at different times, so each may run in full.
    tiles = min(most_terms(kernels, 2 * lanes + 4, _INDEXING_STEPS), _MOST_TILES)
    window = _bindable(kernels, target, along.strides[0], size)
    stretch = min(
        tiles * lanes,
        _bindable(kernels, source, along.strides[1], along.extent),
        _bindable(kernels, picks, along.strides[2], along.extent),
    )
    shader = kernels.suited(shader, is_short=True)
    way = COMBINES.index(combine)

    for low, first in itertools.product(range(0, size, window), range(0, along.extent, stretch)):
        places, length = min(window, size - low), min(stretch, along.extent - first)
        steps = list(zip(tensors, along.strides, strict=True))
        starts = [b.tensor.offset + (first if k else low) * s for k, (b, s) in enumerate(steps)]
        beyond = [((length if k else places) - 1) * s for k, (_, s) in enumerate(steps)]
        reaches = [kernels.reach(b.tensor) - far for b, far in zip(tensors, beyond, strict=True)]
        head = [(length, *along.strides[1:], lanes), (low, places, along.strides[0], way)]
        for lines in Nest.of(dims, starts).pieces(reaches, MAX_COUNT // lanes):
            bound, found = kernels.bound_along(lines, tensors, beyond)
            kernels.dispatch(
                shader,
                bound,
                [*head, *lines.rows(found)],
                ceil_div(lines.count * lanes, GROUP_SIZE),
                index_bits=kernels.index_bits(lines.highest_coordinate),
            )


def _bindable(kernels: Kernels, tensor: DeviceTensor, step: int, length: int) -> int:
    fits = tensor.span <= kernels.reach(tensor)
    return length if fits else min(kernels.window_length(tensor, step), length)
