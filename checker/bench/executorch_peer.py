"""ExecuTorch's own kernels, and its XNNPACK delegate. Both write to memory planned in advance."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any

from opforge.core.arrays import NUMPY_DTYPES
from opforge.core.binding import Arguments
from opforge.core.errors import Unsupported
from opforge.core.op import OpDef
from opforge.runner.catalog import load_catalog

from ..adapters.call import Call
from ..adapters.executorch_calls import KernelCall
from ..adapters.executorch_shim import Buffer, Stack, load_shim
from ..implementation import without_numbers
from .library import Library, Setup
from .xnnpack_export import delegated_program, program_inputs


class ExecuTorch(Library):
    def __init__(self, setup: Setup) -> None:
        if setup.avx2:
            raise Unsupported("it cannot be limited to AVX2")
        self._shim = load_shim(setup.threads)
        self._catalog = load_catalog(setup.registry_path)
        self._written: dict[int, Buffer] = {}
        self.version = importlib.metadata.version("executorch")

    def imported(self, call: Call) -> Call:
        """The stack makes the copies, and `exported` finds them."""
        return call

    def exported(self, tensor: Any) -> Any:
        return self._written[id(tensor)].array if id(tensor) in self._written else tensor

    def spellings(self, call: Call) -> list[Callable[[], Any]]:
        stack, outputs = self._stack(*self._catalog.resolve(call.name, call.args, call.kwargs))
        stack.run()
        return [functools.partial(stack.run_for, [*map(stack.contents, outputs)])]

    def _stack(self, op: OpDef, arguments: Arguments) -> tuple[Stack, list[Buffer]]:
        call = KernelCall(self._shim, op, without_numbers(op, arguments))
        self._written = {id(array): copy for array, copy in call.inputs}
        return call, call.outputs


class Xnnpack(ExecuTorch):
    def _stack(self, op: OpDef, arguments: Arguments) -> tuple[Stack, list[Buffer]]:
        program = delegated_program(op, arguments)
        stack = Stack(self._shim)
        planned = op.plan(arguments).outputs
        outputs = [Buffer(tensor.shape, NUMPY_DTYPES[tensor.dtype]) for tensor in planned]
        for buffer in [*map(Buffer.holding, program_inputs(op, arguments)), *outputs]:
            stack.push(buffer)
        stack.bind_program(program)
        return stack, outputs
