"""ExecuTorch's own kernels: its optimized ones where the wheel has them, and else the portable."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from opforge.core.binding import Arguments
from opforge.core.errors import OpError, Unsupported
from opforge.core.op import OpDef

from ..implementation import Departure, Implementation, without_numbers
from ..verdict.compare import same_bits
from . import pytorch_differences as differences
from .executorch_calls import KernelCall, is_exportable
from .executorch_shim import load_shim
from .pytorch_answers import DEPARTURES

# How its kernels say that they were not written for a call.
_LIMITS = re.compile(
    r"unhandled dtype|expected dtype int64 for index|do not match: dtype|dim.order"
    r"|\(false\): \(op_log_softmax"  # its default for a dtype that it lacks
    r"|not (yet |currently )?(support|implemented)|unsupported|only .*support"
    r"|non_blocking == false|to be 3-D or 4-D",
    re.IGNORECASE,
)
_INTO_BUFFERS = (
    "opforge broadcasts and casts into the buffers, as ATen does not",
    "split_with_sizes_copy.out",
)


def _buffers_differ(arguments: Arguments, _: object) -> bool:
    whole, dim = arguments["self"], arguments["dim"]
    parts = np.split(whole, np.cumsum(arguments["split_sizes"], dtype=int)[:-1], dim)
    pairs = zip(parts, arguments["out"], strict=False)
    return any((part.shape, part.dtype) != (out.shape, out.dtype) for part, out in pairs)


# It sets out to match PyTorch.
_REFUSALS = (differences.Difference(*_INTO_BUFFERS, _buffers_differ), *differences.ONLY_IT_REFUSES)


class ExecuTorch(Implementation):
    departures = (Departure(*_INTO_BUFFERS, _buffers_differ), *DEPARTURES)

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._shim = load_shim(threads=1)  # so that an abort can be caught

    def may_accept(self, op: OpDef, arguments: Arguments, refusal: str) -> str | None:
        if not is_exportable(op, arguments):
            return "ExecuTorch leaves it to export to check shapes, dtypes and options"
        return super().may_accept(op, arguments, refusal)

    def may_refuse(self, op: OpDef, arguments: Arguments, words: str) -> str | None:
        return differences.find(_REFUSALS, op, arguments, words)

    def call(self, op: OpDef, arguments: Arguments) -> Any:
        call = KernelCall(self._shim, op, without_numbers(op, arguments))
        try:
            call.run()
        except OpError as error:
            if _LIMITS.search(str(error)):
                raise Unsupported(f"ExecuTorch says: {error}") from error
            raise
        finally:
            for array, copy in call.inputs:
                if not same_bits(array, copy.array):
                    if not array.flags.writeable:
                        raise RuntimeError("ExecuTorch changed a read-only input")
                    array[...] = copy.array
        results = [call.contents(buffer) for buffer in call.outputs]
        return results[0] if len(results) == 1 and not op.schema.returns_list else results
