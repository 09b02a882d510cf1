"""Batch normalisation that keeps running statistics."""

from __future__ import annotations

import math
from typing import Any

from opforge.core.checks import ABSENT
from opforge.core.tensor import Tensor

from ..ir.value import Value
from ..ops.sums import first, reduce
from ..steps import StepLowering


def _if_finite(value: Value, otherwise: Value) -> Value:
    return (abs(value) < math.inf).choose(value, otherwise)


def batch_norm(step: StepLowering, *arguments: Any) -> None:
    out, save_mean, save_invstd, source, weight, bias, running_mean, running_var = arguments[:8]
    training, momentum, eps = arguments[8:]
    builder, (images, channels, *space) = step.builder, source.shape
    x = builder.reshape(step.computable(source), (images, channels, math.prod(space)))

    def read(tensor: Tensor) -> Value:
        return builder.reshape(step.computable(tensor), (1, channels, 1))

    def write(tensor: Tensor, value: Value) -> None:
        if tensor.numel:
            step.write(tensor, builder.reshape(value, tensor.shape))

    if training:
        count = images * math.prod(space)
        rough = reduce("sum", x, [0, 2]) / count
        # What rounding took is put back, so that a flat channel has no spread. Where the sum
        # overflows, the first element stands in for it.
        centre = _if_finite(rough, first(x, [0, 2]))
        mean = _if_finite(centre + reduce("sum", x - centre, [0, 2]) / count, rough)
        squares = reduce("sum", (x - mean) * (x - mean), [0, 2])
        variance = squares / count
    else:
        mean, variance = read(running_mean), read(running_var)
    invstd = (variance + eps).apply("rsqrt")
    if training and eps == 0:  # as in PyTorch, a channel with no spread becomes its bias
        invstd = variance.equals(0).choose(0, invstd)
    result = (x - mean) * invstd
    result = result if weight is ABSENT else result * read(weight)
    write(out, result if bias is ABSENT else result + read(bias))
    if training:
        write(save_mean, mean)
        write(save_invstd, invstd)
        for running, new in ((running_mean, mean), (running_var, squares / (count - 1))):
            write(running, new * momentum + read(running) * (1 - momentum))
