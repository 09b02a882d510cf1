"""Whether two builds behave alike, decided without the checker's references or tolerances.

    PYTHONPATH=SOUND python differ.py record OP... | PYTHONPATH=FAULTY python differ.py replay

The calls come from seeds that `opforge check` does not use by default, and are six times as many.
"""

from __future__ import annotations

import ctypes
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from opforge.generator.errors import OpError, Unsupported
from opforge.runner.arrays import flatten
from opforge.runner.backends import get_backend
from opforge.runner.catalog import load_catalog
from opforge.runner.checking.guards import fresh_arguments
from opforge.runner.checking.schedule import invalid_call, valid_call
from opforge.runner.checking.tensors import tensors_in
from opforge.runner.op import Op

SEEDS = range(101, 107)
CALLS = 100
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
    used = fresh_arguments(op, arguments)
    try:
        results = flatten(get_backend("cpu").run(op, used))
    except OpError as error:
        return str(error)
    written = [used[param.name] for param in op.schema.params if param.mutable]
    return (results if op.schema.writes_values else []) + tensors_in(written)


def calls(op: Op) -> Iterator[dict[str, Any]]:
    for seed in SEEDS:
        for index in range(CALLS):
            yield valid_call(op, seed, index)
            if index % 2 == seed % 2 and (invalid := invalid_call(op, seed, index)):
                yield invalid.arguments


def difference(got: Any, sound: Any) -> str | None:
    if isinstance(got, str) or isinstance(sound, str):
        words = [x if isinstance(x, str) else "accepted" for x in (got, sound)]
        return None if words[0] == words[1] else f"{words[0]}; was: {words[1]}"
    if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in sound]:
        return "a result has another shape or dtype"
    for a, b in zip(got, sound, strict=True):
        if a.tobytes() == b.tobytes():
            continue
        if a.dtype.name not in ROUNDING:
            return f"a {a.dtype}{list(a.shape)} result differs"
        x, y = a.astype(np.float64), b.astype(np.float64)
        typical = np.median(np.abs(y[np.isfinite(y)])) if np.isfinite(y).any() else 0
        tolerance = ROUNDING[a.dtype.name]
        same = np.isclose(x, y, tolerance, tolerance * typical + 2e-38, equal_nan=True)
        if not same.all():
            return f"in {a.dtype}{list(a.shape)}, {y[~same].flat[0]} became {x[~same].flat[0]}"
    return None


def record(names: list[str]) -> None:
    for name in names:
        op = load_catalog().op(name)
        for arguments in calls(op):
            LayoutPickler(sys.stdout.buffer).dump((name, arguments, outcome(op, arguments)))
    pickle.dump(None, sys.stdout.buffer)


def replay() -> int:
    """0: alike. 1: not alike. 3: undecided."""
    catalog = load_catalog()
    try:
        while case := pickle.load(sys.stdin.buffer):
            name, arguments, sound = case
            if found := difference(outcome(catalog.op(name), arguments), sound):
                print(f"{name}: {found}")
                return 1
    except (EOFError, pickle.UnpicklingError, Unsupported) as error:
        print(f"{type(error).__name__}: {error}")
        return 3
    return 0


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        sys.exit(record(sys.argv[2:]) if sys.argv[1] == "record" else replay())
