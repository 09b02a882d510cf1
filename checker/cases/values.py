"""Which of a call's tensors take the recipe's style of values, and how far the op lets it go."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array, flatten
from opforge.core.binding import Arguments
from opforge.core.errors import BadInput, OpError
from opforge.core.op import OpDef
from opforge.runner.backends import get_backend
from opforge.runner.backends.reference import in_float32

from ..guards import fresh_arguments
from ..tensors import floats_in, is_among, is_float, map_arguments, tensors_in
from ..traits import has_free_order, only_moves
from . import contents, lines
from .candidate import Candidate
from .rng import Rng

# Styles that go by line, beside those of `contents.STYLES`.
RUNS = {f"runs of {name}": (name,) for name in lines.SPECIALS} | {"runs": lines.SPECIALS}
ADDITIVE_MASKS = {"causal mask": "causal", "padding mask": "padding"}
PATCHWORK = "patchwork"
BY_LINE = (*RUNS, *ADDITIVE_MASKS, PATCHWORK)
# Sorted or equal terms need a wider bound, which is given only where a whole tensor has them.
WHOLE_TENSOR_STYLES = ("ramp", "constant", "huge constant")
_PATCHES = [name for name in contents.STYLES if name not in (*WHOLE_TENSOR_STYLES, "edges")]
# Where an epsilon matters, and where squares come near either end of float32.
_SCALES = (1e-3, 1e-15, 1e18)
PATCHWORK_LINES = len(_PATCHES) + len(_SCALES) + 2 * len(lines.SPECIALS)

# Their references say where a step may overflow. In the others, no square of a value may.
_FAMILIES_THAT_BOUND_OVERFLOW = ("reduce", "matmul")
_LARGEST_ELSEWHERE = 2.0**30
_LARGEST_FOR_USERS = 300.0  # nothing says where their formulas overflow
_MILD_MASK = 8192.0

Restyle = Callable[[Array], Array]


def with_values(op: OpDef, rng: Rng, call: Candidate) -> Arguments:
    """The call's arguments. A tensor that keeps its values is the same object."""
    free = [t for t in tensors_in(call.arguments) if not is_among(t, call.ranged)]

    def restyled(restyle: Restyle) -> Arguments:
        def if_free(tensor: Array) -> Array:
            return restyle(tensor) if is_among(tensor, free) else tensor

        return map_arguments(if_free, call.arguments)

    if not free or rng.recipe.values not in BY_LINE:
        return _tamed(op, call, restyled(_throughout(op, rng, call, free)))
    arguments = restyled(_by_line(op, rng, free, _largest(op)))
    if op.schema.reference and _overflows_in_float32(op, arguments):
        return _tamed(op, call, restyled(_by_line(op, rng, free, _MILD_MASK)))
    return arguments


def _tamed(op: OpDef, call: Candidate, arguments: Arguments) -> Arguments:
    """A recurrence can grow without limit, and a state that has overflowed shows nothing. So its
    floats are scaled down until it does not."""
    if op.schema.family != "scan" or not op.schema.reference:
        return arguments

    def scaled(factor: float, tensor: Array) -> Array:
        is_free = is_float(tensor) and not is_among(tensor, call.ranged)
        return np.asarray(tensor * factor, tensor.dtype) if is_free else tensor

    tamed = arguments
    for start, factor in ((arguments, 1 / 16), (call.arguments, 1 / 32)):
        if not _overflows_in_float32(op, tamed):
            break
        tamed = map_arguments(functools.partial(scaled, factor), start)
    return tamed


def _throughout(op: OpDef, rng: Rng, call: Candidate, free: list[Array]) -> Restyle:
    wanted, mask = rng.recipe.values, rng.recipe.mask
    if wanted is None and rng.happens(0.5):
        wanted = "everyday"
    surely = rng.pick(*free) if free else None
    floats = floats_in(free)
    only_integers = not floats and not any(dtypes.is_float(each.dtype) for each in call.results)

    def restyled(tensor: Array) -> Array:
        if mask and tensor.dtype == bool:
            return contents.restyled(
                functools.partial(lines.masked, mask=mask, fill=False), rng, tensor
            )
        if wanted == "edges" and (only_integers or not has_free_order(op)):
            operand = next(i for i, other in enumerate(free) if other is tensor)
            return contents.restyled(
                functools.partial(contents.edges, operand=operand), rng, tensor
            )
        name = wanted or rng.pick(*_styles_with_one_answer(op, call, tensor))
        if name == "edges":
            name = rng.pick("specials", "extremes")
        if name == "everyday" or (name == "specials" and _is_weight(op, tensor, free)):
            return tensor
        # A sum of products grows only if both factors are off centre.
        is_due = tensor is surely or is_among(tensor, floats[:1]) or name == "off centre"
        if not is_due and rng.happens(0.4):
            return tensor
        return contents.restyled(_style(op, name, tensor), rng, tensor)

    return restyled


