"""The map and reduce families. A kernel takes its formula's results, operands, numbers and flags,
in that order."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from opforge.core.layout import Layout
from opforge.core.tensor import Tensor
from opforge.runner.backends.dims import Dim, ceil_div, collapsed, in_memory_order
from opforge.runner.backends.operands import Conversions

from ..arguments import number_argument, triton_dtype
from ..call import Call
from .tiling import TILE, along, block, broadcast_dims, extents, for_each_element, index_dtype

_ROW_TILE = 2 * TILE
_COALESCED = 64  # rows of a tile, where it is they that are neighbours in memory
_BUSY = 512  # programs that fill a large GPU
_FEWEST_TURNS = 8  # of a part's loop; with fewer, another launch costs more than it gains
_MOST_TURNS = 1024  # terms that a lane adds in turn, which bounds a sum's rounding
_MOST_PARTIALS = 8 * TILE  # that one program reduces


def operands_of(call: Call, without: Collection[str] = ()) -> tuple[list[Layout], list[Any]]:
    """The formula's tensors, and its numbers and flags."""
    formula, operands = call.formula, call.operands
    assert formula is not None
    dtypes_of = Conversions(formula)
    names = [operand.name for operand in formula.operands if operand.name not in without]
    tensors = [call.operand(operands[name], *dtypes_of(call.plan, name)) for name in names]
    numbers = [number_argument(operands[n], *dtypes_of(call.plan, n)) for n, _ in formula.uniforms]
    return tensors, [*numbers, *(bool(operands[name]) for name, _ in formula.flags)]


def results_of(call: Call) -> list[Layout]:
    assert call.formula is not None
    return [call.result(call.operands[output.step.name]) for output in call.formula.outputs]


def launch_map(call: Call, kernel: Any) -> None:
    results = results_of(call)
    if results[0].numel:
        tensors, numbers = operands_of(call)
        real, shape = triton_dtype(call.compute), results[0].shape
        for_each_element(call.device, kernel, shape, results + tensors, numbers, REAL=real)


def launch_reduce(call: Call, kernel: Any) -> None:
    formula, over, results = call.formula, call.operands[":over"], results_of(call)
    assert formula is not None
    if not any(result.numel for result in results):
        return
    operands, numbers = operands_of(call)
    shape, reduced = operands[0].shape, len(results)  # the first operand has the whole shape
    kept = [1 if dim in over else size for dim, size in enumerate(shape)]
    for k, output in enumerate(formula.outputs):
        if output.step.per_row and isinstance(call.operands[output.step.name], Tensor):
            results[k] = results[k].as_row_major(kept)  # a schedule's is broadcast already
    tensors = results + operands
    dims = broadcast_dims(shape, tensors)
    inner = [dim for d, dim in enumerate(dims) if d in over]
    searches = sum(step.is_position for step in formula.steps)
    # A position counts in row-major order.
    columns = collapsed(inner[::-1] if searches else in_memory_order(inner, reduced), len(tensors))
    outer = [dim for d, dim in enumerate(dims) if d not in over]
    rows = collapsed(in_memory_order(outer, reduced), len(tensors))
    count, length = math.prod(extents(rows)), math.prod(extents(columns))
    height, width = row_tile(rows, columns, reduced)
    programs, turns = ceil_div(count, height), ceil_div(length, width)
    parts = max(min(_BUSY // programs, turns // _FEWEST_TURNS), ceil_div(turns, _MOST_TURNS))
    parts = block(parts, _MOST_PARTIALS // height)
    slots = sum(bool(step.reducer) for step in formula.steps) + searches
    partials = (
        call.device.empty([slots * programs * height * parts], "int64") if parts > 1 else None
    )
    arguments = [*along([*rows[::-1], *columns[::-1]], tensors), *numbers]
    arguments += [extents(rows[::-1]), extents(columns[::-1]), length]
    arguments += [ceil_div(turns, parts) * width, partials]
    last = max(step.stage for step in formula.steps)
    stores_elements = not all(output.step.per_row for output in formula.outputs)
    for number in range(last + 1) if parts > 1 else [last]:
        call.device.launch(
            kernel,
            [programs, parts if number < last or stores_elements else 1],
            arguments,
            REAL=triton_dtype(call.compute),
            INDEX=index_dtype(tensors, count, 2 * length),
            ROWS=height,
            COLUMNS=width,
            PARTS=parts,
            PASS=number,
            num_warps=8 if height * width > TILE else 4,
        )


def row_tile(rows: Sequence[Dim], columns: Sequence[Dim], operand: int) -> tuple[int, int]:
    """How many rows a program takes, and how many of their elements at a time."""
    count, length = math.prod(extents(rows)), math.prod(extents(columns))
    if 0 < abs(rows[0].strides[operand]) < abs(columns[0].strides[operand]):
        width = block(length, _ROW_TILE // block(count, _COALESCED))
        return block(count, max(_COALESCED, TILE // width)), width
    width = block(length, _ROW_TILE)
    return block(count, TILE // width), width
