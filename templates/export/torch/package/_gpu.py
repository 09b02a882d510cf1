"""Runs a call on GPU tensors, by the Triton kernels."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ._backends.triton.device import Device, Memory, wants_interpreter
from ._backends.triton.gpu import Gpu
from ._backends.triton.steps import Eager
from ._fakes import arguments_of
from ._gpu_ops import MODULES
from ._op import Op, OpError
from ._rules import errors
from ._rules.binding import tensors_of
from ._rules.composed import ComposedOp
from ._rules.layout import Layout
from ._rules.op import OpDef
from ._rules.refusals import ABSENT
from ._rules.tensor import reach


class _Imported(OpDef):
    """Its generated modules are this package's, and it has no registry."""

    def __init__(self, name: str) -> None:
        self._name, self._folders = MODULES[name]
        self._modules = {}
        files = [Path(target, self._name) for target in self._folders]
        super().__init__(files, Path(name), 1, "", lambda *_: self.location, _Catalog())

    def module(self, target: str) -> Any:
        if target not in self._modules:
            path = f".{self._folders[target]}.{self._name}"
            self._modules[target] = importlib.import_module(path, __package__)
        return self._modules[target]


class _ImportedComposed(_Imported, ComposedOp):
    pass


class _Catalog:
    @staticmethod
    @functools.cache
    def op(name: str) -> OpDef:
        return (_ImportedComposed if "steps" in MODULES[name][1] else _Imported)(name)


@functools.cache
def _device(place: torch.device, interprets: bool) -> Device:
    if interprets != (place.type == "cpu"):
        raise RuntimeError("Triton's interpreter takes CPU tensors alone; unset TRITON_INTERPRET")
    if interprets:
        from ._backends.triton.interpreter import Interpreter

        return Interpreter()
    return Gpu(place)


def _layout(tensor: torch.Tensor) -> Layout:
    span = reach(tensor.shape, tensor.stride()) + 1 if tensor.numel() else 0
    dtype = str(tensor.dtype).removeprefix("torch.")
    memory = Memory(dtype, span, address=tensor.data_ptr(), holder=tensor)
    return Layout(memory, (), ()).seen_as(tensor.shape, tensor.stride())


def run(op: Op, values: Sequence[Any]) -> list[torch.Tensor]:
    """The call has passed the checks that need no data."""
    definition, described = _Catalog.op(op.schema.name), arguments_of(op, values)
    tensors = [tensor for _, tensor in op.tensors(values)]
    known = [tensor for _, _, tensor in tensors_of(op.schema, described) if tensor is not ABSENT]
    place = tensors[0].device
    eager = Eager(
        _device(place, wants_interpreter()), dict(zip(known, map(_layout, tensors), strict=True))
    )
    try:
        plan = eager.planned(definition, described)
        results = [
            torch.empty_strided(t.shape, t.strides, dtype=getattr(torch, t.dtype), device=place)
            for t in plan.outputs
        ]
        eager.values |= zip(plan.outputs, map(_layout, results), strict=True)
        eager.run(definition, described, plan)
    except errors.OpError as error:
        raise OpError(str(error)) from None
    return results
