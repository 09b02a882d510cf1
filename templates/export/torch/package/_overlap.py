"""A kernel needs the memory that it writes in place to be nobody else's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ._op import Op


def separate(op: Op, values: list[Any]) -> list[Any]:
    """Copies each input that lies near a written argument. Refuses written ones that overlap."""
    tensors = [t for param, t in op.tensors(values) if param.mutable and t.numel()]
    if _share_memory(tensors):
        names = " and ".join(param.name for param in op.schema.params if param.mutable)
        raise op.error(f"{names} cannot be written in place: some elements share their memory")
    spans = [_span(tensor) for tensor in tensors]

    def apart(value: Any) -> Any:
        if isinstance(value, list):
            return [apart(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        low, high = _span(value)
        return value.clone() if any(low < end and start < high for start, end in spans) else value

    pairs = zip(op.schema.params, values, strict=True)
    return [value if param.mutable else apart(value) for param, value in pairs]


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _nests(tensor: torch.Tensor) -> bool:
    """Whether each dim steps over all of the smaller ones, as in any slice or transpose."""
    reach = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return False
        reach += step * (size - 1)
    return True


def _share_memory(tensors: Sequence[torch.Tensor]) -> bool:
    groups: list[list[torch.Tensor]] = []
    end = 0
    for tensor in sorted(tensors, key=torch.Tensor.data_ptr):
        if not groups or tensor.data_ptr() >= end:
            groups.append([])
        groups[-1].append(tensor)
        end = max(end, _span(tensor)[1])
    return any(_collide(group) for group in groups if len(group) > 1 or not _nests(group[0]))


def _collide(group: Sequence[torch.Tensor]) -> bool:
    """Exactly, by marking each byte: the columns of one buffer interleave, but do not overlap."""
    start, end = group[0].data_ptr(), max(_span(tensor)[1] for tensor in group)
    if (total := sum(tensor.nbytes for tensor in group)) > end - start:
        return True
    marks = torch.zeros(end - start, dtype=torch.bool, device="cpu")
    for tensor in group:
        size = tensor.element_size()
        strides = [*(step * size for step in tensor.stride()), 1]
        marks.as_strided([*tensor.shape, size], strides, tensor.data_ptr() - start).fill_(True)
    return int(marks.count_nonzero()) < total
