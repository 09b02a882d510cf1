"""The sweep's figures. Every ratio is PyTorch's time over ours."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

FLOOR = 0.8
AXES = ("interface", "size", "layout", "dtype", "family")


@dataclass(frozen=True)
class Timing:
    op: str
    family: str
    dtype: str
    size: str
    layout: str
    interface: str
    our_seconds: float
    torch_seconds: float

    @property
    def ratio(self) -> float:
        return self.torch_seconds / self.our_seconds

    def __str__(self) -> str:
        case = f"{self.op} {self.dtype} {self.size} {self.layout} {self.interface}"
        times = f"{self.our_seconds * 1e6:10.1f}{self.torch_seconds * 1e6:10.1f}"
        return f"{self.ratio:6.2f}{times}  {case}"


def summary(timings: Sequence[Timing], most_listed: int) -> Iterator[str]:
    yield f"{'':26}{'cases':>6}{'geometric mean':>16}{f'under {FLOOR}':>11}{'worst':>7}"
    yield _row("all", timings)
    for axis in AXES:
        for name in dict.fromkeys(getattr(timing, axis) for timing in timings):
            yield _row(f"{axis} {name}", [t for t in timings if getattr(t, axis) == name])
    worst: dict[str, Timing] = {}
    for timing in sorted(timings, key=lambda timing: timing.ratio):
        worst.setdefault(timing.op, timing)
    yield f"\n{'ratio':>6}{'ours, us':>10}{'PyTorch':>10}  each op's worst case"
    yield from map(str, list(worst.values())[:most_listed])


def _row(label: str, timings: Sequence[Timing]) -> str:
    ratios = [timing.ratio for timing in timings]
    share = sum(ratio < FLOOR for ratio in ratios) / len(ratios)
    return f"{label:26}{len(ratios):6}{geometric_mean(ratios):16.2f}{share:11.1%}{min(ratios):7.2f}"
