"""The gather family."""

from __future__ import annotations

from opforge.runner.backends.vulkan.host.errors import past_limit

from ..call import Call
from ..indexing import Dim
from ..picks import take

READS_LEVELS = True


def launch(call: Call) -> None:
    operands, dim = call.plan.operands, call.plan.operands["dim"]
    if operands["to"].numel == 0:
        return
    target, source = call.tensor("to"), call.tensor("from", operands["to"].dtype)
    if (length := source.shape[dim]) > 2**32:
        raise past_limit(f"a dim of {length} elements is indexed", "32-bit index limit", 2**32)
    along = Dim(length, (source.strides[dim] if length > 1 else 0,))
    take(call.kernels, target, source.sliced(dim, 0, 1), call.tensor("index"), along, call.shader())
