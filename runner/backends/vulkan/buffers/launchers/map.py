"""The map family."""

from __future__ import annotations

from opforge.runner.backends.vulkan.host.errors import past_limit

from ..call import Call
from ..elements import for_each_element, nest_over
from ..kernels import Bound


def launch(call: Call) -> None:
    names = call.interface
    if call.plan.operands[names.outputs[0]].numel == 0:
        return
    cap = call.kernels.device.limits.loop_iterations
    if cap and names.loop_steps > cap // 2:
        need = f"the formula needs {names.loop_steps} loop iterations, and indexing more"
        raise past_limit(need, "loop cap for one invocation", cap)
    may_widen = not cap or 4 * names.loop_steps <= cap // 2
    tensors = [Bound(call.view(name)) for name in names.outputs]
    tensors += (call.operand(name, may_reverse=True) for name in names.operands)
    nest = nest_over([bound.tensor for bound in tensors])
    kernels, shader = call.kernels, call.shader()
    in_a_binding = max(len(tensors) - kernels.device.limits.storage_buffers + 1, 1)
    # What a binding loses to alignment counts once for each tensor in it.
    parts = 2 * in_a_binding if in_a_binding > 1 else 1
    for piece in nest.pieces([kernels.reach(bound.tensor) // parts for bound in tensors]):
        for_each_element(kernels, shader, tensors, piece, len(names.outputs), may_widen=may_widen)
