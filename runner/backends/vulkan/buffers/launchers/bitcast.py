"""The same bytes as another dtype."""

from __future__ import annotations

from dataclasses import replace

from opforge.core.tensor import dense_strides

from ..call import Call


def launch(call: Call) -> None:
    out, source = call.arguments()
    target = call.view(out).seen_as(source.shape, dense_strides(source.shape))
    call.kernels.copy(call.view(source), replace(target, dtype=source.dtype))
