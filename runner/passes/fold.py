"""Applies the registry's folds to a program, and removes the steps that nothing needs.

A fold looks only at its own step and at earlier ones, so one pass from first to last, folding
each step until it stops changing, reaches the fixed point.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from opforge.core.binding import bind
from opforge.core.checks import Plan
from opforge.core.errors import Location, OpError, SourceError
from opforge.core.graph import Graph, Step
from opforge.core.op import Ops
from opforge.core.schema import RULES_ALONE
from opforge.core.system.collector import collector_paused
from opforge.core.tensor import Tensor

MAX_FOLDS_PER_STEP = 100


@dataclass(frozen=True)
class Change:
    """What happened to one step."""

    step: Step
    rule: Location | None  # of the fold in its registry; None when the step was unused
    replacement: Step | Tensor | None

    def __str__(self) -> str:
        place = f"{self.step.location}: " if self.step.location else ""
        if self.rule is None:
            return f"{place}{self.step} is unused, and removed"
        new = self.replacement
        shown = (new.name or str(new)) if isinstance(new, Tensor) else new and new.call_text()
        return f"{place}{self.step} folds to {shown} ({self.rule.file}:{self.rule.line})"


@collector_paused()
def fold(program: Graph, catalog: Ops) -> tuple[Graph, list[Change]]:
    folder = _Folder(program, catalog)
    steps = [kept for step in program.steps if (kept := folder.folded(step))]
    outputs = tuple(folder.replacements.get(tensor, tensor) for tensor in program.outputs)
    needed, kept_steps, unused = set(outputs), [], []
    for step in reversed(steps):
        refuses = step.assertion is not None or step.op.schema.family == RULES_ALONE
        if step.writes() or refuses or needed.intersection(step.plan.outputs):
            needed.update(step.reads())
            kept_steps.append(step)
        else:
            unused.append(Change(step, None, None))
    folded = replace(program, steps=tuple(reversed(kept_steps)), outputs=outputs)
    return folded, folder.changes + unused[::-1]


class _Folder:
    def __init__(self, program: Graph, catalog: Ops) -> None:
        self.catalog = catalog
        self.replacements: dict[Tensor, Tensor] = {}
        self.changes: list[Change] = []
        self._makers: dict[Tensor, Step] = {}
        # A value that is ever written in place is not the same at every step, so no fold sees it.
        self._written = program.written()

    def folded(self, original: Step) -> Step | None:
        step = original
        if any(tensor in self.replacements for tensor in step.reads()):
            step = step.with_arguments(step.arguments_from(self.replacements))
            self._succeed(original, step)
        for _ in range(MAX_FOLDS_PER_STEP):
            change = next(self._changes_to(step), None) if self._is_steady(step) else None
            if change is None:
                self._makers.update(dict.fromkeys(step.plan.outputs, step))
                return step
            self.changes.append(change)
            if not isinstance(change.replacement, Step):
                assert change.replacement is not None
                self.replacements[original.plan.outputs[0]] = change.replacement
                return None
            step = change.replacement
            self._succeed(original, step)
        assert change is not None and change.rule is not None
        raise SourceError(change.rule, f"folding {original} never ends")

    def _succeed(self, original: Step, step: Step) -> None:
        for old, new in zip(original.plan.outputs, step.plan.outputs, strict=True):
            self.replacements[old], new.name = new, old.name
            if old in self._written:
                self._written.add(new)

    def _is_steady(self, step: Step) -> bool:
        if step.is_random or step.assertion is not None or step.op.schema.family == RULES_ALONE:
            return False
        return not self._written or self._written.isdisjoint([*step.reads(), *step.plan.outputs])

    def _made_by(self, tensor: Tensor, name: str) -> dict[str, Any] | None:
        maker = self._makers.get(tensor)
        if maker is None or maker.op.schema.name != name or not self._is_steady(maker):
            return None
        return maker.op.described(maker.plan.normalise(maker.arguments))

    def _changes_to(self, step: Step) -> Iterator[Change]:
        op = step.op
        if (folds := getattr(op.module("python"), "folds", None)) is None:
            return
        result = step.plan.outputs[0]
        plan = Plan(has_data=False)
        try:
            rewrites = list(folds(plan, op.described(step.arguments), self._made_by))
        except OpError as error:
            raise SourceError(op.location, f"a fold fails on {step}: {error}") from None
        for rewrite in rewrites:
            rule = Location(op.location.file, op.location.line + rewrite.line, 1)
            arguments = {
                key: _argument(each, plan, rule) for key, each in rewrite.arguments.items()
            }
            replacement: Step | Tensor = rewrite.arguments.get("") or self._call(
                str(rewrite.op), arguments, step, rule
            )
            made = [replacement] if isinstance(replacement, Tensor) else replacement.plan.outputs
            if [(each.dtype, each.shape) for each in made] != [(result.dtype, result.shape)]:
                got = ", ".join(map(str, made))
                raise SourceError(rule, f"this fold turns {step}, which is {result}, into {got}")
            # A number is no value of the program, and a result keeps its memory format.
            if made[0].number is None and made[0].strides == result.strides:
                yield Change(step, rule, replacement)

    def _call(self, name: str, arguments: dict[str, Any], step: Step, rule: Location) -> Step:
        op = self.catalog.op(name)
        try:
            return Step.of(op, bind(op.schema, (), arguments), step.location, step.module)
        except OpError as error:
            raise SourceError(rule, f"this fold makes {step} invalid: {error}") from None


def _argument(value: Any, plan: Plan, rule: Location) -> Any:
    if isinstance(value, list):
        return [_argument(item, plan, rule) for item in value]
    if not isinstance(value, Tensor):
        return value
    if value.view or value.is_positions or value in plan.outputs:
        raise SourceError(rule, "a fold can use only the tensors that the calls were given")
    return value if value.number is None else value.number
