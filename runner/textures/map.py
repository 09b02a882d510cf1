"""The map family."""

from __future__ import annotations

from dataclasses import replace

from ...generator.checks import Plan
from ...generator.tensor import Tensor
from ..op import Op
from ..shaders.call import interface_of, rounding_dtype, uniform_rows
from ..shaders.kernels import Shader
from ..shaders.tensors import number_as
from .dispatch import Access, Bound
from .elements import View, for_each_texel
from .layout import LANES
from .values import Values


def launch(values: Values, op: Op, plan: Plan) -> None:
    interface = interface_of(op)
    results: list[Tensor] = [plan.operands[name] for name in interface.outputs]
    shape = results[0].shape
    if results[0].numel == 0:
        return
    values.dispatcher.require_loops(LANES * interface.loop_steps, op.schema.short_name)
    assert plan.compute is not None
    operands = [
        _operand(values, plan.operands[name], rounding_dtype(interface, plan, name), plan.compute)
        for name in interface.operands
    ]
    textures = [values.dispatcher.empty(shape, result.dtype) for result in results]
    shader = Shader(op.sources()["texture"], plan.compute, uniform_rows(interface, plan))
    for_each_texel(values.dispatcher, shader, shape, textures, operands)
    for result, texture in zip(results, textures, strict=True):
        values.define(result, texture)


def _operand(values: Values, tensor: Tensor, through: str, compute: str) -> View:
    if tensor.is_positions:
        return View(Bound(None, "int64", through, Access.POSITIONS), tensor.shape, tensor.strides)
    if tensor.number is not None:
        number = number_as(tensor.number, through, compute)
        bits = int(number.view(f"u{number.itemsize}"))
        return View(Bound(None, compute, access=Access.CONSTANT, bits=bits), [], [])
    view = values.view(tensor)
    return replace(view, source=replace(view.source, through=through))
