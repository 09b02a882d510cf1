"""Medians, distinct values and histograms, by sorting and searching."""

from __future__ import annotations

import math
from typing import Any

from opforge.core import dtypes
from opforge.core.tensor import Tensor

from .table import Call, Steps, decomposes, flat, refuse_any


def _median_of_all(call: Call, op: str, x: Tensor) -> Any:
    if x.numel:
        return call(op, flat(call, x), 0)[0]
    return call("_to_copy", call("full", [], math.nan), dtype=x.dtype)


@decomposes("median")
def _median(call: Call, self: Tensor) -> Any:
    return _median_of_all(call, "median.dim", self)


@decomposes("nanmedian")
def _nanmedian(call: Call, self: Tensor) -> Any:
    return _median_of_all(call, "nanmedian.dim", self)


@decomposes("searchsorted.Scalar")
def _search_for_number(call: Call, **arguments: Any) -> Any:
    return call("searchsorted.Tensor", **arguments)


@decomposes("bucketize.Tensor", "bucketize.Scalar")
def _bucketize(call: Call, self: Any, boundaries: Tensor, **options: bool) -> Any:
    return call("searchsorted.Tensor", boundaries, self, **options)


# Distinct values. Every result is made, as the unused ones are dropped later.


@decomposes("unique_consecutive", "unique_dim_consecutive")
def _runs(call: Call, self: Tensor, dim: int | None = None, **wanted: bool) -> list[Any]:
    """The first of each run of equal slices, the run of each slice, and the runs' lengths."""
    if dim is None:
        values, inverse, counts = _runs(call, flat(call, self), 0)
        return [values, call("view_copy", inverse, self.shape), counts]
    t, count, dim = Steps(call), self.shape[dim], dim % self.rank
    if count == 0:
        return [self, t.arange(0), t.arange(0)]
    changes = t.ne(t.slice_copy(self, dim, 1), t.slice_copy(self, dim, 0, count - 1))
    changes = call("any.dims", changes, [d for d in range(self.rank) if d != dim])
    starts = flat(call, t.nonzero(t.constant_pad_nd(changes, [1, 0], True)))
    ends = t.constant_pad_nd(t.slice_copy(starts, 0, 1), [0, 1], count)
    inverse = t.constant_pad_nd(t.cumsum(changes, 0), [1, 0])
    return [t.index_select(self, dim, starts), inverse, t.sub(ends, starts)]


@decomposes("_unique2", "unique_dim")
def _unique(call: Call, self: Tensor, dim: int | None = None, **wanted: bool) -> list[Any]:
    """Slices are sorted by each of their elements in turn, from the last."""
    if dim is None:
        values, inverse, counts = _unique(call, flat(call, self), 0)
        return [values, call("view_copy", inverse, self.shape), counts]
    t, count, dim = Steps(call), self.shape[dim], dim % self.rank
    keys = t.permute_copy(self, [*(d for d in range(self.rank) if d != dim), dim])
    keys, order = t.view_copy(keys, [math.prod(keys.shape[:-1]), count]), t.arange(count)
    for column in reversed(range(keys.shape[0])):
        key = t.index_select(t.select_copy(keys, 0, column), 0, order)
        order = t.index_select(order, 0, t.sort(key)[1])
    values, runs, counts = _runs(call, t.index_select(self, dim, order), dim)
    return [values, call("scatter.src", runs, 0, order, runs), counts]


@decomposes("_unique")
def _unique_without_counts(call: Call, self: Tensor, **wanted: bool) -> Any:
    return _unique(call, self)[:2]


# Histograms


def _columns(call: Call, points: Tensor) -> list[Any]:
    *lead, width = points.shape
    return list(call("unbind_copy.int", call("view_copy", points, [math.prod(lead), width]), 1))


def _edges(call: Call, x: Tensor, bins: int, ends: list[float] | None) -> Any:
    """As by linspace, each half counts from its own end."""
    t = Steps(call)
    if ends is None and x.numel:
        refuse_any(call, t.logical_or(t.isnan(x), t.isinf(x)), "a histogram's range must be finite")
        low, high = t.min(x), t.max(x)
    else:
        low, high = (t.full([], end, dtype=x.dtype) for end in ends or (0, 1))
    margin = t.mul(t._to_copy(t.eq(low, high), dtype=x.dtype), 0.5)
    low, high = t.sub(low, margin), t.add(high, margin)
    places, width = t.arange(bins + 1), t.div(t.sub(high, low), bins)
    rising, falling = t.mul(places, width), t.mul(t.sub(bins, places), width)
    return t.where(t.lt(places, (bins + 1) // 2), t.add(low, rising), t.sub(high, falling))


@decomposes("_histogramdd_bin_edges")
def _all_edges(call: Call, self: Tensor, bins: list[int], **options: Any) -> list[Any]:
    ends = options.get("range")
    return [
        _edges(call, x, count, ends and ends[2 * d : 2 * d + 2])
        for d, (x, count) in enumerate(zip(_columns(call, self), bins, strict=True))
    ]


@decomposes("_histogramdd_from_bin_tensors")
def _histogram_of_points(
    call: Call,
    self: Tensor,
    bins: list[Tensor],
    weight: Tensor | None = None,
    density: bool = False,
) -> Any:
    """The last bin of each dim includes its end. A spare bin takes the points outside."""
    t, shape = Steps(call), [edges.numel - 1 for edges in bins]
    place: Any = 0
    inside: Any = True
    for x, edges, count in zip(_columns(call, self), bins, shape, strict=True):
        found = t.searchsorted(t.slice_copy(edges, 0, 1, count), x, right=True)
        place = t.add(t.mul(place, count), found)
        low, high = (t.select_copy(edges, 0, at) for at in (0, -1))
        inside = t.logical_and(inside, t.logical_and(t.ge(x, low), t.le(x, high)))
    size = math.prod(shape)
    place = t.masked_fill(place, t.logical_not(inside), size)
    counter = "int32" if self.numel <= dtypes.integer_range("int32")[1] else "int64"
    terms = t.ones(place.shape, dtype=counter) if weight is None else flat(call, weight)
    totals = t.scatter_add(t.zeros([size + 1], dtype=terms.dtype), 0, place, terms)
    totals = t.view_copy(t._to_copy(t.slice_copy(totals, 0, 0, size), dtype=self.dtype), shape)
    if density:
        totals = t.div(totals, call("sum.dim_IntList", totals, None))
        for d, (edges, count) in enumerate(zip(bins, shape, strict=True)):
            widths = t.sub(t.slice_copy(edges, 0, 1), t.slice_copy(edges, 0, 0, count))
            totals = t.div(totals, t.view_copy(widths, [count, *[1] * (len(shape) - 1 - d)]))
    return totals


@decomposes("_histogramdd_from_bin_cts")
def _histogram_in_equal_bins(call: Call, self: Tensor, bins: list[int], **options: Any) -> Any:
    edges = _all_edges(call, self, bins, range=options.pop("range", None))
    return _histogram_of_points(call, self, edges, **options)


@decomposes("histogram.bins_tensor", "histogram.bin_ct")
def _histogram(call: Call, self: Tensor, bins: Tensor | int = 100, **options: Any) -> list[Any]:
    points = call("view_copy", self, [self.numel, 1])
    if isinstance(bins, int):
        (edges,) = _all_edges(call, points, [bins], range=options.pop("range", None))
    else:
        edges = call("clone", bins)
    return [_histogram_of_points(call, points, [edges], **options), edges]
