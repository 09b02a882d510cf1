"""Assertions for pytest: one for any kernel, and those that the generated tests use."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from .api.check_report import CheckReport
from .api.checking import check
from .checker.pairs.examples import Example, parameters_of
from .checker.runs.in_process import check_invalid, check_valid
from .checker.runs.tally import Report
from .core.errors import BadInput, Unsupported
from .pytest_plugin import chosen
from .runner.backends import BACKENDS as BACKENDS
from .runner.backends import Backend, get_backend
from .runner.backends.triton.backend import TritonBackend
from .runner.catalog import Catalog, load_catalog

COMPLETE = ("cpu", "portable", "reference")  # these may call nothing unsupported
JUDGED = tuple(name for name in BACKENDS if name != "reference")
_CALLS = {"cpu": 10, "vulkan": 1, "vulkan-texture": 1, "triton": 1}
_CALLS_ELSEWHERE = 4


def assert_matches(
    kernel: Callable[..., Any], reference: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> CheckReport:
    """Checks the kernel against the reference, with the other arguments as the example.

    A keyword that is a parameter of `opforge.check`, and not of the reference, is passed to that.
    """
    __tracebackhide__ = True
    own = parameters_of(reference) or parameters_of(kernel)
    own = {name: p for name, p in own.items() if p.kind is not p.VAR_POSITIONAL}
    known = inspect.signature(check).parameters
    options = {name: kwargs.pop(name) for name in list(kwargs) if name in known and name not in own}
    examples = [Example(*args, **kwargs)] * bool(args or kwargs or "examples" not in options)
    options["examples"] = [*examples, *options.get("examples", ())]
    options = chosen | options
    report = check(load_catalog(), kernel, against=reference, **options)
    if not report.ok:
        raise AssertionError(f"{report!r}\nwith seed {options.get('seed', 0)}")
    return report


def assert_valid_calls_match(ops: Catalog, op: str, backend: str) -> int:
    """The op's first valid calls must match the reference. Returns how many were compared."""
    found, where = ops.op(op), working_backend(backend)
    report, lacking = check_valid(found, where, count=_call_count(where)), where.lacks(found)
    _require_no_failure(report, may_be_unsupported=backend not in COMPLETE or bool(lacking))
    if (report.compared > 0) == bool(lacking):
        why = lacking or report.unsupported_reason or report.unchecked_reason
        raise AssertionError(f"{op} on {backend}: {report.compared} calls were compared: {why}")
    return report.compared


def assert_invalid_calls_refused(ops: Catalog, op: str, backend: str) -> int:
    """Its first invalid calls must be refused in the words of its rules. Returns their number."""
    where = working_backend(backend)
    report = check_invalid(ops.op(op), where, count=_call_count(where))
    _require_no_failure(report, may_be_unsupported=False)
    return report.compared


def _require_no_failure(report: Report, may_be_unsupported: bool) -> None:
    if report.failures:
        raise AssertionError("\n".join(map(str, report.failures)))
    if report.unsupported and not may_be_unsupported:
        raise AssertionError(f"unsupported: {report.unsupported_reason}")


def _call_count(backend: Backend) -> int:
    """Compiling takes most of the time, so by default an op gets only the first few of the calls
    that `opforge check` makes. OPFORGE_TEST_CALLS=100 gives them all."""
    if (asked := os.environ.get("OPFORGE_TEST_CALLS")) is None:
        return _CALLS.get(backend.name, _CALLS_ELSEWHERE)
    if not (asked.isascii() and asked.isdigit() and int(asked) > 0):
        raise BadInput(f"OPFORGE_TEST_CALLS is '{asked}', but must be a whole number above 0")
    return int(asked)


@functools.cache
def _missing_tool(name: str) -> str | None:
    try:
        if isinstance(backend := get_backend(name), TritonBackend):
            backend.interpret_without_gpu()
        backend.run(*load_catalog().resolve("mul.Scalar", [np.ones(1, np.float32), 2], {}))
    except Unsupported as error:
        return str(error)
    return None


def working_backend(name: str) -> Backend:
    """An optional backend whose tools are missing is a skip, except in CI."""
    if name not in COMPLETE and (reason := _missing_tool(name)):
        import pytest

        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return get_backend(name)
