"""Chooses the convolutions that Winograd's F(2x2, 3x3) computes, and packs their weights."""

from __future__ import annotations

import ctypes

import numpy as np

from opforge.core.arrays import Array
from opforge.core.schedule import Product, Schedule

# Transformed weights are kept beside the direct ones, so only those that save most are made.
MOST_BYTES = 108 << 20
PLANES = 18  # of the transform, and two that bound its error
_MIN_CHANNELS = 64  # with fewer, the direct sums take the time that was saved
_MAX_CHANNELS = 512  # WINOGRAD_MAX_CHANNELS
_MIN_TILES = 32  # with fewer, reading the larger weights takes the time that was saved


def choose(graph: Schedule) -> None:
    able = [
        node for node in graph.nodes if isinstance(node, Product) and _tiles(node) >= _MIN_TILES
    ]
    room = MOST_BYTES
    for node in sorted(able, key=lambda node: -_tiles(node)):
        size = 4 * node.weights.size // 9 * PLANES
        if size <= room and _has_known_bias(node):
            node.routine, room = "winograd", room - size


def _tiles(node: Product) -> int:
    """0 unless the windows are 3x3, and one step apart as their taps are."""
    shape = node.weights.shape
    if node.routine != "product" or shape[:-2] != (3, 3):
        return 0
    if node.starts.dtype != "float32" or node.scaling:
        return 0
    if not _MIN_CHANNELS <= shape[2] <= _MAX_CHANNELS:
        return 0
    (images, height, width), (_, down, across) = node.starts.shape, node.starts.strides
    if node.runs != [0, down, 2 * down] or across != shape[2]:
        return 0
    return images * (height // 2) * (width // 2)


def _has_known_bias(node: Product) -> bool:
    """The tolerance of an output depends on its size with the bias added."""
    return node.bias is None or node.bias.is_constant


def bias_of(node: Product) -> Array:
    return np.zeros(node.weights.shape[-1], np.float32) if node.bias is None else node.bias.array()


def packed_count(node: Product, panel_columns: int) -> int:
    channels, columns = node.weights.shape[2:]
    width = -(-columns // panel_columns) * panel_columns
    return int(PLANES * channels * width + node.weights.size + columns)


def pack(to: Array, node: Product, library: ctypes.CDLL) -> None:
    """The planes, then each column's kernels for direct sums, then the bias."""
    channels, columns = node.weights.shape[2:]
    kernels = to[-columns - node.weights.size : -columns].reshape(columns, 3, 3, channels)
    kernels[...] = node.weights.transpose(3, 0, 1, 2)
    to[-columns:] = bias_of(node)
    library.of_winograd_pack.restype = None
    library.of_winograd_pack.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 2
    dense = np.ascontiguousarray(node.weights.transpose(3, 2, 0, 1), np.float32)
    library.of_winograd_pack(to.ctypes.data, dense.ctypes.data, channels, columns)
