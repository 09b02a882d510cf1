"""Other views of a tensor on the device. None moves an element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .tensors import DeviceTensor


def narrowed(tensor: DeviceTensor, ranges: Sequence[range]) -> DeviceTensor:
    skipped = sum(part.start * stride for part, stride in zip(ranges, tensor.strides, strict=True))
    return replace(tensor, shape=[len(part) for part in ranges], offset=tensor.offset + skipped)


def stepped(tensor: DeviceTensor, dim: int, start: int, count: int, step: int = 1) -> DeviceTensor:
    shape, strides = list(tensor.shape), list(tensor.strides)
    offset = tensor.offset + start * strides[dim]
    shape[dim], strides[dim] = count, strides[dim] * step
    return replace(tensor, shape=shape, strides=strides, offset=offset)


def permuted(tensor: DeviceTensor, dims: Sequence[int]) -> DeviceTensor:
    shape, strides = ([sizes[dim] for dim in dims] for sizes in (tensor.shape, tensor.strides))
    return replace(tensor, shape=shape, strides=strides)


def moved_last(tensor: DeviceTensor, dim: int) -> DeviceTensor:
    return permuted(tensor, [*(d for d in range(len(tensor.shape)) if d != dim), dim])
