"""Reductions. A `kind` is "sum", "prod", "max" or "min", and NaN wins the last two.

Each lane of a block folds its own terms, and the lanes are reduced once, after the loop."""

import triton
import triton.language as tl

from .maths import add, constant, maximum, minimum, widened


@triton.jit
def identity(kind: tl.constexpr, shape, dtype: tl.constexpr):
    if kind == "sum" or kind == "prod":
        result = tl.full(shape, 0 if kind == "sum" else 1, dtype)
    elif dtype.is_floating():
        result = tl.full(shape, float("-inf") if kind == "max" else float("inf"), dtype)
    elif kind == "max":
        result = tl.full(shape, dtype.get_int_min_value(), dtype)
    else:
        result = tl.full(shape, dtype.get_int_max_value(), dtype)
    return result


@triton.jit
def fold(kind: tl.constexpr, total, term, mask):
    if kind == "sum":
        joined = add(total, term)
    elif kind == "prod":
        joined = total * term
    elif kind == "max":
        joined = maximum(total, term)
    else:
        joined = minimum(total, term)
    return tl.where(mask, joined, total)


@triton.jit
def _times(a, b):
    return a * b


@triton.jit
def reduce(kind: tl.constexpr, lanes):
    """Along the last axis, which is kept."""
    axis: tl.constexpr = len(lanes.shape) - 1
    if kind == "sum":
        total = tl.sum(widened(lanes), axis, keep_dims=True)
    elif kind == "prod":
        total = tl.reduce(widened(lanes), axis, _times, keep_dims=True)
    elif kind == "max":
        total = tl.reduce(widened(lanes), axis, maximum, keep_dims=True)
    else:
        total = tl.reduce(widened(lanes), axis, minimum, keep_dims=True)
    return total.to(lanes.dtype)


@triton.jit
def add_term(total, lost, term, mask):
    """A sum that keeps what each addition rounds away, and so has its digits however long it is."""
    term = tl.where(mask, term, 0)
    joined = total + term
    taken = joined - total
    return joined, lost + ((total - (joined - taken)) + (term - taken))


@triton.jit
def compensated(total, lost):
    return tl.where(lost - lost == 0, total + lost, total)  # unless that is not finite


@triton.jit
def nowhere(shape, dtype: tl.constexpr):
    """The place of a lane that has seen no candidate."""
    return identity("min", shape, dtype)


@triton.jit
def seek(kind: tl.constexpr, best, place, value, position, mask):
    """Each lane's first extreme so far, and where that is."""
    is_beyond = value > best if kind == "max" else value < best
    is_first = place == place.dtype.get_int_max_value()
    wins = mask & (is_first | is_beyond | ((value != value) & (best == best)))
    return tl.where(wins, value, best), tl.where(wins, position, place)


@triton.jit
def _first_extreme(kind: tl.constexpr, best, place):
    extreme = reduce(kind, best)
    is_extreme = (best == extreme) | (best != best)
    return extreme, reduce("min", tl.where(is_extreme, place, place.dtype.get_int_max_value()))


@triton.jit
def found(kind: tl.constexpr, best, place, otherwise):
    _, place = _first_extreme(kind, best, place)
    return tl.where(place == place.dtype.get_int_max_value(), otherwise, place)


# A few long rows are cut into PARTS, with a program for each. The kernel is then launched once for
# each of its passes, and finds the parts' results of the earlier ones in `partials`.


@triton.jit
def part_of(length, part_length, INDEX: tl.constexpr):
    """Where this program's part of each row starts and ends."""
    first = tl.program_id(1).to(INDEX) * part_length
    return first, tl.minimum(first + part_length, length)


@triton.jit
def _exchanged(own, partials, slot: tl.constexpr, PARTS: tl.constexpr, SINCE: tl.constexpr):
    """Stores this part's result if its pass is this launch's, and loads every part's if that is
    over. `SINCE` counts the launches from that pass to this one."""
    ROWS: tl.constexpr = own.shape[0]
    row = (slot * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    pointers = (partials[0] + row[:, None] * PARTS).to(tl.pointer_type(own.dtype))
    if SINCE == 0:
        tl.store(pointers + tl.program_id(1), own)
    return tl.load(pointers + tl.arange(0, PARTS)[None, :]) if SINCE > 0 else own


@triton.jit
def finish(
    kind: tl.constexpr,
    lanes,
    partials,
    slot: tl.constexpr,
    PARTS: tl.constexpr,
    SINCE: tl.constexpr,
):
    total = reduce(kind, lanes)
    if PARTS > 1:
        total = reduce(kind, _exchanged(total, partials, slot, PARTS, SINCE))
    return total


@triton.jit
def finish_search(
    kind: tl.constexpr,
    best,
    place,
    partials,
    slot: tl.constexpr,
    PARTS: tl.constexpr,
    SINCE: tl.constexpr,
):
    """It takes two slots."""
    if PARTS > 1:
        best, place = _first_extreme(kind, best, place)
        best = _exchanged(best, partials, slot, PARTS, SINCE)
        place = _exchanged(place, partials, slot + 1, PARTS, SINCE)
    return found(kind, best, place, constant(0, place.dtype))
