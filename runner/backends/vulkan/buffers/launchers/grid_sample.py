"""Samples images at the points of a grid."""

from __future__ import annotations

from ..call import Call
from ..items import Walked, for_each_item


def launch(call: Call) -> None:
    out, image, grid, interpolation, padding, align_corners = call.arguments()
    if out.numel == 0:
        return
    kernels, image, grid = call.kernels, call.tensor(image), call.tensor(grid)
    # An invocation may reach all of a plane, so one that is spread too far is made dense.
    if image.sliced(0, 0, 1).sliced(1, 0, 1).span > kernels.reach(image) // 2:
        image = kernels.dense(image)
    if grid.strides[3] > kernels.reach(grid) // 2:
        grid = kernels.dense(grid)
    (height, width), (down, across) = image.shape[2:], image.strides_in(4)[2:]
    corners = image.sliced(2, 0, 1).sliced(3, 0, 1)
    tensors = [
        Walked(call.tensor(out)),
        Walked(corners, (height - 1) * down + (width - 1) * across),
        Walked(grid.sliced(3, 0, 1).permuted((0, 3, 1, 2)), grid.strides[3]),
    ]
    rows = [(interpolation, padding, align_corners, grid.strides[3]), (width, height, across, down)]
    for_each_item(kernels, call.shader(), out.shape, tensors, rows)
