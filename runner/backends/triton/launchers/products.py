"""The matmul family, and fused attention."""

from __future__ import annotations

import math
from typing import Any

from opforge.core import dtypes
from opforge.core.layout import Layout
from opforge.runner.backends.dims import ceil_div

from ..arguments import number_argument, triton_dtype
from ..call import Call
from .formulas import operands_of, results_of
from .tiling import block, index_dtype

_SMALLEST = 16  # side of a `tl.dot`


def product_tiles(compute: str, left: str, right: str, rows: int, columns: int) -> dict[str, int]:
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
    left, right = (
        call.operand(call.operands[key], through, compute) for key in (":left", ":right")
    )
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
    out, *inputs = (call.view(given[f":{key}"]) for key in ("out", "queries", "keys", "values"))
    (*heads, count, depth), (length, width) = inputs[0].shape, inputs[2].shape[-2:]
    is_narrow = all(x.dtype == given[":rounded_to"] != call.compute for x in inputs)
    side, deepest = (64, 128) if is_narrow else (32, 64) if call.compute == "float32" else (16, 64)
    tiles = {"ROWS": _side(count, side), "COLUMNS": _side(width, deepest)}
    tensors = [x.expanded(x.shape if heads else [1, *x.shape]) for x in (out, *operands, *inputs)]
    factor = number_argument(math.prod(given[":factors"], start=1.0), call.compute)
    call.device.launch(
        kernel,
        [product_programs(math.prod(heads), count, width, tiles)],
        [*tensors[:-3], *numbers, *tensors[-3:], factor, heads or [1], count, length, width],
        HEAD_SIZE=depth,
        GUARDED=given[":is_guarded"],
        WEIGHTS=triton_dtype(given[":rounded_to"]),
        REAL=triton_dtype(call.compute),
        INDEX=index_dtype(tensors, out.numel, length),
        KEYS=_side(length, side),
        DEPTH=_side(depth, deepest),
        num_stages=2 if depth <= deepest else 1,
        **tiles,
    )
