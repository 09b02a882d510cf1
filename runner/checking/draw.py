"""Valid calls, drawn from an op's registry entry. The same generator state gives the same call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from ...generator import dtypes
from ...generator.errors import BadInput, OpError
from ...generator.schema import Kind
from .. import references
from ..arrays import DTYPE_NAMES, Array
from ..binding import Arguments, bind
from ..op import Op
from . import contents
from .chance import THREADED_ELEMENTS, Chance, Scale
from .contents import random_array
from .draft import MOST_ELEMENTS, Draft
from .hints import HintError, Redraw

__all__ = ["draw_valid", "fit_indices", "main_dtypes", "random_array", "tensors_in"]

_ATTEMPTS = 600
_ATTEMPTS_AT_DTYPE = 40  # after these, the rules are taken to refuse the dtype asked for
_CANDIDATES = 25  # valid calls among which to look for one of the scale asked for
_MOST_PLAIN_ELEMENTS = 2000
_MOVING_FAMILIES = ("copy", "gather")
_IEEE_FAMILIES = ("map", "reduce", "matmul")  # NaN and infinity spread alike in any order

Restyle = Callable[[Chance, Array], Array]


@dataclass(frozen=True)
class _Candidate:
    arguments: Arguments
    result_sizes: list[int]
    result_dtypes: list[str]
    ranged: Sequence[Array]  # tensors whose values are not free


def tensors_in(value: Any) -> list[Array]:
    """The arrays in an argument, or in a list of arguments."""
    if isinstance(value, list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, np.ndarray) else []


def main_dtypes(op: Op) -> tuple[str, ...]:
    """The dtypes of the op's least restricted tensor."""
    return max((param.dtypes for param in op.schema.params), key=len, default=()) or dtypes.ALL


def fit_indices(
    op: Op, arguments: Arguments, names: Iterable[str], rng: np.random.Generator
) -> None:
    """Redraws the named tensors within the bounds, if any, that the rules set on their values."""
    bounds = op.index_bounds(arguments)
    for name in names:
        tensor = arguments[name]
        if name not in bounds or not isinstance(tensor, np.ndarray):
            continue
        low, high = bounds[name]
        if DTYPE_NAMES[tensor.dtype] in dtypes.INTEGERS:
            lowest, highest = dtypes.integer_range(DTYPE_NAMES[tensor.dtype])
            low, high = max(low, lowest), min(high, highest + 1)
        if low < high:
            arguments[name] = np.asarray(rng.integers(low, high, tensor.shape)).astype(tensor.dtype)


def draw_valid(
    op: Op,
    rng: np.random.Generator,
    *,
    plain: bool = False,
    dtype: str | None = None,
    scale: Scale | None = None,
) -> Arguments:
    """A call that `op.plan` accepts, of the given dtype and scale as far as the rules allow.

    A plain call is small, contiguous and not empty, holds everyday values, and is float32.
    """
    chance = Chance(rng)
    chance.scale = Scale.PLAIN if plain else scale or chance.pick(Scale.SMALL, Scale.VECTOR)
    dtype = dtype or ("float32" if plain else chance.pick(*main_dtypes(op)))
    seen: list[tuple[float, _Candidate]] = []
    for candidate in islice(_candidates(op, chance, dtype), _CANDIDATES):
        seen.append((_misfit(candidate, chance.scale), candidate))
        if seen[-1][0] == 0:
            break
    best = min(seen, key=lambda pair: pair[0])[1]
    return best.arguments if plain else _harden(op, chance, best)


def _candidates(op: Op, chance: Chance, dtype: str) -> Iterator[_Candidate]:
    """Yields at least one call, or says why there is none."""
    found = False
    refusal = ""
    scale = chance.scale
    for attempt in range(_ATTEMPTS):
        loosened = not found and attempt >= _ATTEMPTS_AT_DTYPE
        if loosened:
            dtype = chance.pick(*main_dtypes(op))
            scale = chance.pick(chance.scale, Scale.SMALL)
        try:
            yield _attempt(op, Chance(chance.rng, scale), dtype)
            found = True
        except (OpError, Redraw) as error:
            refusal = str(error)
        except HintError as error:
            raise BadInput(f"{op.schema.name}: its `sample` hint fails: {error}") from error
    if not found:
        advice = "check its `sample` hint" if op.schema.sample else "give it a `sample` hint"
        raise BadInput(
            f"{op.schema.name}: none of {_ATTEMPTS} drawn calls was valid, so {advice}. "
            f"The last was refused with: {refusal}"
        )


