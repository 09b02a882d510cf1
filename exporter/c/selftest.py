"""The cases of the exported self-test: calls, and what the references and the rules say of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opforge.checker.cases.changes import ways_to_change
from opforge.checker.cases.rng import Rng
from opforge.checker.guards import fresh_arguments
from opforge.checker.tensors import as_real, is_float, tensors_in
from opforge.checker.traits import is_exact, rounded_between_steps
from opforge.checker.verdict.bounds import as_tolerances
from opforge.checker.verdict.oracle import Bounds, Oracle, error_scales
from opforge.core import dtypes
from opforge.core.arrays import NUMPY_DTYPES, Array, describe, flatten
from opforge.core.binding import Arguments, bind
from opforge.core.errors import BadInput, OpError
from opforge.core.op import OpDef
from opforge.core.schema import Kind
from opforge.core.tensor import Tensor
from opforge.generator.rules.printing import c_number
from opforge.runner.backends import get_backend
from opforge.runner.backends.reference import has_reference

from ..selection import Selection
from .literals import argument, braced, elements
from .samples import MOST_ELEMENTS, generator_for, is_exported, retyped
from .sources import ExportedOp

_REFUSAL_TRIES = 30


@dataclass(frozen=True)
class Case:
    """In C's words."""

    args: list[str]
    status: str = "OF_OK"
    message: str | None = None
    results: tuple[str, ...] = ()
    written: tuple[str, ...] = ()


@dataclass(frozen=True)
class Suite:
    symbol: str
    cases: list[Case]
    gap: str | None  # why the op's values are not checked


def suite_of(selection: Selection, exported: ExportedOp) -> Suite:
    op, calls = exported.op, exported.calls
    cases = [_valid_case(op, call) for call in calls]
    if calls:
        cases += _refusals(selection, exported, calls[0])
    gap = None if has_reference(op) else "it has no reference"
    if not calls:
        gap = "no valid call could be drawn, for want of a `sample` hint"
    return Suite(exported.interface.symbol, cases, gap)


def _args(op: OpDef, call: Arguments) -> list[str]:
    args = [argument(param.kind, call[param.name], param.mutable) for param in op.schema.params]
    return args or ["{.none = true}"]


def _written_places(op: OpDef, call: Arguments) -> list[tuple[int, int]]:
    """Each as its argument's index, and its entry in that list or -1."""
    places = []
    for index, param in enumerate(op.schema.params):
        if param.mutable and (value := call[param.name]) is not None:
            entries = range(len(value)) if param.kind is Kind.TENSORS else [-1]
            places += [(index, entry) for entry in entries]
    return places


def _effects(op: OpDef, call: Arguments) -> list[Array]:
    """The reference's new results, then the arguments that it wrote."""
    used = fresh_arguments(op, call)
    result = get_backend("reference").run(op, used)
    written = tensors_in([used[param.name] for param in op.schema.params if param.mutable])
    return [*([] if op.schema.returned_argument else flatten(result)), *written]


def _valid_case(op: OpDef, call: Arguments) -> Case:
    planned = op.plan(call).outputs
    if not has_reference(op):
        return Case(_args(op, call), results=tuple(f"{{{_form(each)}}}" for each in planned))
    effects = _effects(op, call)
    fixed = int(bool(op.schema.trimmed))  # the first dim that the kernel cannot shorten
    for ours, theirs in zip(planned, effects, strict=False):
        if list(theirs.shape[fixed:]) != ours.shape[fixed:]:
            problem = f"its reference gives {describe(theirs)} where its rules make {ours}"
            raise BadInput(f"{op.schema.short_name}: {problem}")
    *_, scales = error_scales(op, call, effects)
    half = rounded_between_steps(op, call) if op.schema.family == "compose" else None
    stepwise = _stepwise_bounds(op, call, effects, half) if half else None
    places = [(0, 0)] * len(planned) + _written_places(op, call)
    expected = []
    for number, (array, (index, entry)) in enumerate(zip(effects, places, strict=True)):
        fields = [_form(array)]
        if number >= len(planned):
            fields.append(f".argument = {index}, .entry = {entry}")
        bound = stepwise and stepwise[number]
        if bound:
            largest = np.max(bound.allowed, where=np.isfinite(bound.allowed), initial=0)
            fields.append(f".absolute = {largest:.3g}")
        elif is_float(parts := as_real(array)) and not is_exact(op):
            fields.append(_allowance(parts, scales[number] if number < len(scales) else None))
        # An integer that follows from rounded values may be a close call.
        if op.schema.writes_values and (bound or not stepwise):
            fields.append(f".values = {elements(array)}")
        expected.append(f"{{{', '.join(fields)}}}")
    count = len(planned)
    return Case(_args(op, call), results=tuple(expected[:count]), written=tuple(expected[count:]))


def _stepwise_bounds(op: OpDef, call: Arguments, effects: list[Array], half: str) -> Bounds:
    oracle = Oracle(op, get_backend("reference"), False, between_steps=NUMPY_DTYPES[half])
    with np.errstate(all="ignore"):
        *_, widest = oracle.bounds(call, effects)
    return widest


def _form(tensor: Tensor | Array) -> str:
    dtype = dtypes.macro(str(tensor.dtype))
    return f".dtype = {dtype}, .rank = {len(tensor.shape)}, .shape = {braced(tensor.shape)}"


def _allowance(expected: Array, error_scale: Array | None) -> str:
    relative, absolute = as_tolerances(expected, error_scale)
    return f".relative = {relative:.3g}, .absolute = {c_number(float(f'{absolute:.3g}'))}"


def _refusals(selection: Selection, exported: ExportedOp, valid: Arguments) -> Iterator[Case]:
    """A call that breaks a rule, or else has a dtype that no op takes; and one in a dtype that was
    not exported."""
    op = exported.op
    broken = next(_broken_calls(selection, op, valid), None)
    tensors = [each for each in exported.interface.params if tensors_in(valid[each.param.name])]
    if broken:
        yield broken
    if not tensors:
        return
    param, taken = tensors[0].param, tensors[0].exported
    others = {"OF_UNSUPPORTED": next((n for n in param.dtypes if n not in taken), None)}
    if not broken and dtypes.COMPLEX[0] not in param.dtypes:
        others["OF_INVALID"] = dtypes.COMPLEX[0]
    for status, dtype in others.items():
        if dtype and dtype in NUMPY_DTYPES:
            yield Case(_args(op, {**valid, param.name: retyped(valid[param.name], dtype)}), status)


def _broken_calls(selection: Selection, op: OpDef, valid: Arguments) -> Iterator[Case]:
    rng = Rng(generator_for(op, "refusal"))
    ways = rng.shuffled(ways_to_change(op, vast=False))
    for way in (ways * _REFUSAL_TRIES)[:_REFUSAL_TRIES]:
        try:
            call = bind(op.schema, (), way(rng, fresh_arguments(op, valid)))
        except OpError:
            continue
        size = sum(tensor.size for tensor in tensors_in(list(call.values())))
        if size > 2 * MOST_ELEMENTS or not is_exported(selection, op, call):
            continue
        try:
            op.plan(call)
        except OpError as error:
            message = str(error).removeprefix(f"{op.schema.short_name}: ")
            if "limit" not in message:  # such a call may ask for more memory than the test has
                yield Case(_args(op, call), "OF_INVALID", message)
