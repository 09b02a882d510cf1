"""What the renderer needs to know of a target."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..model import AnalysedOp


@dataclass(frozen=True)
class Target:
    # An op's files under generated/, each with its template. The first folder names the target.
    files: Callable[[AnalysedOp], Mapping[str, str]]
    filters: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
