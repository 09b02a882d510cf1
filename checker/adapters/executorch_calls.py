"""A call, as an exported program would make it of one of ExecuTorch's out-variant kernels."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.binding import Arguments
from opforge.core.errors import OpError, Unsupported
from opforge.core.op import OpDef
from opforge.core.schema import Kind, Param

from ..implementation import arrays_of
from .executorch_shim import Buffer, Stack

# Any other `op` is `op.out`, and `op.overload` is `op.overload_out`.
_IRREGULAR = {
    **{f"{name}.Tensor": f"{name}.out" for name in ("add", "sub", "mul", "div")},
    **{name: name for name in ("copy_", "index_put_", "split_with_sizes_copy.out")},
    "any": "any.all_out",
    "any.dim": "any.out",
    "arange.start_step": "arange.start_out",
    "broadcast_to": "expand_copy.out",
    "div.Tensor_mode": "div.out_mode",
    "empty.memory_format": "empty.out",
    "max": "max.unary_out",
    "max.dim": "max.dim_max",
    "max_pool2d_with_indices_backward": "max_pool2d_with_indices_backward.grad_input",
    "mean": "mean.dtype_out",
    "mean.dim": "mean.out",
    "min": "min.unary_out",
    "min.dim": "min.dim_min",
    "prod.dim_int": "prod.int_out",
    "sum.dim_IntList": "sum.IntList_out",
    "topk": "topk.values",
    "var.dim": "var.out",
}
_TOLD_BY_OUT = ("dtype", "layout", "device", "pin_memory")
_SPARE_ELEMENTS = 1 << 16


def kernel_name(op: OpDef) -> str:
    namespace, _, name = op.schema.name.partition("::")
    regular = f"{name}_out" if "." in name else f"{name}.out"
    return f"{namespace}::{_IRREGULAR.get(name, regular)}"


def is_exportable(op: OpDef, arguments: Arguments) -> bool:
    """Export sees shapes, dtypes and options, but no tensor's values."""
    try:
        op.plan(arguments, has_data=False)
    except OpError:
        return False
    return True


class KernelCall(Stack):
    """On row-major copies of the arguments, which are in `inputs`."""

    def __init__(self, shim: ctypes.CDLL, op: OpDef, arguments: Arguments) -> None:
        super().__init__(shim)
        schema, name = op.schema, kernel_name(op)
        if not shim.et_has_kernel(name.encode()):
            raise Unsupported(f"ExecuTorch has no kernel for {schema.short_name}")
        self.inputs: list[tuple[Array, Buffer]] = []
        left_out = _TOLD_BY_OUT if schema.param("layout") else ()
        for param in schema.params:
            if param.name not in left_out and not param.is_seed:
                self._push_argument(param, arguments[param.name])
        if schema.name == "aten::broadcast_to":
            self.push(False)  # expand_copy's `implicit`
        self.outputs, is_fixed = _outputs(op, arguments)
        if schema.returns_list and not schema.returned_argument:
            self.push_list("tensors", self.outputs)
        else:
            for buffer in self.outputs:
                self.push_tensor(buffer, is_fixed)
        self.bind_kernel(name)

    def _push_argument(self, param: Param, value: Any) -> None:
        if value is None:
            self.push(None)
        elif param.kind is Kind.TENSOR:
            self.push(self._copied(value))
        elif param.kind is Kind.TENSORS:
            tensors = [item if item is None else self._copied(item) for item in value]
            self.push_list("optional_tensors" if param.holes else "tensors", tensors)
        elif param.kind is Kind.FLOATS:
            self.push_list("floats", [*map(float, value)])
        elif param.truths:
            self.push_list("bools", [*map(bool, value)])
        elif param.kind is Kind.INTS:
            repeats = param.length if len(value) == 1 and (param.length or "").isdigit() else 1
            self.push_list("ints", [*map(int, value)] * int(repeats or 1))
        elif param.name == "memory_format":
            if value not in ("contiguous_format", "preserve_format"):
                raise Unsupported("ExecuTorch changes a dim order with other ops than ATen's")
            self.push(None)
        else:
            self.push(float(value) if param.kind is Kind.FLOAT else value)

    def _copied(self, array: Array) -> Buffer:
        self.inputs.append((array, Buffer.holding(array)))
        return self.inputs[-1][1]


def _outputs(op: OpDef, arguments: Arguments) -> tuple[list[Buffer], bool]:
    """And whether their shapes are fixed, as export fixes them, or only bounded."""
    if op.schema.returned_argument:
        return [], True
    for has_data in (True, False):
        try:
            planned = op.plan(arguments, has_data=has_data).outputs
        except OpError:
            continue
        if has_data or not op.schema.shapes_read_data:
            buffers = [Buffer(tensor.shape, NUMPY_DTYPES[tensor.dtype]) for tensor in planned]
            return buffers, not op.schema.shapes_read_data
    # No result has a right shape, so the kernel gets room to choose one.
    arrays = [*arrays_of(op, arguments)] or [np.empty(0, np.float32)]
    like = max(arrays, key=lambda array: array.ndim)
    shape = [max(like.size, _SPARE_ELEMENTS), *[1] * like.ndim][: like.ndim]
    return [Buffer(shape, like.dtype) for _ in op.schema.results], False
