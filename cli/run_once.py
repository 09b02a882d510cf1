"""The work behind `opforge run`: one call, judged by the reference, by a file or not at all."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..generator.errors import BadInput
from ..runner.arrays import Array, Result, flatten
from ..runner.backends.reference import has_reference, magnitudes
from ..runner.checking.compare import Comparison, compare
from ..runner.checking.verify import fresh_arguments, is_exact, verify
from ..runner.tensor_files import TensorFile, load_tensor, tensor_names
from .output import counted

if TYPE_CHECKING:
    from ..runner.backends import Backend
    from ..runner.binding import Arguments
    from ..runner.op import Op

TIMING_BUDGET = 0.01  # seconds
MOST_REPEATS = 100


@dataclass(frozen=True)
class Outcome:
    results: dict[str, Array]
    written: dict[str, Array]  # every argument written in place; some may be results too
    comparison: Comparison | None
    basis: str  # what it was compared with, or why it was not

    @property
    def failed(self) -> bool:
        return self.comparison is not None and not self.comparison.ok

    @property
    def tensors(self) -> dict[str, Array]:
        return self.results | self.written

    def tensors_for(self, path: Path) -> dict[str, Array]:
        """An archive takes the arguments that were written in place as well."""
        return self.tensors if TensorFile(path).is_archive else self.results


def against_reference(op: Op, arguments: Arguments, backend: Backend) -> Outcome:
    if backend.name == "reference":
        return unchecked(op, arguments, backend, "the reference cannot judge itself")
    verdict = verify(op, arguments, backend)
    basis = "the reference" if verdict.comparison else "this op has no reference"
    results, written = _results(op, verdict.result), _written(op, verdict.arguments)
    return Outcome(results, written, verdict.comparison, basis)


def unchecked(op: Op, arguments: Arguments, backend: Backend, why: str) -> Outcome:
    used = fresh_arguments(op, arguments)
    results = _results(op, backend.run(op, used))
    return Outcome(results, _written(op, used), None, why)


def against_file(
    op: Op,
    arguments: Arguments,
    backend: Backend,
    word: str,
    rtol: float | None,
    atol: float | None,
) -> Outcome:
    file = TensorFile.named(word)
    if file is None:
        raise BadInput(f"--expect takes an .npy, .npz or .safetensors file, but got '{word}'")
    if file.is_archive and file.name is None:
        stored = {name: load_tensor(TensorFile(file.path, name)) for name in _in_order(file.path)}
    else:
        stored = {"": load_tensor(file)}

    ran = unchecked(op, arguments, backend, "")
    expected = _pair(ran, stored, file)

    def judge(scales: list[Array | None]) -> Comparison:
        return compare(
            [ran.tensors[name] for name in expected],
            list(expected.values()),
            magnitudes=scales + [None] * (len(expected) - len(scales)),
            exact=is_exact(op),
            values=op.schema.writes_values,
            rtol=rtol,
            atol=atol,
            names=list(expected),
        )

    comparison = judge([])
    if not comparison.ok and rtol is None and atol is None and has_reference(op):
        # Another device may sum in another order: allow it what a backend is allowed.
        comparison = judge(magnitudes(op, arguments) or [])
    return Outcome(ran.results, ran.written, comparison, str(file))


def _in_order(path: Path) -> list[str]:
    """Numbered names, such as arr_0 and arr_10, go by their numbers."""
    names = tensor_names(path)
    return sorted(names, key=lambda name: (len(name), name)) if _are_numbered(names) else names


def _are_numbered(names: list[str]) -> bool:
    stems = {re.sub(r"\d+$", "#", name) for name in names}
    return len(stems) == 1 and stems.pop().endswith("#")


def _pair(ran: Outcome, stored: dict[str, Array], file: TensorFile) -> dict[str, Array]:
    """The stored tensors under the results' names: by name if all are there, else by position."""
    if ran.results.keys() <= stored.keys():
        return {name: stored[name] for name in ran.tensors if name in stored}
    names = list(stored)
    keeps_order = file.path.suffix.lower() == ".npz" and not stored.keys() & ran.tensors.keys()
    if len(names) == len(ran.results) and (len(names) == 1 or keeps_order or _are_numbered(names)):
        return dict(zip(ran.results, stored.values(), strict=True))
    held = counted(len(names), "tensor") + (f" ({', '.join(names)})" if any(names) else "")
    raise BadInput(
        f"{file}: it holds {held}, but the call has {counted(len(ran.results), 'result')}; "
        f"store {', '.join(ran.results)} under those names in an .npz or .safetensors file"
    )


def _numbered(name: str, value: object) -> dict[str, Array]:
    """Names that need no quoting in `parts.npz:out_0`."""
    items = enumerate(value) if isinstance(value, list) else []
    named = {f"{name}_{i}": item for i, item in items} or {name: value}
    return {key: item for key, item in named.items() if isinstance(item, np.ndarray)}


def _results(op: Op, result: Result) -> dict[str, Array]:
    if op.schema.returns_list:
        return _numbered(op.schema.results[0], result)
    return dict(zip(op.schema.results, flatten(result), strict=False))


def _written(op: Op, arguments: Arguments) -> dict[str, Array]:
    written: dict[str, Array] = {}
    for param in op.schema.params:
        if param.mutable:
            written |= _numbered(param.name, arguments[param.name])
    return written


def planned_dtypes(op: Op, arguments: Arguments) -> list[str]:
    """The dtype of each result, known without running the call."""
    planned = op.plan(arguments, has_data=False).outputs
    if returned := op.schema.returned_argument:
        return [array.dtype.name for array in flatten(arguments[returned])]
    return [tensor.dtype for tensor in planned]


def warm_seconds(op: Op, arguments: Arguments, backend: Backend) -> float:
    """The median time of a few more calls. The first, which may have compiled, is already over."""
    times: list[float] = []
    deadline = time.perf_counter() + TIMING_BUDGET
    while not times or (len(times) < MOST_REPEATS and time.perf_counter() < deadline):
        used = fresh_arguments(op, arguments)
        start = time.perf_counter()
        backend.run(op, used)
        times.append(time.perf_counter() - start)
    return sorted(times)[(len(times) - 1) // 2]
