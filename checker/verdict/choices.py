"""Ops that choose: among equal elements, or among several writes to one place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opforge.core.arrays import Array
from opforge.core.binding import Arguments
from opforge.core.op import OpDef
from opforge.core.plan import COMBINES
from opforge.runner.references.numbers import convert

from ..tensors import equal

Masks = list[Any]  # for each result: True where its element is accepted, or one bool for all


def other_choices(
    op: OpDef, arguments: Arguments, got: list[Array], expected: list[Array]
) -> Iterator[Masks]:
    """For each result, where it holds a right choice."""
    accept = _BY_NAME.get(op.schema.name) or _BY_FAMILY.get(op.schema.family)
    if accept and any(result.size for result in got):
        yield accept(op, arguments, got, expected)


def _rows(arguments: Arguments) -> Array:
    """The input, with the dim that is searched last. With no dim, all of it is one row."""
    source, dim = np.atleast_1d(arguments["self"]), arguments["dim"]
    return source.reshape(-1) if dim is None else np.moveaxis(source, dim, -1)


def _pointing_at(rows: Array, positions: Array, values: Array) -> Array:
    """Whether each position, along the last dim of `rows`, holds that value."""
    inside = (positions >= 0) & (positions < rows.shape[-1])
    held = np.take_along_axis(rows, np.where(inside, positions, 0), -1)
    return np.asarray(inside & equal(held, values))


def _extreme(op: OpDef, arguments: Arguments, got: list[Array], expected: list[Array]) -> Masks:
    rows = _rows(arguments)
    ours, theirs = (results[-1].reshape(*rows.shape[:-1], 1) for results in (got, expected))
    right = _pointing_at(rows, ours, np.take_along_axis(rows, theirs, -1))
    return [False] * (len(got) - 1) + [right.reshape(got[-1].shape)]


def _top(op: OpDef, arguments: Arguments, got: list[Array], expected: list[Array]) -> Masks:
    dim = arguments["dim"]
    values, positions, wanted = (
        np.moveaxis(np.atleast_1d(x), dim, -1) for x in (*got, expected[0])
    )
    right = _pointing_at(_rows(arguments), positions, values)
    right &= (np.diff(np.sort(positions), axis=-1) != 0).all(-1, keepdims=True)
    if not arguments.get("sorted", True):
        wide = np.int64 if values.dtype.kind in "biu" else np.float64
        values, wanted = np.sort(values.astype(wide)), np.sort(wanted.astype(wide))
    right &= equal(values, wanted).all(-1, keepdims=True)
    return [np.moveaxis(right, -1, dim).reshape(got[0].shape)] * 2


def _sorted(op: OpDef, arguments: Arguments, got: list[Array], expected: list[Array]) -> Masks:
    return [False] * 2 if arguments.get("stable") else _top(op, arguments, got, expected)


def _running(op: OpDef, arguments: Arguments, got: list[Array], expected: list[Array]) -> Masks:
    """Any position up to its own that holds the extreme."""
    positions, wanted = (
        np.moveaxis(np.atleast_1d(x), arguments["dim"], -1) for x in (got[1], expected[0])
    )
    right = _pointing_at(_rows(arguments), positions, wanted)
    right &= positions <= np.arange(positions.shape[-1])
    return [False, np.moveaxis(right, -1, arguments["dim"]).reshape(got[1].shape)]


def _pooled(op: OpDef, arguments: Arguments, got: list[Array], expected: list[Array]) -> Masks:
    """Any position in the window that holds the extreme."""
    plan = op.plan(arguments)
    source, positions = plan.operands["from"].data, plan.operands["positions"]
    at = next((i for i, result in enumerate(plan.outputs) if result is positions), None)
    masks: Masks = [False] * len(got)
    if at is None or source is None or source.size == 0:
        return masks
    axes = plan.windows()
    lead, plane = source.shape[: -len(axes)], source.shape[-len(axes) :]
    rows = source.reshape(*lead, -1)
    ours, theirs = (results[at].reshape(*lead, -1) for results in (got, expected))
    right = _pointing_at(rows, ours, np.take_along_axis(rows, theirs, -1)).reshape(got[at].shape)
    places = np.unravel_index(np.clip(got[at], 0, math.prod(plane) - 1), plane)
    for axis, (windows, place) in enumerate(zip(axes, places, strict=True)):
        table = np.array([(window.start, window.count, window.step) for window in windows])
        start, count, step = table.T.reshape(3, -1, *[1] * (len(axes) - 1 - axis))
        tap, rest = np.divmod(place - start, step)
        right &= (rest == 0) & (tap >= 0) & (tap < count)
    masks[at] = right
    return masks


def _any_write(got: Array, targets: Array, values: Array) -> Masks:
    """`targets` are row-major positions in `got`."""
    written = np.broadcast_to(convert(values, got.dtype), targets.shape)
    right = np.zeros(got.size, bool)
    right[targets[equal(got.reshape(-1)[targets], written)]] = True
    return [right.reshape(got.shape)]


def _scattered(op: OpDef, arguments: Arguments, got: list[Array], expected: list[Array]) -> Masks:
    operands = op.plan(arguments).operands
    source, index = operands["from"], operands["index"].data
    if COMBINES[operands["combine"]] != "set" or index is None or index.size == 0 or len(got) > 1:
        return [False] * len(got)
    places = list(np.indices(index.shape, sparse=True))
    places[operands["dim"]] = index
    targets = np.ravel_multi_index(tuple(places), operands["to"].shape)
    return _any_write(got[0], targets, source.data if source.number is None else source.number)


def _put(op: OpDef, arguments: Arguments, got: list[Array], expected: list[Array]) -> Masks:
    if arguments["accumulate"]:
        return [False]
    key = tuple(
        slice(None) if x is None else x != 0 if np.asarray(x).itemsize == 1 else x
        for x in arguments["indices"]
    )
    targets = np.asarray(np.arange(got[0].size).reshape(got[0].shape)[key])
    values = np.asarray(arguments["values"])
    values = values.reshape(values.shape[max(values.ndim - targets.ndim, 0) :])
    return _any_write(got[0], targets, values)


_Accept = Callable[[OpDef, Arguments, list[Array], list[Array]], Masks]
_BY_FAMILY: dict[str, _Accept] = {"window": _pooled, "scatter": _scattered}
_BY_NAME: dict[str, _Accept] = {
    **{f"aten::{name}": _extreme for name in ("argmax", "argmin", "max.dim", "min.dim")},
    **{f"aten::{name}": _extreme for name in ("kthvalue", "median.dim", "nanmedian.dim", "mode")},
    "aten::cummax": _running,
    "aten::cummin": _running,
    "aten::topk": _top,
    "aten::sort": _sorted,
    "aten::sort.stable": _sorted,
    "aten::index_put": _put,
    "aten::index_put_": _put,
}
