"""The dims that a GPU kernel walks, over several operands at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_from(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@dataclass(frozen=True)
class Dim:
    extent: int
    strides: tuple[int, ...]  # of each operand


def dims_of(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[Dim]:
    """In the order of `shape`, given each operand's strides."""
    return [Dim(n, tuple(each[d] for each in strides)) for d, n in enumerate(shape)]


def in_memory_order(dims: Sequence[Dim], operand: int) -> list[Dim]:
    """Innermost first, so that neighbouring invocations touch the operand's neighbours."""
    return sorted(dims, key=lambda dim: -abs(dim.strides[operand]))[::-1]


def collapsed(dims: Sequence[Dim], operands: int) -> list[Dim]:
    """Drops dims of one element, and merges those that every operand walks as one. The innermost
    comes first, and there is always one."""
    merged: list[Dim] = []
    for dim in dims:
        if dim.extent == 1:
            continue
        if merged and dim.strides == tuple(merged[-1].extent * s for s in merged[-1].strides):
            merged[-1] = Dim(merged[-1].extent * dim.extent, merged[-1].strides)
        else:
            merged.append(dim)
    if any(dim.extent == 0 for dim in merged):
        return [Dim(0, (0,) * operands)]
    return merged or [Dim(1, (0,) * operands)]
