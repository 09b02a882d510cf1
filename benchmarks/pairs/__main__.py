"""`python -m pairs faults|held_out|decompositions [NAME...]`, from benchmarks/."""

from __future__ import annotations

import importlib
import sys
import time
from typing import Any

import numpy as np
import torch

import opforge
from opforge.checker.adapters.triton_interpreter import interpreting

from .kit import ENTRIES, Entry

SETS = {"faults": ("torch_faults", "triton_faults"), "held_out": ("held_out",)}
TRIALS = 5
REAL_DIFFERENCES = {("index_add", torch.bfloat16)}  # its decomposition sums in bfloat16


def made(entry: Entry, faulty: bool) -> tuple[Any, Any, tuple[Any, ...]]:
    torch.manual_seed(0)
    return entry.make(faulty)


def _copied(args: Any) -> list[Any]:
    return [
        x.clone() if torch.is_tensor(x) else x.copy() if isinstance(x, np.ndarray) else x
        for x in args
    ]


def passes_allclose(entry: Entry, trials: int) -> bool:
    """On the example, and then on others that are drawn as it was."""
    kernel, reference, example = made(entry, True)
    for _ in range(trials):
        with interpreting(), torch.no_grad():
            got, expected = (torch.as_tensor(f(*_copied(example))) for f in (kernel, reference))
        tolerance = 1e-2 if got.element_size() == 2 else 1e-4
        if not torch.allclose(got, expected, tolerance, tolerance):
            return False
        example = entry.make(True)[2]
    return True


def faults(names: list[str]) -> bool:
    caught = alarms = by_allclose = 0
    entries = [ENTRIES[name] for name in names or ENTRIES]
    for entry in entries:
        assert passes_allclose(entry, 1), f"{entry.name} is wrong on its own example"
        by_allclose += not passes_allclose(entry, TRIALS)
        start, reports = time.monotonic(), []
        for faulty in (True, False):
            kernel, reference, example = made(entry, faulty)
            shrink = bool(names) or not faulty
            reports.append(
                opforge.check(kernel, against=reference, examples=[example], shrink=shrink)
            )
        bad, twin = reports
        caught, alarms = caught + bad.failed, alarms + (not twin.ok)
        print(
            f"{entry.name:34} {entry.kind:13} fault: {bad.status} on {bad.tally.failed:3}; "
            f"twin: {twin.status}, {twin.compared} compared, {twin.inconclusive} inconclusive; "
            f"{time.monotonic() - start:.1f} s",
            flush=True,
        )
        for report in reports if names else [twin] * (not twin.ok):
            print(report)
    print(f"{caught} of {len(entries)} caught, and {by_allclose} by {TRIALS} allclose trials")
    print(f"{alarms} twins did not pass")
    return not alarms


def decompositions(names: list[str]) -> bool:
    from .decompositions import FUNCTIONS, Decomposing, decomposed, example

    passed, total, not_passed = 0, 0, set()
    for name in names or FUNCTIONS:
        for dtype in (torch.float32, torch.bfloat16):
            torch.manual_seed(0)
            function, args = FUNCTIONS[name][0], example(name, dtype)
            with Decomposing() as mode:
                function(*args)
            assert mode.count, f"{name} has no decomposition"
            report = opforge.check(decomposed(function), against=function, examples=[args])
            passed, total = passed + report.ok, total + 1
            print(f"{name:22} {dtype!s:15} {report.status}: {report.summary()}", flush=True)
            if not report.ok:
                not_passed.add((name, dtype))
                print(report)
    print(f"{passed} of {total} passed")
    return not_passed == {each for each in REAL_DIFFERENCES if each[0] in (names or FUNCTIONS)}


def main(which: str, *names: str) -> bool:
    if which == "decompositions":
        return decompositions(list(names))
    for module in SETS[which]:
        importlib.import_module(f".{module}", __package__)
    return faults(list(names))


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
