"""The windows of a convolution or a pool, as runs of a channels-last image."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from opforge.core import dtypes
from opforge.core.graph import Step
from opforge.core.layout import Layout
from opforge.core.plan import Window
from opforge.core.schedule import Copy, Schedule

_MAX_PADDED_GROWTH = 4  # of an input by its padding, beyond which the op's own kernel is better


@dataclass(frozen=True)
class Windows:
    """Each field has an entry for each axis."""

    counts: Sequence[int]
    taps: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    before: Sequence[int]  # padding
    after: Sequence[int]

    def padded(self, image: Layout) -> list[int]:
        return list(map(sum, zip(self.before, image.shape[2:], self.after, strict=True)))

    def is_mostly_padding(self, image: Layout) -> bool:
        natural = max(math.prod(image.shape[2:]), math.prod(self.taps))
        return math.prod(self.padded(image)) > _MAX_PADDED_GROWTH * natural


def pool_windows(axes: list[list[Window]], image: Layout) -> tuple[Windows, float] | None:
    """And their one divisor. None unless they are alike, evenly spaced, and each has a real tap."""
    entries, divisor = [], 1.0
    for windows, size in zip(axes, image.shape[2:], strict=True):
        first, last = windows[0], windows[-1]
        stride = windows[1].start - first.start if len(windows) > 1 else 1
        for i, each in enumerate(windows):
            taps = range(each.start, each.start + each.count * each.step, each.step)
            if each != Window(first.start + i * stride, first.count, first.step, first.divisor):
                return None
            if stride < 1 or first.start > 0 or not any(0 <= tap < size for tap in taps):
                return None
        after = max(last.start + (last.count - 1) * last.step + 1 - size, 0)
        entries.append((len(windows), first.count, stride, first.step, -first.start, after))
        divisor *= first.divisor
    return Windows(*zip(*entries, strict=True)), divisor


def as_windows(
    schedule: Schedule,
    step: Step,
    image: Layout,
    windows: Windows,
    dtype: str,
    filler: Layout,
    word: int,
) -> tuple[Layout, list[int], int]:
    """Each window's first element, the offsets of its taps, and the length of a tap. The image is
    copied unless it is channels-last in that dtype, with no padding, and whole words apart."""
    images, channels = image.shape[:2]
    spare = -channels % word
    is_ready = image.dtype == dtype and (channels == 1 or image.strides[1] == 1)
    is_ready = is_ready and not spare and not any(n % word for n in image.strides[2:])
    if any((*windows.before, *windows.after)) or not is_ready:
        order = [0, *range(2, len(image.shape)), 1]
        whole = Layout.new([images, channels + spare, *windows.padded(image)], dtype, order)
        box = {d: slice(p, p + image.shape[d]) for d, p in enumerate(windows.before, 2)}
        inside = box | {1: slice(0, channels)}
        # Spare channels meet weights of 0, which only a float can spoil.
        schedule.fill_around(step, filler, whole, inside if dtypes.is_float(dtype) else box)
        schedule.nodes.append(Copy([step], image, whole.boxed(inside)))
        image = whole
    steps = image.strides[2:]
    starts = image.seen_as(
        [images, *windows.counts],
        [image.strides[0], *(a * b for a, b in zip(steps, windows.stride, strict=True))],
    )
    offsets = [
        sum(i * gap * step for i, gap, step in zip(tap, windows.dilation, steps, strict=True))
        for tap in itertools.product(*map(range, windows.taps))
    ]
    return starts, offsets, channels + spare
