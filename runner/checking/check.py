"""Checks a backend on drawn calls: results against the reference, refusals against the rules."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...generator.errors import BadInput, OpError, Unsupported
from ...generator.paths import REGISTRY
from ..arrays import describe
from ..backends import Backend
from ..binding import Arguments
from ..op import Op
from .draw import draw_valid, tensors_in
from .expected_failures import expected_failures
from .schedule import invalid_call, valid_call
from .verify import verify

DEFAULT_COUNT = 100
FEWEST_TO_JUDGE_A_LIST = 26
_MOST_LISTED = 6


@dataclass(frozen=True)
class Failure:
    op: str
    backend: str
    problem: str
    call: str
    rerun: str

    def __str__(self) -> str:
        return (
            f"FAIL {self.op} on {self.backend}: {self.problem}\n"
            f"  call: {self.call}\n  rerun: {self.rerun}"
        )


@dataclass
class Report:
    compared: int = 0  # failures included
    unchecked: int = 0  # ran, but the op has no reference
    expected: int = 0  # failed, as the backend's list says they do
    unsupported: int = 0
    unsupported_reason: str | None = None  # of the first
    failures: list[Failure] = field(default_factory=list)


def check_valid(
    op: Op, backend: Backend, seed: int = 0, count: int = DEFAULT_COUNT, *, first: int = 0
) -> Report:
    """Runs calls number `first` onwards, and compares each result with the reference's."""
    report = Report()
    listed = [e for e in expected_failures(op.registry, backend.name) if e.names(op.schema.name)]
    covering, confirmed = set(), set()
    for index in range(first, first + count):
        arguments = valid_call(op, seed, index)
        try:
            comparison = verify(op, arguments, backend).comparison
        except Unsupported as error:
            _count_unsupported(report, error)
            continue
        except OpError as error:
            problem: str | None = f"refused a valid call: {error}"
        except BadInput:
            raise  # a wrong setting or registry, and no fault of this call
        except Exception as error:
            problem = _crash(error)
        else:
            if comparison is None:
                report.unchecked += 1
                continue
            problem = comparison.problem
        entries = {entry for entry in listed if entry.covers(op, arguments)}
        covering |= entries
        if problem and (excuses := {entry for entry in entries if entry.problem in problem}):
            confirmed |= excuses
            report.expected += 1
            continue
        report.compared += 1
        if problem:
            report.failures.append(_failure(op, backend, seed, index, arguments, problem))
    # A short run, or one whose tools are missing, may simply not have met the failure.
    for entry in listed if count >= FEWEST_TO_JUDGE_A_LIST and report.compared else []:
        if entry not in confirmed:
            finding = "passes now" if entry in covering else "matches no call"
            problem = entry.advice(f"the expected failure '{entry.reason}' {finding}")
            name = op.schema.name.removeprefix("aten::")
            rerun = _rerun(op, backend, seed, ["--count", str(count)])
            report.failures.append(Failure(name, backend.name, problem, "(all of them)", rerun))
    return report


def check_invalid(
    op: Op, backend: Backend, seed: int = 0, count: int = DEFAULT_COUNT, *, first: int = 0
) -> Report:
    """The backend must refuse each call in the words of `op.plan`, and write nothing."""
    report = Report()
    try:
        # Until an op has run, a backend may refuse through the Python checks and not its own.
        backend.run(op, draw_valid(op, np.random.default_rng(seed), plain=True))
    except Unsupported as error:
        if backend.name in ("cpu", "portable"):  # no C was built, so none of its checks can run
            return Report(unsupported=count, unsupported_reason=str(error))
    except Exception:
        pass  # faults on valid calls are for `check_valid` to report
    for index in range(first, first + count):
        call = invalid_call(op, seed, index)
        if call is None:
            continue
        try:
            problem = _refusal_problem(op, backend, call.arguments, call.refusal)
        except Unsupported as error:
            _count_unsupported(report, error)
            continue
        report.compared += 1
        if problem:
            report.failures.append(_failure(op, backend, seed, index, call.arguments, problem))
    return report


def _count_unsupported(report: Report, error: Unsupported) -> None:
    report.unsupported += 1
    report.unsupported_reason = report.unsupported_reason or str(error)


def _crash(error: Exception) -> str:
    return f"raised {type(error).__name__}: {error}"


def _contents(arguments: Arguments) -> dict[str, list[bytes]]:
    return {name: [t.tobytes() for t in tensors_in(value)] for name, value in arguments.items()}


def _refusal_problem(op: Op, backend: Backend, arguments: Arguments, refusal: str) -> str | None:
    before = _contents(arguments)
    try:
        backend.run(op, arguments)
    except OpError as error:
        if str(error) != refusal:
            return f'refused with "{error}", expected "{refusal}"'
    except (BadInput, Unsupported):
        raise
    except Exception as error:
        return f'{_crash(error)}, expected "{refusal}"'
    else:
        return f'accepted an invalid call, expected "{refusal}"'
    written = [name for name, after in _contents(arguments).items() if after != before[name]]
    return f"wrote to {' and '.join(written)} before refusing the call" if written else None


def _failure(
    op: Op, backend: Backend, seed: int, index: int, arguments: Arguments, problem: str
) -> Failure:
    name = op.schema.name.removeprefix("aten::")
    call = ", ".join(f"{key}={_show(value)}" for key, value in arguments.items())
    return Failure(
        name,
        backend.name,
        problem,
        f"{name}({call})",
        _rerun(op, backend, seed, ["--only", str(index)]),
    )


def _rerun(op: Op, backend: Backend, seed: int, options: list[str]) -> str:
    words = ["opforge", "check", op.schema.name.removeprefix("aten::"), "--backend", backend.name]
    words += ["--seed", str(seed), *options]
    if op.registry != REGISTRY:
        words += ["--registry", str(op.registry)]
    return shlex.join(words)


def _show(value: Any) -> str:
    if isinstance(value, list):
        rest = [f"{len(value) - _MOST_LISTED} more"] * (len(value) > _MOST_LISTED)
        return f"[{', '.join([*map(_show, value[:_MOST_LISTED]), *rest])}]"
    if not isinstance(value, np.ndarray):
        return value.name if isinstance(value, np.dtype) else repr(value)
    words = [describe(value)]
    if not value.flags.c_contiguous:
        words.append(f"strides {[stride // value.itemsize for stride in value.strides]}")
    if not value.flags.aligned:
        words.append("unaligned")
    return " ".join(words)
