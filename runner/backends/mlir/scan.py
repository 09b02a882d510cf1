"""Running sums, which neither dialect has an op for."""

from __future__ import annotations

from .value import Value


def cumsum(value: Value, dim: int) -> Value:
    """Each step doubles the stretch that every sum covers, so the rounding is that of a tree."""
    covered = 1
    while covered < value.shape[dim] and value.numel:
        value = value + value.builder.pad(value, dim, covered, -covered)
        covered *= 2
    return value
