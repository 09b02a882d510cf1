"""Writes into boxes of a value, as pads, concatenations and updates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..ir.value import Shape, Value, around, replaced


@dataclass(frozen=True)
class Box:
    """Element p of the piece goes to starts + p * steps."""

    piece: Value
    starts: Shape
    steps: Shape

    def end(self, dim: int) -> int:
        return self.starts[dim] + (self.piece.shape[dim] - 1) * self.steps[dim] + 1


def placed(base: Value, piece: Value, starts: Shape) -> Value:
    """`base`, with the box that begins at `starts` replaced by `piece`."""
    builder = base.builder
    if piece.shape == base.shape:
        return piece
    if piece.numel == 0:
        return base
    if base.is_splat:
        spans = zip(starts, piece.shape, base.shape, strict=True)
        ends = [(start, size - start - count) for start, count, size in spans]
        return builder.surround(piece, builder.known(base.known, ()), ends)
    return builder.emit_update(base, piece, starts)


def assembled(base: Value, boxes: Sequence[Box]) -> Value:
    """`base` after the writes, in order. Boxes that lie side by side become a concatenation."""
    builder = base.builder
    covers = [i for i, box in enumerate(boxes) if box.piece.shape == base.shape]
    if covers:
        base, boxes = boxes[covers[-1]].piece, boxes[covers[-1] + 1 :]
    for dim in range(base.rank if len(boxes) > 1 else 0):
        bands = _bands(boxes, dim)
        if len(bands) == 1:
            continue
        parts, done = [], 0
        for start, end, inside in bands:
            moved = [
                replace(box, starts=replaced(box.starts, dim, box.starts[dim] - start))
                for box in inside
            ]
            parts.append(builder.slice(base, dim, done, start - done))
            parts.append(assembled(builder.slice(base, dim, start, end - start), moved))
            done = end
        return builder.concat([*parts, builder.slice(base, dim, done, base.shape[dim] - done)], dim)
    for box in boxes:
        base = _written(base, box)
    return base


def _bands(boxes: Sequence[Box], dim: int) -> list[tuple[int, int, list[Box]]]:
    """The stretches of the dim that no box leaves, each with its boxes in their order."""
    starts, ends, members = list[int](), list[int](), list[list[int]]()
    for start, i in sorted((box.starts[dim], i) for i, box in enumerate(boxes)):
        if not ends or start >= ends[-1]:
            starts.append(start)
            ends.append(start)
            members.append([])
        ends[-1] = max(ends[-1], boxes[i].end(dim))
        members[-1].append(i)
    return list(zip(starts, ends, ([boxes[i] for i in sorted(m)] for m in members), strict=True))


def _written(base: Value, box: Box) -> Value:
    if math.prod(box.steps) == 1:
        return placed(base, box.piece, box.starts)
    # The elements between those of the box are kept, one dim at a time.
    builder, piece = base.builder, box.piece
    for dim, step in enumerate(box.steps):
        if step > 1:
            old = base
            for d, start in enumerate(box.starts):
                if d <= dim:
                    old = builder.slice(old, d, start, box.end(d) - start)
                else:
                    old = builder.slice(old, d, start, piece.shape[d], box.steps[d])
            piece = _woven(old, piece, dim, step)
    return placed(base, piece, box.starts)


def _woven(old: Value, new: Value, dim: int, step: int) -> Value:
    """`old`, with its first element along the dim, its last and each `step`th from `new`."""
    builder, gaps = old.builder, new.shape[dim] - 1
    rows = builder.reshape(
        builder.slice(old, dim, 0, gaps * step), around(new.shape, dim, gaps, step)
    )
    heads = builder.reshape(builder.slice(new, dim, 0, gaps), around(new.shape, dim, gaps, 1))
    woven = builder.concat([heads, builder.slice(rows, 2, 1, step - 1)], 2)
    woven = builder.reshape(woven, replaced(new.shape, dim, gaps * step))
    return builder.concat([woven, builder.slice(new, dim, gaps, 1)], dim)
