"""Distances between rows. A dispatch compares a band of rows with all later ones."""

from __future__ import annotations

import math

from ..boxes import most_terms
from ..call import Call
from ..items import Walked, counter, for_each_item, number_row
from ..tensors import DeviceTensor

_NORMS = {0: "COUNT", 1: "SUM", 2: "SQUARES", math.inf: "LARGEST"}
_STEPS_A_TERM, _OTHER_STEPS = 16, 512
_LONGEST_STRETCH = 4096  # which bounds a sum's rounding


def launch(call: Call) -> None:
    out, source, p = call.arguments()
    kernels, compute, (count, features) = call.kernels, call.plan.compute, source.shape
    if out.numel == 0:
        return
    assert compute is not None
    result = call.tensor(out)
    if features == 0:
        kernels.copy(kernels.number(0, out.dtype), result)
        return
    table = kernels.dense(call.tensor(source))
    stretch = min(most_terms(kernels, _STEPS_A_TERM, _OTHER_STEPS), _LONGEST_STRETCH)
    stretch = min(stretch, kernels.reach(table) // 2)
    partials = kernels.empty(out.shape if features > stretch else [1], compute)
    shader = call.shader(NORM=_NORMS.get(p, "POWERS"))
    powers = [number_row(p, compute), number_row(1 / p if p else 0, compute)]
    height = max(kernels.reach(partials) // count, 1)
    done = 0
    for top in range(0, count - 1, height):
        later = count - 1 - top
        band = min(height, later)
        pairs = band * later - band * (band - 1) // 2
        held = _window(partials, done, pairs) if features > stretch else Walked(partials)
        for first in range(0, features, stretch):
            length, column = min(stretch, features - first), table.sliced(1, first, 1)
            tensors = [
                _window(result, done, pairs),
                held,
                Walked(column.sliced(0, top, band), length - 1),
                Walked(column.sliced(0, top + 1, later).permuted((1, 0)), length - 1),
                counter(band, 1),
                counter(later),
            ]
            rows = [(later, length, first > 0, first + length == features), *powers]
            for_each_item(kernels, shader, [band, later], tensors, rows)
        done += pairs


def _window(line: DeviceTensor, first: int, count: int) -> Walked:
    return Walked(line.sliced(0, first, 1), count - 1)
