"""The table of references, and the decorator that fills it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Reference:
    function: Callable[..., Any]
    # Takes the same arguments. For each result it lists an array, or None, with the scale of what
    # was summed or cancelled on the way: rounding errors follow that, not the result.
    error_scale: Callable[..., list[Any]] | None = None
    # Generates a valid call, where the arguments are too entangled for the registry's hints.
    sample: Callable[[np.random.Generator], dict[str, Any]] | None = None
    exact: bool = False  # the op's definition fixes every rounding
    has_ties: bool = False  # it rounds what `ties.quotient` gives to a level


REFERENCES: dict[str, Reference] = {}


def reference(
    *names: str,
    error_scale: Callable[..., list[Any]] | None = None,
    sample: Callable[[np.random.Generator], dict[str, Any]] | None = None,
    exact: bool = False,
    has_ties: bool = False,
) -> Callable[[Function], Function]:
    """Makes a function the reference of the named ops. The default namespace is aten."""

    def register(function: Function) -> Function:
        for name in names:
            qualified = name if "::" in name else f"aten::{name}"
            if qualified in REFERENCES:
                raise ValueError(f"{qualified} has two references")
            REFERENCES[qualified] = Reference(function, error_scale, sample, exact, has_ties)
        return function

    return register
