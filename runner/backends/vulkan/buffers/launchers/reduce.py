"""The reduce family. templates/glsl/reduce.glsl describes lanes, parts and stages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opforge.core.tensor import dense_strides
from opforge.runner.backends.vulkan.host.errors import past_limit

from ..call import Call
from ..indexing import (
    GROUP_SIZE,
    MAX_COUNT,
    Nest,
    ceil_div,
    dims_of,
    in_memory_order,
    power_of_two_from,
)
from ..kernels import Bound
from ..tensors import DeviceTensor

_LONGEST_CHAIN = 1024  # elements that one lane combines in turn, which bounds a sum's rounding
_SHORTEST_CHAIN = 16  # with fewer, another part costs more than it gains
_BUSY_GROUPS = 1024  # enough to fill a large GPU
_COALESCED = 32  # neighbouring invocations that should read neighbouring elements


@dataclass(frozen=True)
class _Tiling:
    across: bool  # the rows, not a row's elements, are neighbours in memory
    lanes: int
    part_length: int

    def tiles(self, rows: Nest) -> int:
        return ceil_div(rows.count, GROUP_SIZE // self.lanes)

    def parts(self, along: Nest) -> int:
        return max(ceil_div(along.count, self.part_length), 1)


def launch(call: Call) -> None:
    names, kernels = call.interface, call.kernels
    if not any(call.plan.operands[name].numel for name in names.outputs):
        return
    tensors = [Bound(call.tensor(name)) for name in names.outputs]
    tensors += map(call.operand, names.operands)
    reaches = [kernels.reach(bound.tensor) for bound in tensors]
    if names.searches:
        shape = tensors[len(names.outputs)].tensor.shape
        tensors.append(Bound(_positions(shape, call.plan.operands[":over"])))
        reaches.append(2**32)
    rows, along = _nests(call, tensors)
    tiling = _tiling(call, rows, along)

    # A binding must hold a piece of the rows together with a stretch along them.
    fits = all(rows.reach(k) + along.reach(k) <= reach for k, reach in enumerate(reaches))
    stretches = list(along.pieces(reaches if fits else [reach * 3 // 4 for reach in reaches]))
    left = [reach - max(each.reach(k) for each in stretches) for k, reach in enumerate(reaches)]
    parts = sum(map(tiling.parts, stretches))
    _check_loops(call, tiling, rows, along, parts)
    most_rows = MAX_COUNT // (parts * tiling.lanes)
    if parts > 1:
        partial_bytes = 8 * parts * (names.reducers + names.searches)
        most_rows = min(most_rows, kernels.device.limits.binding_range // partial_bytes)
    for piece in rows.pieces(left, max(most_rows, 1)):
        _reduce(call, tensors, tiling, piece, stretches)


def _nests(call: Call, tensors: Sequence[Bound]) -> tuple[Nest, Nest]:
    """The loops over the rows and along one. The first operand is the one that is reduced."""
    names, over = call.interface, call.plan.operands[":over"]
    domain = len(names.outputs)
    shape = tensors[domain].tensor.shape
    kept = [1 if d in over else n for d, n in enumerate(shape)]
    per_row = [0 if d in over else step for d, step in enumerate(dense_strides(kept))]
    strides = [bound.tensor.strides_in(len(shape)) for bound in tensors]
    for name in names.row_outputs:
        strides[names.outputs.index(name)] = per_row
    dims = dims_of(shape, strides)
    rows = in_memory_order([dim for d, dim in enumerate(dims) if d not in over], domain)
    along = in_memory_order([dim for d, dim in enumerate(dims) if d in over], domain)
    starts = [bound.tensor.offset for bound in tensors]
    return Nest.of(rows, starts), Nest.of(along, [0] * len(tensors))


def _positions(shape: Sequence[int], over: Sequence[int]) -> DeviceTensor:
    """Of each element within its row, for ARGMAX and ARGMIN."""
    row = [n if d in over else 1 for d, n in enumerate(shape)]
    return DeviceTensor(None, "int64", row, dense_strides(row))


def _tiling(call: Call, rows: Nest, along: Nest) -> _Tiling:
    domain, count = len(call.interface.outputs), along.count
    across = rows.count > 1 and rows.dims[0].strides[domain] < along.dims[0].strides[domain]
    if across:
        neighbours = min(power_of_two_from(rows.count), _COALESCED)
        lanes = min(GROUP_SIZE // neighbours, power_of_two_from(ceil_div(count, 4)))
    else:
        lanes = power_of_two_from(max(min(count, _COALESCED), count // 8))
        lanes = min(lanes, GROUP_SIZE)

    chain = _LONGEST_CHAIN
    if cap := call.kernels.device.limits.loop_iterations:
        chain = max(min(chain, cap // 2 // (_passes(call) * _loops_per_element(call, along))), 1)
    # Few long rows are cut into parts to fill the device, but each part reads every part's result.
    wanted = _BUSY_GROUPS // ceil_div(rows.count, GROUP_SIZE // lanes)
    useful = min(wanted, count // (lanes * _SHORTEST_CHAIN), math.isqrt(count))
    parts = max(useful, ceil_div(count, lanes * chain), 1)
    return _Tiling(across, lanes, max(ceil_div(count, parts * lanes), 1) * lanes)


def _passes(call: Call) -> int:
    names = call.interface
    return names.reducing_passes + (len(names.outputs) > len(names.row_outputs))


def _loops_per_element(call: Call, nest: Nest) -> int:
    """At most, were no loop unrolled. Leaving a loop counts as an iteration too."""
    return 1 + (nest.blocks + 2) * (len(nest.starts) + 2) + call.interface.loop_steps


def _check_loops(call: Call, tiling: _Tiling, rows: Nest, along: Nest, parts: int) -> None:
    walking = tiling.part_length // tiling.lanes * _passes(call) * _loops_per_element(call, along)
    combining = call.interface.reducers * (ceil_div(parts, tiling.lanes) + GROUP_SIZE.bit_length())
    loops = walking + combining + 3 * _loops_per_element(call, rows)
    if (cap := call.kernels.device.limits.loop_iterations) and loops > cap:
        need = f"reducing rows of {along.count} elements needs {loops} loop iterations"
        raise past_limit(need, "loop cap for one invocation", cap)


def _reduce(
    call: Call, tensors: Sequence[Bound], tiling: _Tiling, rows: Nest, stretches: Sequence[Nest]
) -> None:
    names, kernels, shader = call.interface, call.kernels, call.shader()
    parts = sum(map(tiling.parts, stretches))
    is_split = parts > 1
    # A partial result is kept as it is in registers.
    held = shader.compute if shader.compute in ("int64", "float32", "float64") else "int32"
    held = "int64" if names.reduces_integers else held
    results = names.reducers + names.searches  # a search keeps a value and a position
    partials = Bound(kernels.empty([results * rows.count * parts * is_split], held))

    def dispatch(stage: int, along: Nest, first_part: int, count: int) -> None:
        bound, starts = [], []
        for k, each in enumerate(tensors):
            first = rows.starts[k] + along.starts[k]
            length = rows.reach(k) + along.reach(k) + 1 if each.tensor.numel else 0
            bound.append(replace(each, window=(first, length)))
            starts.append(kernels.start(each.tensor, first))
        over_rows = rows.rows(starts)
        head = [
            (tiling.lanes.bit_length() - 1, tiling.across, 2 + len(over_rows), stage),
            (first_part, count, parts, tiling.part_length),
        ]
        kernels.dispatch(
            shader,
            [*bound, partials],
            [*head, *over_rows, *along.rows([0] * len(tensors))],
            tiling.tiles(rows) * count,
            options=[is_split],
            index_bits=kernels.index_bits(max(rows.highest_coordinate, along.highest_coordinate)),
        )

    for stage in range(_passes(call) if is_split else 1):
        first_part = 0
        for along in stretches:
            dispatch(stage, along, first_part, tiling.parts(along))
            first_part += tiling.parts(along)
    if is_split and _passes(call) == names.reducing_passes:  # no pass was left to store the rows
        dispatch(names.reducing_passes, stretches[0], 0, 1)
