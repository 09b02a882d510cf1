"""The matmul family, and fused attention."""

from __future__ import annotations

import math
from typing import Any

from opforge.core import dtypes
from opforge.core.layout import Layout
from opforge.runner.backends.dims import ceil_div

from ..arguments import triton_dtype
from ..call import Call
from .formulas import operands_of, results_of
from .tiling import block, index_dtype

_SMALLEST = 16  # side of a `tl.dot`
_MOST_DEPTH = 128  # of the queries or values that a program of attention holds at once


def product_tiles(
    compute: str, left: str, right: str, rows: int, columns: int
) -> dict[str, int]:
    """By the dtypes, as `of.dot` tells them apart. Each fits in 64 KB of shared memory."""
    if left == right and (compute, dtypes.ITEM_SIZE[left]) == ("float32", 2):
        side, depth = 128, 32
    elif (compute, left, right) == ("int32", "int8", "int8"):
        side, depth = 128, 64
    elif compute == "float32":
        side, depth = 64, 32
    else:
        side, depth = (32, 16) if compute == "float64" else (16, 16)
    height, width = _side(rows, side), _side(columns, side)
    warps = 8 if height * width > 64 * 128 else 4
    return {"ROWS": height, "COLUMNS": width, "DEPTH": depth, "num_warps": warps}


def product_programs(batch: int, rows: int, columns: int, tiles: dict[str, int]) -> int:
    return batch * ceil_div(rows, tiles["ROWS"]) * ceil_div(columns, tiles["COLUMNS"])


def _side(extent: int, most: int) -> int:
    return max(block(extent, most), _SMALLEST)


def launch_matmul(call: Call, kernel: Any) -> None:
    formula, compute = call.formula, call.compute
    assert formula is not None
    (result,) = results_of(call)
    if not result.numel:
        return
    product = [each.name for each in formula.operands if each.tensor == formula.outputs[0].tensor]
    operands, numbers = operands_of(call, without=product)
    through = call.operands[":dtype"]
    left, right = (call.operand(call.operands[key], through, compute) for key in (":left", ":right"))
    *_, batch, rows, columns = 1, *result.shape
    tensors = [_as_batch(each) for each in (result, *operands, left, right)]
    tiles = product_tiles(compute, left.dtype, right.dtype, rows, columns)
    call.device.launch(
        kernel,
        [product_programs(batch, rows, columns, tiles)],
        [*tensors[:-2], *numbers, *tensors[-2:], rows, columns, left.shape[-1]],
        REAL=triton_dtype(compute),
        INDEX=index_dtype(tensors, result.numel, left.shape[-1]),
        **tiles,
    )


def _as_batch(layout: Layout) -> Layout:
    return layout.expanded([1] * (3 - len(layout.shape)) + list(layout.shape))


def launch_attention(call: Call, kernel: Any) -> None:
    """The operands are the fields of an `Attention` node, and those of its formula."""
    given = call.operands
    assert call.formula is not None
    operands, numbers = operands_of(call, without=[call.formula.operands[0].name])
    keys = ":out", ":queries", ":keys", ":values"
    out, queries, keys_, values = (call.view(given[key]) for key in keys)
    *heads, count, depth = queries.shape
    length, width = values.shape[-2:]
    tensors = [out, *operands, queries, keys_, values]
    is_narrow = all(x.dtype == given[":rounded_to"] != "float32" for x in (queries, keys_, values))
    rows, columns = _side(count, 64 if is_narrow else 32), _side(width, _MOST_DEPTH)
    tiles = {"ROWS": rows, "COLUMNS": columns, "DEPTH": _side(depth, _MOST_DEPTH)}
    tensors = [x.expanded([1, *x.shape]) if not heads else x for x in tensors]
    call.device.launch(
        kernel,
        [product_programs(math.prod(heads), count, width, tiles)],
        [
            *tensors[:-3],
            *numbers,
            *tensors[-3:],
            math.prod(given[":factors"], start=1.0),
            heads or [1],
            count,
            length,
            width,
        ],
        HEAD_SIZE=depth,
        GUARDED=given[":is_guarded"],
        WEIGHTS=triton_dtype(given[":rounded_to"]),
        REAL=triton_dtype("float32"),
        INDEX=index_dtype(tensors, out.numel, length),
        KEYS=_side(length, 64 if is_narrow else 32),
        num_stages=2 if depth <= _MOST_DEPTH else 1,
        **tiles,
    )
