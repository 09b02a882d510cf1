"""The views and made-up tensors of the rule language. rules_views.c is the C twin."""

from __future__ import annotations

import math
from typing import Any

from .dtypes import PART_OF
from .refusals import ABSENT, TOO_MANY_DIMS, Refusal, checked, refusal
from .schema import MAX_RANK
from .tensor import Noise, Tensor, Threshold, View, dense_strides, reach


def require_shape(shape: list[int], item_size: int) -> None:
    if len(shape) > MAX_RANK:
        raise Refusal(TOO_MANY_DIMS)
    if any(n < 0 for n in shape):
        raise refusal("the shape %l has a negative size", shape)
    if math.prod(max(n, 1) for n in shape) * item_size >= 2**63:
        raise refusal("the size of shape %l overflows 64 bits (a limit)", shape)


def require_permutation(dims: list[int], rank: int) -> None:
    if sorted(dims) != list(range(rank)):
        raise refusal("%l is not an order of %i dims", dims, rank)


def permute(tensor: Tensor, dims: list[int]) -> Tensor:
    if tensor is ABSENT:
        return tensor
    require_permutation(dims, tensor.rank)
    shape, strides = [tensor.shape[d] for d in dims], [tensor.strides[d] for d in dims]
    data = None if tensor.data is None else tensor.data.transpose(dims)
    return _viewed(View("permute", tensor, tuple(dims)), shape, strides, data)


def reshape(tensor: Tensor, shape: list[int]) -> Tensor:
    if tensor is ABSENT:
        return tensor
    require_shape(shape, 8)
    if math.prod(shape) != tensor.numel:
        raise refusal("%t cannot be viewed as %l", tensor, shape)
    strides = dense_strides(shape) if tensor.is_row_major else _regrouped_strides(tensor, shape)
    data = None if tensor.data is None else tensor.data.reshape(shape)
    return _viewed(View("reshape", tensor), shape, strides, data)


def _regrouped_strides(tensor: Tensor, shape: list[int]) -> list[int]:
    """Any dim can be split, but only dims that continue each other can be merged."""
    dims = [(n, step) for n, step in zip(tensor.shape, tensor.strides, strict=True) if n != 1]
    strides, step, left = [0] * len(shape), 0, 1
    for dim, size in reversed([*enumerate(shape)]):
        while left % size:
            outer_size, outer_step = dims.pop()
            if left > 1 and outer_step != step * left:
                raise refusal("%t is not row-major, so it cannot be viewed as %l", tensor, shape)
            step, left = step if left > 1 else outer_step, left * outer_size
        if size > 1:
            strides[dim], step, left = step, step * size, left // size
    return strides


def _require_stored(tensor: Tensor) -> None:
    if tensor.is_positions:
        raise Refusal("a tensor with no data can only be permuted, reshaped or expanded")


def slice(tensor: Tensor, dim: int, start: int, count: int, step: int) -> Tensor:
    if tensor is ABSENT:
        return tensor
    inside = 0 <= dim < tensor.rank and min(start, count) >= 0 and step > 0
    if not inside or (count and start + (count - 1) * step >= tensor.shape[dim]):
        raise refusal("dim %i of %t has no %i elements from %i on", dim, tensor, count, start)
    _require_stored(tensor)
    step = step if count > 1 else 1
    shape, strides = list(tensor.shape), list(tensor.strides)
    shape[dim], strides[dim] = count, strides[dim] * step
    data = tensor.data
    if data is not None:
        data = data.swapaxes(0, dim)[start::step][:count].swapaxes(0, dim)
    return _viewed(View("slice", tensor, (dim, start, count, step)), shape, strides, data)


def box(tensor: Tensor, starts: list[int], counts: list[int]) -> Tensor:
    if tensor is ABSENT:
        return tensor
    if len(starts) != tensor.rank or len(counts) != tensor.rank:
        raise refusal("%t has no box of %l from %l on", tensor, counts, starts)
    for dim, (start, count) in enumerate(zip(starts, counts, strict=True)):
        if (start, count) != (0, tensor.shape[dim]):
            tensor = slice(tensor, dim, start, count, 1)
    return tensor


