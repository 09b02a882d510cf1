"""What the generated pytest files share."""

from __future__ import annotations

import functools
import os

import numpy as np
import pytest

from ...generator.errors import Unsupported
from ..backends import BACKENDS, Backend, get_backend
from ..catalog import load_catalog
from .check import DEFAULT_COUNT, FEWEST_TO_JUDGE_A_LIST

COMPLETE = ("cpu", "portable", "reference")  # these may call nothing unsupported
JUDGED = tuple(name for name in BACKENDS if name != "reference")


def call_count(backend: Backend) -> int:
    return DEFAULT_COUNT if backend.name == "cpu" else FEWEST_TO_JUDGE_A_LIST


@functools.cache
def _missing_tool(name: str) -> str | None:
    try:
        load_catalog().call("mul.Scalar", np.ones(1, np.float32), 2, backend=name)
    except Unsupported as error:
        return str(error)
    return None


def working_backend(name: str) -> Backend:
    """An optional backend whose tools are missing is a skip, except in CI."""
    if name not in COMPLETE and (reason := _missing_tool(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return get_backend(name)
