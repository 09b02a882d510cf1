"""Calls the function that an entry names as `sample: file.py:function`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opforge.core.errors import did_you_mean
from opforge.core.op import OpDef
from opforge.core.system.user_code import describe_error
from opforge.runner.backends.reference import load_function

from ..tensors import map_tensors
from .hints import HintError


def sampled(op: OpDef, np_rng: np.random.Generator) -> dict[str, Any]:
    """Some or all of the arguments, by name."""
    function = _function(op)
    try:
        given = function(np.random.default_rng(np_rng.integers(2**63)))
    except (Exception, SystemExit) as error:
        path = op.registry.parent / str(op.schema.sample).rpartition(":")[0]
        raise HintError(describe_error(error, path)) from error
    if not isinstance(given, Mapping):
        raise HintError(f"it must return a dict of arguments by name, not a {type(given).__name__}")
    names = [param.name for param in op.schema.params]
    for name in given:
        if name not in names:
            raise HintError(f"the op has no argument '{name}'{did_you_mean(str(name), names)}")
    return {name: map_tensors(np.copy, value) for name, value in given.items()}


@functools.lru_cache(maxsize=16)
def _function(op: OpDef) -> Callable[..., Any]:
    return load_function(op, "sample", str(op.schema.sample))
