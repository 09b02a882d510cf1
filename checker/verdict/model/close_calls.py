"""Steps whose results jump when rounding tips a close call, and which indices are then right."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np

from opforge.checker.tensors import equal
from opforge.checker.traits import has_ties, is_exact
from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.graph import Step
from opforge.core.tensor import Tensor

from .lockstep import evaluate, made_by

RANKING_OPS = {"argmax", "argmin", "max.dim", "min.dim", "topk"}
_JUMPING_OPS = {"floor", "ceil", "round", "trunc", "sign", "floor_divide", "remainder", "fmod"}


def is_decision(step: Step, used: Container[Tensor]) -> bool:
    """Whether it turns floats into integers, bools or float8 that are `used`, or into floats that
    jump."""
    if not any(tensor.dtype in dtypes.FLOATS for tensor in step.reads()):
        return False
    if step.op.schema.short_name.partition(".")[0] in _JUMPING_OPS or has_ties(step.op):
        return True
    made = (tensor for tensor in made_by(step) if tensor in used)
    return bool(step.arguments.get("rounding_mode")) or any(
        tensor.dtype in ("bool", *dtypes.INTEGERS, *dtypes.FLOAT8) for tensor in made
    )


def tips_by_itself(step: Step) -> bool:
    """Whether its own rounding can tip a close call, even with operands that are exact."""
    makes_float8 = any(tensor.dtype in dtypes.FLOAT8 for tensor in made_by(step))
    return has_ties(step.op) or (makes_float8 and not is_exact(step.op))


@dataclass(frozen=True)
class Ranking:
    """A ranking op's indices, and where its caller's result has them."""

    scores: Array  # [rows, candidates]
    allowed: Array  # the error of each score
    chosen: Array  # [rows, ranks]
    places: Array  # for each element of the result, a flat index into `chosen`
    breaks_ties: bool  # whether the op's definition says which of two equal scores wins

    @staticmethod
    def of(step: Step, scores: Array, allowed: Array, indices: Array) -> Ranking:
        dim, name = step.arguments["dim"], step.op.schema.short_name
        if dim is None or scores.ndim == 0:
            scores, allowed, dim = scores.ravel(), allowed.ravel(), 0
        kept = [*scores.shape]
        kept[dim] = step.arguments.get("k", 1)
        chosen = np.moveaxis(indices.reshape(kept), dim, -1)
        places = np.moveaxis(np.arange(chosen.size).reshape(chosen.shape), -1, dim)
        rows = int(np.prod(chosen.shape[:-1]))
        scores, allowed, chosen = (
            x.reshape(rows, x.shape[-1])
            for x in (np.moveaxis(scores, dim, -1), np.moveaxis(allowed, dim, -1), chosen)
        )
        return Ranking(scores, allowed, chosen, places.reshape(indices.shape), name != "topk")

    def after(self, step: Step) -> dict[Tensor, Ranking]:
        """For each result of a step that does nothing but move these indices."""
        schema, made = step.op.schema, made_by(step)
        is_move = schema.family == "copy" and schema.short_name != "constant_pad_nd"
        if not is_move or any(tensor.dtype not in ("int32", "int64") for tensor in made):
            return {}
        moved = evaluate(step, {step.reads()[0]: self.places})
        return {t: replace(self, places=places) for t, places in zip(made, moved, strict=True)}

    def admits(self, indices: Array, any_tie: bool) -> Array:
        """Where the score at an index is, within rounding, that of its rank. No index may hold two
        ranks. A tie of scores that were not rounded goes to the lower index, unless `any_tie`."""
        rows, ranks = np.divmod(self.places, max(self.chosen.shape[1], 1))
        inside = (indices >= 0) & (indices < self.scores.shape[1])
        given, best = (rows, np.where(inside, indices, 0)), (rows, self.chosen[rows, ranks])
        margin = self.allowed[given] + self.allowed[best]
        a, b = self.scores[given], self.scores[best]
        is_close = (np.abs(a - b) <= margin) | equal(a, b)
        may_differ = (margin > 0) | (any_tie and not self.breaks_ties)
        holder = np.zeros(self.scores.shape, np.int64)
        holder[given] = ranks
        is_right = (given[1] == best[1]) | (is_close & may_differ)
        return np.asarray(inside & is_right & (holder[given] == ranks))
