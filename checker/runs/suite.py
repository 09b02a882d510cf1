"""What the generated pytest files share."""

from __future__ import annotations

import functools
import os

import numpy as np
import pytest

from opforge.core.errors import BadInput, Unsupported
from opforge.runner.backends import BACKENDS, Backend, get_backend
from opforge.runner.catalog import load_catalog

COMPLETE = ("cpu", "portable", "reference")  # these may call nothing unsupported
JUDGED = tuple(name for name in BACKENDS if name != "reference")
_CALLS = {"cpu": 10, "vulkan": 1, "vulkan-texture": 1}
_CALLS_ELSEWHERE = 4


def call_count(backend: Backend) -> int:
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
        get_backend(name).run(
            *load_catalog().resolve("mul.Scalar", [np.ones(1, np.float32), 2], {})
        )
    except Unsupported as error:
        return str(error)
    return None


def working_backend(name: str) -> Backend:
    """An optional backend whose tools are missing is a skip, except in CI."""
    if name not in COMPLETE and (reason := _missing_tool(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return get_backend(name)
