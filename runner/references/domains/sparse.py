"""Jagged tensors, rowwise quantization and embedding bags."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import numpy as np

from ..bags import row_size
from ..numbers import Array, is_float
from .terms import at_least, domain, floats, holds, is_index, need, one_dtype, within


def _vectors(*tensors: Array | None) -> None:
    need(all(tensor is None or tensor.ndim == 1 for tensor in tensors))


def _offsets(offsets: Array, limit: int) -> None:
    _vectors(offsets)
    within(offsets, 0, limit + 1)
    need((np.diff(offsets) >= 0).all())


def _total(lengths: Array) -> int:
    within(lengths, 0, 2**62)
    return sum(lengths.ravel().tolist())


@domain("fbgemm::asynchronous_inclusive_cumsum fbgemm::asynchronous_exclusive_cumsum")
def summable(t_in: Array) -> None:
    need(is_index(t_in) or is_float(t_in.dtype))


@domain("fbgemm::asynchronous_complete_cumsum")
def complete_cumsum(t_in: Array) -> None:
    summable(t_in)
    need(t_in.ndim in (1, 2))


@domain("fbgemm::offsets_range")
def offsets_range(offsets: Array, range_size: int) -> None:
    _offsets(offsets, range_size)
    need(0 <= range_size <= np.iinfo(offsets.dtype).max)


@domain("fbgemm::lengths_range")
def lengths_range(t_in: Array, shape: list[int] | None) -> None:
    _vectors(t_in)
    need(_total(t_in) <= np.iinfo(t_in.dtype).max)
    at_least(0, *shape or ())
    need(shape is None or math.prod(shape) == _total(t_in))


@domain("fbgemm::segment_sum_csr")
def segment_sum_csr(batch_size: int, csr_seg: Array, values: Array) -> None:
    at_least(1, batch_size, csr_seg.size)
    _vectors(values)
    summable(values)
    _offsets(csr_seg, len(values) // batch_size)


@domain("fbgemm::invert_permute")
def invert_permute(permute: Array) -> None:
    _vectors(permute)
    within(permute, 0, len(permute))


@domain("fbgemm::_copy_segments_")
def copy_segments(
    target: Array, ends: Array, source: Array, source_ends: Array, sizes: Array
) -> None:
    _vectors(target, ends, source, source_ends, sizes)
    one_dtype(target, source)
    need(is_index(sizes))
    for tensor, stops in ((target, ends), (source, source_ends)):
        need(stops.dtype == np.int64 and len(stops) == len(sizes))
        need(((sizes <= 0) | ((sizes <= stops) & (stops <= len(tensor)))).all())


def _permute(permute: Array, lengths: Array, values: Array, weights: Any, total: Any) -> None:
    _vectors(permute, values)
    need(weights is None or weights.shape == values.shape)
    within(permute, 0, len(lengths))
    need(_total(lengths) <= len(values))
    need(total is None or total == _total(lengths[permute]))


@domain("fbgemm::permute_1D_sparse_data")
def permute_1d(permute: Array, lengths: Array, *rest: Any) -> None:
    need(lengths.ndim == 1)
    _permute(permute, lengths, *rest)


@domain("fbgemm::permute_2D_sparse_data")
def permute_2d(permute: Array, lengths: Array, *rest: Any) -> None:
    need(lengths.ndim == 2)
    _permute(permute, lengths, *rest)


@domain("fbgemm::jagged_to_padded_dense")
def jagged_to_padded_dense(
    values: Array, offsets: list[Array], max_lengths: list[int], padding_value: float
) -> None:
    need(len(offsets) == len(max_lengths) == 1 and values.ndim >= 1 and offsets[0].size)
    at_least(0, *max_lengths)
    _offsets(offsets[0], len(values))
    if not is_float(values.dtype):
        need(-(2.0**63) <= padding_value < 2.0**63)
    holds(values.dtype, padding_value if is_float(values.dtype) else int(padding_value))


@domain("fbgemm::dense_to_jagged")
def dense_to_jagged(dense: Array, x_offsets: list[Array], total_L: int | None) -> None:
    need(len(x_offsets) == 1 and dense.ndim == 3 and x_offsets[0].shape == (len(dense) + 1,))
    _offsets(x_offsets[0], 2**63 if total_L is None else total_L)


def _quantizable(rows: Array) -> None:
    need(is_float(rows.dtype) and rows.itemsize <= 4 and rows.ndim >= 2 and rows.shape[-1])


@domain("fbgemm::FloatToFused8BitRowwiseQuantized")
def to_8_bits(t: Array) -> None:
    _quantizable(t)


@domain("fbgemm::Fused8BitRowwiseQuantizedToFloat")
def from_8_bits(input: Array) -> None:
    need(input.dtype == np.uint8 and input.ndim >= 2 and input.shape[-1] >= 8)


@domain("fbgemm::FloatToFusedNBitRowwiseQuantizedSBHalf")
def to_n_bits(input: Array, bit_rate: int) -> None:
    _quantizable(input)
    need(input.ndim == 2 and bit_rate in (2, 4, 8) and input.shape[1] * bit_rate % 16 == 0)


@domain("fbgemm::FusedNBitRowwiseQuantizedSBHalfToFloat")
def from_n_bits(input: Array, bit_rate: int) -> None:
    need(input.dtype == np.uint8 and input.ndim == 2 and input.shape[1] >= 4)
    need(bit_rate in (2, 4, 8))


@domain("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Array | None,
    include_last_offset: bool,
    padding_idx: int,
) -> None:
    floats(weight)
    one_dtype(weight, per_sample_weights)
    _vectors(indices)
    need(weight.ndim == 2 and mode in (0, 1, 2))
    need(per_sample_weights is None or (mode == 0 and per_sample_weights.shape == indices.shape))
    within(indices, 0, len(weight))
    _offsets(offsets, len(indices))
    need(offsets[0] == 0 if len(offsets) else not include_last_offset)


@domain("fbgemm::int_nbit_split_embedding_codegen_lookup_function")
def table_batched(*arguments: Any) -> None:
    memory, _, placements, starts, kinds, columns, total_width = arguments[:7]
    indices, offsets, mode, factors, output_dtype, _, _, alignment = arguments[12:20]
    typed = (memory, placements, starts, kinds, columns)
    _vectors(*typed, indices)
    need([t.dtype.name for t in typed] == ["uint8", "int32", "int64", "uint8", "int32"])
    need(len(placements) == len(starts) == len(kinds) == len(columns) - 1 > 0)
    need(factors is None or (factors.dtype == np.float32 and factors.shape == indices.shape))
    need(mode in (0, 1) and output_dtype in (0, 1, 5) and (alignment is None or alignment > 0))
    need((placements == 3).all() and (kinds <= 3).all() and is_index(indices))
    need(columns[0] == 0 and columns[-1] == total_width)
    within(starts, 0, len(memory) + 1)
    _offsets(offsets, len(indices))
    batch, spare = divmod(len(offsets) - 1, len(starts))
    need(batch >= 0 and not spare)
    for table, (start, after) in enumerate(pairwise([*starts.tolist(), 0])):
        kind, width = int(kinds[table]), int(columns[table + 1]) - int(columns[table])
        need(width > 0 and not (kind == 3 and width % 2))
        room = (after if after > start else len(memory)) - start
        own = indices[offsets[table * batch] : offsets[(table + 1) * batch]]
        within(own, -1, room // row_size(kind, width, alignment))
