"""What a dialect's own convolution and pooling ops are asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opforge.core.checks import Window
from opforge.runner.backends.taps import inside

from .value import Shape, Value


@dataclass(frozen=True)
class Geometry:
    shape: Shape  # of the result
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    groups: int


def with_bias(result: Value, bias: Value | None) -> Value:
    if bias is None:
        return result
    return result + result.builder.reshape(bias, bias.shape + (1,) * (result.rank - 2))


@dataclass(frozen=True)
class Sliding:
    """Window i has `size` taps, `dilation` apart, from i * stride - low. The last one ends `high`
    past the input, or before its end when that is negative."""

    size: int
    stride: int
    dilation: int
    low: int
    high: int

    @staticmethod
    def of(windows: Sequence[Window], length: int) -> Sliding | None:
        """None unless the windows of this axis are those of a pooling op."""
        first, count = windows[0], len(windows)
        size = max(window.count for window in windows)
        stride = windows[1].start - first.start if count > 1 else 1
        dilation = first.step if size > 1 else 1
        high = first.start + (count - 1) * stride + (size - 1) * dilation + 1 - length
        # Padding takes time, and perhaps memory, so it may not dwarf the input.
        is_modest = max(-first.start, high) <= length + 16
        if stride < 1 or first.start > 0 or not is_modest:
            return None
        for i, window in enumerate(windows):
            taps = inside(window.start, window.count, window.step, length)
            if not taps or taps != inside(first.start + i * stride, size, dilation, length):
                return None
        return Sliding(size, stride, dilation, -first.start, high)
