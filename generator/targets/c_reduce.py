"""Plans a reduce formula as passes over a row, for the templates to print."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from opforge.core import expr as f
from opforge.core.expr import Formula, Operand, Output, Step, names_read

from .c_kernels import is_costly, prefix, shortcuts, vector_code

_IDENTITIES = {"sum": "0", "prod": "1", "max": "OF_LOWEST", "min": "OF_HIGHEST"}
_INTEGER_IDENTITIES = _IDENTITIES | {"max": "INT64_MIN", "min": "INT64_MAX"}
_KINDS = {"argmax": "max", "argmin": "min", "first": "max"}
_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_ACCUMULATORS = ("next", "second", "third", "fourth")  # the members of an of_partial


@dataclass(frozen=True)
class Slot:
    """An operand or a result, and its place among the kernel's tensors."""

    value: Operand | Step
    name: str
    index: int
    is_steady: bool  # it may stand still along a run, and only one vector of it is then read

    @property
    def line(self) -> str:
        """The prefix of the functions that open and close its lines."""
        return "of_integer_line" if self.value.is_integer else "of_line"


@dataclass(frozen=True)
class Reducer:
    step: Step
    name: str
    kind: str  # sum, prod, max or min
    number: int  # among all of the formula's reducers
    term: str  # the C for a vector of what it reduces

    @property
    def locates(self) -> bool:
        """Whether the result is where the extreme is."""
        return self.step.is_position

    @property
    def totals_in_position(self) -> bool:
        """Whether its result is the `position` of an of_total, rather than the `value`."""
        return self.locates or self.step.is_integer

    @property
    def identity(self) -> str:
        return (_INTEGER_IDENTITIES if self.step.is_integer else _IDENTITIES)[self.kind]

    @property
    def combine(self) -> str:
        return prefix(self.step) + _COMBINERS[self.kind]

    @property
    def is_carried(self) -> bool:
        """Whether it is made in blocks, so that it rounds less."""
        return self.kind == "sum" and not self.step.is_integer

    @property
    def takes_first(self) -> bool:
        """FIRST is a maximum to which only one element contributes."""
        return self.step.reducer == "first"

    @property
    def seeks_witness(self) -> bool:
        """Whether it is ANY or ALL, which one true element settles."""
        value = self.step.value
        is_of_truths = isinstance(value, f.Apply) and value.name == "number"
        return self.step.reducer == "max" and is_of_truths

    @property
    def needs_buffer(self) -> bool:
        """An extreme is looked for among the terms, which only a bare operand has in memory."""
        return self.locates and not isinstance(self.step.value, f.Load)

    @property
    def searched(self) -> str:
        return f"{self.name}_buffer" if self.needs_buffer else f"{self.term}_line"

    def addend(self, is_tail: bool) -> str:
        """The term, with the identity in the lanes that must not count."""
        v = prefix(self.step)
        term = f"{v}first({self.term}, start + i)" if self.takes_first else self.term
        return f"{v}select(fresh, {term}, {v}splat({self.identity}))" if is_tail else term


@dataclass(frozen=True)
class Pass:
    """One walk along a row."""

    number: int
    loads: tuple[Slot, ...]
    steps: tuple[Step, ...]  # for each element
    row_inputs: tuple[Step, ...]  # that earlier passes found
    reducers: tuple[Reducer, ...]
    stores: tuple[Slot, ...]
    then: tuple[Step, ...]  # for the row, once the walk is over
    keeps: tuple[Step, ...]  # costly values that a later pass wants again
    reuses: tuple[Step, ...]

    @property
    def may_end_early(self) -> bool:
        return len(self.reducers) == 1 and self.reducers[0].seeks_witness and not self.keeps

    @property
    def is_glance(self) -> bool:
        """Whether it needs only the start of a row."""
        return _is_glance(self.reducers)

    @property
    def only_stores(self) -> bool:
        return bool(self.stores) and not self.reuses

    @property
    def steady(self) -> list[Slot]:
        return [slot for slot in self.loads if slot.is_steady]

    @property
    def slot_bits(self) -> str:
        return _bits(self.loads + self.stores)

    @property
    def accumulators(self) -> tuple[str, ...]:
        """Each vector has its own, as far as the registers go."""
        return _ACCUMULATORS[: 4 if len(self.reducers) < 3 else 2]

    @property
    def shortcuts(self) -> list[dict[str, bool]]:
        stored = [slot.value for slot in self.stores if isinstance(slot.value, Step)]
        computed = self.steps if self.reducers else [s for s in self.steps if s not in self.reuses]
        return shortcuts(computed, stored or [reducer.step for reducer in self.reducers])


