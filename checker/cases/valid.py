"""Valid calls, generated from an op's registry entry. The same seed gives the same call."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import DTYPE_NAMES
from opforge.core.binding import Arguments, bind
from opforge.core.errors import BadInput, OpError
from opforge.core.op import OpDef
from opforge.runner import references

from ..tensors import get, is_among, is_float, map_tensors, put, tensors_in
from .call_builder import CallBuilder
from .candidate import Candidate, planned_results, results_from_shapes
from .contents import integers_with_ends
from .coverage import is_by_rules
from .edge_cases import with_edge_cases, without_zeros
from .hints import HintError, Retry, hint_of, is_solved
from .indices import IndexSearch
from .recipe import Focus, Place, Recipe, Scale
from .rng import THREADED_ELEMENTS, Rng

_ATTEMPTS = 600
# After so many attempts, the recipe gives way:
_ATTEMPTS_IN_TURN = 3  # its options and broadcasts
_ATTEMPTS_AT_PLACE = 30  # the place of its focus
_ATTEMPTS_AT_SIZE = 40  # the size
_ATTEMPTS_AT_DTYPE = 70  # the dtype and the scale
_PATIENCE_FOR_LINES = 2
_CANDIDATES = 25  # valid calls among which to look for one of the scale asked for
_MOST_PLAIN_ELEMENTS = 2000
_WAYS_TO_SAMPLE = (
    "give it a `sample` hint: assignments such as `offsets = from_list([0, 2, 5])`, or "
    "`sample: file.py:function`, which takes a NumPy generator and returns arguments by name"
)

_accepted_dtypes: WeakKeyDictionary[OpDef, tuple[str, ...]] = WeakKeyDictionary()


def main_dtypes(op: OpDef) -> tuple[str, ...]:
    """The dtypes of the op's least restricted tensor, and each float8 that any of them takes."""
    taken = [param.dtypes for param in op.schema.params]
    float8 = (name for names in taken for name in names if name in dtypes.FLOAT8)
    return tuple(dict.fromkeys([*max(taken, key=len, default=()), *float8])) or dtypes.ALL


def rng_for_changes(op: OpDef, np_rng: np.random.Generator) -> Rng:
    """One with which a changed argument may take any dtype."""
    return Rng(np_rng, Recipe(Scale.SMALL, "", tuple(dict.fromkeys(dtypes.ALL + main_dtypes(op)))))


def accepted_dtypes(op: OpDef) -> tuple[str, ...]:
    """Those of the main dtypes with which the rules accept a call."""

    def occurs(dtype: str) -> bool:
        recipe = Recipe(Scale.SMALL, dtype, (dtype,))
        calls = _candidates(op, recipe, np.random.default_rng(0), _ATTEMPTS_AT_SIZE)
        return any(isinstance(call, Candidate) and _has_dtype(call, dtype) for call in calls)

    if op not in _accepted_dtypes:
        _accepted_dtypes[op] = tuple(filter(occurs, main_dtypes(op))) or main_dtypes(op)
    return _accepted_dtypes[op]


def fit_indices(
    op: OpDef, arguments: Arguments, names: Collection[str], np_rng: np.random.Generator
) -> None:
    """Refills the named tensors within the bounds, if any, that the rules set on their values."""
    for place, (low, high) in op.index_bounds(arguments, names).items():
        name, position = place
        if name not in names or not isinstance(tensor := get(arguments, place), np.ndarray):
            continue
        if position is not None:  # as in a model, which seldom counts from the end
            low = max(low, 0)
        if low >= 0 and high >= 2**62:  # counts, not indices: no tensor is that long
            high = low + 10
        if DTYPE_NAMES[tensor.dtype] in dtypes.INTEGERS:
            lowest, highest = dtypes.integer_range(DTYPE_NAMES[tensor.dtype])
            low, high = max(low, lowest), min(high, highest + 1)
        if low < high:
            fitted = integers_with_ends(np_rng, low, high, tensor.shape).astype(tensor.dtype)
            arguments.update(put(arguments, place, fitted))


def generate_valid(
    op: OpDef,
    np_rng: np.random.Generator,
    *,
    plain: bool = False,
    dtype: str | None = None,
    scale: Scale | None = None,
) -> Arguments:
    """A call that `op.plan` accepts, of the given dtype and scale as far as the rules allow.

    A plain call is small, contiguous and not empty, holds everyday values, and is float32.
    """
    rng = Rng(np_rng)
    recipe = Recipe(
        Scale.PLAIN if plain else scale or rng.pick(Scale.SMALL, Scale.VECTOR),
        dtype or ("float32" if plain else rng.pick(*main_dtypes(op))),
        mixed=not plain and rng.happens(0.2),
    )
    return generate_by(op, recipe, np_rng)


