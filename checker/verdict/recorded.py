"""The answers in a case file: comparing with them, and writing them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opforge.core.arrays import Array, flatten
from opforge.core.binding import Arguments
from opforge.core.op import OpDef
from opforge.runner.backends import Backend
from opforge.runner.backends.reference import has_reference

from ..cases.case_files import Fields, Recorded, decode, encode, tensor_fields
from ..guards import fresh_arguments
from ..tensors import as_real, is_float, tensors_in
from ..traits import is_exact
from .bounds import as_tolerances
from .compare import compare
from .oracle import effects, error_scales


def recorded_problem(
    op: OpDef, arguments: Arguments, backend: Backend, case: Recorded
) -> str | None:
    """Runs the call, and compares its results and its arguments with what was recorded."""
    results, expect = flatten(backend.run(op, arguments)), case.fields["expect"]
    if len(results) != len(expect):
        return f"{len(results)} results, expected {len(expect)}"
    names = op.schema.results
    if op.schema.returns_list or len(names) != len(results):
        names = tuple(f"{names[0]}[{i}]" for i in range(len(results)))
    for name, got, wanted in [
        *zip(names, results, expect, strict=True),
        *_arguments_afterwards(op, arguments, case.fields),
    ]:
        if wanted is not None and (problem := _mismatch(name, got, wanted)):
            return problem
    return None


def _arguments_afterwards(
    op: OpDef, arguments: Arguments, fields: Fields
) -> Iterator[tuple[str, Array, Fields]]:
    after = fields.get("after", {})
    given = zip(op.schema.params, fields["args"], strict=False)
    wanted = {param.name: after.get(str(i), value) for i, (param, value) in enumerate(given)}
    unwritten = {param.name for param in op.schema.params if not param.mutable}
    wanted |= {name: v for name, v in fields.get("kwargs", {}).items() if name in unwritten}
    for name, value in wanted.items():
        tensors, recorded = tensors_in(arguments[name]), tensor_fields(value)
        if len(tensors) == len(recorded):  # or else an adapter made numbers into tensors
            yield from ((f"the argument {name}", *p) for p in zip(tensors, recorded, strict=True))


def _mismatch(name: str, got: Any, wanted: Fields) -> str | None:
    expected = decode({key: wanted[key] for key in ("dtype", "shape", "data") if key in wanted})
    if expected.dtype.kind in "biu":
        return compare([got], [expected], values="data" in wanted, names=[name]).problem
    rtol, atol = wanted.get("rtol", 0), wanted.get("atol", 0)
    return compare(
        [got], [expected], values="data" in wanted, rtol=rtol, atol=atol, names=[name]
    ).problem


def shapes_alone(op: OpDef, arguments: Arguments) -> Fields:
    """The answers that the rules give without any oracle."""
    if returned := op.schema.returned_argument:
        forms = [(array.dtype.name, array.shape) for array in tensors_in(arguments[returned])]
    else:
        forms = [(tensor.dtype, tuple(tensor.shape)) for tensor in op.plan(arguments).outputs]
    return {"expect": [{"dtype": dtype, "shape": list(shape)} for dtype, shape in forms]}


def answers(op: OpDef, arguments: Arguments, oracle: Backend) -> Fields:
    """For other readers of the file: each result, with the widest of its elements' bounds."""
    if not (has_reference(op) and op.schema.writes_values):
        return shapes_alone(op, arguments)
    used = fresh_arguments(op, arguments)
    results = flatten(result := oracle.run(op, used))
    *_, widest = error_scales(op, arguments, list(effects(op, result, used).values()))
    scales = [*widest, *[None] * len(results)]
    fields: Fields = {"expect": [_answer(op, *p) for p in zip(results, scales, strict=False)]}
    after = {
        str(position): _answer(op, used[param.name], None)
        for position, param in enumerate(op.schema.params)
        if param.mutable and not param.keyword_only and used[param.name] is not None
    }
    return {**fields, "after": after} if after else fields


def _answer(op: OpDef, value: Any, error_scale: Array | None) -> Any:
    if isinstance(value, list):
        return [_answer(op, item, None) for item in value]
    fields = encode(value.copy())
    if is_float(parts := as_real(value)) and not is_exact(op):
        fields["rtol"], fields["atol"] = as_tolerances(parts, error_scale)
    return fields
