"""Times, and the ratios that sum them up. A ratio is the peer's time over ours."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import geometric_mean, median

from .library import OURS
from .limits import Limits
from .work import Work

LARGE_ELEMENTS = 10_000
FASTEST = "fastest peer"  # stands for a different one in each row
BASELINE = "baseline"  # our own time, in an earlier report


@dataclass
class Row:
    call: str
    count: int
    elements: int  # of the largest tensor
    view: bool
    work: Work = field(default_factory=Work)
    checked: bool = False
    seconds: dict[str, float] = field(default_factory=dict)  # the minimum, by library
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by peer
    turns: dict[str, list[float]] = field(default_factory=dict)  # each one's minimum, by library
    baseline_seconds: float | None = None

    @property
    def op(self) -> str:
        return self.call.split()[0]

    def add_turn(self, library: str, seconds: float) -> None:
        self.turns.setdefault(library, []).append(seconds)
        self.seconds[library] = min(self.turns[library])

    def spread(self, library: str) -> float | None:
        """How much slower than the best turn the median one was."""
        turns = self.turns.get(library, [])
        return median(turns) / min(turns) - 1 if len(turns) > 1 else None

    def ratio(self, peer: str) -> float | None:
        theirs = self.time(peer)
        return theirs / self.seconds[OURS] if theirs and OURS in self.seconds else None

    def time(self, library: str) -> float:
        """0 if it was not timed."""
        if library == BASELINE:
            return self.baseline_seconds or 0
        if library == FASTEST:
            return min((time for name, time in self.seconds.items() if name != OURS), default=0)
        return self.seconds.get(library, 0)


@dataclass(frozen=True)
class Summary:
    """Over the calls that both libraries made. A figure that no call counts towards is None."""

    calls: int
    our_seconds: float  # count x time, without views
    peer_seconds: float
    model_ratio: float | None
    large_calls: int
    geometric_mean: float | None  # this and the worst are over large calls, views included
    worst_ratio: float | None
    worst_call: str | None


@dataclass
class Measurement:
    workload: str
    backend: str
    threads: int
    is_model: bool = True
    versions: dict[str, str] = field(default_factory=dict)  # of the libraries that started
    missing_peers: dict[str, str] = field(default_factory=dict)  # with the reason
    failures: list[str] = field(default_factory=list)  # ours, and those of the user's function
    limits: Limits = field(default_factory=Limits)
    rows: list[Row] = field(default_factory=list)

    @property
    def timed_peers(self) -> list[str]:
        peers = [name for name in self.versions if name != OURS]
        return [peer for peer in peers if any(row.ratio(peer) for row in self.rows)]

    @property
    def compared(self) -> list[str]:
        peers = self.timed_peers
        return [*peers, *[FASTEST] * (len(peers) > 1), *[BASELINE] * self.has_baseline]

    @property
    def has_baseline(self) -> bool:
        return any(row.ratio(BASELINE) for row in self.rows)

    def summary(self, peer: str) -> Summary:
        rows = [row for row in self.rows if row.ratio(peer)]
        ours, theirs = (
            sum(row.count * row.time(library) for row in rows if not row.view)
            for library in (OURS, peer)
        )
        large = sorted(
            (row.time(peer) / row.time(OURS), row.call)
            for row in rows
            if row.elements >= LARGE_ELEMENTS
        )
        return Summary(
            calls=len(rows),
            our_seconds=ours,
            peer_seconds=theirs,
            model_ratio=theirs / ours if ours and self.is_model else None,
            large_calls=len(large),
            geometric_mean=geometric_mean(ratio for ratio, _ in large) if large else None,
            worst_ratio=large[0][0] if large else None,
            worst_call=large[0][1] if large else None,
        )
