"""Keeps a model's quantized weights as levels, which shaders dequantize as they read them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array, converted, flatten
from opforge.core.errors import OpError
from opforge.core.graph import Graph, Step
from opforge.core.layout import Layout, as_views, followed
from opforge.core.tensor import Tensor
from opforge.runner.backends import get_backend
from opforge.runner.passes.constants import Evaluator, constant_steps, fold_constants
from opforge.runner.passes.levels import Dequantization, dequantization

from .interface import interface_of
from .launchers import reads_levels
from .levels import Records, pack

_LONGEST_RUN = 1 << 16  # to which dims are merged; a binding starts at one of every 64 records
_MOST_SHARE = 0.75  # of the floats' bytes, so that what fits a binding as floats still does


@dataclass(frozen=True)
class Packed:
    records: Records
    layout: Layout  # of the value among the records' elements


@dataclass(frozen=True)
class PackedGraph(Graph):
    packed: Mapping[Tensor, Packed] = field(default_factory=dict)  # no step makes these


def packed_in(program: Graph) -> Mapping[Tensor, Packed]:
    return program.packed if isinstance(program, PackedGraph) else {}


def fold_and_pack(program: Graph, evaluator: Evaluator) -> tuple[Graph, list[str]]:
    """As `fold_constants`, but a weight that only shaders of levels read is not dequantized."""
    program, notes = fold_constants(program, evaluator, lambda step: bool(dequantization(step)))
    packer = _Packer(program)
    for step in program.steps:
        if all(tensor in program.constants for tensor in step.reads()):
            notes += packer.add(step)
    steps = tuple(step for step in program.steps if id(step) not in packer.done)
    parts = program.name, program.inputs, steps, program.outputs, program.constants
    program, more = fold_constants(PackedGraph(*parts, packer.packed), evaluator)
    return program, notes + more


class _Packer:
    def __init__(self, program: Graph) -> None:
        self._program = program
        self._constant = set(map(id, constant_steps(program)))
        self._exposed = {*program.outputs, *program.written()}
        self._readers = program.readers()
        self.packed: dict[Tensor, Packed] = {}
        self.done: set[int] = set()  # the ids of the steps that are no longer needed

    def add(self, step: Step) -> list[str]:
        found = dequantization(step)
        if not (found and found.out.numel and found.out.dtype != "float64"):
            return []
        arrays = {tensor: self._program.constants[tensor] for tensor in step.reads()}
        if not (runs := _in_runs(found, arrays)):
            return []
        layout, levels, zeros, scales = runs
        layouts = {found.out.root: layout}
        if (views := self._views(layouts)) is None or (wanted := _result(step, arrays)) is None:
            return []
        records = pack(levels, zeros, scales)
        form, dtype = records.format, found.out.dtype
        if form.record_bytes > _MOST_SHARE * form.run * dtypes.ITEM_SIZE[dtype]:
            return []
        # The op may round where the shader does not, or have scales that float32 cannot hold.
        with np.errstate(over="ignore"):
            elements = Layout.of(converted(records.values(), dtype))
        if not np.array_equal(elements.seen_as(layout.shape, layout.strides).array(), wanted):
            return []
        self.packed |= {tensor: Packed(records, each) for tensor, each in layouts.items()}
        self.done.update(map(id, [step, *views]))
        return [f"{step} stays {form.width}-bit levels, in {records.data.nbytes} bytes"]

    def _views(self, layouts: dict[Tensor, Layout]) -> list[Step] | None:
        """The steps that only view the weight, whose layouts it adds. None if any other step cannot
        read levels, or if they are all constant and so leave no weight."""
        views, is_needed, tensors = [], False, list(layouts)
        for tensor in tensors:
            if tensor in self._exposed:
                return None
            for step in self._readers[tensor]:
                if step.op.schema.family == "copy" and (made := as_views(step, layouts)):
                    layouts.update(zip(step.plan.outputs, made, strict=True))
                    tensors += step.plan.outputs
                    views.append(step)
                elif _can_read(step, tensor, layouts):
                    is_needed |= id(step) not in self._constant
                else:
                    return None
        return views if is_needed else None


def _can_read(step: Step, weight: Tensor, layouts: Mapping[Tensor, Layout]) -> bool:
    operands = (each for each in step.plan.operands.values() if isinstance(each, Tensor))
    seen = [followed(each, layouts) for each in operands if each.root is weight]
    is_strided = all(each and min(each.strides, default=0) >= 0 for each in seen)
    return is_strided and reads_levels(interface_of(step.op).launcher)


def _in_runs(
    found: Dequantization, arrays: Mapping[Tensor, Array]
) -> tuple[Layout, Array, Array, Array] | None:
    """The result's layout once the dims that share a scale come last, and `pack`'s arguments."""
    shape, root = found.out.shape, found.out.root
    given = {tensor: Layout.of(np.asarray(array, order="C")) for tensor, array in arrays.items()}
    parts = []
    for each in (found.levels, found.zero, found.scale):
        seen = followed(each, given) if isinstance(each, Tensor) else Layout.of(np.array(each))
        if seen is None:
            return None
        parts.append(seen.expanded(shape))
    out = followed(found.out, {root: Layout.declared(root)})
    if not (out and out.is_whole and out.is_row_major and root.is_row_major):
        return None

    shared = [d for d in range(len(shape)) if not (parts[1].strides[d] or parts[2].strides[d])]
    while len(shared) > 1 and math.prod(shape[d] for d in shared) > _LONGEST_RUN:
        del shared[0]
    order = [*(d for d in range(len(shape)) if d not in shared), *shared]
    run = math.prod(shape[d] for d in shared)
    layout = Layout.new(shape, root.dtype, order).reshaped(root.shape)
    if layout is None or run < 2:
        return None
    firsts = {d: range(1) for d in shared}
    zeros, scales = (p.boxed(firsts).permuted(order).array().reshape(-1, 1) for p in parts[1:])
    return layout, parts[0].permuted(order).array().reshape(-1, run), zeros, scales


def _result(step: Step, arrays: Mapping[Tensor, Array]) -> Array | None:
    """None if the op refuses its scales: the step then stays, to be refused in its turn."""
    try:
        return flatten(get_backend("reference").run(step.op, step.arguments_from(arrays)))[0]
    except OpError:
        return None
