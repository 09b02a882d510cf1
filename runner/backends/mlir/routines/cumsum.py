"""Running sums, which neither dialect has an op for."""

from __future__ import annotations

from opforge.core.tensor import Tensor

from ..ir.value import Value
from ..steps import StepLowering


def cumsum(step: StepLowering, out: Tensor, self: Tensor, dim: int) -> None:
    terms = step.builder.convert(step.read_as(self, out.dtype), str(step.plan.compute))
    step.write(out, running_sums(terms, dim))


def running_sums(value: Value, dim: int) -> Value:
    """Each step doubles the stretch that every sum covers, so the rounding is that of a tree."""
    covered = 1
    while covered < value.shape[dim] and value.numel:
        value = value + value.builder.pad(value, dim, covered, -covered)
        covered *= 2
    return value
