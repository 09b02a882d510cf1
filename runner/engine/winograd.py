"""Chooses the convolutions that Winograd's F(2x2, 3x3) computes, and transforms their weights."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..arrays import Array
from .graph import Graph, Product

# Transformed weights are kept beside the direct ones, so only those that save most are made.
MOST_BYTES = 96 << 20
PLANES = 16
_MIN_CHANNELS = 32  # with fewer, ordinary data would fail the tests
_MIN_TILES = 32  # with fewer, reading the larger weights takes the time that was saved
_FAINT = 16  # a weight is faint if this many times under its kernel's mean


def choose(graph: Graph) -> None:
    able = [
        node for node in graph.nodes if isinstance(node, Product) and _tiles(node) >= _MIN_TILES
    ]
    room = MOST_BYTES
    for node in sorted(able, key=lambda node: -_tiles(node)):
        size = node.weights.nbytes // 9 * PLANES
        if size <= room and _suits(node.weights):
            node.routine, room = "winograd", room - size


def _tiles(node: Product) -> int:
    """0 unless the windows are 3x3, and one step apart as their taps are."""
    shape = node.weights.shape
    if node.routine != "product" or shape[:-2] != (3, 3) or shape[2] < _MIN_CHANNELS:
        return 0
    (images, height, width), (_, down, across) = node.starts.shape, node.starts.strides
    if node.runs != [0, down, 2 * down] or across != shape[2]:
        return 0
    return images * (height // 2) * (width // 2)


def _suits(weights: Array) -> bool:
    """The test of `winograd_suits_weights` in own/convolution_winograd_transforms.h."""
    taps = np.abs(weights, order="C").reshape(9, *weights.shape[2:])
    with np.errstate(all="ignore"):
        sizes = taps.sum(0)
        totals = sizes.sum(0)
        faint = (sizes * (taps < sizes / (9 * _FAINT))).sum(1)
        is_moderate = (totals == 0) | ((totals > 1e-12) & (totals < 1e12))
        return bool(is_moderate.all() and (3 * faint <= totals).all())


def planes(weights: Array) -> Iterator[Array]:
    """The transform of [3, 3, inputs, outputs] weights, each element rounded once."""
    for row in _spread(weights.astype(np.float64, order="C")):
        yield from _spread(row)


def _spread(taps: Array) -> list[Array]:
    ends = taps[0] + taps[2]
    return [taps[0], (ends + taps[1]) / 2, (ends - taps[1]) / 2, taps[2]]
