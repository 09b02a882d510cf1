"""ExecuTorch's own kernels: its optimized ones where the wheel has them, and else the portable."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from ...generator.errors import OpError, Unsupported
from ..binding import Arguments
from ..checking.compare import same_bits
from ..op import Op
from . import pytorch_differences as differences
from .base import Peer, without_numbers
from .executorch_calls import KernelCall, is_exportable
from .executorch_shim import load_shim

# How its kernels say that they were not written for a call.
_LIMITS = re.compile(
    r"unhandled dtype|not (yet |currently )?(supported|implemented)|unsupported|only support"
    r"|dim.order",
    re.IGNORECASE,
)


@contextlib.contextmanager
def limits_as_unsupported() -> Iterator[None]:
    try:
        yield
    except OpError as error:
        if _LIMITS.search(str(error)):
            raise Unsupported(f"ExecuTorch says: {error}") from error
        raise


class ExecuTorch(Peer):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._shim = load_shim(threads=1)  # so that an abort can be caught

    def may_accept(self, op: Op, arguments: Arguments, refusal: str) -> str | None:
        if not is_exportable(op, arguments):
            return "ExecuTorch leaves it to export to check shapes, dtypes and options"
        return super().may_accept(op, arguments, refusal)

    def may_differ(self, op: Op, arguments: Arguments, problem: str) -> str | None:
        """It sets out to match PyTorch."""
        return differences.find(differences.ON_VALID_CALLS, op, arguments, problem)

    def call(self, op: Op, arguments: Arguments) -> Any:
        call = KernelCall(self._shim, op, without_numbers(op, arguments))
        try:
            with limits_as_unsupported():
                call.run()
        finally:
            for array, copy in call.inputs:
                if not same_bits(array, copy.array):
                    if not array.flags.writeable:
                        raise RuntimeError("ExecuTorch changed a read-only input")
                    array[...] = copy.array
        results = [call.contents(buffer) for buffer in call.outputs]
        return results[0] if len(results) == 1 and not op.schema.returns_list else results