@dataclass(frozen=True)
class Reduction:
    """All that the C templates need to know of a formula's passes."""

    passes: list[Pass]
    reducers: list[Reducer]
    keeps: list[Step]
    keeper: Slot | None  # the result in whose place a kept value waits
    slot_count: int
    row_results: tuple[Slot, ...]

    @staticmethod
    def of(formula: Formula, writes_in_place: bool) -> Reduction:
        found = passes(formula)
        keeps = [step for each in found for step in each.keeps]
        # A lone costly value waits in a result's place, so that no row is too long to keep it.
        places = found[-1].stores if len(keeps) == 1 and not writes_in_place else ()
        return Reduction(
            passes=found,
            reducers=[reducer for each in found for reducer in each.reducers],
            keeps=keeps,
            keeper=places[0] if places and not places[0].value.is_integer else None,
            slot_count=len(formula.operands) + len(formula.outputs),
            row_results=_results(formula, (o for o in formula.outputs if o.step.per_row)),
        )

    @property
    def locates(self) -> bool:
        return any(reducer.locates for reducer in self.reducers)

    @property
    def walks(self) -> int:
        return sum(not each.is_glance for each in self.passes)

    @property
    def has_tails(self) -> bool:
        """Whether some reducer meets a row's last vector, which overlaps the one before."""
        return any(each.reducers and not each.is_glance for each in self.passes)

    @property
    def row_result_bits(self) -> str:
        return _bits(self.row_results)

    def saved_after(self, done: Pass) -> list[Step]:
        """The row values, known once that pass is over, that later passes read."""
        read = {step.name: step for each in self.passes for step in each.row_inputs}
        return [step for step in read.values() if step.stage == done.number + 1]


def passes(formula: Formula) -> list[Pass]:
    """A pass for each level of reducers, and one more when there are per-element results."""
    levels = max(step.stage for step in formula.steps)
    stores = _results(formula, (output for output in formula.outputs if not output.step.per_row))
    reducers = _reducers(formula)
    reduced = [tuple(r for r in reducers if r.step.stage == level + 1) for level in range(levels)]
    wanted = [set().union(*(names_read(r.step.value) for r in each)) for each in reduced]
    if stores:
        wanted.append({slot.name for slot in stores})
    for names in wanted:
        for step in reversed(formula.steps):
            if step.name in names and not step.per_row:
                names |= names_read(step.value)
    glances = {level for level, each in enumerate(reduced) if _is_glance(each)}
    whole = [set() if level in glances else names for level, names in enumerate(wanted)]
    result = []
    for level, names in enumerate(wanted):
        read = [step for step in formula.steps if step.name in names]
        steps = tuple(step for step in read if not step.per_row)
        reals = [s for s in steps if not (s.is_truth or s.is_integer)]
        costly = [s for s in reals if s.name in whole[level] and is_costly(s)]
        reuses = tuple(s for s in costly if any(s.name in before for before in whole[:level]))
        again = [s for s in costly if any(s.name in later for later in whole[level + 1 :])]
        only_stores = level == levels and not reuses
        result.append(
            Pass(
                number=level,
                loads=tuple(
                    Slot(operand, operand.name, index, is_steady=only_stores and index > 0)
                    for index, operand in enumerate(formula.operands)
                    if operand.name in names
                ),
                steps=steps,
                row_inputs=tuple(step for step in read if step.per_row and step.stage > 0),
                reducers=reduced[level] if level < levels else (),
                stores=stores if level == levels else (),
                then=row_steps(formula, level + 1),
                keeps=tuple(step for step in again if step not in reuses),
                reuses=reuses,
            )
        )
    return result


def row_steps(formula: Formula, stage: int) -> tuple[Step, ...]:
    return tuple(s for s in formula.steps if s.per_row and not s.reducer and s.stage == stage)


def row_inputs(formula: Formula, step: Step) -> list[Step]:
    """The row values that a row step reads, apart from those known before any pass."""
    return [s for s in formula.steps if s.name in names_read(step.value) and s.stage > 0]


def _reducers(formula: Formula) -> list[Reducer]:
    found = [
        (step, _KINDS.get(step.reducer, step.reducer)) for step in formula.steps if step.reducer
    ]
    return [
        Reducer(step, step.name, kind, number, vector_code(step.value, formula))
        for number, (step, kind) in enumerate(found)
    ]


def _is_glance(reducers: tuple[Reducer, ...]) -> bool:
    return bool(reducers) and all(reducer.takes_first for reducer in reducers)


def _results(formula: Formula, outputs: Iterable[Output]) -> tuple[Slot, ...]:
    first = len(formula.operands)
    return tuple(
        Slot(o.step, o.step.name, first + formula.outputs.index(o), False) for o in outputs
    )


def _bits(slots: Iterable[Slot]) -> str:
    return " | ".join(f"1 << {slot.index}" for slot in slots) or "0"
