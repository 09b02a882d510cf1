"""What a worker tells of a call."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from opforge.core.arrays import Array

from ..findings import Finding, Status


@dataclass(frozen=True)
class Traits:
    """What the two functions showed on an example."""

    written: frozenset[str] = frozenset()  # the tensors that the reference changes
    aliases: bool = False  # the reference returns a view of an argument
    is_random: bool = False
    is_steady: bool = True  # the reference gives the same bits each time
    evaluates: bool = False  # both are modules, and are put in eval mode to end their randomness
    is_wide: bool = False  # the reference can run in float64
    dtypes: frozenset[str] = frozenset()  # of the floats inside the reference
    overwrites: bool = False  # the reference scatters, so an index given twice has no one answer
    # Both modules' parameters that are all ones or all zeros, which would hide their own neglect.
    plain_parameters: dict[str, Array] = field(default_factory=dict)
    remark: str | None = None  # that may explain a failure


@dataclass(frozen=True)
class Reaction:
    """Of the reference, to a call that it accepts."""

    is_finite: bool
    digest: int


class Fault(Enum):
    VALUES = auto()
    STRUCTURE = auto()
    RAISED = auto()
    LOST = auto()  # a crash or a hang
    CHANGED = auto()  # an input
    ALIAS = auto()
    STRAY_WRITE = auto()
    OVERWRITTEN = auto()  # an earlier call's result
    UNSTEADY = auto()


@dataclass(frozen=True)
class Outcome:
    finding: Finding
    fault: Fault | None = None
    tensor: str | None = None  # the argument or the result that the fault is in
    tolerances: tuple[float, float] | None = None  # an rtol and an atol that show wrong values
    error: float = 0.0  # the largest
    allowed: float | None = None  # there
    seconds: float = 0.0  # of processor time, which other jobs do not change
    is_spoiled: bool = False  # the process is not to be trusted afterwards

    @staticmethod
    def of(status: Status, text: str = "") -> Outcome:
        return Outcome(Finding(status, text))

    @staticmethod
    def wrong(fault: Fault, text: str, tensor: str | None = None) -> Outcome:
        return Outcome(Finding(Status.WRONG, text), fault, tensor)


class Ended(Exception):
    """The kernel's run has settled the outcome."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome
