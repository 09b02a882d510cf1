"""Copies and conversions, which every other launcher may need."""

from __future__ import annotations

from opforge.core import dtypes
from opforge.core.layout import Layout
from opforge.core.tensor import Noise, Tensor, Threshold

from ..device import Device, reinterpreted
from ..kernels import moves
from .tiling import for_each_element


def as_bits(layout: Layout) -> Layout:
    """So that NaN payloads survive, and dtypes of one size share a kernel."""
    return reinterpreted(layout, f"int{min(dtypes.DTYPES[layout.dtype].bits, 64)}")


def copy(device: Device, source: Layout, target: Layout) -> None:
    """The source is broadcast and converted."""
    if source.dtype == target.dtype:
        source, target = as_bits(source), as_bits(target)
    to_float8, from_float8 = (
        x.dtype if dtypes.is_float8(x.dtype) else "" for x in (target, source)
    )
    tensors = [
        reinterpreted(x, "uint8") if x.dtype in dtypes.FLOAT8 else x for x in (target, source)
    ]
    for_each_element(
        device, moves.copy, target.shape, tensors, FROM_FLOAT8=from_float8, TO_FLOAT8=to_float8
    )


def made_up(device: Device, tensor: Tensor) -> Layout:
    """Stores `positions`, `at_most` or `noise`, without the repeats of a broadcast."""
    shape = [n if step else min(n, 1) for n, step in zip(tensor.shape, tensor.strides, strict=True)]
    target = device.empty(shape, tensor.dtype)
    match tensor.made_from:
        case Threshold(number):
            kind = "threshold"
        case Noise(number, word):
            kind = "second word" if word else "first word"
        case _:
            kind, number = "positions", 0
    tensors = [target, target.seen_as(shape, tensor.strides)]
    for_each_element(device, moves.make_up, shape, tensors, [number], FROM=kind)
    return target.expanded(tensor.shape)
