"""The arithmetic of strided views, for whatever holds the elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

from .tensor import Tensor, dense_strides, is_row_major


class Strided:
    """A shape, and strides and an offset that count elements. No method moves an element."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    def seen_as(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> Self:
        """Another view of the same memory, which starts `skip` elements further on."""
        raise NotImplementedError

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_row_major(self) -> bool:
        return is_row_major(self.shape, self.strides)

    def strides_in(self, rank: int) -> list[int]:
        """Its strides once it is broadcast to `rank` dims."""
        own = [step if n != 1 else 0 for n, step in zip(self.shape, self.strides, strict=True)]
        return [0] * (rank - len(own)) + own

    def as_row_major(self, shape: Sequence[int]) -> Self:
        return self.seen_as(shape, dense_strides(shape))

    def permuted(self, dims: Sequence[int]) -> Self:
        return self.seen_as([self.shape[d] for d in dims], [self.strides[d] for d in dims])

    def sliced(self, dim: int, start: int, count: int, step: int = 1) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = count, strides[dim] * step
        return self.seen_as(shape, strides, start * self.strides[dim])

    def flipped(self, dims: Sequence[int]) -> Self:
        strides = [-step if d in dims else step for d, step in enumerate(self.strides)]
        skip = sum((self.shape[d] - 1) * self.strides[d] for d in dims)
        return self.seen_as(self.shape, strides, skip)

    def expanded(self, shape: Sequence[int]) -> Self:
        return self.seen_as(shape, self.strides_in(len(shape)))

    def viewed_like(self, tensor: Tensor) -> Self | None:
        """What the rules did to its base to make `tensor`, done to this. None for a reshape, a
        flattening or parts: those keep the offset, but other strides may not allow them."""
        assert tensor.view is not None
        args = tensor.view.args
        match tensor.view.kind:
            case "permute":
                return self.permuted(args)
            case "slice":
                return self.sliced(*args)
            case "flip":
                return self.flipped(args)
            case "expand":
                return self.expanded(tensor.shape)
            case "strided":
                skip, *strides = (step * self.strides[0] for step in args)
                return self.seen_as(tensor.shape, strides, skip)
        return None
