"""The indexed and scan families: chooses a way to run each statement."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opforge.core.estimates import interval
from opforge.core.expr import Element, Uniform
from opforge.core.integer_bounds import Bounds
from opforge.generator.nests.passes import Pass
from opforge.generator.nests.stages import Product, Stage, Stages
from opforge.runner.backends.vulkan.host import GLSL

from ..call import Call
from ..kernels import Bound, Shader
from ..passes import Passes
from .matmul import multiply

_BUSY = 1 << 15  # invocations that fill a GPU
_COALESCED = 32  # invocations whose reads should be neighbours
_MOST_PARTS = 1 << 10
_SHORTEST_PART = 32  # terms
_FEWEST_PARTS = 8
_MOST_PARTIALS = 1 << 22
_FEWEST_RACING = 4
_LONG_SCATTER = 256  # turns that are worth two more dispatches
_CLAIMS_A_WRITE = 256  # clearing more than this takes longer than the loop
_LONG_STEP = 1 << 11  # turns of a sweep's store that are worth a dispatch
_SHORTEST_SIDE = 16  # of a product that the GEMM takes
_LEAST_PRODUCT = 1 << 16  # terms
_LARGEST_FACTOR = 1 << 26  # elements


def launch(call: Call) -> None:
    stages = call.interface.stages
    assert stages is not None
    nest = _Nest(Passes(call), stages)
    for stage in stages.stages:
        nest.run(stage)


class _Nest:
    def __init__(self, passes: Passes, stages: Stages) -> None:
        self._passes, self._stages = passes, stages

    def run(self, stage: Stage) -> None:
        passes, whole = self._passes, stage.whole
        if not (points := passes.points(whole.grid)):
            return
        measure = passes.measures.of(whole)
        if whole.over and self._pays_to_step(stage, points, measure.turns):
            for turn in passes.values(whole.over):
                passes.numbers[self._stages.turn.name] = turn
                for step in stage.steps:
                    self.run(step)
        elif stage.epilogue and self._pays_to_multiply(stage):
            for product in stage.products:
                self._multiply(product)
            passes.run(stage.epilogue)
        elif stage.in_parts and (parts := self._parts(whole, points, measure.turns)):
            passes.numbers[self._stages.parts.name] = parts
            for each in stage.in_parts:
                passes.run(each)
            self._forget(stage.in_parts[:-1])
        elif stage.claimed and self._pays_to_claim(stage, points, measure.turns):
            claims = stage.claimed[0].arrays[0]
            passes.tensors[claims.name] = passes.kernels.zeros(passes.shape(claims))
            for each in stage.claimed:
                passes.run(each)
            self._forget(stage.claimed[:1])
        else:
            passes.run(whole, measure)

    def _forget(self, makers: Sequence[Pass]) -> None:
        for each in makers:
            self._passes.tensors.pop(each.arrays[0].name, None)

    def _parts(self, whole: Pass, points: int, turns: int) -> int:
        """How many invocations share each reduction, or 0 if it is not to be shared."""
        wanted, terms = max(_BUSY // points, _COALESCED), turns // whole.loops
        parts = min(wanted, terms // _SHORTEST_PART, _MOST_PARTS, _MOST_PARTIALS // points)
        return 1 << parts.bit_length() - 1 if parts >= _FEWEST_PARTS else 0

    def _pays_to_step(self, stage: Stage, points: int, turns: int) -> bool:
        """When the loops that the stores share are too few, and what is left in each is long."""
        assert stage.whole.over is not None
        dispatches = self._passes.points([stage.whole.over]) * len(stage.steps)
        return points < _BUSY // _COALESCED and turns > _LONG_STEP * dispatches

    def _pays_to_claim(self, stage: Stage, points: int, turns: int) -> bool:
        passes, (claim, write) = self._passes, stage.claimed
        writes, claims = passes.points(write.grid), math.prod(passes.shape(claim.arrays[0]))
        fits = 0 < 4 * claims < passes.kernels.device.limits.binding_range // 2 and writes < 2**31
        is_long = points < _BUSY and writes >= _FEWEST_RACING * points and turns >= _LONG_SCATTER
        return fits and is_long and claims <= _CLAIMS_A_WRITE * points * turns

    def _pays_to_multiply(self, stage: Stage) -> bool:
        assert stage.contracted is not None
        for product in stage.products:
            batch, rows, columns, depth = self._sizes(product)
            largest = batch * max(rows * depth, columns * depth, rows * columns)
            is_thin = min(rows, columns, depth) < _SHORTEST_SIDE
            if (
                is_thin
                or batch * rows * columns * depth < _LEAST_PRODUCT
                or largest > _LARGEST_FACTOR
            ):
                return False
        for estimate, size in stage.contracted.conditions:
            low, high = interval(estimate, self._bounds)
            if low < 0 or high >= self._passes.measures.fixed(size):
                return False
        return True

    def _bounds(self, leaf: Uniform | Element) -> Bounds:
        measures = self._passes.measures
        if isinstance(leaf, Element):
            return measures.held(self._stages.arrays[leaf.name])
        return measures.fixed(leaf), measures.fixed(leaf)

    def _sizes(self, product: Product) -> list[int]:
        each = product.contraction
        return list(map(self._passes.points, (each.batch, each.rows, each.columns, each.depth)))

    def _multiply(self, product: Product) -> None:
        passes, makers = self._passes, (product.left, product.right)
        batch, rows, columns, depth = self._sizes(product)
        for each in makers:
            passes.run(each)
        left, right = (passes.tensors[each.arrays[0].name] for each in makers)
        if product.is_right_turned:
            right = right.as_row_major([batch, depth, columns])
        else:
            right = right.as_row_major([batch, columns, depth]).permuted((0, 2, 1))
        result = passes.tensor(self._stages.arrays[product.contraction.product], product.left)
        multiply(
            passes.kernels,
            Shader(GLSL / "matmul.comp", passes.compute),
            left.as_row_major([batch, rows, depth]),
            right,
            [Bound(result.as_row_major([batch, rows, columns]))],
        )
        self._forget(makers)
