"""A lowered program: its text, and how its signature relates to the program's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from opforge.core.tensor import Tensor

if TYPE_CHECKING:
    from opforge.core.arrays import Array
    from opforge.core.graph import Step


@dataclass(frozen=True)
class Port:
    """A parameter or a result of `main`: the value that it carries, and in what form."""

    tensor: Tensor
    shape: tuple[int, ...]
    dtype: str
    # For a result that is there so that a step's rules can read it: that step's position.
    checked_by: int | None = None
    # For a parameter of which the module asks less than its dtype can hold: the least and the most.
    bounds: tuple[int, int] | None = None
    # For a float that is carried as int8 levels: their scale and zero point.
    grid: tuple[float, int] | None = None


@dataclass(frozen=True, eq=False)
class Lowered:
    dialect: str
    text: str
    parameters: tuple[Port, ...]  # the inputs, less those that the module's comments name
    results: tuple[Port, ...]  # the outputs, then inputs written in place; in TOSA none is empty
    work: int  # roughly how many scalar operations a run takes
    constants: tuple[Array, ...]  # all that it computes with, spelled in the text or not
    # The constants that are kept out of the text, by name. They are the last parameters, in order.
    weights: dict[str, Array]
    # For each tensor of levels that is rounded in fixed point: how far that may move its floats.
    slack: dict[Tensor, Array]
    has_levels: bool  # whether integer ops stand in for any float step
    in_float: tuple[Step, ...]  # the steps that it has float ops for
