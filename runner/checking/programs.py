"""A program's results, judged by the reference running the program as it was written.

Rounding errors pass from step to step, and may grow. To learn how far, the reference runs again
with each computed result moved by as much as one op is allowed to be wrong. Each such probe
only widens what is allowed, so they stop as soon as the results pass.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...generator import dtypes
from ...generator.tensor import Tensor
from ..arrays import NUMPY_DTYPES, Array, Result, flatten
from ..backends import Backend
from ..backends.base import Prepared
from ..backends.reference import ReferenceBackend, magnitudes
from ..binding import Arguments
from ..op import Op
from ..programs.model import Program, Step
from .bounds import ULPS
from .compare import Comparison, compare, float_limits
from .contents import random_array
from .oracle import rounded_bounds
from .tensors import get
from .traits import is_exact

PROBES = 8
MODEL_PROBES = 4  # each costs seconds
SLACK = 2  # for an element that every probe happened to move little


def random_input(program: Program, rng: np.random.Generator) -> list[Array]:
    """Seeded data for every input. One that is used as indices is drawn in range."""
    bounds = _index_bounds(program)
    arrays = []
    for tensor in program.inputs:
        array = random_array(rng, tensor.shape, tensor.dtype)
        if tensor in bounds and tensor.dtype in dtypes.INTEGERS:
            (low, high), (lowest, highest) = bounds[tensor], dtypes.integer_range(tensor.dtype)
            if (low := max(low, lowest)) < (high := min(high, highest + 1)):
                array = np.asarray(
                    rng.integers(low, high, tensor.shape), NUMPY_DTYPES[tensor.dtype]
                )
        arrays.append(array)
    return arrays


def _index_bounds(program: Program) -> dict[Tensor, tuple[int, int]]:
    bounds: dict[Tensor, tuple[int, int]] = {}

    def narrow(tensor: Tensor, low: int, high: int) -> None:
        before = bounds.get(tensor, (low, high))
        bounds[tensor] = max(low, before[0]), min(high, before[1])

    for step in reversed(program.steps):
        for source, target in step.plan.copies:
            if target.root in bounds:
                narrow(source.root, *bounds[target.root])
        if step.op.schema.family == "gather" and step.plan.operands["to"].root in bounds:
            narrow(step.plan.operands["from"].root, *bounds[step.plan.operands["to"].root])
        elif step.op.schema.family != "copy" and any(t in bounds for t in step.plan.outputs):
            # What arithmetic makes of them is not known; the smallest have the best chance.
            for tensor in step.reads():
                narrow(tensor, 0, 2)
        if any(tensor.dtype in ("int32", "int64") for tensor in step.reads()):
            for tensor, low, high in demanded_ranges(step):
                narrow(tensor, low, high + 1)
    return bounds


def demanded_ranges(step: Step) -> Iterator[tuple[Tensor, int, int]]:
    """Of the values that the step reads. Both ends are included."""
    for place, (low, high) in step.op.index_bounds(step.arguments).items():
        if isinstance(tensor := get(step.arguments, place), Tensor):
            yield tensor, low, high - 1


def undefined_values(program: Program) -> set[Tensor]:
    """The values that, once the program has run, owe something to uninitialised memory."""
    undefined: set[Tensor] = set()
    for step in program.steps:
        plan, changed = step.plan, {*step.plan.outputs, *step.writes()}
        operands = [t for v in plan.operands.values() for t in (v if isinstance(v, list) else [v])]
        read = {t.root for t in operands if isinstance(t, Tensor)}
        read |= {source.root for source, _ in plan.copies}
        if not step.op.schema.writes_values or read & undefined:
            undefined |= {tensor for tensor in changed if tensor.numel}
        else:
            undefined -= changed
    return undefined


def effects(program: Program, backend: Backend, inputs: Sequence[Array]) -> list[Array]:
    """Of running each step as it stands."""
    return effects_of(functools.partial(backend.run_program, program), program, inputs)


def effects_of(run: Prepared, program: Program, inputs: Sequence[Array]) -> list[Array]:
    """The outputs, then the inputs that were written. `inputs` themselves stay as they are."""
    written = set(program.written_inputs())
    used = {t: a.copy() if t in written else a for t, a in zip(program.inputs, inputs, strict=True)}
    outputs = run(list(used.values()))
    return [*outputs, *(array for tensor, array in used.items() if tensor in written)]


def judge(
    program: Program,
    inputs: Sequence[Array],
    got: Sequence[Array],
    names: Sequence[str] | None = None,
    expected: Sequence[Array] | None = None,
) -> Comparison:
    """`got` holds the `effects` of the program, folded or not. By default the reference's are
    `expected`; saved ones from elsewhere get the same allowance."""
    right = effects(program, ReferenceBackend("reference"), inputs)
    expected = right if expected is None else expected
    if [(a.shape, a.dtype) for a in got] != [(a.shape, a.dtype) for a in expected]:
        return compare(got, expected, names=names)
    undefined = undefined_values(program)
    tensors = [*program.outputs, *program.written_inputs()]
    got = [e if t in undefined else g for t, g, e in zip(tensors, got, expected, strict=True)]
    comparison = compare(got, expected, exact=True, names=names)
    if comparison.ok or all(is_exact(step.op) for step in program.steps):
        return comparison

    is_model = bool(program.constants)
    if is_model:
        steps = sum(not is_exact(step.op) for step in program.steps)
        drifts = [_drift(array, steps) for array in right]
        if (
            comparison := compare(
                got, expected, bounds=rounded_bounds(expected, drifts), names=names
            )
        ).ok:
            return comparison
    spreads = [np.zeros(array.shape) for array in right]
    for probe in range(MODEL_PROBES if is_model else PROBES):
        with np.errstate(all="ignore"):
            moved = effects(program, _Unsteady(probe), inputs)
            for spread, before, after in zip(spreads, right, moved, strict=True):
                np.maximum(spread, _change(before, after, is_model), out=spread)
        # An integer that rounding can change, such as a close comparison, has no one right value.
        settled = [
            np.where(spread > 0, theirs, ours) if ours.dtype.kind in "biu" else ours
            for ours, theirs, spread in zip(got, expected, spreads, strict=True)
        ]
        scales = [SLACK * s / (ULPS * _working_eps(a)) for a, s in zip(right, spreads, strict=True)]
        if (
            comparison := compare(
                settled, expected, bounds=rounded_bounds(expected, scales), names=names
            )
        ).ok:
            break
    return comparison


def _drift(array: Array, steps: int) -> Array | None:
    """A magnitude that spares most models any probe: each step's error is a step of a random walk,
    on the scale of the largest result. Masks and outliers are kept from setting that scale."""
    if array.dtype.kind in "biuc":
        return None
    sizes = np.abs(array[np.isfinite(array) & (array != 0)].astype(np.float64))
    scale = min(sizes.max(), 100 * np.quantile(sizes, 0.1)) if sizes.size else 0
    return np.asarray(math.sqrt(steps) * scale)


def _change(before: Array, after: Array, is_model: bool) -> Array:
    """Among a model's million results, some barely move in any one probe, and a probe is costly.
    So each counts as having moved no less than the least tenth of them did."""
    a, b = before.astype(np.float64), after.astype(np.float64)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    change = np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
    if is_model and before.dtype.kind not in "biu" and change.size:
        change = np.maximum(change, np.quantile(change, 0.1, method="lower"))
    return change


def _working_eps(array: Array) -> float:
    return float(np.finfo(np.float64 if array.itemsize == 8 else np.float32).eps)


class _Unsteady(ReferenceBackend):
    """The reference, as wrong in each computed float as a correct kernel may be."""

    def __init__(self, seed: int) -> None:
        super().__init__("reference")
        self.rng = np.random.default_rng(seed)

    def run(self, op: Op, arguments: Arguments) -> Result:
        result = super().run(op, arguments)
        if is_exact(op) or op.schema.returned_argument:
            return result
        scales = iter(magnitudes(op, arguments) or [])
        for array in flatten(result):
            scale = next(scales, None)
            if array.dtype.kind in "biu":
                continue
            value = array.astype(np.float64)
            size = np.abs(value)
            # A user's formula states no magnitude, and may cancel against a constant.
            floor = scale if scale is not None else 1.0 if op.schema.reference else 0.0
            allowed = ULPS * _working_eps(array) * np.maximum(size, floor)
            if array.itemsize < 4:
                allowed += float(float_limits(array.dtype).eps) * size
            nudge = np.nan_to_num(allowed, posinf=0) * self.rng.choice((-1, 1), array.shape)
            array[...] = value + nudge
        return result
