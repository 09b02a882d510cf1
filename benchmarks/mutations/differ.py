"""Whether two builds behave alike, decided without the checker's references or tolerances.

The calls are those of the default check, and three times as many from other seeds.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from outcomes import BOUND, CONTRACT, INPUTS, REWORDED, ROUNDING, SAME, SURVIVORS

from opforge.checker.cases.sequence import invalid_call, valid_call
from opforge.checker.cases.valid import accepted_dtypes
from opforge.checker.guards import fresh_arguments
from opforge.checker.runs.in_process import DEFAULT_COUNT
from opforge.checker.tensors import tensors_in
from opforge.checker.traits import is_exact
from opforge.core.arrays import NUMPY_DTYPES, Array, finfo, flatten
from opforge.core.binding import Arguments, bind
from opforge.core.errors import OpError
from opforge.core.op import OpDef
from opforge.runner.backends import get_backend

OTHER_SEEDS = (101, 102, 103)
HALVES = ("float16", "bfloat16")
# A change of this much, relative to a result's typical size, may be a new order of summation.
REORDERING = {"float16": 1e-4, "bfloat16": 1e-4, "float32": 1e-4, "float64": 1e-12}
MOST_BIAS = 0.15  # in units in the last place, over all calls; truncation makes up to 0.5
DTYPE_VARIABLE = "MUTANT_DTYPE"  # for rounding.h
Difference = tuple[str, str]  # an outcome, and what was seen


class LayoutPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not np.ndarray or value.size == 0:
            return NotImplemented
        low, high = np.lib.array_utils.byte_bounds(value)
        memory = bytearray(low % value.itemsize) + ctypes.string_at(low, high - low)
        offset = low % value.itemsize + value.ctypes.data - low
        return np.ndarray, (value.shape, value.dtype, memory, offset, value.strides)


def effects(op: OpDef, arguments: dict[str, Any]) -> Any:
    """The refusal, or the results and the tensors afterwards."""
    used = fresh_arguments(op, arguments)
    backend: Any = get_backend("cpu")
    try:
        with backend.guarding() as damage:
            results = flatten(backend.run(op, used))
    except OpError as error:
        return str(error)
    if damage:
        return damage[0]
    written = [used[param.name] for param in op.schema.params if param.mutable]
    return (results if op.schema.writes_values else []) + tensors_in(written)


def dtype_of(op: OpDef, arguments: Arguments) -> str:
    """That of the first float among the results, or else among the arguments."""
    results = [result.dtype for result in op.plan(arguments).outputs]
    names = results + [tensor.dtype.name for tensor in tensors_in(arguments)]
    return next((name for name in names if name in REORDERING), "")


def _every_conversion(op: OpDef) -> Iterator[Arguments]:
    """Each 16-bit float to float32, and back each float32 at or beside a midpoint of two."""
    for name in HALVES:
        every = np.arange(2**16, dtype=np.uint16).view(NUMPY_DTYPES[name])
        wide = every.astype(np.float32)
        between = wide[:-1] / 2 + wide[1:] / 2
        near = [np.nextafter(between, np.float32(end)) for end in (-np.inf, np.inf)]
        for x, to in ((every, "float32"), (np.concatenate([wide, between, *near]), name)):
            for laid_out in (x, np.repeat(x, 2)[::2]):
                yield bind(op.schema, (laid_out,), {"dtype": NUMPY_DTYPES[to]})


def calls(op: OpDef, valid: bool, dtypes: Sequence[str]) -> Iterator[tuple[bool, Arguments]]:
    """Each with whether the default check makes it."""
    if not valid:
        for seed, index in itertools.product((0, OTHER_SEEDS[0]), range(DEFAULT_COUNT)):
            if invalid := invalid_call(op, seed, index):
                yield False, invalid.arguments
        return
    taken: list[str | None] = [name for name in dtypes if name in accepted_dtypes(op)]
    for seed, only in [(0, None), *zip(OTHER_SEEDS, itertools.cycle(taken or [None]))]:
        for index in range(DEFAULT_COUNT):
            arguments = valid_call(op, seed, index, only)
            if not dtypes or dtype_of(op, arguments) in dtypes:
                yield seed == 0, arguments
    if op.schema.short_name == "_to_copy":
        yield from ((False, arguments) for arguments in _every_conversion(op))


def difference(got: Any, sound: Any, exact: bool) -> Difference:
    """INPUTS stands for any wrong result."""
    if isinstance(got, str) or isinstance(sound, str):
        now, was = (x if isinstance(x, str) else "accepted" for x in (got, sound))
        if now == was:
            return SAME, ""
        return CONTRACT if "accepted" in (now, was) else REWORDED, f"{now}; was: {was}"
    if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in sound]:
        forms = [[f"{x.dtype}{list(x.shape)}" for x in each] for each in (got, sound)]
        is_alike = [x.shape for x in got] == [x.shape for x in sound]
        return CONTRACT if is_alike else INPUTS, f"the results are {forms[0]}; were: {forms[1]}"
    found = [_of_values(a, b, exact) for a, b in zip(got, sound, strict=True)]
    return min(found, key=_mildness, default=(SAME, ""))


def _mildness(found: Difference) -> int:
    return SURVIVORS.index(found[0])


def _unit(size: Array, like: Array) -> Array:
    """In the last place."""
    limits = finfo(like.dtype)
    exponent = np.floor(np.log2(np.maximum(size, float(limits.smallest_normal))))
    return np.asarray(2**exponent * float(limits.eps))


def _units_outwards(got: Any, sound: Any) -> Iterator[float]:
    """By how much some distinct 16-bit elements moved away from zero."""
    for a, b in [] if str in (type(got), type(sound)) else zip(got, sound, strict=True):
        if a.dtype == b.dtype and a.dtype.name in HALVES:
            y, places = np.unique(b.astype(np.float64), return_index=True)
            x = a.astype(np.float64).ravel()[places]
            units = ((x - y) * np.sign(y) / _unit(np.abs(y), a))[y != 0]
            yield from units[np.abs(units) <= 1][:: len(units) // 50 + 1]


def _of_values(got: Array, sound: Array, exact: bool) -> Difference:
    form = f"{got.dtype}{list(got.shape)}"
    if got.tobytes() == sound.tobytes():
        return SAME, ""
    if got.dtype.name not in REORDERING:
        return INPUTS, f"a {form} result differs"
    x, y = got.astype(np.float64).ravel(), sound.astype(np.float64).ravel()
    finite = np.isfinite(y)
    allowed = np.zeros_like(y)
    if not exact:
        typical = np.median(np.abs(y[finite])) if finite.any() else 0
        allowed = REORDERING[got.dtype.name] * (np.abs(y) + typical) + 2e-38
    if not exact and got.dtype.name in HALVES:
        allowed += _unit(np.fmax(np.abs(x), np.abs(y)), got)
    is_near = finite & np.isfinite(x) & (np.abs(x - y) <= allowed)
    wrong = ~(is_near | (x == y) | (np.isnan(x) & np.isnan(y)))
    if wrong.any():
        worst = np.argmax(np.where(wrong, np.nan_to_num(np.abs(x - y), nan=np.inf), -1))
        return INPUTS, f"in {form}, {y[worst]} became {x[worst]}"
    return ROUNDING, f"a {form} result has other bits"


def record(op: OpDef, valid: bool, dtypes: Sequence[str], path: Path) -> Iterator[None]:
    """Saves what the sound build does. Like `replay`, it yields after each call."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        for is_default, arguments in calls(op, valid, dtypes):
            dtype = dtype_of(op, arguments) if dtypes else ""
            LayoutPickler(file).dump((is_default, dtype, arguments, effects(op, arguments)))
            yield
        pickle.dump(None, file)
    partial.rename(path)


def replay(op: OpDef, path: Path) -> Iterator[Difference]:
    """The gravest difference so far. It stops at a wrong result."""
    gravest: Difference = SAME, ""
    moves: list[float] = []
    yield gravest
    with path.open("rb") as file:
        while case := pickle.load(file):
            is_default, dtype, arguments, sound = case
            os.environ[DTYPE_VARIABLE] = dtype
            got = effects(op, arguments)
            outcome, said = difference(got, sound, is_exact(op))
            if outcome == INPUTS:
                yield BOUND if is_default else INPUTS, said
                return
            moves += _units_outwards(got, sound)
            gravest = min(gravest, (outcome, said), key=_mildness)
            yield gravest
    if len(moves) >= 100 and abs(bias := np.mean(moves)) > MOST_BIAS:
        yield BOUND, f"16-bit results are off by {bias:.2f} units in the last place on average"
