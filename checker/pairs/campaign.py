"""A whole check of a pair: studies each example, makes its calls, and shrinks what fails."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from opforge.core.arrays import Array
from opforge.core.errors import BadInput
from opforge.core.spelling import option

from ..adapters.traced_arrays import is_inexact
from ..cases.rng import Rng
from ..findings import Status
from ..runs.tally import Failure, Report
from .calls import NUMPY_LAYOUTS, TORCH_LAYOUTS, Call, Held
from .contents import LIKE_EXAMPLE, SMOOTH_STYLES
from .failures import PairFailure, failure_of
from .outcomes import Fault, Outcome
from .plan import Plan, Wish, in_turns
from .session import Session
from .shrinking import NOT_ALONE, Shrinker
from .study import Study

_SLOW_SECONDS = 0.25  # after a call that took this long, its axis grows no further
_MOST_KINDS = 3  # of failure that are reported
_MOST_HANGS = 3
_MOST_REFUSED_IN_A_ROW = 200


@dataclass(frozen=True)
class Options:
    seed: int = 0
    count: int | None = None  # None: as many calls as the plan has
    budget: float | None = None
    contiguous: bool = False
    finite: bool = False
    gradients: bool = False
    deterministic: bool | None = None  # None: only on the CPU, since atomics are usual on a GPU
    shrink: bool = True
    folder: Path | None = None


@dataclass
class Tally(Report):
    failed: int = 0
    dropped: int = 0  # the reference raised
    error: float = 0.0  # the largest on the first example
    allowed: float | None = None  # there
    kinds: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class _Found:
    study: Study
    call: Call
    outcome: Outcome
    history: tuple[Call, ...]


class Campaign:
    def __init__(
        self,
        session: Session,
        studies: Sequence[Study],
        options: Options,
        note: Callable[[str], None],
    ) -> None:
        self._session, self._studies, self._options, self._note = session, studies, options, note
        self._rng = Rng(np.random.default_rng(options.seed))
        self._slow: set[tuple[int, int]] = set()  # an example's number, and an axis
        self._timed: dict[tuple[int, int], dict[int, float]] = {}  # seconds, by a call's elements
        self._history: list[Call] = []
        self._found: dict[object, _Found] = {}
        self._is_hopeless, self._slow_seconds = False, _SLOW_SECONDS
        wanted = options.deterministic
        self._repeats = session.pair.kind.device == "cpu" if wanted is None else wanted
        self.tally = Tally()

    def run(self) -> Tally:
        options, start = self._options, time.monotonic()
        made = refused = 0
        for study, calls, wish in in_turns(map(self._candidates, self._studies)):
            is_late = options.budget and time.monotonic() - start > options.budget
            if made == options.count or (made and is_late) or self._is_hopeless:
                break
            is_made = any(self._attempt(study, call, wish) for call in calls)
            made, refused = made + is_made, 0 if is_made else refused + 1
            if refused > _MOST_REFUSED_IN_A_ROW or self.tally.kinds[Status.HANG] >= _MOST_HANGS:
                break
        self.tally.failures += self._failures()
        return self.tally

    def _candidates(self, study: Study) -> Iterator[tuple[Study, Iterator[Call], Wish | None]]:
        options = self._options
        yield study, iter([self._first(study)]), None
        layouts = TORCH_LAYOUTS if self._session.pair.kind.name == "torch" else NUMPY_LAYOUTS
        plan = Plan(study, self._rng, () if options.contiguous else layouts, options.finite)
        for wish in plan.wishes(endless=bool(options.count or options.budget)):
            if (study.example.example, wish.long_axis) not in self._slow:
                yield study, self._calls(study, wish), wish

    def _first(self, study: Study) -> Call:
        call: Call | None = study.example
        if study.largest != study.space.original:
            styles = dict.fromkeys(study.contents.free, LIKE_EXAMPLE)
            if call := study.call(self._rng, study.largest, styles, {}):
                self._note(f"the example is large, so it was scaled down to {call}")
        options = self._options
        return replace(call or study.example, repeats=self._repeats, gradients=options.gradients)

    def _calls(self, study: Study, wish: Wish) -> Iterator[Call]:
        options = self._options
        is_smooth = set(wish.styles.values()) <= set(SMOOTH_STYLES) and not wish.primed
        for sizes in wish.sizes:
            if (call := study.call(self._rng, sizes, wish.styles, wish.layouts)) is None:
                continue
            has_ties = any(held.layout == "repeated" for held in call.tensors.values())
            plain = study.traits.plain_parameters if wish.has_other_parameters else {}
            yield replace(
                _with_other_rank(study, call, wish.rank_change),
                numbers=call.numbers | wish.numbers,
                repeats=wish.repeats and self._repeats,
                primed=wish.primed,
                gradients=options.gradients and is_smooth and not has_ties,
                parameters={name: self._other(values) for name, values in plain.items()},
            )

    def _other(self, values: Array) -> Array:
        """Still positive, as a variance must be."""
        return np.asarray(values + self._rng.numpy.integers(1, 8, values.shape) / 8).astype(
            values.dtype
        )

    def _attempt(self, study: Study, call: Call, wish: Wish | None) -> bool:
        """Whether it counts: the reference accepted it, and has results."""
        outcome, tally = self._session.attempt(call), self.tally
        status, text = outcome.finding.status, outcome.finding.text
        if wish is None:
            self._after_example(study, call, outcome)
        elif wish.long_axis is not None and self._ends_growth(call, wish.long_axis, outcome):
            self._slow.add((call.example, wish.long_axis))
        if status is Status.SKIPPED:
            tally.dropped += 1
            return False
        if outcome.finding.failed:
            tally.failed += 1
            tally.kinds[status] += 1
            self._keep(_Found(study, call, outcome, tuple(self._history)))
        elif status is Status.UNSUPPORTED:
            tally.unsupported += 1
            tally.unsupported_reason = tally.unsupported_reason or text
        elif status is Status.INCONCLUSIVE:
            tally.inconclusive += 1
            tally.inconclusive_reason = tally.inconclusive_reason or text
        elif status is Status.UNCHECKED:
            tally.unchecked_reason = tally.unchecked_reason or text
        tally.compared += outcome.finding.failed or status is Status.PASSED
        self._history = [*self._history[:1], *self._history[1:][-7:], call]
        return status is not Status.UNCHECKED

    def _ends_growth(self, call: Call, axis: int, outcome: Outcome) -> bool:
        """The next call is four times as long, which for attention is sixteen times the work."""
        timed = self._timed.setdefault((call.example, axis), {})
        shorter = [seconds for size, seconds in timed.items() if 2 * size < call.elements]
        timed[call.elements] = max(timed.get(call.elements, 0), outcome.seconds)
        is_quadratic = outcome.seconds > 8 * max(shorter, default=math.inf)
        return (
            bool(outcome.fault) or outcome.seconds * (4 if is_quadratic else 1) > self._slow_seconds
        )

    def _after_example(self, study: Study, call: Call, outcome: Outcome) -> None:
        text = outcome.finding.text
        if outcome.fault is Fault.STRUCTURE:
            raise BadInput(f"the results cannot be compared: {text}")
        if outcome.finding.status is Status.SKIPPED:
            of = f" with {option('gradients')}" * call.gradients
            raise BadInput(f"the reference raises on the example ({call}){of}: {text}")
        self._slow_seconds = min(max(_SLOW_SECONDS, 10 * outcome.seconds), 2 * _SLOW_SECONDS)
        if self._session.pair.kind.device != "cpu":  # where a new size may be compiled for
            self._slow_seconds = 8 * _SLOW_SECONDS
        if not call.example:
            self.tally.error, self.tally.allowed = outcome.error, outcome.allowed
        # Calls on which a random function happens to be constant would pass for a verdict.
        is_open = outcome.finding.status is Status.INCONCLUSIVE
        self._is_hopeless |= study.traits.is_random and is_open

    def _keep(self, found: _Found) -> None:
        """Of each kind, the first with only finite inputs, which is the easiest to believe."""
        key = (found.outcome.fault, found.outcome.finding.status)
        earlier = self._found.get(key)
        if earlier is None or (_has_specials(earlier.call) and not _has_specials(found.call)):
            self._found[key] = found

    def _failures(self) -> Iterator[Failure]:
        gravest = sorted(
            self._found.values(), key=lambda each: -each.outcome.finding.status.gravity
        )
        for found in gravest[:_MOST_KINDS]:
            yield self._failure(found)

    def _failure(self, found: _Found) -> PairFailure:
        shrinker = Shrinker(self._session, found.study, found.call, found.outcome)
        is_alone = not self._options.shrink or shrinker.shrink(found.history)
        call, study = shrinker.call, found.study
        remarks = [NOT_ALONE] * (not is_alone) + list(filter(None, [study.traits.remark]))
        if self._options.shrink and is_alone:
            remarks += _remarks(call, shrinker.outcome, study)
        return failure_of(
            self._session.pair, call, shrinker.outcome, study.traits, self._options.folder,
            "; ".join(remarks) or None, None if str(found.call) == str(call) else str(found.call),
        )  # fmt: skip


def _has_specials(call: Call) -> bool:
    floats = (held.values for held in call.tensors.values() if is_inexact(held.values))
    return not all(np.isfinite(values).all() for values in floats)


def _remarks(call: Call, outcome: Outcome, study: Study) -> Iterator[str]:
    if (call.primed or call.earlier) and outcome.fault is not Fault.OVERWRITTEN:
        yield "it fails only after an earlier call, so the kernel keeps something from that"
    if any(held.layout for held in call.tensors.values()):
        yield f"{option('contiguous=True', '--contiguous')} leaves out other layouts"
    if _has_specials(call) and not _has_specials(study.example):
        yield f"{option('finite=True', '--finite')} leaves out NaN and infinities"
    if outcome.fault is Fault.UNSTEADY:
        yield f"{option('deterministic=False', '--no-deterministic')} allows that"
    if outcome.finding.status is Status.HANG and threading.active_count() > 1:
        yield "if it waits for another thread of your process, it needs in_process=True"
    if outcome.fault is Fault.RAISED:
        yield "a kernel declines a call by raising NotImplementedError"


def _with_other_rank(study: Study, call: Call, change: int) -> Call:
    """Adds or drops dims where the types have a star."""
    tensors = dict(call.tensors)
    for name, dims in study.declared.starred.items() if change else ():
        values = tensors[name].values
        for _ in range(change):
            values = np.stack([values, np.roll(values, 1)], dims.start)
        for _ in itertools.islice(dims, max(-change, 0)):
            values = np.asarray(values.take(0, dims.start))
        tensors[name] = Held.of(np.array(values, order="C"))
    return replace(call, tensors=tensors)