def generate_by(op: OpDef, recipe: Recipe, np_rng: np.random.Generator) -> Arguments:
    """The valid call nearest to the recipe."""
    refusals: list[str] = []

    def valid_ones() -> Iterator[Candidate]:
        for call in _candidates(op, recipe, np_rng, _ATTEMPTS):
            if isinstance(call, Candidate):
                yield call
            else:
                refusals.append(call)

    seen: list[tuple[float, Candidate]] = []
    for candidate in islice(valid_ones(), _CANDIDATES):
        seen.append((_misfit(candidate, recipe), candidate))
        if seen[-1][0] == 0:
            break
    if not seen:
        raise _no_valid_call(op, refusals)
    best = min(seen, key=lambda pair: pair[0])[1]
    best = best.finish() if best.finish else best
    return (
        best.arguments
        if recipe.scale is Scale.PLAIN
        else with_edge_cases(op, Rng(np_rng, recipe), best)
    )


def _no_valid_call(op: OpDef, refusals: list[str]) -> BadInput:
    """No hint is at fault if calls got past the rules, and the body then refused them."""
    prefix = f"{op.schema.short_name}: "
    if late := [each for each in refusals if each.startswith(prefix) and not is_by_rules(op, each)]:
        cause = "no call that its rules accept can run, so mend its body or add a rule. The last"
        return op.mistake(op.schema.family, f"{cause} failed as: {late[-1].removeprefix(prefix)}")
    advice = "check its `sample` hint" if hint_of(op) else _WAYS_TO_SAMPLE
    return BadInput(
        f"{op.schema.name}: none of {_ATTEMPTS} generated calls was valid, so {advice}. "
        f"The last was refused with: {refusals[-1]}"
    )


def _candidates(
    op: OpDef, recipe: Recipe, np_rng: np.random.Generator, attempts: int
) -> Iterator[Candidate | str]:
    """Valid calls, and the reasons for which the others were refused."""
    data = _data_generator(np_rng)
    rng = Rng(np_rng)
    found, refused = False, 0
    # Fewer shapes have many lines as well as a long dim, so these get more attempts.
    patience = _PATIENCE_FOR_LINES if recipe.focus and recipe.focus.lines > 1 else 1
    for count in range(attempts):
        attempt, asked = count // patience, recipe
        if refused >= _ATTEMPTS_IN_TURN or count >= _ATTEMPTS_AT_PLACE // 2:
            whole = rng.pick(recipe.broadcast, None, ("whole", "whole"))
            asked = replace(recipe, turn=None, broadcast=whole, rank=rng.pick(recipe.rank, None))
        if attempt >= _ATTEMPTS_IN_TURN and len(recipe.dtypes) == 1:
            asked = replace(asked, tuned=None)  # which may have named another dtype
        if not found and attempt >= _ATTEMPTS_AT_DTYPE:
            allowed = main_dtypes(op) if len(recipe.dtypes) > 1 else recipe.dtypes
            scale = rng.pick(recipe.scale, Scale.SMALL)
            asked = Recipe(scale, rng.pick(*allowed), recipe.dtypes, rng.happens(0.2))
        try:
            if asked.focus and attempt < _ATTEMPTS_AT_SIZE and hint_of(op) != "python":
                # Shapes alone are quick to make, and most of them miss.
                state = np_rng.bit_generator.state
                shapes = CallBuilder(op, Rng(np_rng, asked), None).arguments()
                if _missed_focus(op, shapes, asked.focus) > (attempt >= _ATTEMPTS_AT_PLACE):
                    continue
                np_rng.bit_generator.state = state
            yield _attempt(op, Rng(np_rng, asked), data)
            found = True
        except (OpError, Retry) as error:
            refused += 1
            yield str(error)
        except HintError as error:
            raise _bad_hint(op, error) from error


def first_attempt(op: OpDef, recipe: Recipe, np_rng: np.random.Generator) -> Arguments:
    """What `generate_by` tries first from this state of the generator, with zeros for elements."""
    _data_generator(np_rng)
    try:
        return CallBuilder(op, Rng(np_rng, recipe), None).arguments()
    except HintError as error:
        raise _bad_hint(op, error) from error


def _data_generator(np_rng: np.random.Generator) -> np.random.Generator:
    return np.random.default_rng(np_rng.integers(2**63))


def unvalidated_call(op: OpDef, rng: Rng) -> Arguments:
    """A call from the hints and the types, which the rules have not seen. May raise Retry."""
    try:
        if hint_of(op) == "python":
            return _python_sample(op, rng.numpy)
        return CallBuilder(op, rng, rng.numpy).arguments()
    except HintError as error:
        raise _bad_hint(op, error) from error


def _bad_hint(op: OpDef, error: HintError) -> BadInput:
    if op.schema.sample is None:
        return BadInput(f"{op.schema.short_name}: its hint in references/hints fails: {error}")
    return op.mistake("sample", f"its `sample` hint fails: {error}")


