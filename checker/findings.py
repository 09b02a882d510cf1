"""What came of one call."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import StrEnum

from opforge.core import dtypes


class Status(StrEnum):
    """Failures come first, the gravest at the top."""

    SANITIZER = "sanitizer"
    CRASH = "crash"
    HANG = "hang"
    WRONG = "wrong result"
    REFUSED = "refused a valid call"
    BAD_REFUSAL = "wrong refusal"
    ACCEPTED = "accepted an invalid call"
    STALE = "stale expected failure"

    PASSED = "passed"
    INCONCLUSIVE = "inconclusive"  # within a bound that a wrong answer would meet too
    UNCHECKED = "not checked"  # it ran, but there is no oracle
    UNSUPPORTED = "unsupported"
    EXCUSED = "documented difference"
    SKIPPED = "skipped"  # there is no such call

    @property
    def gravity(self) -> int:
        """Above 0 for a failure."""
        members = list(Status)
        return members.index(Status.PASSED) - members.index(self)


_PARTICULARS = re.compile(rf"\[[^]]*\]|\b(nan|inf|True|False|{'|'.join(dtypes.ITEM_SIZE)})\b|\d\w*")
_WORDS_COMPARED = 6


@dataclass(frozen=True)
class Finding:
    status: Status
    text: str = ""  # the problem, or the reason
    output: str = ""  # what the code under test printed, such as a sanitizer's report
    is_empty: bool = False  # it passed, but produced no element to compare

    @property
    def failed(self) -> bool:
        return self.status.gravity > 0

    @property
    def signature(self) -> tuple[str, ...]:
        """Equal for failures that differ only in their numbers, shapes and dtypes."""
        text = self.text.partition(";")[0] if " wrong; " in self.text else self.text
        words = re.findall(r"[A-Za-z_]+", _PARTICULARS.sub(" ", text))
        is_about_a_rule = self.status in (Status.ACCEPTED, Status.BAD_REFUSAL)
        return (self.status, *(words if is_about_a_rule else words[:_WORDS_COMPARED]))
