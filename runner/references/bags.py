"""Embedding bags: PyTorch's of one table, and FBGEMM's of many."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from opforge.core.arrays import dtype_named

from .error_scales import finite, of_sum, unless_overflowing
from .numbers import FLOAT32, FLOAT64, Array, rounded, widen
from .rowwise import unpacked
from .table import reference

_SUM, _MEAN, _MAX = range(3)
_FLOAT32, _FLOAT16, _INT8, _INT4 = range(4)  # FBGEMM's SparseType
_BITS = {_FLOAT32: 32, _FLOAT16: 16, _INT8: 8, _INT4: 4}
_OUTPUTS = {0: "float32", 1: "float16", 5: "bfloat16"}
_HOST = 3


def _bags(
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Array | None,
    include_last_offset: bool,
    padding_idx: int,
) -> Iterator[tuple[Array, Array]]:
    """Each bag's indices and its weighted rows, without the padding."""
    for start, stop in pairwise([*offsets.tolist(), *[len(indices)][include_last_offset:]]):
        places = start + np.flatnonzero(indices[start:stop].astype(np.int64) != padding_idx)
        factors = 1 if per_sample_weights is None else widen(per_sample_weights[places, None])
        yield indices[places], widen(weight[indices[places]]) * factors


def _of_embedding_bag(weight: Array, *rest: Any) -> list[Array | None]:
    mode, scales = rest[3], []
    for _, rows in _bags(weight, *rest):
        terms = finite(rows)
        scale = of_sum(terms.sum(0), np.abs(terms).sum(0), len(rows))
        scale = unless_overflowing(scale, weight.dtype)
        scales.append(scale / max(len(rows), 1) if mode == _MEAN else scale)
    of_output = np.reshape(scales, (len(scales), weight.shape[1]))
    return [None if mode == _MAX else of_output, None, None, None]


def _embedding_bag(is_forward_only: bool, weight: Array, *rest: Any) -> tuple[Array, ...]:
    indices, offsets, _, mode, _, _, _, padding_idx = rest
    bags, dtype = list(_bags(weight, *rest)), np.promote_types(indices.dtype, offsets.dtype)
    output = np.zeros((len(bags), weight.shape[1]))
    winners = np.zeros(output.shape, dtype)
    for bag, (picked, rows) in enumerate(bags):
        if len(rows) and mode == _MAX:
            output[bag], winners[bag] = rows.max(0), picked[rows.argmax(0)]
        elif len(rows):
            output[bag] = rows.sum(0) / (len(rows) if mode == _MEAN else 1)
    owners = np.searchsorted(offsets, np.arange(len(indices)), "right") - 1
    offset2bag = np.minimum(owners, len(bags) - 1).astype(dtype)
    sizes = np.array([len(picked) for picked, _ in bags], dtype)
    if mode == _SUM:
        sizes = np.zeros(len(offsets if is_forward_only else bags), dtype)
        if padding_idx < 0 and weight.dtype != FLOAT64:
            offset2bag = offset2bag[:0]
    return (
        rounded(output, weight.dtype),
        offset2bag,
        sizes,
        winners if mode == _MAX else sizes.copy(),
    )


reference("_embedding_bag", error_scale=_of_embedding_bag)(partial(_embedding_bag, False))
reference("_embedding_bag_forward_only", error_scale=_of_embedding_bag)(
    partial(_embedding_bag, True)
)


def row_size(kind: int, width: int, alignment: int | None) -> int:
    """In bytes. Integer rows start with a float16 scale and bias."""
    size = width * _BITS[kind] // 8 + (4 if kind in (_INT8, _INT4) else 0)
    return size + -size % (alignment or 1)


def _decoded(rows: Array, kind: int, width: int) -> tuple[Array, Array | float]:
    """Two terms, whose sum is the values."""
    size = width * _BITS[kind] // 8
    if kind in (_FLOAT32, _FLOAT16):
        return widen(rows[:, :size].copy().view("<f4" if kind == _FLOAT32 else "<f2")), 0.0
    header = widen(rows[:, :4].copy().view("<f2"))
    return unpacked(rows[:, 4 : 4 + size], _BITS[kind]) * header[:, :1], header[:, 1:]


