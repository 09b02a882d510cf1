"""The map family."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from opforge.core.checks import Plan
from opforge.core.op import OpDef
from opforge.core.tensor import Tensor

from ..buffers.interface import interface_of
from ..buffers.kernels import Shader, origin_of, recipe
from ..buffers.tensors import bits_of
from ..host.errors import past_limit
from .dispatch import Access, Bound
from .elements import View, for_each_texel
from .layout import LANES

if TYPE_CHECKING:
    from .execution import TextureExecution


def launch(execution: TextureExecution, op: OpDef, plan: Plan) -> None:
    interface = interface_of(op)
    results: list[Tensor] = [plan.operands[name] for name in interface.outputs]
    shape = results[0].shape
    if results[0].numel == 0:
        return
    execution.dispatcher.require_loops(LANES * interface.loop_steps, op.schema.short_name)
    operands = [
        _operand(execution, plan.operands[name], *interface.conversions(plan, name))
        for name in interface.operands
    ]
    textures = [execution.dispatcher.empty(shape, result.dtype) for result in results]
    shader = Shader(op.sources()["texture"], plan.compute, interface.uniform_rows(plan))
    for_each_texel(execution.dispatcher, shader, shape, textures, operands)
    for result, texture in zip(results, textures, strict=True):
        execution.define(result, texture)


def _operand(execution: TextureExecution, tensor: Tensor, through: str, dtype: str) -> View:
    if tensor.is_positions:
        return _virtual(tensor, through)
    if tensor.number is not None:
        bits = bits_of(tensor.number, through, dtype)
        return View(Bound(None, dtype, access=Access.CONSTANT, bits=bits), [], [])
    view = execution.view(tensor)
    return replace(view, source=replace(view.source, through=through))


def _virtual(tensor: Tensor, through: str) -> View:
    """Offsets are counted from the lowest, so that none is negative."""
    reaches = [(n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True)]
    back, count = -sum(min(far, 0) for far in reaches), sum(map(abs, reaches)) + 1
    if count >= 2**32:
        raise past_limit(f"positions up to {count} are needed", "32-bit index limit", 2**32)
    access = Access(Access.CONSTANT + origin_of(tensor.made_from))
    source = Bound(None, tensor.dtype, through, access, bits=recipe(tensor.made_from, -back, count))
    return View(source, tensor.shape, tensor.strides, back)
