"""Scatters in TOSA, whose own may not be given an index twice and cannot add."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..ir.value import Value
from ..ops.gather import take_along
from ..ops.sums import neutral, reduce
from . import emulation
from .sorting import Network

if TYPE_CHECKING:
    from .builder import Tosa

# Comparing every index with every row takes a few ops, and sorting takes hundreds.
_FEW_ROWS = 64
_FEW_PAIRS = 2**18
_ASCENDING = Network(
    [2**31 - 1], lambda a, b: ([a[0].apply("min", b[0])], [a[0].apply("max", b[0])])
)


def combined(tosa: Tosa, reducer: str, table: Value, index: Value, updates: Value) -> Value:
    index, rows = emulation.as_int32(tosa, index), table.shape[1]
    is_small = rows <= _FEW_ROWS or rows * updates.numel <= _FEW_PAIRS
    return (_by_comparing if is_small else _by_sorting)(tosa, reducer, table, index, updates)


def _both(reducer: str, a: Value, b: Value) -> Value:
    return a.apply({"sum": "add", "prod": "mul"}.get(reducer, reducer), b)


def _by_comparing(tosa: Tosa, reducer: str, table: Value, index: Value, updates: Value) -> Value:
    (batches, rows, width), count = table.shape, index.shape[1]
    index = tosa.reshape(index, (batches, 1, count, 1))
    hits = index.equals(tosa.iota((1, rows, 1, 1), 1, "int32"))
    updates = tosa.reshape(updates, (batches, 1, count, width))
    terms = hits.choose(updates, neutral(reducer, updates))
    total = tosa.reshape(reduce(reducer, terms, [2]), table.shape)
    is_hit = tosa.reshape(reduce("max", hits, [2]), (batches, rows, 1))
    return is_hit.choose(_both(reducer, table, total), table)


def _by_sorting(tosa: Tosa, reducer: str, table: Value, index: Value, updates: Value) -> Value:
    """Sorting makes a run of the updates to each row, whose last one takes the run's total."""
    rows, (batches, count) = table.shape[1], index.shape
    index = index.apply("max", 0).apply("min", rows - 1)  # so that keys are proved to fit
    order = _order(tosa, index, (rows - 1).bit_length())
    index, totals = take_along(index, 1, order), tosa.emit_gather(updates, order)

    def is_in_run_with(distance: int) -> Value:
        """Whether the update so far back, or ahead, goes to the same row."""
        return (index + 1).equals(tosa.pad(index + 1, 1, distance, -distance))

    for distance in (1 << bit for bit in range((count - 1).bit_length())):
        joined = _both(reducer, tosa.pad(totals, 1, distance, -distance), totals)
        totals = tosa.reshape(is_in_run_with(distance), (batches, count, 1)).choose(joined, totals)
    totals = _both(reducer, tosa.emit_gather(table, index), totals)
    # The others go to spare rows, one each.
    unique = is_in_run_with(-1).choose(tosa.iota((1, count), 1, "int32") + rows, index)
    result = tosa.emit_scatter("set", tosa.pad(table, 1, 0, count), unique, totals)
    return tosa.slice(result, 1, 0, rows)


def _order(tosa: Tosa, index: Value, bits: int) -> Value:
    """The positions that sort each row, stably. A key is a position below as many bits of its
    index as fit, so a wide index takes several passes, from its low bits up."""
    count = index.shape[1]
    places = tosa.iota((1, count), 1, "int32")
    place_bits = (count - 1).bit_length()
    digit_bits = max(31 - place_bits, 1)
    order = None
    for shift in range(0, bits, digit_bits):
        digits = index if order is None else take_along(index, 1, order)
        if bits > digit_bits:
            digits = digits.apply("bare_shift_right", shift).apply("bit_and", 2**digit_bits - 1)
        keys = digits.apply("bare_shift_left", place_bits).apply("bit_or", places)
        moves = _ASCENDING.best([keys], count)[0].apply("bit_and", 2**place_bits - 1)
        order = moves if order is None else take_along(order, 1, moves)
    assert order is not None
    return order