def _pooled(arguments: tuple[Any, ...], pool: Callable[[Array, Array], Array]) -> Array:
    """`pool` is given the two weighted terms of a bag's rows."""
    memory, _, _, starts, kinds, columns, total_width = arguments[:7]
    indices, offsets, mode, factors = arguments[12:16]
    batch = (len(offsets) - 1) // len(starts)
    out = np.zeros((batch, total_width))
    for bag, (start, stop) in enumerate(pairwise(offsets.tolist())):
        table, sample = divmod(bag, batch)
        kind, width = int(kinds[table]), int(columns[table + 1] - columns[table])
        size = row_size(kind, width, arguments[19])
        places = start + np.flatnonzero(indices[start:stop] != -1)  # the others were pruned
        firsts = starts[table] + indices[places].astype(np.int64) * size
        scaled, bias = _decoded(memory[firsts[:, None] + np.arange(size)], kind, width)
        factor = np.ones((len(places), 1)) if factors is None else widen(factors[places, None])
        divisor = max(stop - start, 1) if mode == _MEAN else 1
        out[sample, columns[table] :][:width] = pool(scaled * factor, bias * factor) / divisor
    return out


def _of_table_batched(*arguments: Any) -> list[Array]:
    def scale(scaled: Array, bias: Array) -> Array:
        sizes = (np.abs(finite(scaled)) + np.abs(finite(bias))).sum(0)
        total = finite(scaled + bias).sum(0)
        return unless_overflowing(of_sum(total, sizes, 2 * len(scaled)), FLOAT32)

    return [_pooled(arguments, scale)]


def _sample(rng: np.random.Generator) -> dict[str, Any]:
    def pick(*choices: Any) -> Any:
        return choices[rng.integers(len(choices))]

    def size(*choices: int) -> Any:
        return pick(*choices[:2] if is_tiny else choices)

    is_tiny = pick(False, True)
    batch, alignment = size(1, 2, 0, 3, 7, 7, 70), pick(None, None, 1, 8, 16)
    kinds = rng.integers(4, size=size(1, 2, 3, 6)).astype(np.uint8)
    widths = [size(2, 4, 8, 16, 24, 32, 64, 100, 128, 260) for _ in kinds]
    lengths = rng.choice([0, 1, 2, size(3, 5, 20), size(1, 3, 9, 150)], (len(kinds), batch))
    tables, indices = [], []
    for kind, width, counts in zip(kinds.tolist(), widths, lengths, strict=True):
        rows = size(1, 3, 40, 300)
        table = rng.integers(256, size=(rows, row_size(kind, width, alignment)), dtype=np.uint8)
        floats = rng.standard_normal((rows, width if kind in (_FLOAT32, _FLOAT16) else 2))
        first = floats.astype("<f4" if kind == _FLOAT32 else "<f2").view(np.uint8)
        table[:, : first.shape[1]] = first
        tables.append(table.ravel())
        indices.append(rng.integers(pick(0, 0, -1), rows, counts.sum()))
    dtype = pick(np.int32, np.int64)
    return {
        "dev_weights": np.concatenate(tables),
        "uvm_weights": np.zeros(1, np.uint8),
        "weights_placements": np.full(len(kinds), _HOST, np.int32),
        "weights_offsets": np.cumsum([0, *map(len, tables[:-1])], dtype=np.int64),
        "weights_tys": kinds,
        "D_offsets": np.cumsum([0, *widths], dtype=np.int32),
        "total_D": sum(widths),
        **{f"max_{name}_D": 0 for name in ("int2", "int4", "int8", "float16", "float32")},
        "indices": np.concatenate(indices).astype(dtype),
        "offsets": np.cumsum([0, *lengths.ravel()], dtype=dtype),
        "pooling_mode": pick(_SUM, _MEAN),
        "indice_weights": pick(None, rng.standard_normal(lengths.sum(), np.float32)),
        "output_dtype": pick(0, *_OUTPUTS),
        "row_alignment": alignment,
    }


@reference(
    "fbgemm::int_nbit_split_embedding_codegen_lookup_function",
    error_scale=_of_table_batched,
    sample=_sample,
)
def table_batched(*arguments: Any) -> Array:
    out = _pooled(arguments, lambda scaled, bias: (scaled + bias).sum(0))
    return rounded(out, np.dtype(dtype_named(_OUTPUTS[arguments[16]])))
