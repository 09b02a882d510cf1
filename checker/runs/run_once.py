"""The work behind `opforge run`, whatever it runs: comparing with a file, and timing."""

from __future__ import annotations

import re
import time
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from opforge.core.arrays import Array
from opforge.core.errors import BadInput, ToolCrash, Unsupported
from opforge.core.spelling import counted, option
from opforge.core.tensor_files import TensorFile, load_tensor, load_tensors

from ..verdict.compare import Comparison, compare
from .subjects import Outcome, Subject

if TYPE_CHECKING:
    from opforge.runner.backends import Backend

TIMING_BUDGET = 0.01  # seconds
MOST_REPEATS = 100


def against_file(
    subject: Subject, backend: Backend, word: str, rtol: float | None, atol: float | None
) -> Outcome:
    file = TensorFile.named(word)
    if file is None:
        wanted = "an .npy, .npz or .safetensors file"
        raise BadInput(f"{option('expect')} takes {wanted}, but got '{word}'")
    if file.is_archive and file.name is None:
        stored = _in_order(load_tensors(file.path))
    else:
        stored = {"": load_tensor(file)}

    ran = subject.run(backend)
    expected = _pair(ran, stored, file)
    if rtol is None and atol is None:
        comparison = subject.against_saved(ran, expected, backend)
    else:
        comparison = _within(subject, ran, expected, rtol, atol)
    return replace(ran, comparison=comparison, basis=str(file))


def with_tolerances(
    subject: Subject, judged: Outcome, judge: Backend, rtol: float | None, atol: float | None
) -> Outcome:
    """The user's tolerances overrule the verdict on values, but not one on a broken promise."""
    comparison = judged.comparison
    if not judged.tensors or (comparison and comparison.failed and comparison.allowed is None):
        return judged
    try:
        expected = subject.run(judge).tensors
    except (Unsupported, ToolCrash):  # so `judged` says why it has no verdict
        return judged
    basis = "the reference" if judge.name == "reference" else judge.name
    return replace(judged, comparison=_within(subject, judged, expected, rtol, atol), basis=basis)


def _within(
    subject: Subject,
    ran: Outcome,
    expected: dict[str, Array],
    rtol: float | None,
    atol: float | None,
) -> Comparison:
    got = [ran.tensors[name] for name in expected]
    if (of_forms := compare(got, [*expected.values()], values=False, names=[*expected])).failed:
        return of_forms
    masks = subject.undefined_elements
    got = [
        np.where(masks[name], wanted, ours) if name in masks else ours
        for ours, (name, wanted) in zip(got, expected.items(), strict=True)
    ]
    return compare(got, [*expected.values()], rtol=rtol, atol=atol, names=[*expected])


def _in_order(stored: dict[str, Array]) -> dict[str, Array]:
    """Numbered names, such as arr_0 and arr_10, go by their numbers."""
    if not _are_numbered(list(stored)):
        return stored
    return {name: stored[name] for name in sorted(stored, key=lambda name: (len(name), name))}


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


def warm_seconds(subject: Subject, backend: Backend) -> float:
    """The median time of a few more calls. The first, which may have compiled, is already over."""
    times: list[float] = []
    deadline = time.perf_counter() + TIMING_BUDGET
    while not times or (len(times) < MOST_REPEATS and time.perf_counter() < deadline):
        call = subject.ready_call(backend)
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return sorted(times)[(len(times) - 1) // 2]
