"""Programs as MLIR. Lowering needs no tool; running a module does."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .dialects import DIALECTS as DIALECTS
from .dialects import tool_status as tool_status
from .lowered import Lowered as Lowered

if TYPE_CHECKING:
    from ..programs.model import Program


def lower(program: Program, dialect: str) -> Lowered:
    """The program as a module with one function, `main`. Raises Unsupported, with the step and
    the reason, for what the dialect cannot express."""
    from .module import lower_program

    return lower_program(program, dialect)
