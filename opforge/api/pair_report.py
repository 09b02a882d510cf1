"""What `check` and `bench` return for a kernel and a reference function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opforge.checker.pairs.campaign import Tally
from opforge.core.spelling import counted

from .check_report import CheckReport, Failure, failure_fields


@dataclass(frozen=True, repr=False)
class PairReport(CheckReport):
    kernel: str
    reference: str
    seed: int
    tally: Tally
    notes: Sequence[str]

    @property
    def ok(self) -> bool:
        """Where most calls have no useful bound, the few that have are too easy to count."""
        return not self.failed and self.compared > self.inconclusive

    @property
    def compared(self) -> int:
        return self.tally.compared

    @property
    def inconclusive(self) -> int:
        return self.tally.inconclusive

    @property
    def unsupported(self) -> int:
        return self.tally.unsupported

    @property
    def failures(self) -> list[Failure]:
        return self.tally.failures

    @property
    def status(self) -> str:
        if self.ok or self.failed:
            return "ok" if self.ok else "FAIL"
        return "inconclusive" if self.inconclusive else "not checked"

    def why_nothing_was_compared(self) -> str:
        tally = self.tally
        if tally.inconclusive_reason:
            share = (
                f"{tally.inconclusive} of {counted(tally.inconclusive + tally.compared, 'call')}"
            )
            return f"{self.kernel} is inconclusive on {share}: {tally.inconclusive_reason}"
        if tally.unsupported_reason:
            return f"{self.kernel} supports none of the calls: {tally.unsupported_reason}"
        return tally.unchecked_reason or "the reference accepted no call"

    def summary(self) -> str:
        tally = self.tally
        extras = {
            "inconclusive": tally.inconclusive,
            "unsupported": tally.unsupported,
            "dropped as invalid": tally.dropped,
        }
        parts = [f"{counted(tally.compared, 'call')} compared", f"{tally.failed} failed"]
        text = ", ".join(parts + [f"{number} {what}" for what, number in extras.items() if number])
        if self.ok and tally.allowed is not None:
            text += (
                f"; on the example, largest error {tally.error:.3g}, allowed {tally.allowed:.3g}"
            )
        return text

    def as_dict(self) -> dict[str, Any]:
        tally = self.tally
        return {
            "passed": self.ok,
            "status": self.status,
            "kernel": self.kernel,
            "against": self.reference,
            "seed": self.seed,
            "compared": tally.compared,
            "failed": tally.failed,
            "inconclusive": tally.inconclusive,
            "inconclusive_reason": tally.inconclusive_reason,
            "unsupported": tally.unsupported,
            "unsupported_reason": tally.unsupported_reason,
            "dropped": tally.dropped,
            "largest_error": tally.error,
            "allowed": tally.allowed,
            "failures_by_kind": {str(kind): n for kind, n in tally.kinds.items()},
            "failures": [failure_fields(each) for each in self.failures],
            "notes": list(self.notes),
        }


@dataclass(frozen=True)
class PairTiming:
    """Of one example. Each time is the fastest of its turns."""

    call: str
    device: str
    kernel_seconds: float
    reference_seconds: float
    spread: float  # how far the ratios of the turns lie apart, as a share of the whole one

    @property
    def ratio(self) -> float:
        """Above 1, the kernel is faster."""
        return self.reference_seconds / self.kernel_seconds


@dataclass(frozen=True)
class PairBenchReport:
    check: PairReport
    measurements: Sequence[PairTiming]  # none if the check failed
    kind: str = "pair"

    @property
    def failures(self) -> list[str]:
        return [str(failure) for failure in self.check.failures]

    @property
    def ok(self) -> bool:
        return not self.check.failed

    def __bool__(self) -> bool:
        return self.ok

    def as_dict(self) -> dict[str, Any]:
        timings = [{**vars(each), "ratio": each.ratio} for each in self.measurements]
        return {"check": self.check.as_dict(), "measurements": timings}