def _by_line(op: OpDef, rng: Rng, free: list[Array], largest: float) -> Restyle:
    """The largest tensor takes the style, a float before an integer. Of several, a mask is the
    last, and is 0 where kept."""
    wanted = str(rng.recipe.values)
    numbers = [t for t in free if t.dtype != bool and not _is_weight(op, t, free)]
    in_order = numbers[::-1] if wanted in ADDITIVE_MASKS else numbers
    main = max(in_order, key=lambda tensor: (tensor.size, is_float(tensor)), default=None)

    def style(rng: Rng, tensor: Array) -> Array:
        if wanted in RUNS:
            return lines.with_runs(rng, tensor, RUNS[wanted], largest)
        if wanted == PATCHWORK:
            runs = lines.run_styles(lines.SPECIALS, ("leading", "whole"), largest)
            styles = [_style(op, name, tensor) for name in _PATCHES]
            most = _LARGEST_FOR_USERS if op.schema.reference else largest
            styles += [functools.partial(contents.scaled, factor=min(s, most / 8)) for s in _SCALES]
            return lines.patchwork(rng, tensor, rng.shuffled(styles) + runs)
        fill = lines.special_value(tensor, rng.pick("-inf", "lowest"), largest)
        is_added = len(numbers) > 1 and main is not numbers[0] and op.schema.family != "matmul"
        scores = np.zeros_like(tensor) if is_added else tensor
        return lines.masked(rng, scores, ADDITIVE_MASKS[wanted], fill)

    def restyled(tensor: Array) -> Array:
        also = is_among(tensor, numbers) and wanted not in ADDITIVE_MASKS and rng.happens(0.25)
        is_due = tensor is main or tensor.dtype == bool or also
        return contents.restyled(style, rng, tensor) if is_due else tensor

    return restyled


def _is_weight(op: OpDef, tensor: Array, free: Sequence[Array]) -> bool:
    """A routine may multiply its padding by an infinite weight, or skip it."""
    weights = floats_in(free)[1:]
    return op.schema.family == "own" and has_free_order(op) and is_among(tensor, weights)


def _largest(op: OpDef) -> float:
    """The reference works in float64, and must not overflow itself."""
    if not has_free_order(op):
        return np.inf
    is_bounded = op.schema.family in _FAMILIES_THAT_BOUND_OVERFLOW or op.schema.reference
    return dtypes.DTYPES["float32"].largest if is_bounded else _LARGEST_ELSEWHERE


def _overflows_in_float32(op: OpDef, arguments: Arguments) -> bool:
    """Whether a user's reference itself needs float64 for these values, as one that squares the
    lowest float does. One that only adds it to scores does not."""

    def results() -> list[Array]:
        result = get_backend("reference").run(op, fresh_arguments(op, arguments))
        return [x.astype(np.complex128 if x.dtype.kind == "c" else float) for x in flatten(result)]

    try:
        wide = results()
        with in_float32():
            narrow = results()
    except (BadInput, OpError):  # the check of the call reports it
        return True
    with np.errstate(all="ignore"):
        return not all(
            a.shape == b.shape and np.allclose(a, b, 0.02, 0.02, equal_nan=True)
            for a, b in zip(narrow, wide, strict=True)
        )


def _style(op: OpDef, name: str, tensor: Array) -> contents.Style:
    if has_free_order(op) and is_float(tensor):
        is_users = bool(op.schema.reference)
        largest = _LARGEST_FOR_USERS if is_users else _largest(op)
        if name == "any bits" or (name == "extremes" and is_users):
            return contents.spread
        if name == "extremes":
            return functools.partial(contents.with_extremes, largest=largest)
        if name == "huge constant":
            return functools.partial(contents.huge_constant, largest=largest)
    return contents.STYLES[name]


def _styles_with_one_answer(op: OpDef, call: Candidate, tensor: Array) -> list[str]:
    styles = ["ties", "mostly zero"]
    if only_moves(op):
        styles += ["extremes"] * 2
    tensors = tensors_in(call.arguments)
    results = {result.dtype for result in call.results}
    if is_float(tensor):
        # NaN and infinity have no integer value.
        if op.schema.family != "own" and results.isdisjoint(dtypes.INTEGERS):
            styles += ["specials"] * 3
    elif not any(map(dtypes.is_float, results)) and not any(map(is_float, tensors)):
        # Integers wrap alike in any order, whereas floats may or may not overflow on the way.
        styles += ["extremes"] * 3
    return styles
