"""Sums that are matrix products. Which are depends on the call, since a loop of one turn is no
axis, and a guard that always holds is no mask."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opforge.core import dtypes

from ..ops import sums
from .fields import Axes, Field, apply, count_of, in_loop_order, joined, joint_axes, masked

_MOST_MASKED_TERMS = 2**16


def contracted(factors: Sequence[Field], masks: Sequence[Field], depth: Axes) -> Field | None:
    """The sum along `depth` of the factors' product, where the masks hold."""
    if not depth:
        return None
    inner = [mask for mask in masks if not set(mask.axes).isdisjoint(depth)]
    outer = [mask for mask in masks if set(mask.axes).isdisjoint(depth)]
    total = _of_two_sides(factors, inner, depth) or _of_segments(factors, inner, depth)
    return total and masked(outer, total, 0)


def _of_two_sides(factors: Sequence[Field], masks: Sequence[Field], depth: Axes) -> Field | None:
    """Each axis is tried as one that only the right side has. Both sides are masked, or else an
    infinity that is left out would be multiplied by 0."""
    shared = {*depth, *joint_axes(masks)}
    splits = []
    for seed in in_loop_order(joint_axes(factors)):
        right = [factor for factor in factors if seed in factor.axes]
        left = [factor for factor in factors if seed not in factor.axes]
        if shared <= set(joint_axes(left)) & set(joint_axes(right)):
            splits.append((left, right))
    if not splits:
        return None
    sides = min(reversed(splits), key=lambda split: sum(count_of(joint_axes(s)) for s in split))
    left_side, right_side = (masked(masks, joined("mul", side), 0) for side in sides)
    return _product(left_side, right_side, depth)


def _of_segments(factors: Sequence[Field], masks: Sequence[Field], depth: Axes) -> Field | None:
    """Sums of rows that a mask picks, as in an embedding bag, are a product with that mask. The
    infinities and NaNs are counted apart, so that each reaches only the sums that have it."""
    in_mask, in_rows = set(joint_axes(masks)), set(joint_axes(factors))
    is_product = in_mask - in_rows and in_rows - in_mask and set(depth) <= in_mask & in_rows
    if not is_product or count_of(in_mask | in_rows) <= _MOST_MASKED_TERMS:
        return None
    rows = joined("mul", factors)
    dtype = rows.value.dtype
    if dtype not in dtypes.FLOATS:
        return None
    picks = joined("and", masks).converted(dtype)
    is_not_high, is_not_low = apply("lt", rows, math.inf), apply("gt", rows, -math.inf)
    total = _product(picks, masked([is_not_high, is_not_low], rows, 0), depth)
    for is_usual, infinity in ((is_not_high, math.inf), (is_not_low, -math.inf)):
        count = _product(picks, apply("not", is_usual).converted(dtype), depth)
        total = apply("select", apply("gt", count, 0), apply("add", total, infinity), total)
    return total


def _product(left: Field, right: Field, depth: Axes) -> Field:
    every = joint_axes([left, right])
    batch = [axis for axis in every if axis in left.axes and axis in right.axes]
    batch = [axis for axis in batch if axis not in depth]
    rows = [axis for axis in left.axes if axis not in (*batch, *depth)]
    columns = [axis for axis in right.axes if axis not in (*batch, *depth)]
    lead = [batch] if batch else []
    total = sums.matmul(left.grouped(*lead, rows, depth), right.grouped(*lead, depth, columns))
    return Field.of(total, batch + rows + columns)