def flip(tensor: Tensor, dims: list[int]) -> Tensor:
    if tensor is ABSENT:
        return tensor
    _require_stored(tensor)
    flipped = [d for d, n in enumerate(tensor.shape) if d in dims and n > 1]
    if not flipped:
        return tensor
    strides = [-step if d in flipped else step for d, step in enumerate(tensor.strides)]
    data = tensor.data
    for dim in flipped if data is not None else []:
        data = data.swapaxes(0, dim)[::-1].swapaxes(0, dim)
    return _viewed(View("flip", tensor, tuple(flipped)), tensor.shape, strides, data)


def require_broadcast(name: str, tensor: Tensor, shape: list[int]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.rank > len(shape) or any(n not in (1, wanted) for n, wanted in pairs):
        raise refusal("%s is %t, which does not broadcast to %l", name, tensor, shape)


def expand(tensor: Tensor, shape: list[int]) -> Tensor:
    if tensor is ABSENT:
        return tensor
    require_shape(shape, 8)
    require_broadcast("the tensor to expand", tensor, shape)
    if shape == tensor.shape:
        return tensor
    kept = [step if n != 1 else 0 for n, step in zip(tensor.shape, tensor.strides, strict=True)]
    data = tensor.data
    if data is not None:
        data = data.__array_namespace__().broadcast_to(data, shape)
    return _viewed(View("expand", tensor), shape, [0] * (len(shape) - tensor.rank) + kept, data)


def flat(tensor: Tensor) -> Tensor:
    if tensor is ABSENT:
        return tensor
    _require_stored(tensor)
    data = None if tensor.data is None else tensor.data.reshape(-1)
    return _viewed(View("flat", tensor), [tensor.numel], [1], data)


def strided(tensor: Tensor, shape: list[int], strides: list[int], offset: int) -> Tensor:
    if tensor is ABSENT:
        return tensor
    _require_stored(tensor)
    require_shape(shape, 8)
    fitting = tensor.rank == 1 and len(strides) == len(shape) and min([offset, *strides]) >= 0
    if fitting and all(shape):
        fitting = offset + reach(shape, strides) < tensor.numel
    if not fitting:
        raise refusal("%t has no %l with strides %l from %i on", tensor, shape, strides, offset)
    steps = [step if n > 1 and all(shape) else 0 for n, step in zip(shape, strides, strict=True)]
    view = View("strided", tensor, (offset if all(shape) else 0, *steps))
    data = tensor.data
    if data is not None:
        steps_in_bytes = [step * data.strides[0] for step in steps]
        tricks = data.__array_namespace__().lib.stride_tricks
        items = data[view.args[0] :].view(f"V{data.itemsize}")  # it knows none of ml_dtypes
        data = tricks.as_strided(items, shape, steps_in_bytes).view(data.dtype)
    return _viewed(view, shape, [step * tensor.strides[0] for step in steps], data)


def parts(tensor: Tensor) -> Tensor:
    if tensor.dtype not in PART_OF:
        return reshape(tensor, [*tensor.shape, 1])
    shape, strides = [*tensor.shape, 2], [*(2 * step for step in tensor.strides), 1]
    require_shape(shape, 1)
    return Tensor(shape, PART_OF[tensor.dtype], strides, tensor.name, view=View("parts", tensor))


def _viewed(view: View, shape: list[int], strides: list[int], data: Any) -> Tensor:
    base = view.base
    alike = base.number, base.is_positions, view, base.made_from
    return Tensor(list(shape), base.dtype, strides, base.name, data, *alike)


def positions(shape: list[int]) -> Tensor:
    require_shape(shape, 8)
    return Tensor(list(shape), "int64", dense_strides(shape), is_positions=True)


def at_most(shape: list[int], weights: list[int], limit: int) -> Tensor:
    require_shape(shape, 1)
    if len(weights) != len(shape):
        raise refusal("the shape %l needs a weight for each dim, not %l", shape, weights)
    checked(sum(n * checked(abs(weight)) for n, weight in zip(shape, weights, strict=True)))
    return Tensor(list(shape), "bool", list(weights), is_positions=True, made_from=Threshold(limit))


def noise(shape: list[int], seed: int, word: int) -> Tensor:
    require_shape(shape, 4)
    if word not in (0, 1):
        raise refusal("noise has words 0 and 1, not %i", word)
    made_from = Noise(seed, word)
    return Tensor(
        list(shape), "float32", dense_strides(shape), is_positions=True, made_from=made_from
    )


def constant(value: float) -> Tensor:
    return Tensor.of_number(value)
