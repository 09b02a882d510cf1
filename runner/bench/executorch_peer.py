"""ExecuTorch's own kernels, and its XNNPACK delegate. Both write to memory planned in advance."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any

import numpy as np

from ...generator.errors import Unsupported
from ..arrays import NUMPY_DTYPES
from ..binding import Arguments
from ..catalog import load_catalog
from ..op import Op
from ..peers.base import without_numbers
from ..peers.call import Call
from ..peers.executorch_calls import KernelCall
from ..peers.executorch_shim import Buffer, Stack, load_shim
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
        return [functools.partial(_run, stack, [*map(stack.contents, outputs)])]

    def _stack(self, op: Op, arguments: Arguments) -> tuple[Stack, list[Buffer]]:
        call = KernelCall(self._shim, op, without_numbers(op, arguments))
        self._written = {id(array): copy for array, copy in call.inputs}
        return call, call.outputs


class Xnnpack(ExecuTorch):
    def _stack(self, op: Op, arguments: Arguments) -> tuple[Stack, list[Buffer]]:
        program = delegated_program(op, arguments)
        stack = Stack(self._shim)
        planned = op.plan(arguments).outputs
        outputs = [Buffer(tensor.shape, NUMPY_DTYPES[tensor.dtype]) for tensor in planned]
        for buffer in [*map(Buffer.holding, program_inputs(op, arguments)), *outputs]:
            stack.push(buffer)
        stack.bind_program(program)
        return stack, outputs


def _run(stack: Stack, results: list[np.ndarray[Any, Any]]) -> Any:
    if stack.start():
        stack.run()  # to say why
    return results
