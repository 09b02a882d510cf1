"""Keeps kernels from seeing memory that they write under two names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .arrays import Array
from .binding import Arguments, Place, tensors_of, with_tensors
from .errors import OpError
from .schema import Param, Schema

Named = tuple[str, Array]
_MOST_WORK = 1_000_000  # whether strided arrays share an element is NP-complete


def separated(schema: Schema, arguments: Arguments) -> Arguments:
    """The arguments, with a copy of each input that may overlap one that is written."""
    written = [(name, t) for param, name, t in tensors_of(schema, arguments) if param.mutable]
    if not written:
        return arguments
    require_distinct(schema.short_name, written)
    bounds = np.array([byte_bounds(array) for _, array in written], np.uint64)

    def apart(param: Param, place: Place, value: Any) -> Any:
        if param.mutable or not isinstance(value, np.ndarray):
            return value
        low, high = byte_bounds(value)
        return value.copy() if ((bounds[:, 0] < high) & (low < bounds[:, 1])).any() else value

    return with_tensors(schema, arguments, apart)


def are_plainly_apart(written: Sequence[Named], read: Sequence[Named]) -> bool:
    """A quick test, which may miss: each that is written is dense, in an allocation of its own."""
    owners = [x if x.base is None else x.base for _, x in (*written, *read)]
    return (
        len(set(map(id, owners[: len(written)])) - set(map(id, owners[len(written) :])))
        == len(written)
        and all(type(owner) is np.ndarray and owner.flags.owndata for owner in owners)
        and all(x.flags.c_contiguous for _, x in written)
    )


def require_distinct(op: str, buffers: Sequence[Named]) -> None:
    """Refuses buffers in which two elements share memory: no result would be the right one."""
    spans = sorted((byte_bounds(array), i) for i, (_, array) in enumerate(buffers) if array.size)
    clusters: list[list[Named]] = []
    reach = 0
    for (low, high), i in spans:
        if low >= reach:
            clusters.append([])
        clusters[-1].append(buffers[i])
        reach = max(reach, high)
    for cluster in clusters:
        if len(cluster) > 1 or not _nests(cluster[0][1]):
            _compare_addresses(op, cluster)


def require_apart(title: str, written: Sequence[Named], read: Sequence[Named]) -> None:
    """A program's steps take its inputs to be distinct, so none would see such a write."""
    for name, array in written:
        for other, source in read:
            if _overlap(array, source):
                cause = f"{name} is written, but shares memory with {other}, which is read"
                raise OpError(f"{title}: {cause}; pass a copy of one of them")


def _overlap(a: Array, b: Array) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_MOST_WORK))
    except np.exceptions.TooHardError:
        return True


def _nests(array: Array) -> bool:
    """Whether each dim steps over all of the smaller ones, as any slice or transpose does."""
    reach = array.itemsize
    for step, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and step < reach:
            return False
        reach += step * (size - 1)
    return True


def _compare_addresses(op: str, cluster: list[Named]) -> None:
    starts, owners = [], []
    for owner, (name, array) in enumerate(cluster):
        low, high = byte_bounds(array)
        if array.nbytes > high - low:
            raise OpError(f"{op}: {name} is written, but some of its elements share memory")
        addresses = np.array(array.ctypes.data, np.int64)
        for size, step in zip(array.shape, array.strides, strict=True):
            addresses = np.add.outer(addresses, np.arange(size) * step)
        starts.append(addresses.reshape(-1))
        owners.append(np.full(array.size, owner))
    start = np.concatenate(starts)
    order = np.argsort(start, kind="stable")
    owner_of = np.concatenate(owners)[order]
    sizes = np.array([array.itemsize for _, array in cluster])
    for at in np.flatnonzero(np.diff(start[order]) < sizes[owner_of[:-1]])[:1]:
        first, second = cluster[owner_of[at]][0], cluster[owner_of[at + 1]][0]
        if first == second:
            raise OpError(f"{op}: {first} is written, but some of its elements share memory")
        raise OpError(f"{op}: {first} and {second} are both written, but they share memory")