def _attempt(op: Op, chance: Chance, dtype: str) -> _Candidate:
    if op.schema.sample == "python":
        arguments = _python_sample(op, chance.rng)
        ranged = tensors_in(list(arguments.values()))
    else:
        draft = Draft(op, chance, dtype)
        arguments = draft.arguments()
        ranged = draft.ranged
        indices = [
            name for name in op.index_bounds(arguments) if not _among(arguments[name], ranged)
        ]
        fit_indices(op, arguments, indices, chance.rng)
        ranged += tensors_in([arguments[name] for name in indices])
    outputs = op.plan(arguments).outputs
    sizes = [math.prod(output.shape) for output in outputs]
    if any(math.prod(max(n, 1) for n in output.shape) > MOST_ELEMENTS for output in outputs):
        raise Redraw(f"a result has over {MOST_ELEMENTS} elements")
    return _Candidate(arguments, sizes, [output.dtype for output in outputs], ranged)


def _python_sample(op: Op, rng: np.random.Generator) -> Arguments:
    reference = references.find(op.schema.name)
    if reference is None or reference.sample is None:
        raise HintError("it is `python`, but no built-in reference draws calls for this op")
    return bind(op.schema, (), reference.sample(rng))


def _among(tensor: object, tensors: Sequence[Array]) -> bool:
    return any(tensor is other for other in tensors)


def _misfit(candidate: _Candidate, scale: Scale) -> float:
    """How far a call is from its scale; 0 when it will do."""
    tensors = tensors_in(list(candidate.arguments.values()))
    sizes = [tensor.size for tensor in tensors] + candidate.result_sizes[:1]
    largest = max(sizes, default=0)
    if scale is Scale.LARGE:
        return max(THREADED_ELEMENTS * 0.8 - largest, 0) + THREADED_ELEMENTS * (0 in sizes)
    if scale is Scale.PLAIN:
        unusual = sum(contents.is_float(t) and t.dtype != np.float32 for t in tensors)
        trivial = 10 * (0 in sizes) + (largest < 4)
        return trivial + unusual + max(1 - _MOST_PLAIN_ELEMENTS / max(largest, 1), 0)
    return 0 in sizes if scale is Scale.VECTOR else 0


def _harden(op: Op, chance: Chance, candidate: _Candidate) -> Arguments:
    """Gives a call awkward values, layouts and Python numbers, where the rules still accept it."""
    arguments = candidate.arguments
    awkward_values = chance.happens(0.5)
    awkward_layouts = chance.happens(0.6)

    def restyled(tensor: Array, mutable: bool) -> Array:
        if awkward_values and not _among(tensor, candidate.ranged) and chance.happens(0.7):
            tensor = chance.pick(*_value_styles(op, candidate, tensor))(chance, tensor)
        if awkward_layouts and chance.happens(0.7):
            layouts = contents.WRITABLE_LAYOUTS if mutable else contents.LAYOUTS
            tensor = chance.pick(*layouts)(chance, tensor)
        return tensor

    for param in op.schema.params:
        value = arguments[param.name]
        if param.kind is Kind.TENSORS and value is not None:
            value = [restyled(t, param.mutable) if tensors_in(t) else t for t in value]
        elif isinstance(value, np.ndarray):
            value = restyled(value, param.mutable)
            if value.ndim == 0 and not param.mutable and chance.happens(0.4):
                value = float(value) if contents.is_float(value) else value.item()
        else:
            continue
        changed = {**arguments, param.name: value}
        try:
            op.plan(changed)
        except OpError:
            continue
        arguments = changed
    return arguments


def _value_styles(op: Op, candidate: _Candidate, tensor: Array) -> list[Restyle]:
    """Those with which the call still has a single right answer."""
    styles: list[Restyle] = [contents.with_ties, contents.mostly_zero]
    if op.schema.family in _MOVING_FAMILIES:
        styles += [contents.with_extremes] * 2
    tensors = tensors_in(list(candidate.arguments.values()))
    results = set(candidate.result_dtypes)
    if contents.is_float(tensor):
        # NaN and infinity have no integer value.
        if op.schema.family in _MOVING_FAMILIES + _IEEE_FAMILIES and results.isdisjoint(
            dtypes.INTEGERS
        ):
            styles += [contents.with_specials] * 3
    elif results.isdisjoint(dtypes.FLOATS) and not any(map(contents.is_float, tensors)):
        # Integers wrap alike in any order, whereas floats may or may not overflow on the way.
        styles += [contents.with_extremes] * 3
    return styles
