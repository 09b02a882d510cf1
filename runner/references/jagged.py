"""FBGEMM's ops on jagged tensors, whose segments lie end to end."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from .error_scales import finite, of_sum
from .numbers import Array, convert, is_float, rounded, widen
from .table import reference


def _running(terms: Array) -> Array:
    """Along the last dim, from 0 to the total."""
    wide = terms.astype(np.longdouble if is_float(terms.dtype) else terms.dtype)
    totals = np.zeros((*terms.shape[:-1], terms.shape[-1] + 1), terms.dtype)
    totals[..., 1:] = np.cumsum(wide, -1)
    return totals


def _of_complete(t_in: Array) -> list[Array]:
    terms = finite(t_in)
    return [of_sum(_running(terms), _running(np.abs(terms)), t_in.shape[-1])]


def _of_inclusive(t_in: Array) -> list[Array]:
    return [_of_complete(t_in.ravel())[0][1:].reshape(t_in.shape)]


def _of_exclusive(t_in: Array) -> list[Array]:
    return [_of_complete(t_in.ravel())[0][:-1].reshape(t_in.shape)]


@reference("fbgemm::asynchronous_complete_cumsum", error_scale=_of_complete)
def complete_cumsum(t_in: Array) -> Array:
    return rounded(_running(widen(t_in)), t_in.dtype)


@reference("fbgemm::asynchronous_inclusive_cumsum", error_scale=_of_inclusive)
def inclusive_cumsum(t_in: Array) -> Array:
    return complete_cumsum(t_in.ravel())[1:].reshape(t_in.shape)


@reference("fbgemm::asynchronous_exclusive_cumsum", error_scale=_of_exclusive)
def exclusive_cumsum(t_in: Array) -> Array:
    return complete_cumsum(t_in.ravel())[:-1].reshape(t_in.shape)


@reference("fbgemm::offsets_range")
def offsets_range(offsets: Array, range_size: int) -> Array:
    out = np.zeros(range_size, offsets.dtype)
    for start, stop in pairwise([*offsets.tolist(), range_size]):
        out[start:stop] = np.arange(stop - start)
    return out


@reference("fbgemm::lengths_range")
def lengths_range(t_in: Array, shape: list[int] | None) -> Array:
    return np.array([k for length in t_in.tolist() for k in range(length)], t_in.dtype)


def _segment_sums(batch_size: int, csr_seg: Array, terms: Array) -> Array:
    edges = [offset * batch_size for offset in csr_seg.tolist()]
    return np.array([terms[start:stop].sum() for start, stop in pairwise(edges)], terms.dtype)


def _of_segment_sum(batch_size: int, csr_seg: Array, values: Array) -> list[Array]:
    terms = finite(values)
    total, sizes = (_segment_sums(batch_size, csr_seg, x) for x in (terms, np.abs(terms)))
    return [of_sum(total, sizes, int(np.diff(csr_seg).max(initial=0)) * batch_size)]


@reference("fbgemm::segment_sum_csr", error_scale=_of_segment_sum)
def segment_sum_csr(batch_size: int, csr_seg: Array, values: Array) -> Array:
    return rounded(_segment_sums(batch_size, csr_seg, widen(values)), values.dtype)


@reference("fbgemm::invert_permute")
def invert_permute(permute: Array) -> Array:
    """A number that is repeated has its last position, and one that is missing has 0."""
    out = np.zeros(len(permute), permute.dtype)
    np.maximum.at(out, permute, np.arange(len(permute), dtype=permute.dtype))
    return out


@reference("fbgemm::_copy_segments_", exact=True)
def copy_segments(
    target: Array, ends: Array, source: Array, source_ends: Array, sizes: Array
) -> Array:
    for end, source_end, size in np.stack([ends, source_ends, sizes], 1)[sizes > 0].tolist():
        target[end - size : end] = source[source_end - size : source_end]
    return target


@reference("fbgemm::permute_1D_sparse_data", "fbgemm::permute_2D_sparse_data", exact=True)
def permute_sparse_data(
    permute: Array,
    lengths: Array,
    values: Array,
    weights: Array | None,
    permuted_lengths_sum: int | None,
) -> tuple[Array, Array, Array]:
    ends = np.cumsum([np.sum(row, dtype=np.int64) for row in lengths], dtype=np.int64)

    def permuted(elements: Array) -> Array:
        segments = np.split(elements, ends)
        return np.concatenate([elements[:0], *(segments[pick] for pick in permute)])

    return (
        lengths[permute],
        permuted(values),
        permuted(weights) if weights is not None else values[:0].copy(),
    )


@reference("fbgemm::jagged_to_padded_dense", exact=True)
def jagged_to_padded_dense(
    values: Array, offsets: list[Array], max_lengths: list[int], padding_value: float
) -> Array:
    [edges], [length] = offsets, max_lengths
    out = np.empty((len(edges) - 1, length, *values.shape[1:]), values.dtype)
    out[...] = convert(padding_value, values.dtype)
    for padded, (start, stop) in zip(out, pairwise(edges.tolist()), strict=True):
        rows = values[start:stop][:length]
        padded[: len(rows)] = rows
    return out


@reference("fbgemm::dense_to_jagged", exact=True)
def dense_to_jagged(dense: Array, x_offsets: list[Array], total_L: int | None) -> Array:
    [edges] = x_offsets
    out = np.zeros((edges[-1] if total_L is None else total_L, *dense.shape[2:]), dense.dtype)
    for padded, (start, stop) in zip(dense, pairwise(edges.tolist()), strict=True):
        rows = padded[: stop - start]
        out[start : start + len(rows)] = rows
    return out