def _attempt(op: OpDef, rng: Rng, data: np.random.Generator) -> Candidate:
    if hint_of(op) == "python":
        arguments = _python_sample(op, rng.numpy)
        ranged = tensors_in(arguments)
        return Candidate(arguments, planned_results(op, arguments), ranged)
    builder = CallBuilder(op, rng, data)
    try:
        arguments, ranged = builder.arguments(), builder.ranged
    except OpError as error:
        raise Retry(f"an argument of the wrong type: {error}") from error
    if (results := results_from_shapes(op, arguments)) is not None:
        return Candidate(arguments, results, ranged, reads_data=False)
    if is_solved(op):
        unset = [name for name, value in arguments.items() if not is_among(value, ranged)]
        search = IndexSearch(op, arguments, unset, Rng(data, rng.recipe))

        def finished() -> Candidate:
            kept = search.make_interesting()
            return Candidate(arguments, planned_results(op, arguments), [*ranged, *kept])

        if search.make_valid():
            results = planned_results(op, arguments)
            is_full = all(tensor.size for tensor in tensors_in(arguments))
            if op.schema.shapes_read_data and is_full and not all(r.numel for r in results):
                return finished()  # its results may be empty only because its lengths are zeros
            return Candidate(arguments, results, ranged, finish=finished)
    free = [
        name
        for name, value in arguments.items()
        if any(not is_float(t) and not is_among(t, ranged) for t in tensors_in(value))
    ]
    if not free:
        return Candidate(arguments, planned_results(op, arguments), ranged)
    indices = [name for name, _ in op.index_bounds(arguments, free) if name in free]
    if indices:
        fit_indices(op, arguments, indices, data)
        ranged += tensors_in([arguments[name] for name in indices])
    try:
        return Candidate(arguments, planned_results(op, arguments), ranged)
    except OpError:
        others = [name for name in free if name not in indices]
        if not others:
            raise
    arguments[others[-1]] = map_tensors(without_zeros, arguments[others[-1]])
    return Candidate(arguments, planned_results(op, arguments), ranged)


def _python_sample(op: OpDef, np_rng: np.random.Generator) -> Arguments:
    reference = references.find(op.schema.name)
    if reference is None or reference.sample is None:
        raise HintError("it is `python`, but no built-in reference generates calls for this op")
    return bind(op.schema, (), reference.sample(np_rng))


def _has_dtype(candidate: Candidate, dtype: str) -> bool:
    tensors = tensors_in(candidate.arguments)
    return dtype in ([t.dtype.name for t in tensors] or [t.dtype for t in candidate.results])


def _misfit(candidate: Candidate, recipe: Recipe) -> float:
    """How far a call is from its recipe; 0 when it will do."""
    if len(recipe.dtypes) == 1 and not _has_dtype(candidate, recipe.dtype):
        return math.inf
    tensors = tensors_in(candidate.arguments)
    first = candidate.results[:1]
    sizes = [tensor.size for tensor in tensors] + [result.numel for result in first]
    largest = max(sizes, default=0)
    if recipe.focus:
        shapes = [list(result.shape) for result in first if not tensors]
        return sum(not _focused_dims(shape, recipe.focus) for shape in shapes)
    if recipe.scale is Scale.LARGE:
        return max(THREADED_ELEMENTS * 0.8 - largest, 0) + THREADED_ELEMENTS * (0 in sizes)
    if recipe.scale is Scale.PLAIN:
        unusual = sum(is_float(t) and t.dtype != np.float32 for t in tensors)
        trivial = 10 * (0 in sizes) + (largest < 4)
        return trivial + unusual + max(1 - _MOST_PLAIN_ELEMENTS / max(largest, 1), 0)
    return 0 in sizes if recipe.scale in (Scale.VECTOR, Scale.BLOCKS) else 0


def _focused_dims(shape: list[int], focus: Focus) -> list[int]:
    """A hint may have added to the size, or doubled it."""
    most = 2 * focus.size + 1 if focus.size > 1 else focus.size
    return [dim for dim, n in enumerate(shape) if focus.size <= n <= most]


def _missed_focus(op: OpDef, arguments: Arguments, focus: Focus) -> int:
    """0 when a dim is as the focus says, 1 when it lies elsewhere, and 2 when there is none."""
    tensors = tensors_in(arguments)
    if focus.size and any(tensor.size == 0 for tensor in tensors):
        return 2
    named = next((param for param in op.schema.params if param.axis_of), None)
    missed = 2 if tensors else 0
    for position, tensor in enumerate(tensors):
        for dim in _focused_dims(list(tensor.shape), focus):
            place = Place.INNER if dim == tensor.ndim - 1 else Place.MIDDLE if dim else Place.OUTER
            spanned = [dim]
            if named:
                given = np.ravel(arguments[named.name] if arguments[named.name] is not None else [])
                along = {int(d) % tensor.ndim for d in given} or set(range(tensor.ndim))
                leading = dim in along
                spanned = list(along) if leading else spanned
            elif focus.place is Place.ANY:
                leading = place is Place.INNER
            else:
                leading = position == 0 if len(tensors) > 1 else focus.leading
            lines = math.prod(n for d, n in enumerate(tensor.shape) if d not in spanned)
            is_placed = focus.place in (place, Place.ANY) and leading == focus.leading
            has_lines = focus.lines == 1 or lines >= focus.lines
            missed = min(missed, int(not (is_placed and has_lines)))
    return missed
