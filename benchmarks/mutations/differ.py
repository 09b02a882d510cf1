"""Whether two builds behave alike, decided without the checker's references or tolerances.

The calls come from seeds that `opforge check` does not use by default, and are more.
"""

from __future__ import annotations

import ctypes
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from opforge.generator.errors import OpError
from opforge.runner.arrays import flatten
from opforge.runner.backends import get_backend
from opforge.runner.checking.guards import fresh_arguments
from opforge.runner.checking.schedule import invalid_call, valid_call
from opforge.runner.checking.tensors import tensors_in
from opforge.runner.checking.traits import is_exact
from opforge.runner.op import Op

SEEDS = (101, 102)
CALLS = 100
REWORDED = "other words"
# A change of this much, relative to a result's typical size, may be a new order of summation.
ROUNDING = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-4, "float64": 1e-12}


class LayoutPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not np.ndarray or value.size == 0:
            return NotImplemented
        low, high = np.lib.array_utils.byte_bounds(value)
        memory = bytearray(low % value.itemsize) + ctypes.string_at(low, high - low)
        offset = low % value.itemsize + value.ctypes.data - low
        return np.ndarray, (value.shape, value.dtype, memory, offset, value.strides)


def outcome(op: Op, arguments: dict[str, Any]) -> Any:
    """The refusal, or the results and the tensors afterwards."""
    used, backend = fresh_arguments(op, arguments), get_backend("cpu")
    try:
        with backend.guarding() as damage:
            results = flatten(backend.run(op, used))
    except OpError as error:
        return str(error)
    if damage:
        return damage[0]
    written = [used[param.name] for param in op.schema.params if param.mutable]
    return (results if op.schema.writes_values else []) + tensors_in(written)


def calls(op: Op, valid: bool) -> Iterator[dict[str, Any]]:
    if valid:
        yield from (valid_call(op, seed, index) for seed in SEEDS for index in range(CALLS))
    else:
        drawn = (invalid_call(op, SEEDS[0], index) for index in range(CALLS))
        yield from (call.arguments for call in drawn if call)


def difference(got: Any, sound: Any, exact: bool) -> str | None:
    if isinstance(got, str) or isinstance(sound, str):
        words = [x if isinstance(x, str) else "accepted" for x in (got, sound)]
        if words[0] == words[1]:
            return None
        return f"{REWORDED}: " * ("accepted" not in words) + f"{words[0]}; was: {words[1]}"
    if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in sound]:
        return "a result has another shape or dtype"
    for a, b in zip(got, sound, strict=True):
        if a.tobytes() == b.tobytes():
            continue
        if exact or a.dtype.name not in ROUNDING:
            return f"a {a.dtype}{list(a.shape)} result differs"
        x, y = a.astype(np.float64), b.astype(np.float64)
        typical = np.median(np.abs(y[np.isfinite(y)])) if np.isfinite(y).any() else 0
        tolerance = ROUNDING[a.dtype.name]
        same = np.isclose(x, y, tolerance, tolerance * typical + 2e-38, equal_nan=True)
        if not same.all():
            return f"in {a.dtype}{list(a.shape)}, {y[~same].flat[0]} became {x[~same].flat[0]}"
    return None


def record(op: Op, valid: bool, path: Path) -> Iterator[None]:
    """Saves the sound build's outcomes. Like `replay`, it yields after each call."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        for arguments in calls(op, valid):
            LayoutPickler(file).dump((arguments, outcome(op, arguments)))
            yield
        pickle.dump(None, file)
    partial.rename(path)


def replay(op: Op, path: Path) -> Iterator[str | None]:
    """A refusal in other words comes last, since a graver difference may follow it."""
    reworded = None
    with path.open("rb") as file:
        while case := pickle.load(file):
            found = difference(outcome(op, case[0]), case[1], is_exact(op))
            if found and found.startswith(REWORDED):
                reworded, found = found, None
            yield found
    yield reworded
