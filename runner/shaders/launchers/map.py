"""The map family."""

from __future__ import annotations

from ..call import Call
from ..elements import for_each_element, nest_over
from ..kernels import Bound


def launch(call: Call) -> None:
    names = call.interface
    if call.plan.operands[names.outputs[0]].numel == 0:
        return
    tensors = [Bound(call.tensor(name)) for name in names.outputs]
    tensors += map(call.operand, names.operands)
    nest = nest_over([bound.tensor for bound in tensors])
    for_each_element(call.kernels, call.shader(), tensors, nest, outputs=len(names.outputs))
